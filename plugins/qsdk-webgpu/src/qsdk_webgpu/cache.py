"""The keys and values of one attention step, each [slots, key_heads, words]. An int8 head ends with its scale."""

from typing import Any

import torch
from torch import Tensor

from qsdk.backend import BLOCK, Batch, Cache, steps
from qsdk_webgpu.device import THREADS, Buffer, Device, Launch, ceil_div
from qsdk_webgpu.weights import KINDS


def places_of(batch: Batch) -> Tensor:
    return torch.stack((batch.positions, batch.sequences), 1)


class DeviceCache(Cache):
    def __init__(self, device: Device, step: steps.Attention, dtype: torch.dtype, blocks: int) -> None:
        super().__init__(step, dtype, blocks)
        self._device, self._buffers = device, [device.empty(0), device.empty(0)]
        self._head_words = ceil_div(step.head_size * dtype.itemsize, 4) + (dtype == torch.int8)
        self._layout = {"KIND": KINDS[str(dtype).removeprefix("torch.")], "PER_WORD": 4 // dtype.itemsize}
        self._layout |= {"key_heads": step.key_heads, "size": step.head_size, "head_words": self._head_words}

    def grow(self, blocks: int) -> None:
        words = blocks * BLOCK * self.step.key_heads * self._head_words
        self._buffers = [self._device.enlarged(buffer, words) for buffer in self._buffers]

    def storing(self, tokens: int, keys: Buffer, values: Buffer, slots: Buffer) -> list[Launch]:
        return [
            self._device.launch("store", tokens * self.step.key_heads, x=x, slots=slots, cache=cache, **self._layout)
            for x, cache in zip((keys, values), self._buffers, strict=True)
        ]

    def attending(self, tokens: int, gain: float = 0.0, period: int = 1, **arguments: Any) -> Launch:
        """attend.wgsl has the arguments."""
        step, (keys, values) = self.step, self._buffers
        settings = {"heads": step.heads, "scale": float(step.scale), "cap": float(step.softcap), "window": step.window}
        settings |= {
            "gain": float(gain),
            "period": period,
            "BLOCK": BLOCK,
            "COLUMNS": ceil_div(step.head_size, THREADS),
        }
        return self._device.launch(
            "attend", tokens * step.heads, keys=keys, values=values, **self._layout, **settings, **arguments
        )

    # The decoder uses the launches above. These three are for a composed decoder, and for the suite.

    def write(self, keys: Tensor, values: Tensor, batch: Batch) -> None:
        buffers = map(self._device.holding, (keys, values, batch.slots(self.step.window)))
        self._device.submit(self.storing(len(keys), *buffers))

    def attend(self, queries: Tensor, batch: Batch) -> Tensor:
        given = {"queries": queries, "places": places_of(batch), "table": batch.table(self.step.window)}
        given |= {} if self.step.sinks is None else {"sinks": self.step.sinks}
        buffers: dict[str, Any] = {name: self._device.holding(tensor) for name, tensor in given.items()}
        out = self._device.empty(queries.numel())
        launch = self.attending(len(queries), table_width=batch.width, out=out, **buffers)
        return self._device.read([launch], [(out, queries.numel())]).view(queries.shape).to(queries.dtype)

    def read(self, slots: Tensor) -> tuple[Tensor, Tensor]:
        parts = []
        for buffer in self._buffers:
            whole = self._device.read([], [(buffer, buffer.size // 4)])
            words = whole.view(-1, self.step.key_heads, self._head_words)[slots]
            values = words.view(self.dtype)[..., : self.step.head_size]
            parts.append(values * words[..., -1:] if self.dtype == torch.int8 else values)
        return parts[0], parts[1]
