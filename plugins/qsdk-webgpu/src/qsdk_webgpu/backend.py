"""The methods that qsdk calls. Each product copies its input to the device, and waits for its result."""

import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import psutil
import torch
from torch import Tensor

from qsdk.backend import (
    TILE,
    Backend,
    Cache,
    Call,
    Decoder,
    Limits,
    QuantizedWeight,
    Runner,
    State,
    read_tuned,
    steps,
    tuned_file,
    write_tuned,
)
from qsdk_webgpu.cache import DeviceCache
from qsdk_webgpu.decoder import DeviceDecoder, why_not
from qsdk_webgpu.device import THREADS, Device, Launch
from qsdk_webgpu.state import DeviceState, fits
from qsdk_webgpu.weights import DeviceWeight

SLICES = (1, 2, 4)  # how many threads may share one output's sum


class WebGpuBackend(Backend):
    bits = range(2, 9)
    features = (
        "table", "zeros", "offsets", "permutation", "super_scales", "e8m0", "float_codes", "e4m3_scales", "lattice",
    )  # fmt: skip
    joins_inputs = True

    def __init__(self) -> None:
        self._device = Device()
        self.emulated = self._device.info["adapter_type"] == "CPU"
        self.largest_allocation = self._device.largest // 2  # an int8 cache has its scales in the same buffer
        self._tuned_file = tuned_file("webgpu", self._device.info["device"])
        self._slices = read_tuned(self._tuned_file, _slices_in) or (SLICES[0] if self.emulated else SLICES[-1])

    def describe(self) -> str:
        info = self._device.info
        return f"{info['device']} on {info['backend_type']}" + ", a software driver" * self.emulated

    def supports(self, call: Call) -> Literal[True] | str:
        largest = self._device.largest
        tiled = (part for part in call.format.parts.values() if part.rows)
        size = sum(math.prod(part.shape) * part.dtype.itemsize for part in tiled)
        if size / math.ceil(call.format.shape[0] / TILE) > largest or 4 * max(call.format.shape) > largest:
            return "one tile or one row of it is larger than the device's buffers"
        return True

    def upload(self, weight: QuantizedWeight) -> DeviceWeight:
        return DeviceWeight(self._device, weight)

    def dequantize(self, weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
        return self.embedding(torch.arange(weight.shape[0]), weight, dtype)

    def embedding(self, indices: Tensor, weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
        n, k = weight.shape
        if indices.min() < 0 or indices.max() >= n:
            raise IndexError("an index is outside the weight")
        return self._run(lambda **own: weight.resident.by_columns("rows", scale=1.0, **own), k, dtype, indices=indices)

    def matmul(self, x: Tensor, weight: QuantizedWeight, bias: Tensor | None) -> Tensor:
        return self._run(self._product(weight, bias), weight.shape[0], x.dtype, x=x)

    def matmul_backward(self, grad: Tensor, weight: QuantizedWeight) -> Tensor:
        return self._run(
            lambda **own: weight.resident.by_columns("backward", **own), weight.shape[1], grad.dtype, grad=grad
        )

    def matmul_experts(self, x: Tensor, weight: QuantizedWeight, experts: Tensor, bias: Tensor | None) -> Tensor:
        count, n, k = weight.shape
        if experts.min() < 0 or experts.max() >= count:
            raise IndexError("an expert is outside the stack")
        rows = x.view(len(x), -1, k).expand(*experts.shape, k).flatten(0, 1)
        return self._run(self._product(weight, bias), n, x.dtype, x=rows, chosen=experts.flatten()).view(
            *experts.shape, n
        )

    def _product(self, weight: QuantizedWeight, bias: Tensor | None) -> Callable[..., list[Launch]]:
        buffer = None if bias is None else self._device.holding(bias)
        return lambda **own: weight.resident.product(slices=self._slices, bias=buffer, **own)

    def _run(self, launches: Callable[..., list[Launch]], width: int, dtype: torch.dtype, **inputs: Tensor) -> Tensor:
        """Each input has a row for each row of the result. It takes as many at a time as fit in a buffer."""
        most, results = self._device.largest // (4 * max(width, *(own[0].numel() for own in inputs.values()))), []
        for pieces in zip(*(own.split(most) for own in inputs.values()), strict=True):
            rows, buffers = len(pieces[0]), dict(zip(inputs, map(self._device.holding, pieces), strict=True))
            out = self._device.empty(rows * width)
            results.append(self._device.read(launches(rows=rows, out=out, **buffers), [(out, rows * width)]).to(dtype))
        return torch.cat(results).view(-1, width)

    def new_cache(self, step: steps.Attention, dtype: torch.dtype, blocks: int) -> Cache:
        return DeviceCache(self._device, step, dtype, blocks)

    def new_state(self, step: steps.DeltaRule, slots: int) -> State | str:
        return (
            DeviceState(self._device, step, slots) if fits(self._device, step, slots) else "it needs too large a buffer"
        )

    def bind_decoder(self, decoder: Decoder, cache_dtype: torch.dtype, limits: Limits) -> Runner | str:
        reason = why_not(decoder, limits, self._device)
        return reason or DeviceDecoder(self._device, decoder, cache_dtype, limits, self._slices)

    def synchronize(self) -> None:
        self._device.wait()

    def free_memory(self) -> int:
        if self._device.info["adapter_type"] != "DiscreteGPU":  # it shares the host's
            return psutil.virtual_memory().available
        return 10**6 * int(os.environ.get("QSDK_WEBGPU_FREE_MB") or 2000)  # WebGPU has no way to ask

    def bandwidth(self) -> float:
        words, reads = min(self._device.largest, 2**28) // 4, 64
        buffers = {"x": self._device.empty(words), "out": self._device.empty(words // reads)}
        launch = self._device.launch("stream", words // (4 * reads * THREADS), READS=reads, **buffers)
        return 4 * words / self._seconds([launch])

    def tune(self, weights: Sequence[QuantizedWeight], dtype: torch.dtype) -> Iterator[str]:
        residents, times = [self.upload(weight) for weight in weights], dict[int, float]()
        for slices in SLICES:
            each = (
                own.product(1, slices, x=self._device.empty(own.k), out=self._device.empty(own.n)) for own in residents
            )
            times[slices] = self._seconds([launch for launches in each for launch in launches])
            yield f"{slices} to an output: {1e6 * times[slices]:.0f} microseconds"
        self._slices = min(times, key=times.__getitem__)
        write_tuned(self._tuned_file, {"slices": self._slices})
        yield f"stored {self._slices} in {self._tuned_file}"

    def _seconds(self, launches: list[Launch], repeats: int = 4) -> float:
        """The best of a few tries, of which the first compiles."""
        times = []
        for _ in range(4):
            started = time.perf_counter()
            self._device.submit(launches * repeats)
            self._device.wait()
            times.append((time.perf_counter() - started) / repeats)
        return min(times)


def _slices_in(settings: Any) -> int:
    if settings["slices"] not in SLICES:
        raise ValueError(f"slices is not one of {SLICES}")
    return int(settings["slices"])
