"""Which slots of the recurrent state hold what. The backend has the memory; here a slot is only a number.

A sequence has one slot of its own. A state cannot be cut back to a prefix, as keys can, so others can only start
where it left a *snapshot*. Each costs as much as a thousand tokens' keys or more, so they are few.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from qsdk._engine.pool import Pool
from qsdk._spec.decoder import BLOCK, NO_SLOT, Carry

KeyAt = Callable[[int], bytes]  # the hash of a sequence's tokens up to a position, which is the end of a block
_STRIDE = 4 * BLOCK  # tokens between the snapshots that follow a sequence as it grows


@dataclass
class Recurrence:
    """One sequence's share of the slots."""

    source: int = NO_SLOT  # the slot that its next pass starts from: a snapshot at first, and then its own
    position: int = 0  # how many tokens that has settled
    marks: frozenset[int] | None = None  # positions that get a snapshot which stays. With None it leaves none.
    own: int = NO_SLOT
    settling: int = 0  # its position after the pass that is planned
    taking: dict[int, int] = field(default_factory=dict)  # that pass's snapshots: a slot for each position
    latest: bytes = b""  # the hash of its last snapshot at no mark, which the next one replaces


def marks_for(prompt_length: int, shared: int) -> frozenset[int]:
    """Where another prompt is likely to part from this one: the nearer to its end, the likelier.

    It has `shared` tokens in common with an earlier prompt, so a third may part there too.
    """
    last = (prompt_length - 1) // BLOCK * BLOCK
    return frozenset({shared, last, *(last - BLOCK * 4**power for power in range(last.bit_length() // 2))})


class StateSlots:
    def __init__(self, size: int, count: int, most_idle: float) -> None:
        """`size` is the bytes of one, in all the steps together."""
        self.pool, self._most_idle = Pool(size, count), most_idle
        self.unwritten: set[int] = set()  # snapshots that the planned pass will take. No other span may read them.

    @property
    def has_room(self) -> bool:
        return bool(self.pool.free or self.pool.idle) or len(self.pool.users) < self.pool.assured

    def give_own(self, recurrence: Recurrence) -> bool:
        if recurrence.own == NO_SLOT and self.has_room:
            recurrence.own = self._take()
        return recurrence.own != NO_SLOT

    def carry(self, recurrence: Recurrence, key_at: KeyAt, start: int, end: int, known: int) -> Carry:
        """For a span. Any of its tokens from `known` on are guesses."""
        recurrence.settling, ends = min(end, known), range(start // BLOCK * BLOCK + BLOCK, end + 1, BLOCK)
        for position in reversed(ends) if recurrence.marks is not None else ():
            wanted = position == end // _STRIDE * _STRIDE or position in (recurrence.marks or ())
            found = position in recurrence.taking or (position <= known and key_at(position) in self.pool.by_hash)
            if wanted and not found and self.has_room:
                recurrence.taking[position] = slot = self._take()
                self.unwritten.add(slot)
                if position <= known:
                    self.pool.publish(slot, key_at(position))
        snapshots = tuple((position - 1 - start, slot) for position, slot in sorted(recurrence.taking.items()))
        return Carry(
            recurrence.source, recurrence.own, start - recurrence.position, end - recurrence.settling, snapshots
        )

    def advance(self, recurrence: Recurrence, key_at: KeyAt, end: int) -> None:
        """After that span's pass. Its tokens up to `end` were right."""
        self._leave_source(recurrence)
        recurrence.position = recurrence.settling
        for position in sorted(position for position in recurrence.taking if position <= end):
            self.pool.publish(slot := recurrence.taking.pop(position), key := key_at(position))
            self.pool.forget(self.pool.by_hash.get(recurrence.latest, NO_SLOT))
            recurrence.latest = b"" if position in (recurrence.marks or ()) else key
            self.unwritten.remove(slot)
            self.pool.release(slot)
        self._drop_snapshots(recurrence)

    def close(self, recurrence: Recurrence) -> None:
        self._leave_source(recurrence)
        self._drop_snapshots(recurrence)
        if recurrence.own != NO_SLOT:
            self.pool.release(recurrence.own)

    def _leave_source(self, recurrence: Recurrence) -> None:
        if recurrence.source not in (NO_SLOT, recurrence.own):
            self.pool.release(recurrence.source)
        recurrence.source = recurrence.own

    def _drop_snapshots(self, recurrence: Recurrence) -> None:
        while recurrence.taking:
            _, slot = recurrence.taking.popitem()
            self.unwritten.remove(slot)
            self.pool.forget(slot)
            self.pool.release(slot)

    def _take(self) -> int:
        slot = self.pool.take(len(self.pool.users) < self.pool.assured, self._most_idle)
        assert slot is not None
        return slot
