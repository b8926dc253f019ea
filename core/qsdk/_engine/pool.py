"""Numbered pieces of a backend's memory, which sequences share and prefixes find."""

from collections import OrderedDict


class Pool:
    """The blocks of one window, or the slots of the states.

    One that nobody holds is `idle` if a prefix can still find it, and else `free`.
    """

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

    def take(self, may_grow: bool, most_idle: float) -> int | None:
        """One that is now held. Beyond `most_idle` idle ones, those are used again before any new memory is."""
        if not self.free and self.idle and (not may_grow or len(self.idle) > most_idle):
            self.forget(next(iter(self.idle)))
        if not self.free and may_grow:
            self.free.append(len(self.users))
            self.users.append(0)
        return self.hold(self.free.pop()) if self.free else None

    def forget_all(self) -> None:
        for block in list(self.hashes):
            self.forget(block)
