"""Ascend's fused product where it keeps the contract. The core composes the rest from `dequantize`."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from qsdk.backend import Backend, Call, GroupedFormat, QuantizedWeight
from qsdk_npu import limits
from qsdk_npu.decode import decode
from qsdk_npu.layout import from_vendor, to_vendor

# `supports` sees no values, so `prepare` leaves one byte under this name for each dtype that the scales fit.
_FITS = {torch.float16: "fits_float16", torch.bfloat16: "fits_bfloat16"}


class NpuBackend(Backend):
    kinds = ("grouped", "codebook")
    bits = range(2, 9)
    features = (
        *("table", "zeros", "offsets", "permutation", "super_scales", "e8m0"),
        *("residuals", "outliers", "column_norms"),
    )
    slab_elements = 2**23  # each slab costs a dozen launches, so they are large: 32 MB in float32

    def __init__(self, chip: str) -> None:
        self.chip = chip

    def describe(self) -> str:
        return self.chip

    def supports(self, call: Call) -> Literal[True] | str:
        format = call.format
        if call.kernel == "dequantize":
            return "it decodes the spec's layout only" if format.layout else True
        if reason := limits.why_not_weight(format, self.chip):
            return reason
        if call.kernel == "prepare":
            return True
        if reason := limits.why_not_input(call.dtype, call.rows, self.chip):
            return reason
        assert isinstance(format, GroupedFormat)
        if format.layout:
            return _FITS[call.dtype] in format.parts or f"Ascend's product needs scales that fit {call.dtype} exactly"
        return limits.always_fits(format, call.dtype) or (
            f"Ascend's product needs scales that fit {call.dtype} exactly, which only qsdk.prepare checks"
        )

    def prepare(self, weight: QuantizedWeight) -> dict[str, Tensor]:
        assert isinstance(weight.format, GroupedFormat)
        usable = [dtype for dtype in limits.HALVES if not limits.why_not_input(dtype, 1, self.chip)]
        fitting = [dtype for dtype in usable if limits.fits(weight.part("scales"), weight.format.bits, dtype)]
        if not fitting:  # it will always be decoded, which the spec's layout is best for
            return dict(weight.tensors)
        parts = to_vendor(weight, weight.dtype if weight.dtype in fitting else fitting[0])
        return parts | {_FITS[dtype]: torch.ones(1, dtype=torch.uint8, device=weight.device) for dtype in fitting}

    def unprepare(self, weight: QuantizedWeight) -> dict[str, Tensor]:
        repacked = any(name in weight.tensors for name in _FITS.values())
        return from_vendor(weight) if repacked else dict(weight.tensors)

    def dequantize(self, weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
        slabs = list(weight.slabs(self.slab_elements))
        if len(slabs) == 1:
            return decode(weight).to(dtype)
        out = torch.empty(weight.shape, dtype=dtype, device=weight.device)
        for rows, slab in slabs:
            out[rows] = decode(slab)
        return out

    def matmul(self, x: Tensor, weight: QuantizedWeight, bias: Tensor | None) -> Tensor:
        format = weight.format
        assert isinstance(format, GroupedFormat)
        n, k = format.shape
        # An offloaded layer is repacked into temporaries, which moves far fewer bytes than decoding it.
        parts = {name: weight.part(name) for name in format.parts} if format.layout else to_vendor(weight, x.dtype)
        if format.permuted:
            x = x.index_select(1, parts["permutation"])
        pieces, _, width = parts["scales"].shape
        if bias is not None:
            bias = bias.float() if x.dtype == torch.bfloat16 else bias  # as CANN requires
            bias = (F.pad(bias, (0, pieces * width - n)) if pieces * width > n else bias).view(pieces, width)
        group_size = 0 if format.group_size == k else format.group_size  # one group a row is "per channel"

        def product(piece: int) -> Tensor:
            index = piece if group_size else (piece, 0)
            return torch.ops.npu.npu_weight_quant_batchmatmul(
                x,
                parts["codes"][piece],
                parts["scales"][index].to(x.dtype),
                parts["offsets"][index].to(x.dtype) if "offsets" in parts else None,
                bias=None if bias is None else bias[piece],
                antiquant_group_size=group_size,
            )

        out = product(0) if pieces == 1 else torch.cat([product(piece) for piece in range(pieces)], dim=1)
        # A copy even of one row: autograd forbids changing in place a view that was made inside an op.
        return out[:, :n].clone(memory_format=torch.contiguous_format) if pieces * width > n else out
