"""The order in which columns are rounded, and that rounding in torch, for what the cpu backend does not search."""

import copy
import dataclasses
import itertools

import torch
from torch import Tensor

from qsdk._calibration.hessians import Hessian
from qsdk._calibration.linear_algebra import product_dtype, solver, upper_factor
from qsdk._ops.rounding import Rounded, Turns
from qsdk._spec.fitting import Factors, fit, nonzero
from qsdk._spec.grids import Grid
from qsdk._spec.packing import pack_bits
from qsdk._spec.scales import ENCODINGS, NARROW

_RUN = 32  # columns that get the feedback of all before them in one product
_ROOM = 2


def take_turns(hessian: Hessian, group_size: int, together: int = 1) -> Turns:
    """The dearest go first, while the most columns are left to make up for them.

    Runs of `together` columns are rounded at once, so they stay in order and carry nothing into each other.
    """
    matrix, ridge = hessian
    parts = matrix.diagonal().cpu().view(-1, together).mean(1).split(group_size // together)
    groups = sorted(range(len(parts)), key=lambda group: -parts[group].mean().item())
    runs = [parts[group].argsort(descending=True, stable=True) * together + group * group_size for group in groups]
    columns = (torch.cat(runs)[:, None] + torch.arange(together, device="cpu")).flatten()
    place = solver(matrix)
    backwards = columns.flip(0).to(place)
    ordered = matrix.to(place).index_select(0, backwards).index_select(1, backwards)
    ordered.diagonal().add_(ridge)
    upper = upper_factor(ordered)
    if together == 1:
        roots = upper.diagonal().clone()
        carry, prices = upper.div_(roots), roots.square()
    else:
        by_run = upper.unflatten(1, (-1, together)).transpose(0, 1)
        own = by_run.unflatten(1, (-1, together)).diagonal().permute(2, 0, 1)
        carry, prices = (by_run @ own.inverse()).transpose(0, 1).flatten(1), own.square().sum(2).flatten()
        carry.unflatten(0, (-1, together)).unflatten(2, (-1, together)).diagonal(0, 0, 2).zero_()
        carry.fill_diagonal_(1)
    prices = (prices - ridge).clamp(min=1e-4 * ridge)  # rounding may have lost a price beside the ridge
    columns, carry, prices = (tensor.to(matrix.device) for tensor in (columns, carry, prices))
    return Turns(groups, columns, carry, prices, product_dtype(carry.device))


def round_rows(dense: Tensor, turns: Turns, grid: Grid, wide: Tensor | None) -> Rounded:
    format, carry, fitted, fitter = grid.format, turns.carry, {}, _Fitter(dense, grid, wide)
    wanted = dense.T[turns.columns].float().contiguous()
    errors, codes = torch.empty_like(wanted), torch.empty_like(wanted, dtype=torch.uint8)
    sizes = (min(format.group_size, len(wanted) - group * format.group_size) for group in turns.groups)
    edges = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    for group, (start, stop) in zip(turns.groups, edges, strict=True):
        own, carried = slice(start, stop), carry[:start, start:stop].T @ errors[:start]
        best = wanted[own] + _undone(carry[own, own], carried)  # if the group were not rounded at all
        fitted[group], scales = fitter.fit(group, best.T.contiguous(), turns.prices[own])
        zero = fitted[group]["zeros"].T.float() if format.zeros else format.zero_point
        divisors, targets = nonzero(scales), carried.add_(wanted[own])
        for first in range(start, stop, _RUN):
            last = min(first + _RUN, stop)
            run = targets[first - start : last - start].addmm_(carry[start:first, first:last].T, errors[start:first])
            for column, target in enumerate(run.split(1), first):
                target.addmm_(carry[first:column, column][None], errors[first:column]).div_(divisors)
                levels = grid.levels(target, 1.0, zero)
                torch.addcmul(wanted[column], levels[0], scales[0], value=-1, out=errors[column])
        codes[turns.columns[own]] = grid.codes(targets, zero)
    parts = {name: torch.cat([fitted[group][name] for group in sorted(fitted)], 1) for name in fitted[0]}
    parts |= fitter.shared | {"codes": pack_bits(codes.T.contiguous(), format.bits)}
    return Rounded(parts, errors[turns.columns.argsort()].T)


class _Fitter:
    """Fits a group at a time. A super-group's scale must be settled first, so it leaves its groups room to grow."""

    def __init__(self, dense: Tensor, grid: Grid, wide: Tensor | None) -> None:
        self._format, self._encoding, self._grid = grid.format, ENCODINGS[grid.format.scale_type], copy.copy(grid)
        self._wide = wide
        self.shared: Factors = {}
        if wide is not None:
            spans = self._format.parts["super_scales"].shape[1]
            self.shared["super_scales"] = self._encoding.encode(wide).expand(len(dense), spans)
        elif self._format.super_size:
            self._grid.format = dataclasses.replace(grid.format, super_size=0)
            peaks = torch.stack([run.abs().amax(1) for run in dense.split(self._format.super_size, 1)], 1).float()
            largest = _ROOM * peaks / max(map(abs, grid.peaks))
            self.shared["super_scales"] = self._encoding.encode(largest / 127)

    def fit(self, group: int, values: Tensor, prices: Tensor) -> tuple[Factors, Tensor]:
        """With the scales that those factors stand for, as [1, rows]."""
        factors, narrow = fit(values, self._grid, prices, wide=self._wide), NARROW[self._format.narrow_type]
        if self._wide is not None:
            return {"scales": factors["scales"]}, (narrow.decode(factors["scales"]) * self._wide).T
        scales = self._encoding.decode(factors["scales"])
        if self.shared:
            index = group * self._format.group_size // self._format.super_size
            wide = self._encoding.decode(self.shared["super_scales"][:, index, None])
            factors["scales"] = narrow.encode(scales / nonzero(wide))
            scales = factors["scales"] * wide
        return factors, scales.T


def _undone(carry: Tensor, carried: Tensor) -> Tensor:
    """The move of a group's own columns that cancels what is carried into them."""
    place = solver(carry)
    move = torch.linalg.solve_triangular(carry.T.to(place), carried.to(place), upper=False, unitriangular=True)
    return move.to(carry.device)
