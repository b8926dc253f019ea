"""The keys and values of one attention step. These methods are the spec's operators, composed from plain torch."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qsdk._spec.decoder import BLOCK, Batch
from qsdk._spec.steps import Attention

_MOST_GATHERED, _MOST_SCORES = 2**14, 2**24  # keys and scores that are held at once, unless one query has more


class Cache:
    """Nothing else reads or edits it, so a backend's subclass may keep it in any layout, and anywhere.

    Here `keys` and `values` are [slots, key_heads, head_size]. With int8, `scales` is float32 [slots, key_heads, 2].
    """

    keys: Tensor
    values: Tensor
    scales: Tensor | None = None

    def __init__(self, step: Attention, dtype: torch.dtype, blocks: int) -> None:
        """`blocks` is the most that it will ever be asked to hold."""
        self.step, self.dtype, self.most_blocks, self.blocks = step, dtype, blocks, 0

    def grow(self, blocks: int) -> None:
        """Makes room for this many, and keeps the `self.blocks` that it has."""
        shape, device = (blocks * BLOCK, self.step.key_heads), self.step.device
        parts = {"keys": (self.step.head_size, self.dtype), "values": (self.step.head_size, self.dtype)}
        for name, (last, dtype) in (
            parts | ({"scales": (2, torch.float32)} if self.dtype == torch.int8 else {})
        ).items():
            larger = torch.zeros(*shape, last, dtype=dtype, device=device)
            if self.blocks:
                larger[: self.blocks * BLOCK] = getattr(self, name)
            setattr(self, name, larger)

    def write(self, keys: Tensor, values: Tensor, batch: Batch) -> None:
        """Each is [tokens, key_heads, head_size]."""
        slots = batch.slots(self.step.window)
        if self.scales is not None:
            both = torch.stack((keys, values), 2).float()
            scales = both.abs().amax(-1) / 127
            keys, values = (both / scales[..., None]).nan_to_num(0, 0, 0).round().unbind(2)
            self.scales.index_copy_(0, slots, scales)
        self.keys.index_copy_(0, slots, keys.to(self.dtype))
        self.values.index_copy_(0, slots, values.to(self.dtype))

    def read(self, slots: Tensor) -> tuple[Tensor, Tensor]:
        """int64 [count] -> the keys and the values that those slots stand for. From int8 they are float32."""
        keys, values = self.keys.index_select(0, slots), self.values.index_select(0, slots)
        if self.scales is None:
            return keys, values
        scales = self.scales.index_select(0, slots)
        return keys * scales[..., :1], values * scales[..., 1:]

    def attend(self, queries: Tensor, batch: Batch) -> Tensor:
        """[tokens, heads, head_size] -> the same. The batch's own keys have been written."""
        step, key = self.step, ("pieces", self.step.window, self.step.heads)
        if key not in batch.memo:
            batch.memo[key] = [_piece(batch, step.window, *sizes) for sizes in _cut(batch, step)]
        parts = [self._attend_to(piece, queries[piece.rows]) for piece in batch.memo[key]]
        return torch.cat(parts) if parts[1:] else parts[0]

    def _attend_to(self, piece: "_Piece", queries: Tensor) -> Tensor:
        # The heads that share a key head are as more queries of it. So no key is repeated, and no kernel must group.
        step, (count, tokens, reach) = self.step, piece.seen.shape
        grouped = queries.view(count, tokens, step.key_heads, -1, step.head_size).transpose(1, 2)
        sharing, queries = grouped.shape[3], grouped.flatten(2, 3)
        keys, values = (part.unflatten(0, (count, reach)).transpose(1, 2) for part in self.read(piece.slots))
        seen = piece.seen[:, None] if tokens == 1 else piece.seen.repeat_interleave(sharing, 1)[:, None]
        if step.softcap or step.sinks is not None:
            scores = queries.float() @ keys.float().mT * step.scale
            scores = step.softcap * (scores / step.softcap).tanh() if step.softcap else scores
            scores = scores.masked_fill(~seen, -math.inf)
            if step.sinks is not None:
                sinks = step.sinks.float().view(step.key_heads, sharing).repeat(1, tokens)
                scores = torch.cat((scores, sinks.expand(count, -1, -1)[..., None]), -1)
            mixed = (scores.softmax(-1)[..., :reach] @ values.float()).to(queries.dtype)
        else:
            keys, values = keys.to(queries.dtype), values.to(queries.dtype)
            mixed = F.scaled_dot_product_attention(queries, keys, values, seen, scale=step.scale)
        return mixed.unflatten(2, (tokens, sharing)).transpose(1, 2).reshape(-1, step.heads, step.head_size)


class _Piece(NamedTuple):
    """Some sequences that each have as many of the batch's rows."""

    rows: slice
    slots: Tensor  # [sequences * reach]
    seen: Tensor  # bool [sequences, tokens, reach]


def _cut(batch: Batch, step: Attention) -> Iterator[tuple[int, int, int, int, int]]:
    """Each piece's first row, first sequence, sequences, tokens and reach. Single tokens go together."""
    row, index, spans, window = 0, 0, batch.spans, step.window or math.inf
    while index < len(spans):
        span, count = spans[index], 1
        reach = int(min(span.end, window))
        if len(span.tokens) == 1:
            for other in spans[index + 1 :]:
                wider = int(max(reach, min(other.end, window)))
                if len(other.tokens) > 1 or (count + 1) * wider > _MOST_GATHERED:
                    break
                count, reach = count + 1, wider
            yield row, index, count, 1, reach
        else:
            size = max(1, min(512, _MOST_SCORES // (step.heads * reach)))
            for first in range(0, len(span.tokens), size):
                tokens = min(size, len(span.tokens) - first)
                yield row + first, index, 1, tokens, int(min(span.start + first + tokens, window + tokens - 1))
        row, index = row + count * len(span.tokens), index + count


def _piece(batch: Batch, window: int, row: int, sequence: int, count: int, tokens: int, reach: int) -> _Piece:
    rows = slice(row, row + count * tokens)
    positions = batch.positions[rows].long().view(count, tokens)
    places = torch.arange(reach, device=positions.device).expand(count, -1)
    if window:
        places = places + (positions[:, :1] + 1 - window).clamp(min=0)
    held = torch.minimum(places, positions[:, -1:])  # what lies past a sequence's end may be anything, even NaN
    blocks = batch.table(window)[sequence : sequence + count].gather(1, held // BLOCK)
    behind = positions[:, :, None] - places[:, None]
    seen = (behind >= 0) & (behind < window) if window else behind >= 0
    return _Piece(rows, (blocks.long() * BLOCK + held % BLOCK).flatten(), seen)
