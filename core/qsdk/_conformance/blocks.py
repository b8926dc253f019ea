"""Puts a case's sequences in a cache, as unkindly as an engine may."""

from collections.abc import Sequence

import torch
from torch import Tensor

from qsdk._conformance.outcome import Failure
from qsdk._conformance.state import same_bits
from qsdk._spec.decoder import BLOCK, MOST_PENDING, NO_SLOT, Batch, Carry, Span
from qsdk._spec.packing import ceil_div
from qsdk._spec.runner import Runner


class Layout:
    """The blocks are scattered, and start full of NaN. Block 0 is nobody's. Slots are likewise, three to a sequence."""

    def __init__(self, starts: Sequence[int], tokens: int, windows: Sequence[int], draws: torch.Generator) -> None:
        """Each sequence has `starts` earlier tokens, and room for `tokens` more."""
        sizes = [ceil_div(start + tokens, BLOCK) for start in starts]
        self.starts, self.windows, self.count = starts, windows, 1 + sum(sizes)
        self._blocks = [part.tolist() for part in (1 + torch.randperm(sum(sizes), generator=draws)).split(sizes)]
        self.slot_count = 1 + 3 * len(starts)
        self.slots_of = (1 + torch.randperm(self.slot_count - 1, generator=draws)).view(-1, 3).tolist()

    def span(self, sequence: int, tokens: Sequence[int], start: int, wanted: int = 0, long: bool = False) -> Span:
        blocks, tables = self._blocks[sequence][: ceil_div(start + len(tokens), BLOCK)], {}
        for window in self.windows:
            passed = max(0, start + 1 - window) // BLOCK if window else 0
            tables[window] = [0] * passed + blocks[passed:]
        return Span(tokens, start, tables, wanted, long)

    def slots(self, sequence: int, start: int, end: int) -> Tensor:
        positions = torch.arange(start, end)
        return torch.tensor(self._blocks[sequence])[positions // BLOCK] * BLOCK + positions % BLOCK

    def fill(self, runner: Runner, pasts: Sequence[Tensor]) -> None:
        """`pasts` has, for each cache, [2, sequences, tokens, key_heads, head_size], of which each takes its last."""
        device = runner.decoder.device
        everything = Batch([Span([0] * (self.count * BLOCK), 0, dict.fromkeys(self.windows, range(self.count)))])
        runner.reserve(everything)
        for cache, past in zip(runner.caches, pasts, strict=True):
            contents = past.new_full((2, self.count * BLOCK, *past.shape[3:]), torch.nan)
            for sequence, start in enumerate(self.starts):
                contents[:, self.slots(sequence, 0, start)] = past[:, sequence, past.shape[2] - start :]
            cache.write(contents[0].to(device), contents[1].to(device), everything.to(device))

    def spoil_states(self, runner: Runner) -> None:
        carries = (Carry(NO_SLOT, slot, pending=MOST_PENDING) for slot in range(self.slot_count))
        blocks = dict.fromkeys(self.windows, (0, 0))
        batch = Batch([Span([0] * (8 + MOST_PENDING), 0, blocks, carry=carry) for carry in carries])
        runner.reserve(batch)
        for state in runner.states:
            like = state.step.convolution
            inputs = (like.new_full((batch.token_count, n), torch.nan) for n in (len(like), *[state.step.heads] * 2))
            state.advance(next(inputs), next(inputs), next(inputs), batch.to(like.device))

    def contents(self, runner: Runner) -> list[Tensor]:
        """For each cache, [2, slots, key_heads, head_size], on the host."""
        slots = torch.arange(self.count * BLOCK).to(runner.decoder.device)
        return [torch.stack([part.cpu() for part in cache.read(slots)]) for cache in runner.caches]


def check_only_written(before: Tensor, after: Tensor, slots: Tensor) -> None:
    if not same_bits(before.index_fill(1, slots, 0), after.index_fill(1, slots, 0)):
        raise Failure("it wrote to the cache outside the slots of the new tokens")
