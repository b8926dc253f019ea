"""Chooses each group's scale, with no calibration data.

It tries several, refits each by least squares, and keeps the one with the least error.
"""

from collections.abc import Iterable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from qsdk._spec.format import SCALE_TYPES, GroupedFormat


class Integers:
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


class Table:
    """The grid of a table's entries. The nearest is found by indexing fine bins, which beats a search."""

    BINS = 2**13  # on each side of zero

    def __init__(self, table: Tensor, device: torch.device) -> None:
        table = table.cpu()
        self.reach = table.abs().max().item() or 1.0
        self.top = len(table) - 1
        self.zero: Tensor | int = 0
        centres = torch.arange(-self.BINS, self.BINS + 1, device="cpu").float() * (self.reach / self.BINS)
        nearest = (centres[:, None] - table).abs().argmin(1)
        self._codes, self._levels = nearest.to(device, torch.uint8), table[nearest].to(device)
        sides = (1,) if torch.equal(table.unique(), (-table).unique()) else (1, -1)
        stretches = (1.0, 0.92, 1.08, 0.84) if len(sides) == 2 else (1.0, 0.92, 1.08, 0.84, 0.76, 2 / 3)
        self.peaks = tuple(side * stretch * self.reach for stretch in stretches for side in sides)

    def _look_up(self, entries: Tensor, values: Tensor, factor: Tensor | float) -> Tensor:
        per_unit = self.BINS / self.reach
        bins = (values * (factor * per_unit)).add_(self.zero * per_unit + self.BINS + 0.5).clamp_(0, 2 * self.BINS)
        # gather runs on every thread, where index_select takes one.
        return entries.expand(len(values), -1).gather(1, bins.long())

    def levels(self, values: Tensor, factor: Tensor | float) -> Tensor:
        levels = self._look_up(self._levels, values, factor)
        return levels - self.zero if isinstance(self.zero, Tensor) else levels

    def codes(self, values: Tensor) -> Tensor:
        return self._look_up(self._codes, values, 1.0)


Grid = Integers | Table


def fit_factors(groups: Tensor, grid: Grid, format: GroupedFormat, limit: float) -> dict[str, Tensor]:
    """For groups [rows, count, size]: the format's scales, zeros and offsets, each [rows, count or fewer]."""
    rows, groups = len(groups), groups.flatten(0, 1)
    low, high = groups.amin(1, keepdim=True), groups.amax(1, keepdim=True)
    peak = torch.where(high >= -low, high, low)
    if format.scale_type == "e8m0":
        return {"scales": (_best_exponents(groups, peak.abs(), grid, limit) + 127).to(torch.uint8).view(rows, -1)}

    parts, real = {}, SCALE_TYPES[format.scale_type]
    if format.offsets:
        parts["scales"], parts["offsets"] = _best_lines(groups, low, high, grid)
    else:
        # The search runs on groups divided by their peak, where squares neither overflow nor vanish.
        factors: Iterable[Tensor | float] = grid.peaks
        if format.zeros:
            peak = peak.abs()
            below, above = -low.clamp(max=0) / nonzero(peak), high.clamp(min=0) / nonzero(peak)
            span = nonzero(below + above)
            grid.zero = parts["zeros"] = (below / span * grid.top).round_()
            factors = (
                (grid.top + step) / span for step in ((0.0,) if format.bits == 8 else (0.0, 0.3, -0.3, 0.6, 1.0))
            )
        parts["scales"] = _best_scales(groups / nonzero(peak), grid, factors) * peak
        if not format.super_size:
            parts["scales"] = _round_scales(parts["scales"], groups, grid, real, limit)

    parts = {name: values.view(rows, -1) for name, values in parts.items()}
    for name in ("scales", "offsets")[: bool(format.super_size) * (1 + format.offsets)]:
        parts[name], parts[f"super_{name}"] = _in_two_levels(parts[name], format.super_size // format.group_size, real)
    return {name: values.to(format.parts[name].dtype) for name, values in parts.items()}


def _best_lines(groups: Tensor, low: Tensor, high: Tensor, grid: Grid) -> tuple[Tensor, Tensor]:
    """Scale and offset: spread the levels over the range, then refit both by least squares."""
    levels = grid.levels(groups - low, grid.top / nonzero(high - low))
    centred = levels - levels.mean(1, keepdim=True)
    scales = (centred * groups).sum(1, keepdim=True) / nonzero(centred.square().sum(1, keepdim=True))
    return scales, (groups - scales * levels).mean(1, keepdim=True)


def _in_two_levels(values: Tensor, run: int, real: torch.dtype) -> tuple[Tensor, Tensor]:
    runs = F.pad(values, (0, -values.shape[1] % run)).unflatten(1, (-1, run))
    wide = (runs.abs().amax(2, keepdim=True) / 127).to(real)
    return (runs / nonzero(wide)).round_().clamp_(-127, 127).flatten(1)[:, : values.shape[1]], wide[..., 0]


def nonzero(divisors: Tensor) -> Tensor:
    return divisors.masked_fill(divisors == 0, 1)


def _best_scales(groups: Tensor, grid: Grid, factors: Iterable[Tensor | float]) -> Tensor:
    def trials() -> Iterator[tuple[Tensor, Tensor]]:
        for factor in factors:
            levels = grid.levels(groups, factor)
            overlap = (levels * groups).sum(1, keepdim=True)
            scales = overlap / nonzero(levels.square_().sum(1, keepdim=True))
            yield -overlap * scales, scales  # the squared error, less a constant

    return _least(trials())


def _best_exponents(groups: Tensor, peak: Tensor, grid: Grid, limit: float) -> Tensor:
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


def _round_scales(scales: Tensor, groups: Tensor, grid: Grid, dtype: torch.dtype, limit: float) -> Tensor:
    """Rounds scales for storage, and shrinks any that would decode a value past the weight's own dtype."""
    finfo = torch.finfo(dtype)
    rounded = scales.clamp(-finfo.max, finfo.max).to(dtype)
    while rounded.abs().max().item() * 256 * grid.reach > limit:
        scales = rounded.float()
        levels = grid.levels(groups / nonzero(scales), 1.0)
        overflows = levels.abs().amax(1, keepdim=True) * scales.abs() > limit
        if not overflows.any():
            break
        rounded = torch.where(overflows, (scales * (1 - 2**-6)).to(dtype), rounded)
    return rounded
