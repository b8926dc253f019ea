"""Ascend's fused product where it keeps the contract. The core composes the rest from `dequantize`."""

from collections.abc import Mapping
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from qsdk.backend import Backend, Call, Format, GroupedFormat, InputRounding, QuantizedWeight
from qsdk_npu import limits, tables
from qsdk_npu.decode import decode
from qsdk_npu.layout import from_vendor, to_vendor

# `supports` sees no values, so `prepare` leaves one byte under this name for each dtype that the scales fit.
_FITS = {torch.float16: "fits_float16", torch.bfloat16: "fits_bfloat16"}


class NpuBackend(Backend):
    kinds = ("grouped", "codebook")
    bits = range(2, 9)
    features = (
        *("table", "zeros", "offsets", "permutation", "super_scales", "e8m0"),
        *("float_codes", "e4m3_scales", "lattice"),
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
        by_table = tables.suits(format) and limits.has_16_bit_product(self.chip)
        if not by_table and (reason := limits.why_not_weight(format, self.chip)):
            return reason
        if call.kernel == "prepare":
            return True
        if reason := limits.why_not_input(call.dtype, call.rows, self.chip):
            return reason
        assert isinstance(format, GroupedFormat)
        needs = f"Ascend's product needs scales that fit {call.dtype}"
        if format.layout:
            return _FITS[call.dtype] in format.parts or needs
        return limits.always_fits(format, call.dtype) or f"{needs}, which only qsdk.prepare checks"

    def input_rounding(self, call: Call) -> InputRounding | None:
        integers = _integer_format(call.format)
        most, rounding = limits.few_rows(integers, self.chip) if integers else (0, None)
        return rounding if call.rows <= most and call.format.activations != "exact" else None

    def prepare(self, weight: QuantizedWeight) -> dict[str, Tensor]:
        format = weight.format
        assert isinstance(format, GroupedFormat)
        usable = [dtype for dtype in limits.HALVES if not limits.why_not_input(dtype, 1, self.chip)]
        if format.table:
            fused = format.activations == "int8" and not limits.why_not_weight(tables.byte_format(format), self.chip)
            if fused and weight.dtype in usable and (parts := tables.to_bytes(weight, weight.dtype)):
                fitting = [weight.dtype]
            else:
                parts, fitting = tables.to_rows(weight), [dtype for dtype in usable if tables.in_range(weight, dtype)]
        elif fitting := [dtype for dtype in usable if limits.fits(weight.part("scales"), format.bits, dtype)]:
            parts = to_vendor(weight, weight.dtype if weight.dtype in fitting else fitting[0])
        if not fitting:  # it will always be decoded, which the spec's layout is best for
            return dict(weight.tensors)
        assert parts
        return parts | {_FITS[dtype]: torch.ones(1, dtype=torch.uint8, device=weight.device) for dtype in fitting}

    def unprepare(self, weight: QuantizedWeight) -> dict[str, Tensor]:
        format, held = weight.format, _parts(weight)
        assert isinstance(format, GroupedFormat)
        if "codes" in held:
            return dict(weight.tensors)
        if "rows" in held:
            return tables.from_rows(held)
        return tables.from_bytes(format, held) if format.table else from_vendor(format, held)

    def dequantize(self, weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
        slabs = list(weight.slabs(self.slab_elements))
        if len(slabs) == 1:
            return decode(weight).to(dtype)
        out = torch.empty(weight.shape, dtype=dtype, device=weight.device)
        for rows, slab in slabs:
            out[rows] = decode(slab)
        return out

    def matmul(self, x: Tensor, weight: QuantizedWeight, bias: Tensor | None) -> Tensor:
        format, integers = weight.format, _integer_format(weight.format)
        assert isinstance(format, GroupedFormat)
        parts = _parts(weight)
        if not format.layout:  # an offloaded layer is repacked into temporaries, which moves fewer bytes than decoding
            parts = to_vendor(weight, x.dtype) if integers else tables.to_rows(weight)
        if format.permuted:
            x = x.index_select(1, parts["permutation"])
        if not integers:
            return tables.by_rows(x, format, parts, bias, self.slab_elements)
        rows, n = len(x), format.shape[0]
        if format.activations == "exact" and rows <= (most := limits.few_rows(integers, self.chip)[0]):
            x = F.pad(x, (0, 0, 0, most + 1 - rows))  # too many for the kernels that round
        out = _fused(x, integers, parts, bias)
        # A copy even of one row: autograd forbids changing in place a view that was made inside an op.
        return out if out.shape == (rows, n) else out[:rows, :n].clone(memory_format=torch.contiguous_format)


def _parts(weight: QuantizedWeight) -> dict[str, Tensor]:
    return {name: weight.part(name) for name in weight.format.parts}


def _integer_format(format: Format) -> GroupedFormat | None:
    """What the fused product is given, if it is used."""
    assert isinstance(format, GroupedFormat)
    if not format.table:
        return format
    return tables.byte_format(format) if "code_of" in format.parts else None


def _fused(x: Tensor, format: GroupedFormat, parts: Mapping[str, Tensor], bias: Tensor | None) -> Tensor:
    """The result is as wide as the padded pieces."""
    (n, k), (pieces, _, width) = format.shape, parts["scales"].shape
    if bias is not None:
        bias = bias.float() if x.dtype == torch.bfloat16 else bias  # as CANN requires
        bias = (F.pad(bias, (0, pieces * width - n)) if pieces * width > n else bias).view(pieces, width)
    group_size = 0 if format.group_size == k else format.group_size  # one group a row is "per channel"

    def product(piece: int) -> Tensor:
        codes, index = parts[f"codes{piece}"], piece if group_size else (piece, 0)
        return torch.ops.npu.npu_weight_quant_batchmatmul(
            x,
            codes.clone() if codes.storage_offset() else codes,  # if someone has moved it into a larger buffer
            parts["scales"][index].to(x.dtype),
            parts["offsets"][index].to(x.dtype) if "offsets" in parts else None,
            bias=None if bias is None else bias[piece],
            antiquant_group_size=group_size,
        )

    return product(0) if pieces == 1 else torch.cat([product(piece) for piece in range(pieces)], dim=1)
