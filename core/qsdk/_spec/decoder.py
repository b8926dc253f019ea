"""A decoder as data, from token ids to logits, and what one pass through it is given."""

import array
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qsdk._spec.steps import Attention, Projection, Rope, Step
from qsdk._spec.weight import QuantizedWeight

BLOCK = 16  # tokens in a block of the cache. A token's slot is its block times this, plus its place there.
CACHE_DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.int8)


@dataclass(frozen=True, eq=False)
class Decoder:
    embedding: QuantizedWeight | Tensor  # [vocabulary, width]
    steps: tuple[Step, ...]
    head: Projection | None = None  # with none, a pass gives x itself
    embedding_scale: float = 1.0
    softcap: float = 0.0  # of the logits
    short_length: int = 0  # a sequence with more tokens is long, for its ropes; 0 if none is

    @property
    def dtype(self) -> torch.dtype:
        return self.embedding.dtype

    @property
    def device(self) -> torch.device:
        return self.embedding.device

    @property
    def width(self) -> int:
        return self.embedding.shape[1]

    @functools.cached_property
    def outputs(self) -> int:
        return self.head.weight.shape[0] if self.head else self.width

    @functools.cached_property
    def attention(self) -> tuple[Attention, ...]:
        return tuple(step for step in self.steps if isinstance(step, Attention))

    @functools.cached_property
    def windows(self) -> tuple[int, ...]:
        """Steps with the same window share a block table."""
        return tuple(sorted({step.window for step in self.attention}))

    @functools.cached_property
    def ropes(self) -> tuple[Rope, ...]:
        return tuple(dict.fromkeys(step.rope for step in self.attention))

    def projections(self) -> list[Projection]:
        return [*(own for step in self.steps for own in step.projections()), *filter(None, [self.head])]


@dataclass(frozen=True)
class Limits:
    """No batch goes beyond these."""

    sequences: int
    tokens: int
    length: int  # of a sequence
    blocks: Mapping[int, int]  # for each window
    batch_invariant: bool = False  # the caller wants a token's logits to depend on nothing but its own sequence


class Span(NamedTuple):
    """The new tokens of one sequence."""

    tokens: Sequence[int]
    start: int  # how many come before them
    # For each window, the sequence's blocks, up to that of the last new token. Those that no new token sees are 0.
    blocks: Mapping[int, Sequence[int]]
    wanted: int = 1  # how many of the last tokens get logits
    long: bool = False

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


class Batch:
    """Spans end to end. The tensors are int32 views of `data`, so one copy takes them all to a device.

    tokens, positions, sequences, long: for each token. `sequences` says which span it belongs to.
    starts: each span's first token, and then the number of tokens.
    wanted: the tokens that get logits, in order.
    tables: [windows, spans, width], the blocks, padded with zeros.
    """

    def __init__(self, spans: Sequence[Span], data: Tensor | None = None) -> None:
        self.spans, self.windows = spans, sorted(spans[0].blocks)
        self.token_count, self.wanted_count = sum(len(span.tokens) for span in spans), sum(s.wanted for s in spans)
        # A power of two, so that the shapes seldom change as sequences grow.
        self.width = 1 << (max(span.end - 1 for span in spans) // BLOCK).bit_length()
        self.memo: dict[Any, Any] = {}  # for what the steps of a pass derive from it alike
        sizes = [self.token_count] * 4 + [
            len(spans) + 1,
            self.wanted_count,
            len(self.windows) * len(spans) * self.width,
        ]
        padded = [size + -size % 4 for size in sizes]  # kernels are compiled for addresses that are multiples of 16
        self.data = self._flattened() if data is None else data
        cuts = [cut for size, whole in zip(sizes, padded, strict=True) for cut in (size, whole - size)]
        views = self.data.split_with_sizes(cuts)[::2]
        self.tokens, self.positions, self.sequences, self.long, self.starts, self.wanted = views[:-1]
        self.tables = views[-1].view(len(self.windows), len(spans), self.width)

    def _flattened(self) -> Tensor:
        tokens, positions, sequences, long, starts, wanted, tables = parts = [array.array("i") for _ in range(7)]
        starts.append(0)
        for index, span in enumerate(self.spans):
            tokens.extend(span.tokens)
            positions.extend(range(span.start, span.end))
            sequences.extend([index] * len(span.tokens))
            long.extend([span.long] * len(span.tokens))
            starts.append(len(tokens))
            wanted.extend(range(len(tokens) - span.wanted, len(tokens)))
        for blocks in (span.blocks[window][: self.width] for window in self.windows for span in self.spans):
            tables.extend(blocks)
            tables.frombytes(bytes(4 * (self.width - len(blocks))))
        data = array.array("i")
        for part in parts:
            data += part
            data.extend([0] * (-len(part) % 4))
        return torch.frombuffer(data, dtype=torch.int32)

    def to(self, device: torch.device) -> "Batch":
        return self if device == self.data.device else Batch(self.spans, self.data.to(device))

    def table(self, window: int) -> Tensor:
        return self.tables[self.windows.index(window)]

    def slots(self, window: int) -> Tensor:
        """int64 [tokens]: where the new keys and values go."""
        if ("slots", window) not in self.memo:
            places = self.sequences.long() * self.width + self.positions // BLOCK
            blocks = self.table(window).flatten().index_select(0, places)
            self.memo["slots", window] = blocks.long() * BLOCK + self.positions % BLOCK
        return self.memo["slots", window]
