"""A decoder that is bound to a backend, with its cache."""

from collections.abc import Sequence

from torch import Tensor

from qsdk._errors import OutOfRangeError, public
from qsdk._spec.cache import Cache
from qsdk._spec.decoder import Batch, Decoder
from qsdk._spec.recurrent import State


class Runner:
    """A backend's subclass implements `compute`. One thread calls it at a time."""

    batch_invariant = False  # a token's logits have the same bits, whatever the batches were that led to them
    row_counts: Sequence[int] = ()  # if set, each batch is padded to these. The largest must hold any that is allowed.

    def __init__(self, decoder: Decoder, caches: Sequence[Cache], states: Sequence[State] = ()) -> None:
        """There is a cache for each of `decoder.attention`, and a state for each of `decoder.recurrent`."""
        self.decoder, self.caches, self.states = decoder, list(caches), list(states)
        self._held = dict.fromkeys(decoder.windows, 0)

    @public
    def run(self, batch: Batch) -> Tensor:
        """Writes the batch's keys and values, and gives new float32 logits, [wanted, outputs]."""
        self.reserve(batch)
        return self.run_reserved(batch)

    def run_reserved(self, batch: Batch) -> Tensor:
        if not self.row_counts:
            return self.compute(batch)
        return self.compute(Batch(batch.spans, row_counts=self.row_counts))[: batch.wanted_count]

    def reserve(self, batch: Batch) -> None:
        """Grows the caches and states to hold the batch. They grow one at a time, so only one is ever held twice."""
        if self.states:
            self._reserve_slots(batch)
        for window, held in self._held.items():
            if (needed := 1 + max(max(span.blocks[window]) for span in batch.spans)) <= held:
                continue
            for cache in (cache for cache in self.caches if cache.step.window == window and cache.blocks < needed):
                if needed > cache.most_blocks:
                    raise OutOfRangeError(f"block {needed - 1} is outside a cache of {cache.most_blocks} blocks")
                cache.grow(blocks := min(cache.most_blocks, needed + max(32, needed // 4)))
                cache.blocks = blocks
            self._held[window] = min(cache.blocks for cache in self.caches if cache.step.window == window)

    def _reserve_slots(self, batch: Batch) -> None:
        carries = [span.carry for span in batch.spans if span.carry]
        named = (slot for carry in carries for slot in (carry.source, carry.target, *dict(carry.snapshots).values()))
        needed = 1 + max(named, default=-1)
        for state in (state for state in self.states if state.slots < needed):
            if needed > state.most_slots:
                raise OutOfRangeError(f"slot {needed - 1} is outside a state of {state.most_slots} slots")
            state.grow(slots := min(state.most_slots, needed + max(2, needed // 4)))
            state.slots = slots

    def compute(self, batch: Batch) -> Tensor:
        """As `run`, with room in the caches. The batch is on the host."""
        raise NotImplementedError
