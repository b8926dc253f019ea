"""Holds a result against the oracle, element by element."""

import dataclasses

import numpy as np
import torch
from torch import Tensor

from qsdk._conformance import oracle
from qsdk._conformance.diagnose import Mismatch, Model, guess_cause
from qsdk._conformance.operands import Operands
from qsdk._conformance.oracle import Array
from qsdk._conformance.outcome import Failure
from qsdk._dispatch.interface import InputRounding


def numbers(tensor: Tensor) -> Array:
    return tensor.detach().cpu().double().numpy()


def expect_dense(got: Tensor, operands: Operands, rows: Array | slice = slice(None)) -> None:
    bound = None if operands.exact else oracle.dequantize_bound(operands.dense, got.dtype)[rows]
    _expect(got, lambda dense, _: dense.values[rows], bound, operands, None)


def expect_product(
    got: Tensor, operands: Operands, backward: bool = False, rounding: InputRounding | None = None
) -> None:
    x = numbers(operands.x)
    bias = None if backward or operands.bias is None else numbers(operands.bias)
    broken = ~np.isfinite(x).all(1)
    if broken.any():
        got = got.detach().cpu().reshape(len(x), -1)
        if np.isfinite(numbers(got)[broken]).any():
            raise Failure("a row of x that holds NaN or infinity came out finite")
        got, x = got[torch.from_numpy(~broken)], x[~broken]
    dense = operands.dense.T if backward else operands.dense
    bound = None if operands.exact else oracle.product_bound(x, dense, bias, got.dtype, operands.random_signs)
    if bound is not None and not backward and operands.weight.format.activations == "int8":
        bound = bound + oracle.int8_allowance(x, operands.weight, dense, operands.random_signs)
    if rounding:
        if bound is None:  # the weights are still exact, but the sums no longer are
            unrounded = dataclasses.replace(dense, rounded=0 * dense.rounded)
            bound = oracle.product_bound(x, unrounded, bias, got.dtype, operands.random_signs)
        bound = bound + oracle.rounding_allowance(x, operands.weight, dense, rounding, operands.random_signs)
    _expect(got, lambda w, added: oracle.product(x, w.T if backward else w, added), bound, operands, bias)


def _expect(result: Tensor, model: Model, bound: Array | None, operands: Operands, bias: Array | None) -> None:
    """With no bound, the result must be the true one rounded once."""
    expected = model(operands.dense, bias)
    got = numbers(result).reshape(expected.shape)
    if bound is None:
        expected = numbers(torch.from_numpy(expected).to(result.dtype))
    with np.errstate(invalid="ignore"):
        excess = np.nan_to_num(np.abs(got - expected) - (0 if bound is None else bound), nan=np.inf)
    wrong = excess > 0
    if not wrong.any():
        return
    worst = np.unravel_index(excess.argmax(), excess.shape)
    allowed = "it must be exact" if bound is None else f"allowed error {bound[worst]:.3g}"
    message = (
        f"{wrong.sum()} of {wrong.size} elements are wrong; the worst is {[int(i) for i in worst]}: "
        f"expected {expected[worst]:.9g}, got {got[worst]:.9g} ({allowed})"
    )
    cause = guess_cause(Mismatch(got, expected, wrong, result.dtype, model, operands, bias))
    raise Failure(message + (f"\nlikely cause: {cause}" if cause else ""))
