"""Quantizes a column at a time, and moves the columns that remain to make up for each one's error.

This is GPTQ's error feedback (Frantar et al., 2022), but whole groups take their turns. So a group's scale can be
fitted to the values that it has by then, and no order of columns needs saving. Rows take turns too; see outputs.py.
"""

import functools
import math
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from qsdk._calibration import columns, outputs
from qsdk._calibration.hessians import Hessian
from qsdk._ops.quantizer import fill_slab, grid_of, quantize_as, zero_weight
from qsdk._ops.rounding import VECTOR, Rounded, is_searched, round_rows
from qsdk._spec.fitting import Factors, tensor_scale
from qsdk._spec.format import Format, GroupedFormat, one_expert
from qsdk._spec.stacks import stack
from qsdk._spec.weight import QuantizedWeight

_SLAB = 2**24  # weights that are in float32 at once
_TRIED_ROWS = 64
_MADE_UP = 0.6  # of the shrinking; the rest would cost more in noise than it saves


def quantize_against(
    dense: Tensor, hessians: Iterable[Hessian | None], format: Format, output_blocks: Tensor | None = None
) -> QuantizedWeight:
    if not format.experts:
        (hessian,) = hessians
        return _matrix(dense, hessian, format, output_blocks)
    pairs = zip(dense, hessians, strict=True)
    return stack((_matrix(matrix, hessian, one_expert(format), None) for matrix, hessian in pairs), len(dense))


def _matrix(dense: Tensor, hessian: Hessian | None, format: Format, output_blocks: Tensor | None) -> QuantizedWeight:
    assert isinstance(format, GroupedFormat)
    # Near the end of the dtype's range, feedback could move a value past it.
    if hessian is None or not dense.abs().max() < torch.finfo(dense.dtype).max / 16:
        return quantize_as(dense, format)
    result = zero_weight(format, dense.dtype, dense.device)
    turns = columns.take_turns(hessian, format.group_size, VECTOR if format.lattice else 1)
    round_some: Callable[[Tensor], Rounded]
    if is_searched(format, dense.device):
        round_some = functools.partial(round_rows, format=format, turns=turns)
    else:
        grid = grid_of(result)
        round_some = functools.partial(columns.round_rows, turns=turns, grid=grid, wide=tensor_scale(dense, grid))
    n, k = format.shape
    height = outputs.BLOCK * max(1, _SLAB // (outputs.BLOCK * k))
    for start in range(0, n, height):
        rows = slice(start, min(start + height, n))
        blocks = slice(start // outputs.BLOCK, (start + height) // outputs.BLOCK)
        stages = None if output_blocks is None else outputs.stages(output_blocks[blocks].to(dense.device))
        if stages:
            parts = _in_stages(_enlarged(dense[rows].float(), round_some), stages, round_some)
        else:
            parts = round_some(dense[rows]).parts
        fill_slab(result, rows, parts)
    return result


def tried_rows(dense: Tensor) -> Tensor:
    """A few, from all over the weight, that stand for the rest."""
    return dense[:: math.ceil(len(dense) / _TRIED_ROWS)].float()


def _enlarged(dense: Tensor, round_some: Callable[[Tensor], Rounded]) -> Tensor:
    """Rounding shrinks a weight. Rows take turns mostly in queries and keys, where that would blur attention."""
    tried = tried_rows(dense)
    shrinking = (round_some(tried).errors * tried).sum() / tried.square().sum()
    return dense * (1 + _MADE_UP * shrinking.nan_to_num(0).clamp(0, 1))


def _in_stages(dense: Tensor, stages: outputs.Stages, round_some: Callable[[Tensor], Rounded]) -> Factors:
    """Rows that the last block lacks are zeros, which stay so."""
    (count, width), n = stages.rows.shape, len(dense)
    wanted = torch.nn.functional.pad(dense, (0, 0, 0, count * width - n))[stages.rows]
    errors, found = torch.empty_like(wanted), []
    for carry in stages.carries:
        done, own = carry.shape[2], slice(carry.shape[2], carry.shape[2] + carry.shape[1])
        carried = carry @ errors[:, :done]
        rounded = round_some((wanted[:, own] + carried).flatten(0, 1))
        errors[:, own] = rounded.errors.unflatten(0, (count, -1)) - carried
        found.append({name: part.unflatten(0, (count, -1)) for name, part in rounded.parts.items()})
    back = stages.rows.flatten().argsort()[:n]
    return {name: torch.cat([parts[name] for parts in found], 1).flatten(0, 1)[back] for name in found[0]}
