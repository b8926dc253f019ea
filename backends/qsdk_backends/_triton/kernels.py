"""The kernels. No two programs write the same element and none uses atomics, so results repeat to the bit."""

import triton
import triton.language as tl

from qsdk_backends._triton.codebook import codebook_values
from qsdk_backends._triton.grouped import grouped_values
from qsdk_backends._triton.sums import dealt, lane_sums, load_inputs, unit_sums


@triton.jit
def _values(w, outputs, columns, F: tl.constexpr):
    return grouped_values(w, outputs, columns, F) if F.kind == "grouped" else codebook_values(w, outputs, columns, F)


@triton.jit
def _store(out, total, bias, rows, outputs, m, n, stride):
    if bias is not None:
        total += tl.load(bias + outputs, mask=outputs < n, other=0).to(tl.float32)
    place = tl.cast(rows, tl.int64) * stride + outputs
    tl.store(out + place, total.to(out.dtype.element_ty), mask=(rows < m) & (outputs < n))


@triton.jit(do_not_specialize=["n"])
def dequantize(w, order, out, first, n, F: tl.constexpr, OUTPUTS: tl.constexpr, COLUMNS: tl.constexpr):
    """`n` outputs from `first` on. Stored column j goes to column `order[j]`, or with no `order` to column j."""
    blocks = (w.k - 1) // COLUMNS + 1
    rows = (tl.program_id(0) // blocks * OUTPUTS + tl.arange(0, OUTPUTS))[:, None]
    columns = (tl.program_id(0) % blocks * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    weights = _values(w, first + rows, columns, F)
    if order is not None:
        columns = tl.load(order + columns, mask=columns < w.k, other=-1)
        columns = tl.where(columns < 0, w.k, columns)  # a damaged permutation must not write elsewhere
    _store(out, weights, None, rows, columns, n, w.k, w.k)


@triton.jit(do_not_specialize=["m"])
def arrange(x, order, out, m, k, WIDTH: tl.constexpr, COLUMNS: tl.constexpr):
    """Copies x with its columns in the order that `unit_sums` meets them, and pads its rows to a multiple of 128."""
    padded = (k + 127) // 128 * 128
    blocks = (padded - 1) // COLUMNS + 1
    row, start = (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks * COLUMNS
    places = tl.arange(0, COLUMNS)
    inputs = load_inputs(x + row * k, order, start + dealt(places, WIDTH), k, False)
    tl.store(out + row * padded + start + places, inputs, mask=start + places < padded)


@triton.jit(do_not_specialize=["m", "steps", "sharing"])
def product(x, order, arranged, w, bias, out, m, n, steps, experts, sharing, F: tl.constexpr, B: tl.constexpr):
    """A block of rows of x by a block of outputs, over one split of K. `out` is [splits, m, n].

    With `experts`, a block is one row, by its own expert, and each row of x serves `sharing` rows of the result.
    `w` is then the stack as one tall weight, and an index outside it gives NaN.
    """
    row_blocks, split = (m - 1) // B.rows + 1, tl.program_id(1)
    row = tl.program_id(0) % row_blocks * B.rows
    rows = (row + tl.arange(0, B.rows))[None, :]
    outputs = tl.program_id(0) // row_blocks * B.outputs + tl.arange(0, B.outputs)
    count = steps * (B.slices * B.columns)
    first = split * count
    out += split.to(tl.int64) * m * n

    expert, stored, source, added = 0, outputs, row, 0.0
    if experts is not None:
        index, padded = tl.load(experts + row), (n + 63) // 64 * 64
        exists = (index >= 0) & (index < w.n // padded)
        expert, source = tl.where(exists, index, 0).to(tl.int32), row // sharing
        stored, added = expert * padded + outputs, tl.where(exists, 0.0, float("nan"))
    if bias is not None:  # the first split adds it
        added += tl.load(bias + expert * n + outputs, mask=(outputs < n) & (split == 0), other=0).to(tl.float32)
    else:
        added += tl.zeros((B.outputs,), tl.float32)
    x += source.to(tl.int64) * w.k

    if B.kernel == "gemv":
        total = lane_sums(x, order, w, expert, stored, first, count, F, B.columns)
        _store(out, total + added, None, row, outputs, m, n, n)
    else:
        read = tl.minimum(rows, m - 1).to(tl.int64)  # repeating the last row costs less than a mask
        starts = arranged + read * ((w.k + 127) // 128 * 128) if B.arranged else x + (read - row) * w.k
        total = unit_sums(starts, None if B.arranged else order, w, expert, stored, first, count, F, B)
        # A weight too large for float16 makes its sums infinite or NaN, though the true ones may fit.
        if x.dtype.element_ty == tl.float16 and tl.sum(total * 0.0) != 0.0:
            for again in range(tl.minimum(B.rows, m - row)):
                mended = lane_sums(x + tl.cast(again, tl.int64) * w.k, order, w, expert, stored, first, count, F, 32)
                _store(out, mended + added, None, row + again, outputs, m, n, n)
        else:
            _store(out, total + added[:, None], None, rows, outputs[:, None], m, n, n)


@triton.jit(do_not_specialize=["m"])
def finish(
    sums, x, w, bias, out, m, n, first, stride,
    F: tl.constexpr, SPLITS: tl.constexpr, OUTPUTS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """Adds the splits of `sums` [SPLITS, m, n] in order, then the bias, and rounds into out[:, first : first + n].

    With `x`, it also mends overflow. A weight too large for float16 makes its sums infinite or NaN, though the
    true ones may fit, so those are done again in float32.
    """
    blocks = (n - 1) // OUTPUTS + 1
    rows = (tl.program_id(0) // blocks * ROWS + tl.arange(0, ROWS))[:, None]
    outputs = (tl.program_id(0) % blocks * OUTPUTS + tl.arange(0, OUTPUTS))[None, :]
    total = tl.zeros((ROWS, OUTPUTS), tl.float32)
    for split in tl.static_range(SPLITS):
        place = (m.to(tl.int64) * split + rows) * n + outputs
        total += tl.load(sums + place, mask=(rows < m) & (outputs < n), other=0).to(tl.float32)
    if x is not None:
        finite = tl.abs(total) < float("inf")
        if tl.min(finite.to(tl.int32)) == 0:
            total = tl.where(finite, total, _in_float32(x, w, rows, first + outputs, m, F))
    _store(out, total, bias, rows, first + outputs, m, first + n, stride)


@triton.jit
def _in_float32(x, w, rows, outputs, m, F: tl.constexpr):
    total = tl.zeros((rows.shape[0], outputs.shape[1]), tl.float32)
    for start in range(0, w.k, 4):
        columns = start + tl.arange(0, 4)
        inputs = tl.load(x + rows.to(tl.int64) * w.k + columns[None, :], mask=(rows < m) & (columns < w.k), other=0)
        total += tl.sum(inputs.to(tl.float32)[:, :, None] * _values(w, outputs, columns[:, None], F)[None, :, :], 1)
    return total
