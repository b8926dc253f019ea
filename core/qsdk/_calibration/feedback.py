"""Quantizes a column at a time, and moves the columns that remain to make up for each one's error.

This is GPTQ's error feedback (Frantar et al., 2022), but whole groups take their turns. So a group's scale can be
fitted to the values that it has by then, and no order of columns needs saving.
"""

import copy
import dataclasses
import itertools
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from qsdk._calibration.hessians import Hessian
from qsdk._ops.quantizer import grid_of, quantize_as, zero_weight
from qsdk._spec.fitting import Factors, fit, nonzero, tensor_scale
from qsdk._spec.format import Format, GroupedFormat, one_expert
from qsdk._spec.grids import Grid
from qsdk._spec.packing import pack_bits, tile
from qsdk._spec.scales import ENCODINGS, NARROW
from qsdk._spec.stacks import stack
from qsdk._spec.weight import QuantizedWeight, slab_of, slab_rows

_RUN = 32  # columns that get the feedback of all before them in one product
_ROOM = 2
_SLAB = 2**23  # weights that are in float32 at once


class Turns(NamedTuple):
    """With errors e in this order, the loss is the sum over j of `prices[j] * (e @ carry[:, j]) ** 2`."""

    groups: list[int]
    columns: Tensor
    carry: Tensor  # upper triangular, with ones on its diagonal
    prices: Tensor  # of the part of a column's error that no later column can make up for


def take_turns(hessian: Tensor, group_size: int) -> Turns:
    """The dearest go first, while the most columns are left to make up for them."""
    parts = hessian.diagonal().cpu().split(group_size)
    groups = sorted(range(len(parts)), key=lambda group: -parts[group].mean().item())
    columns = torch.cat([parts[group].argsort(descending=True, stable=True) + group * group_size for group in groups])
    place = _solver(hessian)
    backwards = columns.flip(0).to(place)
    upper = torch.linalg.cholesky(hessian.to(place)[backwards[:, None], backwards]).flip(0, 1)
    roots = upper.diagonal().clone()
    return Turns(groups, *(t.to(hessian.device) for t in (columns, upper.div_(roots), roots.square())))


def quantize_against(dense: Tensor, hessians: Iterable[Hessian], format: Format) -> QuantizedWeight:
    if not format.experts:
        return _matrix(dense, *hessians, format=format)
    return stack((_matrix(*pair, format=one_expert(format)) for pair in zip(dense, hessians, strict=True)), len(dense))


def _matrix(dense: Tensor, hessian: Hessian = None, *, format: Format) -> QuantizedWeight:
    assert isinstance(format, GroupedFormat)
    # Near the end of the dtype's range, feedback could move a value past it.
    if hessian is None or not dense.abs().max() < torch.finfo(dense.dtype).max / 16:
        return quantize_as(dense, format)
    result, turns = zero_weight(format, dense.dtype, dense.device), take_turns(hessian, format.group_size)
    grid = grid_of(result)
    wide = tensor_scale(dense, grid)
    for rows in slab_rows(format, _SLAB):
        for name, values in _slab(dense[rows], turns, grid, wide).items():
            slab_of(format, name, result.part(name), rows).copy_(tile(values))
    return result


def _slab(dense: Tensor, turns: Turns, grid: Grid, wide: Tensor | None) -> Factors:
    """The parts for some rows of a weight, each [rows, length]."""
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
    return parts | fitter.shared | {"codes": pack_bits(codes.T.contiguous(), format.bits)}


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
    place = _solver(carry)
    move = torch.linalg.solve_triangular(carry.T.to(place), carried.to(place), upper=False, unitriangular=True)
    return move.to(carry.device)


def _solver(matrix: Tensor) -> torch.device:
    """Where to factorize or solve with it. Only some devices are sure to have those routines."""
    return matrix.device if matrix.device.type in ("cuda", "xpu") else torch.device("cpu")
