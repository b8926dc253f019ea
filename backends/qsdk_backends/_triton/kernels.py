"""The kernels. No two programs write the same element and none uses atomics, so results repeat to the bit."""

import triton
import triton.language as tl

from qsdk_backends._triton.codebook import codebook_values
from qsdk_backends._triton.grouped import grouped_values, word_terms


@triton.jit
def _values(w, outputs, columns, F: tl.constexpr):
    return grouped_values(w, outputs, columns, F) if F.kind == "grouped" else codebook_values(w, outputs, columns, F)


@triton.jit
def _store(out, total, bias, rows, outputs, m, n, stride):
    if bias is not None:
        total += tl.load(bias + outputs, mask=outputs < n, other=0).to(tl.float32)
    place = rows.to(tl.int64) * stride + outputs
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


@triton.jit
def _row_sums(x, w, expert, outputs, steps, F: tl.constexpr, COLUMNS: tl.constexpr):
    """The row at `x` by a block of outputs, over this program's split of K."""
    PER_WORD: tl.constexpr = 32 // F.bits
    WORDS: tl.constexpr = COLUMNS // PER_WORD
    total = tl.zeros((outputs.shape[0], WORDS), tl.float32)  # lanes are summed once, after the loop
    for step in range(steps):
        words = (tl.program_id(1) * steps + step) * WORDS + tl.arange(0, WORDS)
        columns = words[:, None] * PER_WORD + tl.arange(0, PER_WORD)[None, :]
        inputs = tl.load(x + columns, mask=columns < w.k, other=0).to(tl.float32)
        levels, scale, shift = word_terms(w, expert, outputs[:, None], words[None, :], F)
        total += tl.sum(levels * inputs[None, :, :], 2) * scale
        if F.shifted:
            total += shift * tl.sum(inputs, 1)[None, :]
    return tl.sum(total, 1)


@triton.jit(do_not_specialize=["m", "steps"])
def gemv(x, w, bias, out, m, n, steps, F: tl.constexpr, OUTPUTS: tl.constexpr, COLUMNS: tl.constexpr):
    """One row of x by a block of outputs, over one split of K. `out` is [splits, m, n]."""
    row, split = tl.program_id(0) % m, tl.program_id(1)
    outputs = tl.program_id(0) // m * OUTPUTS + tl.arange(0, OUTPUTS)
    total = _row_sums(x + row.to(tl.int64) * w.k, w, 0, outputs, steps, F, COLUMNS)
    _store(out + split.to(tl.int64) * m * n, total, bias, row, outputs, m, n, n)


@triton.jit(do_not_specialize=["m", "steps", "sharing"])
def routed_gemv(
    x, w, bias, out, m, n, steps, experts, sharing, F: tl.constexpr, OUTPUTS: tl.constexpr, COLUMNS: tl.constexpr
):
    """As `gemv`, by the row's own expert. `w` is the stack as one tall weight. An index outside it gives NaN.

    Each row of x serves `sharing` rows of the result.
    """
    row, split, padded = tl.program_id(0) % m, tl.program_id(1), (n + 63) // 64 * 64
    outputs = tl.program_id(0) // m * OUTPUTS + tl.arange(0, OUTPUTS)
    index = tl.load(experts + row, mask=row < m, other=0)
    exists = (index >= 0) & (index < w.n // padded)
    expert = tl.where(exists, index, 0).to(tl.int32)
    x += (row // sharing).to(tl.int64) * w.k
    total = _row_sums(x, w, expert, expert * padded + outputs, steps, F, COLUMNS)
    if bias is not None:  # the first split adds it
        total += tl.load(bias + expert * n + outputs, mask=(outputs < n) & (split == 0), other=0).to(tl.float32)
    _store(out + split.to(tl.int64) * m * n, tl.where(exists, total, float("nan")), None, row, outputs, m, n, n)


@triton.jit(do_not_specialize=["m", "steps"])
def matmul(
    x, w, bias, out, m, n, steps, F: tl.constexpr, OUTPUTS: tl.constexpr, COLUMNS: tl.constexpr, ROWS: tl.constexpr
):
    """As `gemv`, for a block of rows on the matrix units. It computes W @ x.T: the left operand is the one that
    those units take from registers, and the right one may be narrow.
    """
    WORDS: tl.constexpr = COLUMNS * F.bits // 32
    row_blocks, split = (m - 1) // ROWS + 1, tl.program_id(1)
    rows = (tl.program_id(0) % row_blocks * ROWS + tl.arange(0, ROWS))[None, :]
    outputs = (tl.program_id(0) // row_blocks * OUTPUTS + tl.arange(0, OUTPUTS))[:, None]
    x += rows.to(tl.int64) * w.k
    total = tl.zeros((OUTPUTS, ROWS), tl.float32)
    for step in range(steps):
        words = (split * steps + step) * WORDS + tl.arange(0, WORDS)[None, :]
        columns = (split * steps + step) * COLUMNS + tl.arange(0, COLUMNS)[:, None]
        inputs = tl.load(x + columns, mask=(rows < m) & (columns < w.k), other=0)
        levels, scale, shift = word_terms(w, 0, outputs, words, F)
        weights = levels * scale[:, :, None]
        if F.shifted:
            weights += shift[:, :, None]
        total = tl.dot(tl.reshape(weights.to(inputs.dtype), (OUTPUTS, COLUMNS)), inputs, total)
    _store(out + split.to(tl.int64) * m * n, total, bias, rows, outputs, m, n, n)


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
