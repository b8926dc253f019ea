"""Says what a wrong result shows. A cause is named only if making that one mistake in the oracle gives the result."""

import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch

from qsdk._conformance import oracle
from qsdk._conformance.operands import Operands
from qsdk._conformance.oracle import Array, rounded
from qsdk._spec.format import GroupedFormat

Model = Callable[[Array | None, Array, Array | None], Array]  # the operator, as a function of x, weight and bias
Mistakes = Iterator[tuple[str, Array]]
LEAST_WRONG = 6  # fewer elements could fit a mistake by chance
_WRAPS = range(8, 17)  # an index may be narrow, or start again with each piece that is staged
MAX_WEIGHTS = 2**22  # each mistake makes them again


@dataclass(frozen=True)
class Mismatch:
    got: Array
    true: Array
    wrong: Array
    bound: Array | float
    dtype: torch.dtype
    model: Model
    operands: Operands
    x: Array | None
    bias: Array | None


def describe_mismatch(case: Mismatch) -> Iterator[str]:
    with np.errstate(all="ignore"):
        telling = case.wrong.sum() >= LEAST_WRONG and case.operands.dense.values.size <= MAX_WEIGHTS
        causes = {cause for cause, result in (_mistakes(case) if telling else ()) if _explains(result, case)}
        if pattern := ", and ".join(filter(None, (_where(case.wrong), None if len(causes) == 1 else _what(case)))):
            yield f"pattern: {pattern}"
    if len(causes) == 1:
        yield f"likely cause: {causes.pop()}"


def _explains(result: Array, case: Mismatch) -> bool:
    """Whether it gives every element, and leaves much less error than the true result does."""
    result, finite = rounded(result, case.dtype), np.isfinite(case.got)
    # Many mistakes give NaN or infinity, so those are no evidence for one.
    if (case.wrong & finite).sum() < LEAST_WRONG or (np.isfinite(result) != finite).any():
        return False
    left, whole = (np.abs(case.got - other)[finite] for other in (result, rounded(case.true, case.dtype)))
    sizes = np.abs(np.where(finite, result, 0))
    slack = case.bound + 2 * oracle.UNIT_ROUNDOFF[case.dtype] * sizes + 2.0**-20 * sizes.max()
    return bool((left <= slack[finite]).all() and 10 * left.sum() <= whole.sum())


def _where(wrong: Array) -> str | None:
    """A run of rows or columns that is mostly wrong, with enough that is right outside it."""
    for axis, what in enumerate(("column", "row")):
        first, last = np.flatnonzero(wrong.any(axis))[[0, -1]]
        run = wrong.take(range(first, last + 1), 1 - axis)
        if run.mean() > 0.7 and min(run.size, wrong.size - run.size) >= LEAST_WRONG:
            which = f"{what} {first}" if first == last else f"{what}s {first} to {last}"
            return f"the errors are only in {which}, of {wrong.shape[1 - axis]}"
    return None


def _what(case: Mismatch) -> str | None:
    got, true = case.got[case.wrong], case.true[case.wrong]
    if np.isnan(got).all():
        return "the wrong elements are NaN, which is also what guard bytes and unwritten buffers read as"
    if not np.isfinite(got).any():
        return "the wrong elements are not finite"
    if not got.any():
        return "the wrong elements are zero"
    factor = (got * true).sum() / (true**2).sum()
    if len(got) >= LEAST_WRONG and np.abs(got - factor * true).max() < np.abs(got - true).max() / 20:
        return f"the wrong elements are {factor:.4g} times what they should be"
    if (share := np.abs(got - true).max() / np.abs(case.true).max()) < 1 / 30:
        return f"the errors are small, up to {share:.1e} of the largest element"
    return None


def _mistakes(case: Mismatch) -> Mistakes:
    x, values, bias, weight = case.x, case.operands.dense.values, case.bias, case.operands.weight
    for cause, misread in _misplacings(values, _cut_that_fits(case)):
        yield cause, case.model(x, misread, bias)
    if x is not None and case.dtype != torch.float32:
        yield from _narrow_sums(case, x)
    if isinstance(weight.format, GroupedFormat) and values.size <= MAX_WEIGHTS / 8:
        for cause, misread in _misreadings(weight.format, oracle.arrays(weight)):
            yield cause, case.model(x, misread, bias)
    for cause, inputs in _misread_inputs(x, case.dtype) if x is not None else ():
        yield cause, case.model(inputs, values, bias)
    if bias is not None:
        plain = case.model(x, values, None)
        yield "the bias is not added", plain
        yield "the bias is added after the result is rounded", rounded(plain, case.dtype) + bias
        for times in (2, 3, 4, 8, 16):
            yield f"the bias is added {'twice' if times == 2 else f'{times} times'}", plain + times * bias
    nearest, largest = torch.tensor(case.true, dtype=case.dtype), torch.finfo(case.dtype).max
    lower = oracle.numbers(nearest.nextafter(torch.zeros_like(nearest)))
    too_far = np.abs(oracle.numbers(nearest)) > np.abs(case.true)
    if np.abs(case.true).max() > largest:
        yield "a result too large for the dtype is clamped: it must be infinite", case.true.clip(-largest, largest)
    else:
        yield "the result is rounded toward zero, not to the nearest", np.where(too_far, lower, case.true)


def _cut_that_fits(case: Mismatch) -> int:
    """How many columns, in eights, a product would have to stop at to give its first few wrong elements."""
    (rows, outputs), values = np.argwhere(case.wrong)[:8].T, case.operands.dense.values
    if case.x is None or case.true.shape[1] != len(values) or case.x.shape[1] != values.shape[1]:
        return 0
    tails = (case.x[rows] * values[outputs])[:, ::-1].cumsum(1)[:, ::-1][:, ::8]
    misses = np.abs((case.true - case.got)[rows, outputs, None] - tails).sum(0)
    return 8 * int(np.nan_to_num(misses, nan=np.inf).argmin())


def _narrow_sums(case: Mismatch, x: Array) -> Mistakes:
    depth = x.shape[1]
    for run in (2**power for power in range(5, 15) if 1 < depth / 2**power <= 16):
        total = np.zeros_like(case.true)
        for start in range(0, depth, run):
            own = x * ((start <= np.arange(depth)) & (np.arange(depth) < start + run))
            last = start + run >= depth
            total = rounded(
                total + case.model(own, case.operands.dense.values, case.bias if last else None), case.dtype
            )
        yield "partial sums are held in 16 bits", total


def _misplacings(values: Array, cut: int) -> Mistakes:
    n, k = values.shape
    yield "the weight is transposed", values.T.reshape(n, k)
    yield "the weight is transposed", values.reshape(k, n).T
    for kept in {k - 1, cut, *(k - k % 2**power for power in range(2, 17))} - {0, k}:
        if kept > k / 2:
            yield f"the weight's columns from {kept} on, of {k}, are left out", values * (np.arange(k) < kept)
    for bits in _WRAPS:
        if n > 2**bits:
            yield f"the index of the weight's row wraps at {bits} bits", values[np.arange(n) % 2**bits]
        if k > 2**bits:
            yield f"the index of the weight's column wraps at {bits} bits", values[:, np.arange(k) % 2**bits]


def _misread_inputs(x: Array, dtype: torch.dtype) -> Mistakes:
    ten_bits = "x is rounded to 10 bits of fraction, as in float16 or TF32"
    yield "x is rounded to bfloat16", rounded(x, torch.bfloat16)
    yield "x passes through float16" if dtype == torch.bfloat16 else ten_bits, rounded(x, torch.float16)
    if dtype == torch.float32:
        patterns = x.astype(np.float32).view(np.int32)
        for nudge in (0, 0x1000):
            yield ten_bits, (patterns + nudge & ~0x1FFF).view(np.float32).astype(np.float64)
    if dtype == torch.float16:
        yield "subnormal inputs are flushed to zero", x * (np.abs(x) >= 2.0**-14)
    for run in (x.shape[1], oracle.INT8_BLOCK):
        steps = np.maximum.reduceat(np.abs(x), np.arange(0, x.shape[1], run), 1).repeat(run, 1)[:, : x.shape[1]] / 127
        yield "x is quantized to int8", np.nan_to_num((x / steps).round() * steps)
    largest = np.abs(x).max(1, keepdims=True)
    yield "inputs far smaller than the largest in their row are lost", x * (np.abs(x) > largest * 2.0**-13)
    if len(x) > 2:
        yield "every row is computed from the first row of x", x[:1].repeat(len(x), 0)
    for bits in _WRAPS:
        if len(x) > 2**bits:
            yield f"the index of the row of x wraps at {bits} bits", x[np.arange(len(x)) % 2**bits]


def _misreadings(format: GroupedFormat, stored: dict[str, Array]) -> Mistakes:
    def decoded(format: GroupedFormat = format, **changed: Array) -> Array:
        return oracle.decode_arrays(format, {**stored, **changed}).values

    if format.float_codes:
        yield "float codes are read as integers", decoded(dataclasses.replace(format, float_codes=False))
        sizes = stored["codes"].view(np.uint8) & 127
        flushed = stored["codes"].view(np.uint8) * (sizes > 7)
        yield "subnormal codes are flushed to zero", decoded(codes=flushed.view(np.int32))
    if format.narrow_type == "e4m3":
        yield "E4M3 scales are read as integers", decoded(dataclasses.replace(format, narrow_type="int8"))
        yield (
            "subnormal E4M3 scales are flushed to zero",
            decoded(scales=stored["scales"] * (stored["scales"] & 127 > 7)),
        )
    if format.float_codes or format.lattice:  # the mistakes below are about plain codes
        return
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
    if scales.shape[1] > 2:  # with two groups, any wrong choice of a group looks like this
        yield "every group uses the first group's scale", decoded(scales=np.broadcast_to(scales[:, :1], scales.shape))
    for bits in (bits for bits in _WRAPS if 2**bits < format.shape[1] and 2**bits % format.group_size == 0):
        groups = np.arange(scales.shape[1]) % (2**bits // format.group_size)
        wrapped = {name: stored[name][:, groups] for name in ("scales", "zeros", "offsets") if name in stored}
        yield f"the index of the group starts again every {2**bits} columns", decoded(format, **wrapped)
    if format.scale_type == "bfloat16":
        yield "bfloat16 scales are read as float16", decoded(dataclasses.replace(format, scale_type="float16"))
    if format.scale_type == "float16" and not format.super_size:
        yield "subnormal scales are flushed to zero", decoded(scales=scales * (scales & 0x7C00 != 0))
    if format.scale_type == "float16" and format.super_size:
        wide = {name: part * (part & 0x7C00 != 0) for name, part in stored.items() if name.startswith("super_")}
        yield "subnormal super scales are flushed to zero", decoded(format, **wide)
