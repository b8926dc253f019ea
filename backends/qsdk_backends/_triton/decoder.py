"""Launches a decoder's kernels, and replays them as a graph where the host would set the pace."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
import triton
from torch import Tensor

from qsdk.backend import Batch, Decoder, Limits
from qsdk_backends._decoder import GATED_COLUMNS, KernelDecoder
from qsdk_backends._triton import step_kernels
from qsdk_backends._triton.cache import OnDevice, TritonCache
from qsdk_backends._triton.launch import Launch
from qsdk_backends._triton.state import TritonState

MAX_WIDTH = 2**14  # one program holds a whole row
MAX_GRAPHED = 128  # sequences. With more, a pass takes longer than its launches do.


class Graphs(Protocol):
    def capture(self, work: Callable[[], object]) -> Callable[[], object]:
        """Does `work` just once, as it may advance a recurrent state. The result makes its launches again."""


class CudaGraphs:
    """They share one pool of memory, since they run one after another and leave nothing in it."""

    def __init__(self) -> None:
        self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    def capture(self, work: Callable[[], object]) -> Callable[[], object]:
        graph, usual = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        self._stream.wait_stream(usual)
        with torch.cuda.stream(self._stream):
            work()  # a library sets itself up for a stream on first use, which a capture does not allow
            self._stream.synchronize()
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                work()
            finally:
                graph.capture_end()
        usual.wait_stream(self._stream)
        return graph.replay


class EmulatedGraphs:
    """`work` still has the host's values from its capture, so one that a launch depends on shows as a wrong result."""

    def capture(self, work: Callable[[], object]) -> Callable[[], object]:
        work()
        return work


class TritonDecoder(KernelDecoder):
    def __init__(
        self,
        decoder: Decoder,
        cache_dtype: torch.dtype,
        limits: Limits,
        on_device: OnDevice,
        new_graphs: Callable[[], Graphs],
        most_graphed: int,
    ) -> None:
        """A batch of up to `most_graphed` sequences, with one token each, is replayed from its second time on."""
        super().__init__(decoder, cache_dtype, limits, launch_step)
        own_caches = all(isinstance(cache, TritonCache | TritonState) for cache in (*self.caches, *self.states))
        self._on_device, self._new_graphs = on_device, new_graphs
        self._most_graphed = min(most_graphed, limits.sequences, MAX_GRAPHED) * own_caches
        self._sizes_of_caches: list[int] | None = None

    def compute(self, batch: Batch) -> Tensor:
        with self._on_device():
            count = len(batch.spans)
            if not count == batch.token_count == batch.wanted_count <= self._most_graphed:
                return super().compute(batch)
            sizes = [cache.blocks for cache in self.caches] + [state.slots for state in self.states]
            if sizes != self._sizes_of_caches:  # they have moved
                self._sizes_of_caches, self._replays, self._graphs = sizes, dict[Any, Any](), self._new_graphs()
                shape = self._most_graphed, self.decoder.outputs
                self._logits = torch.empty(shape, dtype=torch.float32, device=self.decoder.device)
            if (key := (count, batch.width)) not in self._replays:
                self._replays[key] = None
                return super().compute(batch)
            if self._replays[key]:
                data, replay = self._replays[key]
                data.copy_(batch.data)
                replay()
            else:
                self._replays[key] = self._captured(batch)
            return self._logits[:count].clone()

    def _captured(self, batch: Batch) -> tuple[Tensor, Callable[[], object]]:
        data, logits = batch.data.to(self.decoder.device, copy=True), self._logits[: len(batch.spans)]
        return data, self._graphs.capture(lambda: logits.copy_(self.forward(Batch(batch.spans, data))))


def launch_step(
    name: str, grid: tuple[int, int], tensors: Sequence[Tensor | None], sizes: dict[str, int], reals: dict[str, float]
) -> None:
    block = GATED_COLUMNS if name == "gate" else triton.next_power_of_2(sizes.get("size") or sizes["width"])
    arguments = (*tensors, *sizes.values(), *map(float, reals.values()), block)
    warps = 1 if name == "rotate_heads" else min(16, max(4, block // 512))
    Launch(getattr(step_kernels, name), grid, arguments, warps).run()
