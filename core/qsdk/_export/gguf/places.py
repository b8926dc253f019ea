"""Where a model's tensors go in a GGUF file."""

import re
from typing import Any, NamedTuple

from qsdk._checkpoints.readers.gguf.architecture import BLOCK_NAMES, TOP_NAMES, Move
from qsdk._errors import InvalidValueError
from qsdk._export.gguf.keys import architecture_of, settings_of

_IN_BLOCK = re.compile(r"model\.layers\.(\d+)\.(.+)")


class Place(NamedTuple):
    name: str
    move: Move
    exact: bool  # llama.cpp wants routers, and all that is no plain matrix, in float32


class Places:
    def __init__(self, model: Any) -> None:
        self._architecture = architecture = architecture_of(model.config.get_text_config())
        self._config = settings_of(model.config.get_text_config())
        self._tops = {own: name for name, own in {**TOP_NAMES, **architecture.top_names}.items()}
        self._blocks = {own: name for name, own in {**BLOCK_NAMES, **architecture.names}.items()}
        self.has_towers = model.config.get_text_config() is not model.config

    def is_of_tower(self, key: str) -> bool:
        return self.has_towers and not key.startswith(("model.language_model.", "lm_head."))

    def find(self, key: str) -> Place | None:
        """None for a tensor of a tower."""
        if self.is_of_tower(key):
            return None
        match = _IN_BLOCK.fullmatch(key := key.replace("model.language_model.", "model."))
        own, names = (match[2], self._blocks) if match else (key, self._tops)
        stem, _, leaf = own.rpartition(".")
        if own not in names and stem not in names:
            raise InvalidValueError(f"{key} has no place in a GGUF file of {self._architecture.family}")
        name = names.get(own) or f"{names[stem]}.{leaf}"
        move = self._architecture.moves(name, self._config)
        exact = not name.endswith(".weight") or "ffn_gate_inp" in name or any(move[2:])
        return Place(f"blk.{match[1]}.{name}" if match else name, move, exact)
