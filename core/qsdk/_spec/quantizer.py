"""Chooses codes and scales, with no calibration data.

For each group it tries several scales, refits each by least squares, and keeps the one with the least error.
"""

from collections.abc import Iterable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from qsdk._errors import InvalidTypeError, InvalidValueError
from qsdk._spec.format import SCALE_TYPES, GroupedFormat, check_float
from qsdk._spec.packing import pack_bits, tile
from qsdk._spec.schemes import scheme_format, scheme_table
from qsdk._spec.weight import QuantizedWeight, empty_weight, slab_of, slab_rows


def quantize(
    weight: Tensor, scheme: str = "nf4", *, group_size: int | None = None, symmetric: bool = True
) -> QuantizedWeight:
    """Quantizes an [N, K] matrix, on its own device.

    scheme: nf4, fp4, mxfp4, int2, int3, int4 or int8.
    group_size: columns that share a scale; -1 is one group a row, None the scheme's default.
    symmetric: False gives each group of an integer scheme a zero point of its own.
    """
    if not isinstance(weight, Tensor):
        raise InvalidTypeError(f"weight must be a torch.Tensor, not {type(weight).__name__}")
    if weight.dim() != 2 or weight.numel() == 0:
        raise InvalidValueError(f"weight has shape {list(weight.shape)}; it must be a non-empty [N, K] matrix")
    check_float("weight", weight.dtype)
    format = scheme_format((weight.shape[0], weight.shape[1]), scheme, group_size, symmetric)
    return encode(weight, format, scheme_table(scheme))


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


@torch.inference_mode(False)  # or autograd could never save the result for backward
@torch.no_grad()
def encode(dense: Tensor, format: GroupedFormat, table: Tensor | None) -> QuantizedWeight:
    """Fills `format` with the nearest that it can hold to `dense`, a slab of rows at a time."""
    result = empty_weight(format, dense.dtype, dense.device)
    if dense.is_meta:
        return result
    if table is not None:
        result.part("table").copy_(table)
    grid = _Integers(format) if table is None else _Table(table, dense.device)
    k = format.shape[1]
    for rows in slab_rows(format):
        slab = dense[rows].to(torch.float32, memory_format=torch.contiguous_format)
        # Zeros pad a short last group: every grid holds zero, so they add no error.
        groups = F.pad(slab, (0, -k % format.group_size)).reshape(-1, format.group_size)
        low, high = groups.amin(1, keepdim=True).clamp(max=0), groups.amax(1, keepdim=True).clamp(min=0)
        if not (low.isfinite().all() and high.isfinite().all()):
            row, column = (~slab.isfinite()).nonzero()[0].tolist()
            raise InvalidValueError(
                f"weight[{rows.start + row}, {column}] is {slab[row, column].item()}; "
                "NaN and infinite values cannot be quantized"
            )
        parts = _encode_groups(groups, low, high, grid, format, torch.finfo(dense.dtype).max)
        for name, values in parts.items():
            values = values.reshape(len(slab), -1)
            values = pack_bits(values[:, :k], format.bits) if name == "codes" else values
            slab_of(format, name, result.part(name), rows).copy_(tile(values))
    return result


class _Integers:
    """The grid of levels `code - zero`."""

    def __init__(self, format: GroupedFormat) -> None:
        self.top = 2**format.bits - 1
        self.zero: Tensor | int = format.zero_point
        half = 2 ** (format.bits - 1)
        self.reach = half - 1
        # Where to try a group's largest value. Scales are signed, so it can take the longer, negative side.
        self.peaks: tuple[float, ...] = (half - 1,)
        if format.bits < 8:
            self.peaks += tuple(-half + step for step in (0.0, 1.0, 0.5, 0.25, -0.25, -0.5, -0.9))

    def levels(self, values: Tensor, factor: Tensor | float) -> Tensor:
        return (values * factor).round_().clamp_(-self.zero, self.top - self.zero)

    def codes(self, values: Tensor) -> Tensor:
        return self.levels(values, 1.0).add_(self.zero).to(torch.uint8)


class _Table:
    """The grid of a table's entries. The nearest is found by indexing fine bins, which beats a search."""

    BINS = 2**13  # on each side of zero

    def __init__(self, table: Tensor, device: torch.device) -> None:
        table = table.cpu()
        self.reach = table.abs().max().item()
        centres = torch.arange(-self.BINS, self.BINS + 1, device="cpu").float() * (self.reach / self.BINS)
        nearest = (centres[:, None] - table).abs().argmin(1)
        self._codes, self._levels = nearest.to(device, torch.uint8), table[nearest].to(device)
        sides = (1,) if torch.equal(table.unique(), (-table).unique()) else (1, -1)
        stretches = (1.0, 0.92, 1.08, 0.84) if len(sides) == 2 else (1.0, 0.92, 1.08, 0.84, 0.76, 2 / 3)
        self.peaks = tuple(side * stretch * self.reach for stretch in stretches for side in sides)

    def _look_up(self, entries: Tensor, values: Tensor, factor: Tensor | float) -> Tensor:
        bins = (values * (factor * self.BINS / self.reach)).add_(self.BINS + 0.5).clamp_(0, 2 * self.BINS)
        # gather runs on every thread, where index_select takes one.
        return entries.expand(len(values), -1).gather(1, bins.long())

    def levels(self, values: Tensor, factor: Tensor | float) -> Tensor:
        return self._look_up(self._levels, values, factor)

    def codes(self, values: Tensor) -> Tensor:
        return self._look_up(self._codes, values, 1.0)


def _encode_groups(
    groups: Tensor, low: Tensor, high: Tensor, grid: _Integers | _Table, format: GroupedFormat, limit: float
) -> dict[str, Tensor]:
    peak = torch.where(high >= -low, high, low)
    parts = {}
    if format.scale_type == "e8m0":
        exponents = _best_exponents(groups, peak.abs(), grid, limit)
        parts["scales"] = (exponents + 127).to(torch.uint8)
        scales = torch.exp2(exponents)
    else:
        # The search runs on groups divided by their peak, where squares neither overflow nor vanish.
        if format.zeros:
            assert isinstance(grid, _Integers)
            peak = peak.abs()
            unit = _nonzero(peak)
            span = _nonzero(high / unit - low / unit)
            grid.zero = (-low / unit / span * grid.top).round_()
            parts["zeros"] = grid.zero.to(torch.uint8)
            steps = (0.0,) if format.bits == 8 else (0.0, 0.3, -0.3, 0.6, 1.0)
            factors: Iterable[Tensor | float] = ((grid.top + step) / span for step in steps)
        else:
            factors = grid.peaks
        fitted = _best_scales(groups / _nonzero(peak), grid, factors) * peak
        parts["scales"] = _round_scales(fitted, groups, grid, SCALE_TYPES[format.scale_type], limit)
        scales = parts["scales"].float()
    parts["codes"] = grid.codes(groups / _nonzero(scales))
    return parts


def _nonzero(divisors: Tensor) -> Tensor:
    return divisors.masked_fill(divisors == 0, 1)


def _best_scales(groups: Tensor, grid: _Integers | _Table, factors: Iterable[Tensor | float]) -> Tensor:
    def trials() -> Iterator[tuple[Tensor, Tensor]]:
        for factor in factors:
            levels = grid.levels(groups, factor)
            overlap = (levels * groups).sum(1, keepdim=True)
            scales = overlap / _nonzero(levels.square_().sum(1, keepdim=True))
            yield -overlap * scales, scales  # the squared error, less a constant

    return _least(trials())


def _best_exponents(groups: Tensor, peak: Tensor, grid: _Integers | _Table, limit: float) -> Tensor:
    def trials() -> Iterator[tuple[Tensor, Tensor]]:
        standard = peak.log2().floor_().sub_(2).clamp_(-126, 125)  # the MX rule: the peak lands in [4, 8)
        for exponents in (standard, standard + 1):
            scaled = groups * torch.exp2(-exponents)
            levels = grid.levels(scaled, 1.0)
            overflows = levels.abs().amax(1, keepdim=True) * torch.exp2(exponents) > limit
            errors = (levels - scaled).square_().sum(1, keepdim=True) * torch.exp2(2 * (exponents - standard))
            yield errors.masked_fill(overflows, torch.inf), exponents

    return _least(trials())


def _least(trials: Iterator[tuple[Tensor, Tensor]]) -> Tensor:
    """For each group, the value with the least error; the earliest wins a tie."""
    least, best = next(trials)
    for errors, values in trials:
        best = torch.where(errors < least, values, best)
        least = torch.minimum(errors, least)
    return best


def _round_scales(
    scales: Tensor, groups: Tensor, grid: _Integers | _Table, dtype: torch.dtype, limit: float
) -> Tensor:
    """Rounds scales for storage, and shrinks any that would decode a value past the weight's own dtype."""
    finfo = torch.finfo(dtype)
    rounded = scales.clamp(-finfo.max, finfo.max).to(dtype)
    while rounded.abs().max().item() * 256 * grid.reach > limit:
        scales = rounded.float()
        levels = grid.levels(groups / _nonzero(scales), 1.0)
        overflows = levels.abs().amax(1, keepdim=True) * scales.abs() > limit
        if not overflows.any():
            break
        rounded = torch.where(overflows, (scales * (1 - 2**-6)).to(dtype), rounded)
    return rounded
