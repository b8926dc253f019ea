"""From a dense matrix to a QuantizedWeight, a slab of rows at a time."""

import dataclasses

import torch
from torch import Tensor, nn

from qsdk._dispatch.registry import native
from qsdk._errors import InvalidTypeError, InvalidValueError, public
from qsdk._ops.rounding import is_searched, round_rows
from qsdk._spec.fitting import Factors, encode, fit, tensor_scale
from qsdk._spec.format import Format, GroupedFormat, check_float, one_expert
from qsdk._spec.ggml import type_of
from qsdk._spec.grids import Floats, Grid, Integers, Table
from qsdk._spec.packing import pack_bits, tile
from qsdk._spec.schemes import scheme_format, scheme_table
from qsdk._spec.stacks import stack
from qsdk._spec.weight import QuantizedWeight, empty_weight, slab_of, slab_rows

_SEARCHED_SLAB = 2**22  # weights, so that many threads have rows


@public
def quantize(
    weight: Tensor, scheme: str = "nf4", *, group_size: int | None = None, symmetric: bool = True
) -> QuantizedWeight:
    """Quantizes an [N, K] matrix, or a stack of experts [E, N, K], on its own device.

    scheme: nf4, iq4_nl, fp4, mxfp4, nvfp4, fp8, int2 to int6, int8, or one of ggml's types, such as q4_k.
    group_size: columns that share a scale; -1 is one group a row, None the scheme's default.
    symmetric: False gives each group of an integer scheme a zero point of its own.
    """
    if not isinstance(weight, Tensor):
        raise InvalidTypeError(f"weight must be a torch.Tensor, not {type(weight).__name__}")
    if weight.dim() not in (2, 3) or weight.numel() == 0:
        raise InvalidValueError(
            f"weight has shape {list(weight.shape)}; it must be a non-empty [N, K] matrix, or [E, N, K]"
        )
    format = scheme_format((weight.shape[-2], weight.shape[-1]), scheme, group_size, symmetric)
    return quantize_as(weight, dataclasses.replace(format, experts=len(weight)) if weight.dim() == 3 else format)


def quantize_as(dense: Tensor, format: Format) -> QuantizedWeight:
    check_float("weight", dense.dtype)
    if not format.experts:
        return _quantize_matrix(dense, format, "")
    experts = (_quantize_matrix(matrix, one_expert(format), f"{i}, ") for i, matrix in enumerate(dense))
    return stack(experts, len(dense))


def zero_weight(format: Format, dtype: torch.dtype | None, device: torch.device | str | None) -> QuantizedWeight:
    weight = empty_weight(format, dtype or torch.get_default_dtype(), device)
    for tensor in weight.tensors.values():
        tensor.zero_()
    if (table := scheme_table(format.scheme)) is not None:
        weight.part("table").copy_(table)
    return weight


def grid_of(weight: QuantizedWeight) -> Grid:
    format = weight.format
    assert isinstance(format, GroupedFormat)
    if format.table:
        return Table(format, weight.part("table"), weight.device)
    return Floats(format) if format.float_codes else Integers(format)


@torch.inference_mode(False)  # or autograd could never save the result for backward
@torch.no_grad()
def _quantize_matrix(dense: Tensor, format: Format, where: str) -> QuantizedWeight:
    assert isinstance(format, GroupedFormat)
    result = empty_weight(format, dense.dtype, dense.device)
    if dense.is_meta:
        return result
    if (table := scheme_table(format.scheme)) is not None:
        result.part("table").copy_(table)
    if type_of(format) and is_searched(format, dense.device):
        for rows in slab_rows(format, _SEARCHED_SLAB):
            fill_slab(result, rows, round_rows(_finite(dense, rows, where), format).parts)
        return result
    grid = grid_of(result)
    wide = tensor_scale(dense, grid)
    plain = all(type(t) in (Tensor, nn.Parameter) and t.is_cpu for t in (dense, result.part("codes")))
    fit_natively = native("fit") if plain and not torch.compiler.is_compiling() else None
    for rows in slab_rows(format):
        places = {name: slab_of(format, name, result.part(name), rows) for name in format.parts}
        if fit_natively and fit_natively(dense[rows].resolve_neg().contiguous(), format, grid.peaks, places):
            continue
        slab = _finite(dense, rows, where)
        parts = fit(slab, grid, limit=torch.finfo(dense.dtype).max, wide=wide)
        parts["codes"] = pack_bits(encode(slab, grid, parts), format.bits)
        fill_slab(result, rows, parts)
    return result


def fill_slab(weight: QuantizedWeight, rows: slice, parts: Factors) -> None:
    for name, values in parts.items():
        slab_of(weight.format, name, weight.part(name), rows).copy_(tile(values))


def _finite(dense: Tensor, rows: slice, where: str) -> Tensor:
    """Those rows in float32."""
    slab = dense[rows].to(torch.float32, memory_format=torch.contiguous_format)
    if not all(end.isfinite() for end in slab.aminmax()):
        row, column = (~slab.isfinite()).nonzero()[0].tolist()
        raise InvalidValueError(
            f"weight[{where}{rows.start + row}, {column}] is {slab[row, column].item()}; "
            "NaN and infinite values cannot be quantized"
        )
    return slab
