"""A case too large for the oracle repeats a small one, with periods that no power of two shares."""

import dataclasses

import torch

from qsdk import _ops
from qsdk._conformance.case import Case
from qsdk._conformance.compare import expect_dense, expect_product
from qsdk._conformance.operands import make_operands
from qsdk._conformance.outcome import Failure, NotRun
from qsdk._conformance.target import Target
from qsdk._dispatch.prepare import prepare_weight
from qsdk._ops import operators
from qsdk._spec.packing import TILE, ceil_div
from qsdk._spec.weight import QuantizedWeight, resized

TILES, ROWS = 3, 19


def check_repeated(case: Case, target: Target) -> None:
    """N is a multiple of the tile."""
    period = TILES * TILE
    small = make_operands(dataclasses.replace(case, n=period, lead=(min(case.rows, ROWS),)))
    try:
        tiles = (torch.arange(case.n // TILE) % TILES).to(target.device)
        parts = small.weight.to(target.device).tensors
        tensors = {name: part[tiles] if part.dim() > 1 else part for name, part in parts.items()}
        weight = QuantizedWeight(resized(small.weight.format, case.n), tensors, small.weight.dtype)
        if case.operator == "embedding":
            indices = torch.linspace(0, case.n - 1, case.rows, dtype=torch.float64).long()
            got = _ops.embedding(indices.to(target.device), prepare_weight(weight) if target.uploads else weight)
            return expect_dense(got, dataclasses.replace(small, indices=indices % period))
        weight = prepare_weight(weight)
        if case.operator == "dequantize":
            got, periods = _ops.dequantize(weight), (period, case.k)
            expect_dense(got[:period], small)
        else:
            x = small.x[torch.arange(case.rows) % len(small.x)]
            bias = None if small.bias is None else small.bias[torch.arange(case.n) % period].to(target.device)
            got, periods = getattr(_ops, case.operator)(x.to(target.device), weight, bias), (len(small.x), period)
            rounding = target.rounding(getattr(operators, case.operator.upper()), weight.format, x)
            expect_product(got[: len(small.x), :period], small, rounding=rounding)
    except (MemoryError, torch.OutOfMemoryError) as error:
        raise NotRun(f"not enough memory: {error}") from None
    first = got[: periods[0], : periods[1]].repeat(1, ceil_div(got.shape[1], periods[1]))[:, : got.shape[1]]
    for start in range(0, len(got), periods[0]):
        block = got[start : start + periods[0]]
        if not torch.equal(block, first[: len(block)]):
            row, column = (block != first[: len(block)]).nonzero()[0].tolist()
            raise Failure(
                f"the first wrong element is {[start + row, column]}: "
                f"expected {first[row, column]:.9g}, got {block[row, column]:.9g}"
            )
    return None
