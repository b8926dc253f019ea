"""Kernels for the simulated device, shaped like a vendor's: a few formats, and a layout of its own."""

import torch
from torch import Tensor

from qsdk.backend import Backend, GroupedFormat, QuantizedWeight, tile, unpack_bits, untile
from qsdk.testing import simulate_device

NAME = "sim"
_TILED = ("codes", "scales", "zeros")


class SimBackend(Backend):
    bits = (4, 8)
    features = ("table", "zeros")
    emulated = True

    def activate(self) -> None:
        simulate_device(NAME)

    def describe(self) -> str:
        return "a simulated device"

    def prepare(self, weight: QuantizedWeight) -> dict[str, Tensor]:
        """Row-major: one row of each tensor for each output."""
        n = weight.format.shape[0]
        return {name: untile(weight.part(name), n) if name in _TILED else weight.part(name) for name in weight.tensors}

    def unprepare(self, weight: QuantizedWeight) -> dict[str, Tensor]:
        return {name: tile(weight.part(name)) if name in _TILED else weight.part(name) for name in weight.tensors}

    def dequantize(self, weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
        return self._values(weight).to(weight.device, dtype)

    def matmul(self, x: Tensor, weight: QuantizedWeight, bias: Tensor | None) -> Tensor:
        out = _read(x).float() @ self._values(weight).T
        return (out if bias is None else out + _read(bias)).to(x.device, x.dtype)

    def _values(self, weight: QuantizedWeight) -> Tensor:
        format = weight.format
        assert isinstance(format, GroupedFormat)
        parts = {name: _read(weight.part(name)) for name in weight.tensors}
        if not format.layout:
            parts.update({name: untile(parts[name], format.shape[0]) for name in _TILED if name in parts})
        group = torch.arange(format.shape[1], device="cpu") // format.group_size
        codes = unpack_bits(parts["codes"], format.bits, format.shape[1])
        levels = parts["table"][codes] if format.table else codes.float()
        return (levels - (parts["zeros"][:, group] if format.zeros else format.zero_point)) * parts["scales"][:, group]


def _read(tensor: Tensor) -> Tensor:
    """A real kernel would fault on memory that is not its device's."""
    if tensor.device.type != NAME:
        raise RuntimeError(f"illegal memory access: a {NAME} kernel was handed a tensor on {tensor.device}")
    return tensor.cpu()
