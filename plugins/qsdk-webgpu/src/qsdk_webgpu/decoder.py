"""A whole pass as one submission and one read. Its launches are recorded once for each shape of batch."""

import collections
import functools
from typing import Any

import torch
from torch import Tensor

from qsdk.backend import Batch, Decoder, Limits, QuantizedWeight, Runner, steps
from qsdk_webgpu.cache import DeviceCache
from qsdk_webgpu.device import Buffer, Device
from qsdk_webgpu.recording import Pass
from qsdk_webgpu.state import DeviceState, fits
from qsdk_webgpu.weights import DeviceWeight

_KEPT_PASSES = 16


def why_not(decoder: Decoder, limits: Limits, device: Device) -> str | None:
    if not all(fits(device, step, limits.states) for step in decoder.recurrent):
        return "a recurrent state needs too large a buffer"
    if not all(weight.resident for weight in steps.parts_of(decoder, QuantizedWeight)):
        return "a weight is not on the device"
    if decoder.head.norm if decoder.head else decoder.softcap:
        return "its logits have a norm, or a cap with no head"
    top = max((routing.top for routing in steps.parts_of(decoder, steps.Routing)), default=1)
    shapes = (own.weight.shape for own in decoder.projections() if own is not decoder.head)
    widths = [max(shape[-2:]) * (top if len(shape) == 3 else 1) for shape in shapes]
    widths += [step.heads * step.head_size for step in decoder.attention]
    if 4 * limits.tokens * max([decoder.width, *widths]) > device.largest:
        return f"a pass of {limits.tokens} tokens needs too large a buffer"
    return None


class DeviceDecoder(Runner):
    caches: list[Any]
    states: list[Any]

    def __init__(self, device: Device, decoder: Decoder, cache_dtype: torch.dtype, limits: Limits, slices: int) -> None:
        caches = [DeviceCache(device, step, cache_dtype, limits.blocks[step.window]) for step in decoder.attention]
        super().__init__(decoder, caches, [DeviceState(device, step, limits.states) for step in decoder.recurrent])
        counts = (1, 2, 4, 8, 16, *range(32, limits.tokens, 32))
        self.row_counts = [*(count for count in counts if count < limits.tokens), limits.tokens]
        self.device, self.slices = device, slices
        self.scratch = functools.cache(lambda place, width: device.empty(limits.tokens * width))

        tables = [decoder.embedding, *([decoder.layer_inputs.embedding] if decoder.layer_inputs else [])]
        matrices = [own for own in (*tables, *(p.weight for p in decoder.projections())) if isinstance(own, Tensor)]
        self._matrices = {key: DeviceWeight(device, own) for key, own in {_key(m): m for m in matrices}.items()}
        vectors = (own for own in steps.parts_of(decoder, Tensor) if _key(own) not in self._matrices)
        self._vectors = {_key(own): device.holding(own) for own in vectors}
        self._passes, self._sizes = collections.OrderedDict[Any, Pass](), list[int]()

    def matrix(self, weight: QuantizedWeight | Tensor) -> DeviceWeight:
        return self._matrices[_key(weight)] if isinstance(weight, Tensor) else weight.resident

    def vector(self, tensor: Tensor | None) -> Buffer | None:
        return None if tensor is None else self._vectors[_key(tensor)]

    def compute(self, batch: Batch) -> Tensor:
        sizes = [*(cache.blocks for cache in self.caches), *(state.slots for state in self.states)]
        if sizes != self._sizes:  # one that has grown has new buffers
            self._passes.clear()
            self._sizes = sizes
        self._passes[batch.shape] = recorded = self._passes.pop(batch.shape, None) or Pass(self, batch)
        if len(self._passes) > _KEPT_PASSES:
            self._passes.popitem(last=False)
        for buffer, derive in recorded.inputs.values():
            self.device.write(buffer, derive(batch))
        if not batch.wanted_count:  # so the host goes on to the prompt's next chunk meanwhile
            self.device.submit(recorded.launches)
            return torch.empty(0, self.decoder.outputs)
        return self.device.read(recorded.launches, recorded.results).view(batch.wanted_count, -1)


def _key(tensor: Tensor) -> tuple[Any, ...]:
    """A tied head has its embedding's."""
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
