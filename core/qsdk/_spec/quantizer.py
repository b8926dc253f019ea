"""From a dense matrix to a QuantizedWeight, a slab of rows at a time."""

import torch
import torch.nn.functional as F
from torch import Tensor

from qsdk._errors import InvalidTypeError, InvalidValueError
from qsdk._spec.fitting import Grid, Integers, Table, fit_factors, nonzero
from qsdk._spec.format import GroupedFormat, check_float
from qsdk._spec.packing import pack_bits, tile, untile
from qsdk._spec.schemes import scheme_format, scheme_table
from qsdk._spec.stacks import stack
from qsdk._spec.weight import QuantizedWeight, empty_weight, slab_of, slab_rows


def quantize(
    weight: Tensor, scheme: str = "nf4", *, group_size: int | None = None, symmetric: bool = True
) -> QuantizedWeight:
    """Quantizes an [N, K] matrix, or a stack of experts [E, N, K], on its own device.

    scheme: nf4, fp4, mxfp4, int2, int3, int4 or int8.
    group_size: columns that share a scale; -1 is one group a row, None the scheme's default.
    symmetric: False gives each group of an integer scheme a zero point of its own.
    """
    if not isinstance(weight, Tensor):
        raise InvalidTypeError(f"weight must be a torch.Tensor, not {type(weight).__name__}")
    if weight.dim() not in (2, 3) or weight.numel() == 0:
        raise InvalidValueError(
            f"weight has shape {list(weight.shape)}; it must be a non-empty [N, K] matrix, or [E, N, K]"
        )
    check_float("weight", weight.dtype)
    format = scheme_format((weight.shape[-2], weight.shape[-1]), scheme, group_size, symmetric)
    if weight.dim() == 2:
        return _encode(weight, format, scheme_table(scheme))
    experts = (_encode(matrix, format, scheme_table(scheme), where=f"{index}, ") for index, matrix in enumerate(weight))
    return stack(experts, len(weight))


def zero_weight(
    shape: tuple[int, int],
    scheme: str,
    group_size: int | None,
    symmetric: bool,
    dtype: torch.dtype | None,
    device: torch.device | str | None,
) -> QuantizedWeight:
    format = scheme_format(shape, scheme, group_size, symmetric)
    weight = empty_weight(format, dtype or torch.get_default_dtype(), device)
    for tensor in weight.tensors.values():
        tensor.zero_()
    if (table := scheme_table(scheme)) is not None:
        weight.part("table").copy_(table)
    return weight


def requantize(dense: Tensor, like: QuantizedWeight) -> QuantizedWeight:
    """`dense` in the format of `like`, whose own scales compete: a row that did not change comes back as it was."""
    assert isinstance(like.format, GroupedFormat)
    return _encode(dense, like.format, like.part("table") if like.format.table else None, like).to(like.dtype)


@torch.inference_mode(False)  # or autograd could never save the result for backward
@torch.no_grad()
def _encode(
    dense: Tensor, format: GroupedFormat, table: Tensor | None, like: QuantizedWeight | None = None, where: str = ""
) -> QuantizedWeight:
    result = empty_weight(format, dense.dtype, dense.device)
    if dense.is_meta:
        return result
    if table is not None:
        result.part("table").copy_(table)
    if format.permuted and like:
        result.part("permutation").copy_(like.part("permutation"))
    grid = Integers(format) if table is None else Table(table, dense.device)
    k = format.shape[1]
    for rows in slab_rows(format):
        slab = dense[rows].to(torch.float32, memory_format=torch.contiguous_format)
        if not all(end.isfinite() for end in slab.aminmax()):
            row, column = (~slab.isfinite()).nonzero()[0].tolist()
            raise InvalidValueError(
                f"weight[{where}{rows.start + row}, {column}] is {slab[row, column].item()}; "
                "NaN and infinite values cannot be quantized"
            )
        if format.permuted:
            slab = slab[:, result.part("permutation")]
        # Zeros pad a short last group: the schemes' grids all hold zero, so they add no error.
        groups = F.pad(slab, (0, -k % format.group_size)).view(len(slab), -1, format.group_size)
        parts = fit_factors(groups, grid, format, torch.finfo(dense.dtype).max)
        if like:
            old = {name: untile(slab_of(format, name, like.part(name), rows), len(slab)) for name in parts}
            better = _error(groups, parts, grid, format) < _error(groups, old, grid, format)
            parts = {name: torch.where(better, parts[name], old[name]) for name in parts}
        steps, _ = _in_steps(groups, parts, grid, format)
        parts["codes"] = pack_bits(grid.codes(steps).view(len(slab), -1)[:, :k], format.bits)
        for name, values in parts.items():
            slab_of(format, name, result.part(name), rows).copy_(tile(values))
    return result


def _in_steps(groups: Tensor, parts: dict[str, Tensor], grid: Grid, format: GroupedFormat) -> tuple[Tensor, Tensor]:
    """Each value as a multiple of its group's stored scale, and those scales, one group to a row."""

    def factor(name: str) -> Tensor:
        values = torch.exp2(parts[name].float() - 127) if format.scale_type == "e8m0" else parts[name].float()
        if format.super_size:
            owners = torch.arange(values.shape[1], device=values.device) * format.group_size // format.super_size
            values = values * parts[f"super_{name}"][:, owners]
        return values.reshape(-1, 1)

    if format.zeros:
        grid.zero = parts["zeros"].reshape(-1, 1).float()
    values, scales = groups.flatten(0, 1), factor("scales")
    return (values - factor("offsets") if format.offsets else values) / nonzero(scales), scales


def _error(groups: Tensor, parts: dict[str, Tensor], grid: Grid, format: GroupedFormat) -> Tensor:
    """The squared error of each row."""
    steps, scales = _in_steps(groups, parts, grid, format)
    errors = grid.levels(steps, 1.0) * scales - steps * nonzero(scales)
    return errors.view(len(groups), -1)[:, : format.shape[1]].square().sum(1, keepdim=True)
