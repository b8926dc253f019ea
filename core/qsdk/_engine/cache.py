"""Which blocks of the cache hold what. The backend has the memory; here a block is only a number."""

import array
import functools
import hashlib
import math
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch

from qsdk._dispatch.interface import implements
from qsdk._dispatch.residence import keeper
from qsdk._engine.pool import Pool
from qsdk._engine.states import Recurrence, StateSlots, marks_for
from qsdk._memory import free_memory
from qsdk._spec.decoder import BLOCK, Carry, Decoder
from qsdk._spec.packing import ceil_div
from qsdk._spec.recurrent import slot_shapes


def block_bytes(decoder: Decoder, dtype: torch.dtype) -> dict[int, int]:
    """For each window, what one block takes in all the steps that have it."""
    sizes = dict.fromkeys(decoder.windows, 0)
    for step in decoder.attention:
        sizes[step.window] += 2 * BLOCK * step.key_heads * (step.head_size * dtype.itemsize + 4 * (dtype == torch.int8))
    return sizes


def free_for_cache(decoder: Decoder) -> int:
    """In the memory where its cache will be."""
    entry = keeper(decoder.device)
    has_cache = entry and any(implements(entry.backend, method) for method in ("new_cache", "bind_decoder"))
    if entry and has_cache and implements(entry.backend, "free_memory"):
        return entry.backend.free_memory()
    return free_memory(decoder.device)


def largest_cache(decoder: Decoder, dtype: torch.dtype) -> int:
    """The most bytes with which no step's keys can pass the largest allocation of the device."""
    sizes, largest = block_bytes(decoder, dtype), _largest_allocation()
    keys = ((step, BLOCK * step.key_heads * step.head_size * dtype.itemsize) for step in decoder.attention)
    return min((largest // size * sizes[step.window] for step, size in keys), default=largest)


def most_slots(decoder: Decoder) -> int:
    """Likewise, of a recurrent state."""
    sizes = (4 * math.prod(shape) for step in decoder.recurrent for shape in slot_shapes(step))
    return max(1, _largest_allocation() // max(sizes, default=1))


def _largest_allocation() -> int:
    entry = keeper()
    return (entry.backend.largest_allocation if entry else None) or sys.maxsize


def slot_bytes(decoder: Decoder) -> int:
    """What one sequence's recurrent state takes in all the steps."""
    return sum(4 * math.prod(shape) for step in decoder.recurrent for shape in slot_shapes(step))


def blocks_for(window: int, length: int, chunk: int) -> int:
    """The most that one sequence holds at a time, if it is read `chunk` tokens at a time."""
    return min(ceil_div(length, BLOCK), ceil_div(window + chunk, BLOCK) + 1 if window else length)


def first_seen(window: int, position: int) -> int:
    """The first block that a token at this position sees."""
    return max(0, position + 1 - window) // BLOCK if window else 0


@dataclass
class Holding:
    """One sequence's share of the cache."""

    blocks: dict[int, list[int]]  # for each window
    kept_from: dict[int, int]  # for each window: the blocks before this one were given back
    long: bool = False  # a long rope gives the same tokens other keys
    salt: str = ""  # only sequences with the same one share blocks
    computed: int = 0  # tokens
    hashes: list[bytes] = field(default_factory=list)  # of its whole blocks, each with all before it
    recurrence: Recurrence = field(default_factory=Recurrence)
    early: bool = False  # after the pass that is planned, it would find a longer prefix


class BlockCache:
    def __init__(
        self,
        sizes: Mapping[int, int],
        assured: Mapping[int, int],
        budget: int,
        idle_tokens: float = math.inf,
        states: StateSlots | None = None,
    ) -> None:
        """`sizes` and `assured` are by window. The pools share what `budget` has beyond their assured blocks.

        Blocks that nobody holds are kept for their prefixes. Beyond `idle_tokens` of those, they are used again
        before any new memory is. A recurrent decoder also has `states`, which are outside the budget.
        """
        self._pools = {window: Pool(size, assured[window]) for window, size in sizes.items()}
        self._states, self._all_pools = states, [*self._pools.values(), *([states.pool] if states else [])]
        self._spare = budget - sum(pool.size * pool.assured for pool in self._pools.values())
        self._idle_blocks = idle_tokens / BLOCK
        self.most_blocks = {window: pool.assured + self._spare // pool.size for window, pool in self._pools.items()}

    @property
    def bytes_taken(self) -> int:
        return sum(pool.size * len(pool.users) for pool in self._all_pools)

    @property
    def bytes_in_use(self) -> int:
        return sum(pool.size * (len(pool.users) - len(pool.free) - len(pool.idle)) for pool in self._all_pools)

    def open(self, tokens: Sequence[int], long: bool, reusable: int, salt: str = "", prompt_length: int = 0) -> Holding:
        """It starts with the longest prefix that the cache has, of up to `reusable` tokens.

        It leaves snapshots of a recurrent state only if it is told its `prompt_length`.
        """
        holding = Holding({window: [] for window in self._pools}, dict.fromkeys(self._pools, 0), long, salt)
        counts, runs = [0], dict.fromkeys(self._pools, 0)  # how many blocks in a row, up to here, each pool has
        for index in range(reusable // BLOCK):
            key = self._hash(holding, tokens, index)
            runs = {window: (runs[window] + 1) * (key in pool.by_hash) for window, pool in self._pools.items()}
            if all(runs[window] >= index + 1 - first_seen(window, (index + 1) * BLOCK) for window in runs):
                counts.append(index + 1)
            elif runs.get(0) == 0:
                break
        count = self._from_snapshot(self._states, holding, counts, prompt_length) if self._states else counts[-1]
        holding.computed = count * BLOCK
        for window, pool in self._pools.items():
            holding.kept_from[window] = first = first_seen(window, holding.computed)
            holding.blocks[window] = [0] * first + [pool.hold(pool.by_hash[key]) for key in holding.hashes[first:count]]
        return holding

    def _from_snapshot(self, states: StateSlots, holding: Holding, counts: list[int], prompt_length: int) -> int:
        """The most blocks, among `counts`, that have one after them."""
        marks = marks_for(prompt_length, counts[-1] * BLOCK) if prompt_length else None
        holding.recurrence = Recurrence(marks=marks)
        for count in reversed(counts[1:]):
            slot = states.pool.by_hash.get(holding.hashes[count - 1])
            if slot in states.unwritten:
                holding.early = True
            elif slot is not None:
                holding.recurrence = Recurrence(states.pool.hold(slot), count * BLOCK, marks)
                return count
        return 0

    def has_room(self, holding: Holding, length: int, chunk: int) -> bool:
        """For it to reach this length, `chunk` tokens at a time."""
        wanted = 0
        for window, pool in self._pools.items():
            first = holding.kept_from[window]
            needed = blocks_for(window, length - first * BLOCK, chunk) - (len(holding.blocks[window]) - first)
            wanted += (
                max(0, needed - len(pool.free) - len(pool.idle) - max(0, pool.assured - len(pool.users))) * pool.size
            )
        return wanted <= self._spare and (not self._states or self._states.has_room)

    def extend(self, holding: Holding, tokens: Sequence[int], end: int) -> bool:
        """Gives it blocks for the tokens up to `end`, if there is room. Any beyond `tokens` are guesses.

        Those that they fill can be found at once, since a pass writes all of a step's keys before it reads any.
        """
        if self._states and not self._states.give_own(holding.recurrence):
            return False
        count = ceil_div(end, BLOCK)
        for window, pool in self._pools.items():
            blocks = holding.blocks[window]
            while len(blocks) < count:
                if (block := self._take(pool)) is None:
                    return False
                blocks.append(block)
        self._publish(holding, tokens, min(end, len(tokens)))
        return True

    def carry(self, holding: Holding, tokens: Sequence[int], start: int, end: int) -> Carry | None:
        """For the span that it has just been extended to. `advance` or `close` must follow that span's pass."""
        key_at = functools.partial(self._key_at, holding, tokens)
        return self._states.carry(holding.recurrence, key_at, start, end, len(tokens)) if self._states else None

    def advance(self, holding: Holding, tokens: Sequence[int], end: int) -> None:
        """The tokens up to `end` are computed. A window gives back the blocks that it has passed."""
        self._publish(holding, tokens, end)  # those that right guesses have filled
        holding.computed = end
        if self._states:
            self._states.advance(holding.recurrence, functools.partial(self._key_at, holding, tokens), end)
        for window, pool in self._pools.items():
            blocks, first = holding.blocks[window], first_seen(window, end)
            for index in range(holding.kept_from[window], first):
                pool.release(blocks[index])
                blocks[index] = 0
            holding.kept_from[window] = first

    def close(self, holding: Holding, spoiled: bool = False) -> None:
        """The last blocks are given back first, so that a prefix outlasts what follows it."""
        for window, pool in self._pools.items():
            for block in reversed(holding.blocks[window][holding.kept_from[window] :]):
                pool.release(block)
        if self._states:
            self._states.close(holding.recurrence)
        for pool in self._all_pools if spoiled else ():
            for key in holding.hashes:
                pool.forget(pool.by_hash.get(key, -1))

    def forget_prefixes(self) -> None:
        for pool in self._all_pools:
            pool.forget_all()

    def trim(self, holding: Holding, end: int) -> None:
        """Gives back the blocks that only guesses from `end` on had."""
        for window, pool in self._pools.items():
            while len(holding.blocks[window]) > ceil_div(end, BLOCK):
                pool.release(holding.blocks[window].pop())

    def _publish(self, holding: Holding, tokens: Sequence[int], end: int) -> None:
        for index in range(holding.computed // BLOCK, end // BLOCK):
            for window, pool in self._pools.items():
                pool.publish(holding.blocks[window][index], self._hash(holding, tokens, index))

    def _take(self, pool: Pool) -> int | None:
        before = len(pool.users)
        cost = pool.size * (before >= pool.assured)
        block = pool.take(cost <= self._spare, self._idle_blocks)
        self._spare -= cost * (len(pool.users) - before)
        return block

    def _key_at(self, holding: Holding, tokens: Sequence[int], position: int) -> bytes:
        return self._hash(holding, tokens, position // BLOCK - 1)

    def _hash(self, holding: Holding, tokens: Sequence[int], index: int) -> bytes:
        """Of cryptographic strength, since a collision would give one request another's keys."""
        while len(holding.hashes) <= index:
            start = len(holding.hashes) * BLOCK
            before = (
                holding.hashes[-1] if start else hashlib.sha256(ascii((holding.long, holding.salt)).encode()).digest()
            )
            holding.hashes.append(hashlib.sha256(before + array.array("i", tokens[start : start + BLOCK])).digest())
        return holding.hashes[index]
