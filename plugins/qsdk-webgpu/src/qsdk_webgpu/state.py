"""The recurrent state of one delta-rule step, in the layout of qsdk's own."""

import torch
from torch import Tensor

from qsdk.backend import MOST_PENDING, Batch, State, steps
from qsdk_webgpu.device import THREADS, Buffer, Device, Launch, ceil_div


def spans_of(batch: Batch) -> Tensor:
    """As history.wgsl has them."""
    return torch.cat((batch.starts[:-1, None], batch.starts.diff()[:, None], batch.carries), 1)


def fits(device: Device, step: steps.DeltaRule, slots: int) -> bool:
    return 4 * slots * max(_slot_words(step)) <= device.largest


def _slot_words(step: steps.DeltaRule) -> tuple[int, int]:
    """Of its matrices, and of the rows that it keeps."""
    channels, taps = step.convolution.shape
    return step.heads * step.key_size * step.value_size, (taps - 1 + MOST_PENDING) * (channels + 2 * step.heads)


class DeviceState(State):
    def __init__(self, device: Device, step: steps.DeltaRule, slots: int) -> None:
        super().__init__(step, slots)
        self._device, self._buffers = device, [device.empty(0), device.empty(0)]
        parameters = (step.convolution.flatten(), step.log_rates, step.time_biases)
        self._parameters = device.holding(torch.cat([part.float() for part in parameters]))

    def grow(self, slots: int) -> None:
        sizes = zip(self._buffers, _slot_words(self.step), strict=True)
        self._buffers = [self._device.enlarged(buffer, slots * words) for buffer, words in sizes]

    def advancing(self, count: int, out: Buffer, **given: Buffer) -> list[Launch]:
        """For so many spans. history.wgsl has what is `given`."""
        step, (matrices, recent), launch = self.step, self._buffers, self._device.launch
        channels, taps = step.convolution.shape
        width = channels + 2 * step.heads
        history = {**given, "recent": recent, "width": width, "TAPS": taps, "KEPT_ROWS": taps - 1 + MOST_PENDING}
        own = {"heads": step.heads, "key_heads": step.key_heads, "value_size": step.value_size}
        own |= {"KEY_SIZE": step.key_size, "parameters": self._parameters, "matrices": matrices, "out": out}
        return [
            launch("history+advance", count * step.heads * ceil_div(step.value_size, THREADS), **history, **own),
            launch("history+remember", count * ceil_div(width, THREADS), **history),
        ]

    def advance(self, mixed: Tensor, strengths: Tensor, time_steps: Tensor, batch: Batch) -> Tensor:
        """The decoder uses the launches above. This is for a composed decoder, and for the suite."""
        given = {"inputs": torch.cat((mixed, strengths, time_steps), 1), "spans": spans_of(batch)}
        buffers = {name: self._device.holding(own) for name, own in (given | {"snapshots": batch.snapshots}).items()}
        shape = torch.Size((len(mixed), self.step.heads, self.step.value_size))
        out = self._device.empty(shape.numel())
        launches = self.advancing(len(batch.spans), out, **buffers)
        return self._device.read(launches, [(out, shape.numel())]).view(shape).to(mixed.dtype)
