"""Puts a case's sequences in a cache, as unkindly as an engine may.

The blocks start full of NaN, and a sequence seldom fills its last. They are scattered, differently for each window, and
block 0 is nobody's. Words in the case change that:

ordered: they follow each other, from block 0.
far: some have numbers so high that a slot needs more than 16 bits. With farthest, a block does.
prefix: the sequences share their first blocks.
forked: one more sequence shares those that the first fills in the same pass, and comes before it in the batch.
grown: the cache grows once it holds the earlier tokens.
reused: the blocks have just served other tokens. `steps.py` does that.
"""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from qsdk._conformance.draws import Draws
from qsdk._conformance.outcome import Failure
from qsdk._conformance.state import same_bits
from qsdk._spec.decoder import BLOCK, MOST_PENDING, NO_SLOT, Batch, Carry, Span
from qsdk._spec.packing import ceil_div
from qsdk._spec.runner import Runner

_FAR_BLOCKS = {"far": 2**12 + 2, "farthest": 2**16 + 2}
_SPARE = 40  # blocks, and slots of a state: more than a runner takes ahead of need


def shared_tokens(starts: Sequence[int], words: Collection[str]) -> int:
    return min(starts) // BLOCK * BLOCK if "prefix" in words else 0


class Layout:
    """A recurrent state's slots are scattered and spoiled too, three to a sequence."""

    def __init__(
        self, starts: Sequence[int], tokens: int, windows: Sequence[int], words: Collection[str], draws: Draws
    ) -> None:
        """Each sequence has `starts` earlier tokens, and room for `tokens` more."""
        self.starts, self.windows, self._grows = starts, windows, "grown" in words
        edge = (starts[0] // BLOCK + 1) * BLOCK
        self.fork = edge - starts[0] if "forked" in words and edge < starts[0] + tokens else None  # its first new token
        sizes = [ceil_div(start + tokens, BLOCK) for start in (*starts, *starts[: bool(self.fork)])]
        # The suite fills and watches only these. Within this class a block is its place among them.
        far = max((blocks for word, blocks in _FAR_BLOCKS.items() if word in words), default=0)
        self._numbers = [block + far * (block % 2) for block in range(1 + sum(sizes))]
        self._blocks: dict[int, list[list[int]]] = {}
        for window in windows or [0]:
            numbers = 1 + draws.of("blocks", window).order(sum(sizes))
            numbers = torch.arange(sum(sizes)) if "ordered" in words else numbers
            first, *others = self._blocks[window] = [part.tolist() for part in numbers.split(sizes)]
            for sequence, own in enumerate(others, 1):
                shared = (edge if sequence == len(starts) else shared_tokens(starts, words)) // BLOCK
                own[:shared] = first[:shared]
        self.slot_count = 1 + 3 * len(starts)
        self.slots_of = (1 + draws.of("slots").order(self.slot_count - 1)).view(-1, 3).tolist()
        self.most_blocks, self.most_slots = max(self._numbers) + 1 + _SPARE, self.slot_count + _SPARE

    def span(self, sequence: int, tokens: Sequence[int], start: int, wanted: int = 0, long: bool = False) -> Span:
        tables = {}
        for window in self.windows:
            passed = max(0, start + 1 - window) // BLOCK if window else 0
            blocks = self._blocks[window][sequence][passed : ceil_div(start + len(tokens), BLOCK)]
            tables[window] = [0] * passed + [self._numbers[block] for block in blocks]
        return Span(tokens, start, tables, wanted, long)

    def slots(self, window: int, sequence: int, start: int, end: int) -> Tensor:
        """Their places in `contents`."""
        positions = torch.arange(start, end)
        return torch.tensor(self._blocks[window][sequence])[positions // BLOCK] * BLOCK + positions % BLOCK

    def fill(self, runner: Runner, pasts: Sequence[Tensor]) -> None:
        """`pasts` has, for each cache, [2, sequences, tokens, key_heads, head_size], of which each takes its last."""
        device = runner.decoder.device
        everything = Batch([Span([0] * (len(self._numbers) * BLOCK), 0, dict.fromkeys(self.windows, self._numbers))])
        runner.reserve(everything)
        for cache, past in zip(runner.caches, pasts, strict=True):
            contents = past.new_full((2, everything.token_count, *past.shape[3:]), torch.nan)
            for sequence, start in enumerate(self.starts):
                contents[:, self.slots(cache.step.window, sequence, 0, start)] = past[
                    :, sequence, past.shape[2] - start :
                ]
            cache.write(contents[0].to(device), contents[1].to(device), everything.to(device))
            contents.zero_()  # a write that still waits in a queue must not need them
        if self._grows:
            self.grow(runner)

    def grow(self, runner: Runner) -> None:
        carry = Carry(NO_SLOT, self.most_slots - 1)
        runner.reserve(Batch([Span([0], 0, dict.fromkeys(self.windows, (self.most_blocks - 1,)), carry=carry)]))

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
        slots = (torch.tensor(self._numbers)[:, None] * BLOCK + torch.arange(BLOCK)).flatten().to(runner.decoder.device)
        return [torch.stack([part.cpu() for part in cache.read(slots)]) for cache in runner.caches]


def check_only_written(before: Tensor, after: Tensor, slots: Tensor) -> None:
    if not same_bits(before.index_fill(1, slots, 0), after.index_fill(1, slots, 0)):
        raise Failure("it wrote to the cache outside the slots of the new tokens")
