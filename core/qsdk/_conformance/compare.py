"""Holds a result against the oracle, element by element."""

import dataclasses
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from qsdk._conformance import oracle
from qsdk._conformance.case import Case
from qsdk._conformance.diagnose import Mismatch, Model, describe_mismatch
from qsdk._conformance.operands import Operands
from qsdk._conformance.oracle import Array, numbers, rounded
from qsdk._conformance.outcome import Failure
from qsdk._dispatch.interface import InputRounding
from qsdk._spec.slicing import take_rows


def expect_dense(got: Tensor, operands: Operands) -> None:
    """All of the weight, or the rows that the operands' indices name."""
    if not operands.decoded:
        wanted = operands.weight if operands.indices is None else take_rows(operands.weight, operands.indices.flatten())
        rows_got, own = got.reshape(wanted.shape), dataclasses.replace(operands, weight=wanted, indices=None)
        return _in_slabs(own, lambda outputs, slab: expect_dense(rows_got[outputs], slab))
    rows = slice(None) if operands.indices is None else operands.indices.flatten().numpy()
    bound = None if operands.exact else oracle.dequantize_bound(operands.dense, got.dtype)[rows]
    return _expect(got, lambda x, values, bias: values[rows], bound, operands, None, None)


def expect_product(
    got: Tensor, operands: Operands, backward: bool = False, rounding: InputRounding | None = None
) -> None:
    if not operands.decoded and backward:
        operands = dataclasses.replace(operands, decoded=(oracle.decode(operands.weight),))
    if not operands.decoded:
        return _in_slabs(operands, lambda outputs, slab: expect_product(got[..., outputs], slab, False, rounding))
    x = numbers(operands.x)
    bias = None if backward or operands.bias is None else numbers(operands.bias)
    dense = operands.dense.T if backward else operands.dense
    broken = ~np.isfinite(x).all(1)
    finite = np.where(broken[:, None], 0, x) if broken.any() else x
    bound = None if operands.exact else oracle.product_bound(finite, dense, bias, got.dtype, operands.random_signs)
    if bound is not None and not backward and operands.weight.format.activations == "int8":
        bound = bound + oracle.int8_allowance(finite, operands.weight, dense, operands.random_signs)
    if rounding:
        if bound is None:  # the weights are still exact, but the sums no longer are
            unrounded = dataclasses.replace(dense, rounded=0 * dense.rounded)
            bound = oracle.product_bound(finite, unrounded, bias, got.dtype, operands.random_signs)
        bound = bound + oracle.rounding_allowance(finite, operands.weight, dense, rounding, operands.random_signs)

    def model(x: Array | None, values: Array, bias: Array | None) -> Array:
        assert x is not None
        return oracle.product(x, values.T if backward else values, bias)

    return _expect(got, model, bound, operands, x, bias)


def true_result(case: Case, operands: Operands) -> Tensor:
    """In float64, with NaN for a row whose index is outside the weight."""
    if case.stacked:
        assert operands.indices is not None
        routes, plain = (
            operands.indices.flatten(),
            dataclasses.replace(case, operator="backward" if case.backward else "linear"),
        )
        true = torch.full((case.rows, case.k if case.backward else case.n), torch.nan, dtype=torch.float64)
        for index in (index for index in routes.unique().tolist() if 0 <= index < case.experts):
            own = operands.expert(index, routes == index)
            true[routes == index] = true_result(dataclasses.replace(plain, lead=(len(own.x),)), own)
        return true.view(*case.lead, true.shape[1])
    slabs = [(slice(None), operands)] if operands.decoded else operands.slabs()
    x, pieces = operands.x.double(), []
    for outputs, slab in slabs:
        values, bias = torch.from_numpy(slab.dense.values), 0 if slab.bias is None else slab.bias.double()
        if case.operator in ("dequantize", "embedding"):
            pieces.append(values)
        else:
            pieces.append(x[:, outputs] @ values if case.backward else x @ values.T + bias)
    if case.operator in ("dequantize", "embedding"):
        return torch.cat(pieces)[... if operands.indices is None else operands.indices]
    true = torch.stack(pieces).sum(0) if case.backward else torch.cat(pieces, 1)
    return true.view(*case.lead, true.shape[1])


def _in_slabs(operands: Operands, check: Callable[[slice, Operands], None]) -> None:
    for outputs, slab in operands.slabs():
        try:
            check(outputs, slab)
        except Failure as failure:
            whole = outputs.stop - outputs.start == operands.weight.shape[0]
            raise (
                failure if whole else failure.within(f"among outputs {outputs.start} to {outputs.stop - 1}")
            ) from None


def _expect(
    result: Tensor, model: Model, bound: Array | None, operands: Operands, x: Array | None, bias: Array | None
) -> None:
    """With no bound, the result must be the true one rounded once. A row of x that is not finite gives any such row."""
    true = model(x, operands.dense.values, bias)
    got, expected = numbers(result).reshape(true.shape), rounded(true, result.dtype) if bound is None else true
    if bound is None and np.array_equal(got, expected):
        return
    with np.errstate(invalid="ignore"):
        excess = np.abs(got - expected) - (0 if bound is None else bound)
    wrong, broken = ~(excess <= 0) & (got != expected), ~np.isfinite(true)
    if bound is not None and np.isinf(got).any():  # which is how a result past the dtype rounds
        wrong &= ~np.isinf(got) | (got != rounded(true + np.copysign(bound, true), result.dtype))
    wrong[broken] = np.isfinite(got[broken])
    if not wrong.any():
        return
    tensors = {**operands.saved(), "expected": torch.from_numpy(expected), "actual": result.reshape(true.shape)}
    if wrong[broken].any():
        raise Failure("a row of x that holds NaN or infinity came out finite", tensors)
    worst = np.unravel_index(np.where(wrong, np.nan_to_num(excess, nan=np.inf), 0).argmax(), true.shape)
    allowed = "it must be exact" if bound is None else f"allowed error {bound[worst]:.3g}"
    message = (
        f"{wrong.sum()} of {wrong.size} elements are wrong; the worst is {[int(i) for i in worst]}: "
        f"expected {expected[worst]:.9g}, got {got[worst]:.9g} ({allowed})"
    )
    mismatch = Mismatch(got, true, wrong, 0 if bound is None else bound, result.dtype, model, operands, x, bias)
    raise Failure("\n".join([message, *describe_mismatch(mismatch)]), tensors)
