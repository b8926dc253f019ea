"""Which blocks of the cache hold what. The backend has the memory; here a block is only a number."""

import array
import hashlib
import math
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch

from qsdk._spec.decoder import BLOCK, Decoder
from qsdk._spec.packing import ceil_div


def block_bytes(decoder: Decoder, dtype: torch.dtype) -> dict[int, int]:
    """For each window, what one block takes in all the steps that have it."""
    sizes = dict.fromkeys(decoder.windows, 0)
    for step in decoder.attention:
        sizes[step.window] += 2 * BLOCK * step.key_heads * (step.head_size * dtype.itemsize + 4 * (dtype == torch.int8))
    return sizes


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


class _Pool:
    """The blocks of one window. One that nobody holds is `idle` if a prefix can still find it, and else `free`."""

    def __init__(self, size: int, assured: int) -> None:
        self.size, self.assured = size, assured  # bytes of a block; how many it may have whatever the others take
        self.users: list[int] = []  # for each block that has memory
        self.free: list[int] = []
        self.idle: OrderedDict[int, None] = OrderedDict()  # the one that was used longest ago first
        self.by_hash: dict[bytes, int] = {}
        self.hashes: dict[int, bytes] = {}

    def hold(self, block: int) -> int:
        self.idle.pop(block, None)
        self.users[block] += 1
        return block

    def release(self, block: int) -> None:
        self.users[block] -= 1
        if not self.users[block] and block in self.hashes:
            self.idle[block] = None
        elif not self.users[block]:
            self.free.append(block)

    def publish(self, block: int, key: bytes) -> None:
        if key not in self.by_hash and block not in self.hashes:
            self.by_hash[key], self.hashes[block] = block, key

    def forget(self, block: int) -> None:
        if block in self.hashes:
            del self.by_hash[self.hashes.pop(block)]
        if block in self.idle:
            del self.idle[block]
            self.free.append(block)


class BlockCache:
    def __init__(
        self, sizes: Mapping[int, int], assured: Mapping[int, int], budget: int, idle_tokens: float = math.inf
    ) -> None:
        """`sizes` and `assured` are by window. The pools share what `budget` has beyond their assured blocks.

        Blocks that nobody holds are kept for their prefixes. Beyond `idle_tokens` of those, they are used again
        before any new memory is.
        """
        self._pools = {window: _Pool(size, assured[window]) for window, size in sizes.items()}
        self._spare = budget - sum(pool.size * pool.assured for pool in self._pools.values())
        self._idle_blocks = idle_tokens / BLOCK
        self.most_blocks = {window: pool.assured + self._spare // pool.size for window, pool in self._pools.items()}

    @property
    def bytes_taken(self) -> int:
        return sum(pool.size * len(pool.users) for pool in self._pools.values())

    @property
    def bytes_in_use(self) -> int:
        return sum(pool.size * (len(pool.users) - len(pool.free) - len(pool.idle)) for pool in self._pools.values())

    def open(self, tokens: Sequence[int], long: bool, reusable: int, salt: str = "") -> Holding:
        """It starts with the longest prefix that the cache has, of up to `reusable` tokens."""
        holding = Holding({window: [] for window in self._pools}, dict.fromkeys(self._pools, 0), long, salt)
        count, runs = 0, dict.fromkeys(self._pools, 0)  # how many blocks in a row, up to here, each pool has
        for index in range(reusable // BLOCK):
            key = self._hash(holding, tokens, index)
            runs = {window: (runs[window] + 1) * (key in pool.by_hash) for window, pool in self._pools.items()}
            if all(runs[window] >= index + 1 - first_seen(window, (index + 1) * BLOCK) for window in runs):
                count = index + 1
            elif runs.get(0) == 0:
                break
        holding.computed = count * BLOCK
        for window, pool in self._pools.items():
            holding.kept_from[window] = first = first_seen(window, holding.computed)
            holding.blocks[window] = [0] * first + [pool.hold(pool.by_hash[key]) for key in holding.hashes[first:count]]
        return holding

    def has_room(self, holding: Holding, length: int, chunk: int) -> bool:
        """For it to reach this length, `chunk` tokens at a time."""
        wanted = 0
        for window, pool in self._pools.items():
            first = holding.kept_from[window]
            needed = blocks_for(window, length - first * BLOCK, chunk) - (len(holding.blocks[window]) - first)
            wanted += (
                max(0, needed - len(pool.free) - len(pool.idle) - max(0, pool.assured - len(pool.users))) * pool.size
            )
        return wanted <= self._spare

    def extend(self, holding: Holding, tokens: Sequence[int], end: int) -> bool:
        """Gives it blocks for the tokens up to `end`, if there is room. Any beyond `tokens` are guesses.

        Those that they fill can be found at once, since a pass writes all of a step's keys before it reads any.
        """
        count = ceil_div(end, BLOCK)
        for window, pool in self._pools.items():
            blocks = holding.blocks[window]
            while len(blocks) < count:
                if (block := self._take(pool)) is None:
                    return False
                blocks.append(pool.hold(block))
        self._publish(holding, tokens, min(end, len(tokens)))
        return True

    def advance(self, holding: Holding, tokens: Sequence[int], end: int) -> None:
        """The tokens up to `end` are computed. A window gives back the blocks that it has passed."""
        self._publish(holding, tokens, end)  # those that right guesses have filled
        holding.computed = end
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
            for key in holding.hashes if spoiled else ():
                pool.forget(pool.by_hash.get(key, -1))

    def forget_prefixes(self) -> None:
        for pool in self._pools.values():
            for block in list(pool.hashes):
                pool.forget(block)

    def trim(self, holding: Holding, end: int) -> None:
        """Gives back the blocks that only guesses from `end` on had."""
        for window, pool in self._pools.items():
            while len(holding.blocks[window]) > ceil_div(end, BLOCK):
                pool.release(holding.blocks[window].pop())

    def _publish(self, holding: Holding, tokens: Sequence[int], end: int) -> None:
        for index in range(holding.computed // BLOCK, end // BLOCK):
            for window, pool in self._pools.items():
                pool.publish(holding.blocks[window][index], self._hash(holding, tokens, index))

    def _take(self, pool: _Pool) -> int | None:
        cost = pool.size * (len(pool.users) >= pool.assured)
        if not pool.free and pool.idle and (cost > self._spare or len(pool.idle) > self._idle_blocks):
            pool.forget(next(iter(pool.idle)))
        if pool.free:
            return pool.free.pop()
        if cost > self._spare:
            return None
        self._spare -= cost
        pool.users.append(0)
        return len(pool.users) - 1

    def _hash(self, holding: Holding, tokens: Sequence[int], index: int) -> bytes:
        """Of cryptographic strength, since a collision would give one request another's keys."""
        while len(holding.hashes) <= index:
            start = len(holding.hashes) * BLOCK
            before = (
                holding.hashes[-1] if start else hashlib.sha256(ascii((holding.long, holding.salt)).encode()).digest()
            )
            holding.hashes.append(hashlib.sha256(before + array.array("i", tokens[start : start + BLOCK])).digest())
        return holding.hashes[index]
