"""Guesses why a result is wrong, by making each common mistake in the oracle and seeing which one fits."""

import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch

from qsdk._conformance import oracle
from qsdk._conformance.operands import Operands
from qsdk._conformance.oracle import Array, Dense
from qsdk._spec.format import GroupedFormat

Model = Callable[[Dense, Array | None], Array]  # the operator, as a function of weight and bias


@dataclass(frozen=True)
class Mismatch:
    got: Array
    expected: Array
    wrong: Array
    dtype: torch.dtype
    model: Model
    operands: Operands
    bias: Array | None


def guess_cause(case: Mismatch) -> str | None:
    got, expected = case.got, case.expected
    if not np.isfinite(got).all():
        if not np.isnan(got).any():
            return "overflow: a partial or unscaled sum, or a scale, was held in 16 bits"
        if case.dtype == torch.float16 and np.isinf(got).any():
            return "overflow in 16 bits, and then infinity minus infinity"
        where = _where(case.wrong)
        return "NaN: an element never written, or a read outside a buffer" + (f"; {where}" if where else "")
    error = np.abs(got - expected).max()
    with np.errstate(all="ignore"):
        for cause, result in _mistakes(case):
            if np.abs(got - result).max() < error / 10:
                return cause
    if error < np.abs(expected).max() / 30:
        return "lost precision: a sum or a value held in too few bits, or rounded more than once"
    return _where(case.wrong)


def _where(wrong: Array) -> str | None:
    rows, columns = np.flatnonzero(wrong.any(1)), np.flatnonzero(wrong.any(0))
    for indices, total, what in ((columns, wrong.shape[1], "columns"), (rows, wrong.shape[0], "rows")):
        first = indices[0]
        if first and len(indices) > 0.7 * (total - first) and (first % 4 == 0 or first in (1, total - 1)):
            return f"only the tail is wrong: the result's {what} from {first} on, of {total}"
    return None


def _mistakes(case: Mismatch) -> Iterator[tuple[str, Array]]:
    dense, weight = case.operands.dense, case.operands.weight
    values, (n, k) = dense.values, weight.format.shape

    def with_values(wrong: Array) -> Array:
        return case.model(dataclasses.replace(dense, values=wrong), case.bias)

    if case.bias is not None:
        yield "the bias is not added", case.model(dense, None)
        yield "the bias is added twice", case.model(dense, 2 * case.bias)
    yield "the weight is transposed", with_values(values.T.reshape(n, k))
    yield "the weight is transposed", with_values(values.reshape(k, n).T)
    for kept in sorted({k - 1, *(k - k % step for step in (8, 16, 32, 64, 128, 256))} - {0, k}):
        shortened = with_values(values * (np.arange(k) < kept))
        yield f"only the tail is wrong: K's columns from {kept} on are dropped", shortened
    if isinstance(weight.format, GroupedFormat):
        for cause, misread in _misreadings(weight.format, oracle.arrays(weight)):
            yield cause, with_values(misread)
    factor = (case.got * case.expected).sum() / (case.expected**2).sum()
    yield f"every value is {factor:.4g} times what it should be", factor * case.expected


def _misreadings(format: GroupedFormat, stored: dict[str, Array]) -> Iterator[tuple[str, Array]]:
    def decoded(format: GroupedFormat = format, **changed: Array) -> Array:
        return oracle.decode_arrays(format, {**stored, **changed}).values

    codes = stored["codes"].view(np.uint32)
    swapped = (codes >> 4 & 0x0F0F0F0F | (codes & 0x0F0F0F0F) << 4).view(np.int32)
    if format.bits == 4:
        yield "nibbles are swapped: the low one comes first", decoded(codes=swapped)
    backwards = swapped if format.bits == 4 else stored["codes"]
    yield "each word is read from its high end: the low bits come first", decoded(codes=backwards.byteswap())

    def with_table(entries: Array) -> Array:
        if format.table:
            return decoded(table=entries.astype(np.float32).view(np.int32))
        tabled = dataclasses.replace(format, table=True, zero_point=0)
        return decoded(tabled, table=(entries - format.zero_point).astype(np.float32).view(np.int32))

    plain, half = np.arange(2.0**format.bits), 2 ** (format.bits - 1)
    table = stored["table"].view(np.float32) if format.table else plain
    yield "the zero point is off by one (too high)", with_table(table - 1)
    yield "the zero point is off by one (too low)", with_table(table + 1)
    yield "codes are read as signed: they are unsigned", with_table(np.where(plain < half, plain, plain - 2 * half))
    yield "codes are read as two's complement", with_table((plain + half) % (2 * half))
    if format.table:
        yield "the table is ignored", with_table(plain)
        yield "the table is ignored", with_table(plain - half)
    if format.zero_point:
        yield "the zero point is not subtracted", with_table(plain + format.zero_point)
    if format.zeros:
        yield "the zeros are ignored", decoded(zeros=np.zeros_like(stored["zeros"]))
        yield "the zeros are ignored", decoded(zeros=np.full_like(stored["zeros"], half))
    if format.offsets:
        yield "the offsets are ignored", decoded(offsets=np.zeros_like(stored["offsets"]))
    if format.permuted:
        yield "the permutation is ignored", decoded(permutation=np.arange(format.shape[1]))
        yield "the permutation is applied backwards", decoded(permutation=np.argsort(stored["permutation"]))
    scales = stored["scales"]
    yield "every group uses the first group's scale", decoded(scales=np.broadcast_to(scales[:, :1], scales.shape))
    if format.scale_type == "bfloat16":
        yield "bfloat16 scales are read as float16", decoded(dataclasses.replace(format, scale_type="float16"))
