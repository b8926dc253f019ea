"""A decoder as data, from token ids to logits, and what one pass through it is given."""

import array
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qsdk._spec.steps import Attention, DeltaRule, Norm, Projection, Rope, Step, parts_of
from qsdk._spec.weight import QuantizedWeight

BLOCK = 16  # tokens in a block of the cache. A token's slot is its block times this, plus its place there.
CACHE_DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.int8)
MOST_PENDING = 15  # tokens of a sequence that a recurrent state keeps aside
NO_SLOT = -1


@dataclass(frozen=True)
class LayerInputs:
    """For each token, `(norm(projection(x)) + embedding_scale * embedding) / sqrt(2)`, cut into inputs for some steps.

    x is the token as the first step gets it. The norm is as wide as one input, and takes each alone.
    """

    embedding: QuantizedWeight | Tensor  # [vocabulary, inputs * size]
    embedding_scale: float
    projection: Projection
    norm: Norm


@dataclass(frozen=True, eq=False)
class Decoder:
    """A language model as data, from token ids to logits."""

    embedding: QuantizedWeight | Tensor  # [vocabulary, width]
    steps: tuple[Step, ...]
    head: Projection | None = None  # with none, a pass gives x itself
    embedding_scale: float = 1.0
    softcap: float = 0.0  # of the logits
    short_length: int = 0  # a sequence with more tokens is long, for its ropes; 0 if none is
    layer_inputs: LayerInputs | None = None

    @property
    def dtype(self) -> torch.dtype:
        return self.embedding.dtype

    @property
    def device(self) -> torch.device:
        """Where a pass ends. A backend is only offered a decoder that is all on one device."""
        return self.steps[-1].device if self.steps else self.embedding.device

    @property
    def width(self) -> int:
        return self.embedding.shape[1]

    @functools.cached_property
    def outputs(self) -> int:
        return self.head.weight.shape[0] if self.head else self.width

    @functools.cached_property
    def attention(self) -> tuple[Attention, ...]:
        """The steps that have a cache of their own."""
        return tuple(step for step in self.steps if isinstance(step, Attention) and step.shares is None)

    @functools.cached_property
    def recurrent(self) -> tuple[DeltaRule, ...]:
        return tuple(step for step in self.steps if isinstance(step, DeltaRule))

    @functools.cached_property
    def remembering_steps(self) -> int:
        """How many steps there are up to the last that keeps anything. Those after it need only the wanted tokens."""
        keeping = set(map(id, (*self.attention, *self.recurrent)))
        return max((index + 1 for index, step in enumerate(self.steps) if id(step) in keeping), default=0)

    @functools.cached_property
    def windows(self) -> tuple[int, ...]:
        """Steps with the same window share a block table."""
        return tuple(sorted({step.window for step in self.attention}))

    @functools.cached_property
    def ropes(self) -> tuple[Rope, ...]:
        return tuple(dict.fromkeys(step.rope for step in self.steps if isinstance(step, Attention)))

    def projections(self) -> list[Projection]:
        return list(parts_of(self, Projection))


@dataclass(frozen=True)
class Limits:
    """No batch goes beyond these."""

    sequences: int
    tokens: int
    length: int  # of a sequence
    blocks: Mapping[int, int]  # for each window
    batch_invariant: bool = False  # the caller wants a token's logits to depend on nothing but its own sequence
    states: int = 0  # slots, in each recurrent step


class Carry(NamedTuple):
    """Where a span finds its recurrent state, and where it leaves it.

    A state cannot go back, so it keeps guessed tokens *pending*: it has their inputs, and is still as it was before
    them. A later span says how many of them it goes on from. No slot that one span writes is named by another.
    """

    source: int  # a slot, or NO_SLOT at the start of a sequence
    target: int  # it may be the source
    replayed: int = 0  # how many of the source's pending tokens come before the span
    pending: int = 0  # how many of the last tokens, of those and its own, the target keeps pending
    snapshots: tuple[tuple[int, int], ...] = ()  # a token's index in the span, and a slot that gets the state after it


class Span(NamedTuple):
    """The new tokens of one sequence."""

    tokens: Sequence[int]
    start: int  # how many come before them
    # For each window, the sequence's blocks, up to that of the last new token. Those that no new token sees are 0.
    blocks: Mapping[int, Sequence[int]]
    wanted: int = 1  # how many of the last tokens get logits
    long: bool = False
    carry: Carry | None = None  # for a decoder with recurrent steps

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


class Shape(NamedTuple):
    """Of a batch's tensors."""

    tokens: int
    wanted: int
    sequences: int
    width: int  # of the tables: a power of two, so that it seldom changes as sequences grow


class Batch:
    """Spans end to end. The tensors are int32 views of `data`, so one copy takes them all to a device.

    tokens, positions, sequences, long: for each token. `sequences` says which span it belongs to.
    starts: each span's first token, and then the number of tokens.
    wanted: the tokens that get logits, in order.
    tables: [windows, spans, width], the blocks, padded with zeros.
    carries: [spans, 4], the numbers of each span's `Carry`. With no recurrent step it is empty, as is the next.
    snapshots: for each token, the slot that gets the state after it, or NO_SLOT.

    With `row_counts`, the tokens, the wanted tokens and the spans are each padded to one of those. A token that is
    padding is token 0, at position 0 of the first span, and has no slot. A span that is padding has no tokens.
    """

    def __init__(self, spans: Sequence[Span], data: Tensor | None = None, row_counts: Sequence[int] = ()) -> None:
        self.spans, self.windows, self._row_counts = spans, sorted(spans[0].blocks), row_counts
        counts = [sum(len(span.tokens) for span in spans), sum(span.wanted for span in spans), len(spans)]
        if row_counts:
            counts = [count and min(rows for rows in row_counts if rows >= count) for count in counts]
        self.token_count, self.wanted_count, sequences = counts
        self.width = 1 << (max(span.end - 1 for span in spans) // BLOCK).bit_length()
        self.shape = Shape(self.token_count, self.wanted_count, sequences, self.width)
        self.memo: dict[Any, Any] = {}  # for what the steps of a pass derive from it alike
        carried = spans[0].carry is not None
        sizes = [self.token_count] * 4 + [sequences + 1, self.wanted_count]
        sizes += [len(self.windows) * sequences * self.width, 4 * sequences * carried, self.token_count * carried]
        padded = [size + -size % 4 for size in sizes]  # kernels are compiled for addresses that are multiples of 16
        self.data = self._flattened(padded) if data is None else data
        cuts = [cut for size, whole in zip(sizes, padded, strict=True) for cut in (size, whole - size)]
        views = self.data.split_with_sizes(cuts)[::2]
        self.tokens, self.positions, self.sequences, self.long, self.starts, self.wanted = views[:6]
        self.tables = views[6].view(len(self.windows), sequences, self.width)
        self.carries, self.snapshots = views[7].view(-1, 4), views[8]

    def _flattened(self, sizes: Sequence[int]) -> Tensor:
        parts = [array.array("i") for _ in range(9)]
        tokens, positions, sequences, long, starts, wanted, tables, carries, snapshots = parts
        starts.append(0)
        for index, span in enumerate(self.spans):
            tokens.extend(span.tokens)
            positions.extend(range(span.start, span.end))
            sequences.extend([index] * len(span.tokens))
            long.extend([span.long] * len(span.tokens))
            starts.append(len(tokens))
            wanted.extend(range(len(tokens) - span.wanted, len(tokens)))
            if span.carry:
                carries.extend(span.carry[:4])
                snapshots.extend([NO_SLOT] * len(span.tokens))
                for token, slot in span.carry.snapshots:
                    snapshots[starts[index] + token] = slot
        for window in self.windows:
            for blocks in (span.blocks[window][: self.width] for span in self.spans):
                tables.extend(blocks)
                tables.frombytes(bytes(4 * (self.width - len(blocks))))
            tables.frombytes(bytes(4 * self.width * (self.shape.sequences - len(self.spans))))
        data, fillers = array.array("i"), (0, 0, 0, 0, len(tokens), 0, 0, NO_SLOT, NO_SLOT)
        for part, size, filler in zip(parts, sizes, fillers, strict=True):
            data += part
            data.extend([filler] * (size - len(part)))
        return torch.frombuffer(data, dtype=torch.int32)

    def to(self, device: torch.device) -> "Batch":
        return self if device == self.data.device else Batch(self.spans, self.data.to(device), self._row_counts)

    def only_wanted(self) -> "Batch":
        """On the same device. It must want some token."""
        spans = [
            Span(span.tokens[-span.wanted :], span.end - span.wanted, span.blocks, span.wanted, span.long)
            for span in self.spans
            if span.wanted
        ]
        return Batch(spans).to(self.data.device)

    def table(self, window: int) -> Tensor:
        return self.tables[self.windows.index(window)]

    def slots(self, window: int) -> Tensor:
        """int64 [tokens]: where the new keys and values go. For padding it is NO_SLOT."""
        if ("slots", window) not in self.memo:
            places = self.sequences.long() * self.width + self.positions // BLOCK
            blocks = self.table(window).flatten().index_select(0, places)
            self.memo["slots", window] = blocks.long() * BLOCK + self.positions % BLOCK
            if self._row_counts:
                self.memo["slots", window][sum(len(span.tokens) for span in self.spans) :] = NO_SLOT
        return self.memo["slots", window]
