"""A decoder that is bound to a backend, with its cache."""

from collections.abc import Sequence

from torch import Tensor

from qsdk._errors import OutOfRangeError, public
from qsdk._spec.cache import Cache
from qsdk._spec.decoder import Batch, Decoder


class Runner:
    """A backend's subclass implements `compute`. One thread calls it at a time."""

    batch_invariant = False  # a token's logits have the same bits, whatever the batches were that led to them

    def __init__(self, decoder: Decoder, caches: Sequence[Cache]) -> None:
        """`caches` has one for each attention step."""
        self.decoder, self.caches = decoder, list(caches)
        self._held = dict.fromkeys(decoder.windows, 0)

    @public
    def run(self, batch: Batch) -> Tensor:
        """Writes the batch's keys and values, and gives new float32 logits, [wanted, outputs]."""
        self.reserve(batch)
        return self.compute(batch)

    def reserve(self, batch: Batch) -> None:
        """Grows the caches to hold the batch's blocks. They grow one at a time, so only one is ever held twice."""
        for window, held in self._held.items():
            if (needed := 1 + max(max(span.blocks[window]) for span in batch.spans)) <= held:
                continue
            for cache in (cache for cache in self.caches if cache.step.window == window and cache.blocks < needed):
                if needed > cache.most_blocks:
                    raise OutOfRangeError(f"block {needed - 1} is outside a cache of {cache.most_blocks} blocks")
                cache.grow(blocks := min(cache.most_blocks, needed + max(32, needed // 4)))
                cache.blocks = blocks
            self._held[window] = min(cache.blocks for cache in self.caches if cache.step.window == window)

    def compute(self, batch: Batch) -> Tensor:
        """As `run`, with room in the caches. The batch is on the host."""
        raise NotImplementedError
