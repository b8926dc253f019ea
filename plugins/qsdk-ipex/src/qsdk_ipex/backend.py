"""IPEX's weight-only-quantized linear, always in float32.

Its 16-bit modes break the numeric contract: they round the scales as well as the weights, or sum in float16, or round
before adding the bias.
"""

import importlib
from types import ModuleType
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from qsdk.backend import Backend, Call, GroupedFormat, QuantizedWeight, unpack_bits, untile
from qsdk_ipex.layout import FULL_PRECISION, from_vendor, plan, to_vendor

# The one table that IPEX has, built into its kernels.
_NF4 = [
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453,
    -0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0,
    0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
    0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
]  # fmt: skip
_NF4_SCHEMES = ("nf4", "bnb")


class IpexBackend(Backend):
    bits = (4, 8)
    features = ("table", "zeros", "permutation")

    def activate(self) -> None:
        _ipex()

    def describe(self) -> str:
        ipex = _ipex()
        return f"IPEX {ipex.__version__}, {ipex._C._get_current_isa_level()}"

    def supports(self, call: Call) -> Literal[True] | str:
        # A weight that IPEX cannot multiply by is declined whole, since the cpu backend beats any composed product.
        format = call.format
        assert isinstance(format, GroupedFormat)
        size = format.group_size
        if format.table and (format.scheme not in _NF4_SCHEMES or format.bits != 4 or format.zeros):
            return "IPEX has no lookup table but NF4"
        if size != format.shape[1] and (size < 2 or size & (size - 1)):
            return f"IPEX takes groups of a power of two from 2 up, or one a row, not of {size}"
        return "it decodes the spec's layout only" if call.kernel == "dequantize" and format.layout else True

    def prepare(self, weight: QuantizedWeight) -> dict[str, Tensor]:
        return to_vendor(weight)

    def unprepare(self, weight: QuantizedWeight) -> dict[str, Tensor]:
        return from_vendor(weight)

    def dequantize(self, weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
        out = torch.empty(weight.shape, dtype=dtype, device=weight.device)
        for rows, slab in weight.slabs():
            out[rows] = _decode(slab)
        return out

    def matmul(self, x: Tensor, weight: QuantizedWeight, bias: Tensor | None) -> Tensor:
        format = weight.format
        if "table" in format.parts and weight.part("table").tolist() != _NF4:  # the scheme is only a label
            plain = QuantizedWeight(format.as_saved(), from_vendor(weight), weight.dtype) if format.layout else weight
            out = torch.cat([x.float() @ _decode(slab).T for _, slab in plain.slabs()], dim=1)
        else:
            out = _product(x.float(), weight)
        return (out if bias is None else out + bias).to(x.dtype, copy=True)


def _ipex() -> ModuleType:
    return importlib.import_module("intel_extension_for_pytorch")


def _product(x: Tensor, weight: QuantizedWeight) -> Tensor:
    format = weight.format
    assert isinstance(format, GroupedFormat)
    kind, (n, k), group_size = plan(format)
    parts = {name: weight.part(name) for name in format.parts} if format.layout else to_vendor(weight)
    if format.permuted:
        x = x.index_select(1, parts["permutation"])
    if k > x.shape[1]:
        x = F.pad(x, (0, k - x.shape[1]))
    # It wants a list with one tensor for each dtype, and reads only x's.
    scales, zeros = [parts["scales"]] * 3, [parts["zeros"]] * 4 if "zeros" in parts else None
    out = torch.ops.torch_ipex.woq_linear(
        x, parts["codes"], kind, [n, k], scales, zeros, None, None, group_size, FULL_PRECISION, 0, None
    )
    return out[:, : format.shape[0]]


def _decode(weight: QuantizedWeight) -> Tensor:
    format = weight.format
    assert isinstance(format, GroupedFormat)
    n, k = format.shape

    def by_column(name: str) -> Tensor:
        return untile(weight.part(name), n).repeat_interleave(format.group_size, dim=1)[:, :k]

    codes = unpack_bits(untile(weight.part("codes"), n), format.bits, k)
    levels = weight.part("table")[codes] if format.table else codes.float()
    values = (levels - (by_column("zeros") if format.zeros else format.zero_point)) * by_column("scales")
    return values[:, weight.part("permutation").argsort()] if format.permuted else values
