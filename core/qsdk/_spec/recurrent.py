"""The recurrent state of one delta-rule step. `advance` is the spec's operator, composed from plain torch."""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor

from qsdk._spec.decoder import MOST_PENDING, NO_SLOT, Batch, Carry, Span
from qsdk._spec.steps import DeltaRule

_CHUNK = 64  # tokens that go through the rule together
_MOST_GATHERED = 16  # states that are held at once
UNIT_EPSILON = 1e-6  # under the root, where queries and keys are brought to length 1


def slot_shapes(step: DeltaRule) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Of one slot: its matrices, and the inputs of the tokens that the convolution still sees or that are pending."""
    channels, taps = step.convolution.shape
    return (step.heads, step.key_size, step.value_size), (taps - 1 + MOST_PENDING, channels + 2 * step.heads)


class State:
    """Nothing else reads or edits it, so a backend's subclass may keep it in any layout, and anywhere.

    Here `matrices` and `recent` are float32, with the slots first and then `slot_shapes`.
    """

    matrices: Tensor
    recent: Tensor

    def __init__(self, step: DeltaRule, slots: int) -> None:
        """`slots` is the most that it will ever be asked to hold."""
        self.step, self.most_slots, self.slots = step, slots, 0

    def grow(self, slots: int) -> None:
        """Makes room for this many, and keeps the `self.slots` that it has."""
        for name, shape in zip(("matrices", "recent"), slot_shapes(self.step), strict=True):
            larger = torch.zeros(slots, *shape, dtype=torch.float32, device=self.step.device)
            if self.slots:
                larger[: self.slots] = getattr(self, name)
            setattr(self, name, larger)

    def advance(self, mixed: Tensor, strengths: Tensor, time_steps: Tensor, batch: Batch) -> Tensor:
        """The step's first three inputs, each contiguous and [tokens, its width] -> [tokens, heads, value_size]."""
        inputs, results, row, first = torch.cat((mixed, strengths, time_steps), 1).float(), [], 0, 0
        for (tokens, carry), alike in itertools.groupby(batch.spans, _kind):
            end = first + len(list(alike))
            for carries in batch.carries[first:end].long().split(_MOST_GATHERED):
                own = inputs[row : row + len(carries) * tokens].unflatten(0, (len(carries), tokens))
                results.append(self._advance_alike(own, carry, carries[:, 0], carries[:, 1]).flatten(0, 1))
                row += len(carries) * tokens
            first = end
        return torch.cat(results).to(mixed.dtype)

    def _advance_alike(self, inputs: Tensor, carry: Carry, sources: Tensor, targets: Tensor) -> Tensor:
        """`inputs` is [sequences, tokens, width]. They have `carry` in common, but for its slots."""
        before = self.step.convolution.shape[1] - 1
        matrices = self.matrices.index_select(0, sources.clamp(min=0))
        recent = self.recent.index_select(0, sources.clamp(min=0))[:, : before + carry.replayed]
        if carry.source == NO_SLOT:
            matrices, recent = torch.zeros_like(matrices), torch.zeros_like(recent)
        inputs = torch.cat((recent, inputs), 1)
        operands, total = _operands(self.step, inputs), inputs.shape[1] - before
        settled, snapshots = total - carry.pending, {carry.replayed + at + 1: slot for at, slot in carry.snapshots}

        results, start = [], 0
        for end in sorted({*range(_CHUNK, total, _CHUNK), *snapshots, settled, total}):
            if end > start:
                result, matrices = _chunk(matrices, *(operand[:, :, start:end] for operand in operands))
                results.append(result)
            if end == settled:
                self.matrices.index_copy_(0, targets, matrices)
                self.recent.index_copy_(0, targets, F.pad(inputs[:, end:], (0, 0, 0, MOST_PENDING - carry.pending)))
            if end in snapshots:
                self.matrices[snapshots[end]] = matrices[0]
                self.recent[snapshots[end], :before] = inputs[0, end : end + before]
            start = end
        return torch.cat(results, 2)[:, :, carry.replayed :].transpose(1, 2)


def _kind(span: Span) -> tuple[int, Carry]:
    """Spans of one kind go together. One with snapshots is alone, since no other has their slots."""
    assert span.carry
    return len(span.tokens), span.carry._replace(source=min(span.carry.source, 0), target=0)


def _operands(step: DeltaRule, inputs: Tensor) -> tuple[Tensor, ...]:
    """The queries, keys, values, strengths and logs of the decays, each [sequences, heads, tokens, its size]."""
    channels, taps = step.convolution.shape
    tokens, weights = inputs.shape[1] - taps + 1, step.convolution.float()
    mixed = F.silu(torch.stack([inputs[:, t : t + tokens, :channels] * weights[:, t] for t in range(taps)]).sum(0))
    units, values = mixed.tensor_split([2 * step.key_heads * step.key_size], -1)
    units = units.unflatten(-1, (2, step.key_heads, step.key_size))
    units = units * (units.square().sum(-1, keepdim=True) + UNIT_EPSILON).rsqrt()
    queries, keys = units.repeat_interleave(step.heads // step.key_heads, 3).unbind(2)
    strengths, time_steps = inputs[:, taps - 1 :, channels:].chunk(2, -1)
    decays = -step.log_rates.float().exp() * F.softplus(time_steps + step.time_biases.float())
    values, queries = values.unflatten(-1, (step.heads, -1)), queries * step.key_size**-0.5
    operands = queries, keys, values, strengths.sigmoid()[..., None], decays[..., None]
    return tuple(operand.transpose(1, 2) for operand in operands)


def _chunk(
    matrices: Tensor, queries: Tensor, keys: Tensor, values: Tensor, strengths: Tensor, decays: Tensor
) -> tuple[Tensor, Tensor]:
    """The rule for several tokens at once: their results, and the matrices after them.

    Each token's correction depends on those before it, so together they solve a triangular system.
    """
    tokens, since_start = keys.shape[2], decays.cumsum(2).exp()
    corrections = strengths * (values - since_start * (keys @ matrices))
    if tokens == 1:
        matrices = since_start * matrices + keys.mT * corrections
        return queries @ matrices, matrices
    # [i, j] is the decay from token j to token i. A difference of two running sums would cancel.
    between = decays.expand(-1, -1, -1, tokens).tril(-1).cumsum(2).exp().tril()
    corrections = _inverse_beside_identity(strengths * between * (keys @ keys.mT)) @ corrections
    results = since_start * (queries @ matrices) + (between * (queries @ keys.mT)) @ corrections
    return results, since_start[:, :, -1:] * matrices + (keys.mT * between[:, :, -1:]) @ corrections


def _inverse_beside_identity(lower: Tensor) -> Tensor:
    """Of the identity plus what `lower` has below its diagonal. It joins blocks in pairs, with products alone."""
    places = torch.arange(lower.shape[-1], device=lower.device)
    inverse = (places[:, None] == places).float()
    for level in range((len(places) - 1).bit_length()):
        blocks = places // 2**level
        joining = (blocks[:, None] == blocks + 1) & (blocks % 2 == 0)
        inverse = inverse - inverse @ (lower * joining) @ inverse
    return inverse
