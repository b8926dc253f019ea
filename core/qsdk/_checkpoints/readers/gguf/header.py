"""A GGUF file's keys and tensors, as an architecture's description asks for them."""

import array
import re
from collections.abc import Container, Mapping
from dataclasses import dataclass
from typing import Any

from qsdk._checkpoints.settings import Settings
from qsdk._checkpoints.stored import Stored
from qsdk._errors import CheckpointError

# Keys that only describe, or that belong to a rope rule which is not in use.
_IDLE = re.compile(r"vocab_size|tensor_data_layout|rope\.scaling\.(finetuned|yarn_(truncate|(beta|attn)_\w+))")


@dataclass(frozen=True)
class Header:
    """A key is named without the architecture's prefix. With no default it is required."""

    settings: Settings
    family: str
    tensors: Mapping[str, Stored]

    def get(self, key: str) -> Any:
        return self.settings.get(f"{self.family}.{key}")

    def integer(self, key: str, **options: Any) -> int:
        return self.settings.integer(f"{self.family}.{key}", **options)

    def count(self, key: str, most: int = 2**31 - 1) -> int:
        """Zero if it is absent."""
        return self.integer(key, among=range(most + 1), default=0)

    def real(self, key: str, **options: Any) -> float:
        return self.settings.real(f"{self.family}.{key}", **options)

    def positive(self, key: str, **options: Any) -> float:
        if (value := self.real(key, **options)) <= 0:
            raise self.invalid(key, "a positive number")
        return value

    def invalid(self, key: str, wanted: str) -> CheckpointError:
        value = self.get(key)
        shown = value[:20].tolist() if isinstance(value, array.array) else value
        return self.settings.invalid(f"{self.family}.{key}", shown, wanted)

    @property
    def blocks(self) -> int:
        """Any that only predict further tokens come last, and are counted."""
        return self.integer("block_count", among=range(1, max(1024, len(self.tensors))))

    def each(self, key: str, count: int | None = None) -> list[int] | None:
        """An array with a number for each block, or None if the key is no array."""
        if not isinstance(values := self.get(key), array.array):
            return None
        if len(values) != (count := count or self.blocks) or values.typecode in "fd":
            raise self.invalid(key, f"{count} integers")
        return values.tolist()

    def pattern(self, key: str, period: int) -> list[bool]:
        """A flag for each block. A lone number n stands for all blocks but every nth."""
        if (flags := self.each(key)) is not None:
            return list(map(bool, flags))
        period = self.integer(key, among=range(2**31), default=period)
        return [not period or (index + 1) % period > 0 for index in range(self.blocks)]

    def check_unread(self, head_size: int, context: int, width: int) -> None:
        """Any key of the architecture may change the result. One that was not read must have a value that does not."""
        neutral: dict[str, Container[Any]] = {
            **dict.fromkeys(("attention.value_length", "rope.dimension_count"), (head_size,)),
            **dict.fromkeys(("expert_count", "expert_used_count", "pooling_type", "rope.scaling.alpha"), (0,)),
            **dict.fromkeys(("expert_group_count", "expert_group_used_count"), (0,)),
            "attention.causal": (True,),
            "attention.sliding_window": (0,),
            "embedding_length_out": (0, width),
        }
        if (
            type(window := self.settings.raw.get(f"{self.family}.attention.sliding_window")) is int
            and window >= context
        ):
            neutral["attention.sliding_window"] = (window,)
        for key in self.settings.unread():
            own, value = key.removeprefix(f"{self.family}."), self.settings.get(key)
            if (own != key or ".hadamard." in key) and not _IDLE.fullmatch(own) and value not in neutral.get(own, ()):
                problem = f"{key[:100]} is {str(value)[:80]!r}, which may change the result, and qsdk cannot honour it"
                raise CheckpointError(f"{self.settings.where}: {problem}")
