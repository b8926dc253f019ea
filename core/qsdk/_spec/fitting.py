"""The quantizer's two steps, for any grouped format: `fit` chooses each group's factors, and `encode` the codes.

Both take float32 values [rows, K] in the stored order of columns. Factors are the format's scales, zeros and offsets.
The cpu backend's fit.h makes the same search for the commonest formats.
"""

import functools
from collections.abc import Callable, Iterable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from qsdk._spec.grids import Grid
from qsdk._spec.packing import ceil_div
from qsdk._spec.scales import E4M3, ENCODINGS, NARROW

Factors = dict[str, Tensor]  # by part, each [rows, groups or super-groups], as it is stored
_Total = Callable[[Tensor], Tensor]  # adds up each group's terms, by their importance
_FARTHEST_ZERO = 127  # kernels may hold a code less its zero in a signed byte


def fit(
    values: Tensor, grid: Grid, importance: Tensor | None = None, limit: float = 3.4e38, wide: Tensor | None = None
) -> Factors:
    """Tries several scales, refits each by least squares, and keeps the one with the least error.

    importance: [K], how much each column's squared error counts.
    limit: the largest that a decoded value may be.
    wide: the `tensor_scale` of the weight that these values are a part of.
    """
    format, groups, encoding = grid.format, _groups(values, grid), ENCODINGS[grid.format.scale_type]
    shares = None
    if importance is not None:
        shares = _groups(importance[None].float(), grid)
        shares = (shares / nonzero(shares.amax(1, keepdim=True))).clamp(min=1e-6).repeat(len(values), 1)
    total = functools.partial(_total, shares)
    if (wide := tensor_scale(values, grid) if wide is None else wide) is not None:
        scales = _least(_float_scales(groups / wide, grid, total, limit / wide.item()))
        spans = ceil_div(values.shape[1], format.super_size)
        return {
            "scales": scales.view(len(values), -1),
            "super_scales": encoding.encode(wide).expand(len(values), spans),
        }
    low, high = groups.amin(1, keepdim=True), groups.amax(1, keepdim=True)
    peak, zero = torch.where(high >= -low, high, low), format.zero_point
    peak = peak.abs() if format.float_codes else peak  # other runtimes take only positive scales with these
    parts = {"zeros": torch.zeros_like(peak)} if format.zeros else {}
    if format.offsets:
        parts["scales"], parts["offsets"] = _best_lines(groups, low, high, grid, total)
    else:
        factors: Iterable[Tensor | float] = grid.peaks
        if format.zeros and not format.table:
            # A group of one sign has its zero beyond the last code, so a positive one needs a negative scale.
            peak = torch.where(low > 0, -high, peak.abs())
            ends = low / nonzero(peak), high / nonzero(peak)
            below, above = -torch.minimum(*ends), torch.maximum(*ends)
            span = (below + above).clamp(min=grid.highest / max(grid.highest, _FARTHEST_ZERO))
            steps = (0.0,) if format.bits == 8 else (0.0, 0.3, -0.3, 0.6, 1.0)
            zero = parts["zeros"] = (below / span * grid.highest).round_()  # type: ignore[assignment]
            apart = above < 0  # then a stretch would carry the whole group past the codes
            factors = ((grid.highest + step * torch.where(apart, span / 2, 1)) / span for step in steps)
        if encoding.powers_of_two:
            parts["scales"] = _least(_powers(groups, peak.abs(), grid, zero, total, limit))
        else:  # the search runs on groups divided by their peak, where squares neither overflow nor vanish
            trials = map(functools.partial(_refit, groups / nonzero(peak), grid, zero, total), factors)
            parts["scales"] = _least(trials) * peak
            if not format.super_size:
                parts["scales"] = _round_scales(parts["scales"], groups, grid, zero, limit)

    parts = {name: factor.view(len(values), -1) for name, factor in parts.items()}
    for name in parts.keys() - {"zeros"}:
        if format.super_size:
            parts[name], parts[f"super_{name}"] = _in_two_levels(parts[name], grid)
        else:
            parts[name] = encoding.encode(parts[name])
    return {name: factor.to(format.parts[name].dtype) for name, factor in parts.items()}


def tensor_scale(weight: Tensor, grid: Grid) -> Tensor | None:
    """Under E4M3 scales, NVFP4 has one for the whole weight. The peak's group keeps room to try wider steps.

    It is a power of two, so that weights which a runtime joins can later share one, with their values unchanged.
    """
    if grid.format.narrow_type != "e4m3":
        return None
    low, high = weight.aminmax()
    wide = (torch.maximum(-low, high).float() / (E4M3.LARGEST * min(map(abs, grid.peaks)))).clamp(min=2.0**-126)
    return ENCODINGS[grid.format.scale_type].encode(wide.log2().ceil().exp2()).float()


def encode(values: Tensor, grid: Grid, factors: Factors) -> Tensor:
    """The nearest code to each value, as uint8 [rows, K]."""
    steps, zero = _in_steps(values, grid, factors)
    return grid.codes(steps, zero).view(len(values), -1)[:, : values.shape[1]]


def _groups(values: Tensor, grid: Grid) -> Tensor:
    """One to a row. Zeros pad a short last group: every scheme has a level at zero, or within 1% of the peak."""
    short = -values.shape[1] % grid.format.group_size
    return (F.pad(values, (0, short)) if short else values).reshape(-1, grid.format.group_size)


def _in_steps(values: Tensor, grid: Grid, factors: Factors) -> tuple[Tensor, Tensor | float]:
    """Each value as a multiple of its group's stored scale, and the zeros."""
    format, groups = grid.format, _groups(values, grid)

    def factor(name: str) -> Tensor:
        stored = ENCODINGS[format.scale_type].decode(factors[f"super_{name}" if format.super_size else name])
        if format.super_size:
            starts = torch.arange(0, values.shape[1], format.group_size, device=values.device)
            stored = NARROW[format.narrow_type].decode(factors[name]) * stored[:, starts // format.super_size]
        return stored.reshape(-1, 1)

    scales, zero = factor("scales"), factors["zeros"].reshape(-1, 1).float() if format.zeros else format.zero_point
    return (groups - factor("offsets") if format.offsets else groups) / nonzero(scales), zero


def _total(shares: Tensor | None, terms: Tensor) -> Tensor:
    return (terms if shares is None else terms * shares).sum(1, keepdim=True)


def nonzero(divisors: Tensor) -> Tensor:
    return divisors.masked_fill(divisors == 0, 1)


def _best_lines(groups: Tensor, low: Tensor, high: Tensor, grid: Grid, total: _Total) -> tuple[Tensor, Tensor]:
    """Scale and offset: spread the levels over the range, then refit both by least squares."""
    levels = grid.levels(groups - low, (grid.highest - grid.lowest) / nonzero(high - low), grid.lowest)
    levels, count = levels + (grid.lowest - grid.format.zero_point), total(torch.ones_like(groups))
    centred = levels - total(levels) / count
    scales = total(centred * groups) / nonzero(total(centred.square()))
    return scales, total(groups - scales * levels) / count


def _in_two_levels(values: Tensor, grid: Grid) -> tuple[Tensor, Tensor]:
    run, encoding = grid.format.super_size // grid.format.group_size, ENCODINGS[grid.format.scale_type]
    runs = F.pad(values, (0, -values.shape[1] % run)).unflatten(1, (-1, run))
    wide = encoding.encode(runs.abs().amax(2, keepdim=True) / 127)
    narrow = NARROW["int8"].encode(runs / nonzero(encoding.decode(wide)))
    return narrow.flatten(1)[:, : values.shape[1]], wide[..., 0]


_Trials = Iterator[tuple[Tensor, Tensor]]  # each group's error, and the scale that gives it


def _refit(groups: Tensor, grid: Grid, zero: float, total: _Total, factor: Tensor | float) -> tuple[Tensor, Tensor]:
    levels = grid.levels(groups, factor, zero)
    overlap = total(levels * groups)
    scales = overlap / nonzero(total(levels.square_()))
    return -overlap * scales, scales  # the squared error, less a constant


def _powers(groups: Tensor, peak: Tensor, grid: Grid, zero: float, total: _Total, limit: float) -> _Trials:
    # The MX rule: the peak lands in the same binade as the grid's largest level.
    standard = peak.log2().floor_().sub_(int(grid.peaks[0]).bit_length() - 1).clamp_(-126, 125)
    for exponents in (standard, standard + 1):
        scaled = groups * torch.exp2(-exponents)
        levels = grid.levels(scaled, 1.0, zero)
        overflows = levels.abs().amax(1, keepdim=True) * torch.exp2(exponents) > limit
        errors = total((levels - scaled).square_()) * torch.exp2(2 * (exponents - standard))
        yield errors.masked_fill(overflows, torch.inf), torch.exp2(exponents)


def _float_scales(groups: Tensor, grid: Grid, total: _Total, limit: float) -> _Trials:
    """E4M3 is too coarse to round a fitted scale to, so each is tried, from one that clips to nearly twice that."""
    nearest = E4M3.encode(groups.abs().amax(1, keepdim=True) / grid.highest).int()
    for step in range(-1, 7):
        stored = (nearest + step).clamp_(0, 126).to(E4M3.dtype)
        scales = E4M3.decode(stored)
        decoded = grid.levels(groups, 1 / nonzero(scales), 0) * scales
        overflows = decoded.abs().amax(1, keepdim=True) > limit
        yield total((decoded - groups).square_()).masked_fill(overflows, torch.inf), stored


def _least(trials: _Trials) -> Tensor:
    """For each group, the scale with the least error; the earliest wins a tie."""
    least, best = next(trials)
    for errors, values in trials:
        best = torch.where(errors < least, values, best)
        least = torch.minimum(errors, least)
    return best


def _round_scales(scales: Tensor, groups: Tensor, grid: Grid, zero: float, limit: float) -> Tensor:
    """Rounds scales for storage, and shrinks any that would decode a value past the limit."""
    dtype = ENCODINGS[grid.format.scale_type].dtype
    rounded = scales.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max).to(dtype)
    while rounded.abs().max().item() * max(grid.highest, -grid.lowest, _FARTHEST_ZERO) > limit:
        scales = rounded.float()
        overflows = grid.levels(groups / nonzero(scales), 1.0, zero).abs().amax(1, keepdim=True) * scales.abs() > limit
        if not overflows.any():
            break
        rounded = torch.where(overflows, (scales * (1 - 2**-6)).to(dtype), rounded)
    return rounded
