"""The main loops: a block of outputs by one row on the float32 lanes, or by a block of rows on the matrix units.

Each covers columns `first` to `first + count` of K, in whole steps.
"""

import triton
import triton.language as tl

from qsdk_backends._triton.bits import load_or
from qsdk_backends._triton.grouped import run_terms
from qsdk_backends._triton.nibbles import nibble_weights, table_bytes, true_sums
from qsdk_backends._triton.ptx import halves, pair


@triton.jit
def load_inputs(x, order, columns, k, INSIDE: tl.constexpr):
    """Stored columns of the rows at `x`, and zero past `k`. With `order`, stored column j is column `order[j]`."""
    if order is not None:
        columns = load_or(-1, order + columns, columns < k, INSIDE)
        inputs = load_or(0, x + columns, (columns >= 0) & (columns < k), False)  # the permutation may be damaged
    else:
        inputs = load_or(0, x + columns, columns < k, INSIDE)
    return inputs


@triton.jit
def _runs(first, step, COLUMNS: tl.constexpr):
    """In 64 bits from the start, so that the compiler can share one address between a thread's loads."""
    return (first // 32).to(tl.int64) + tl.cast(step, tl.int64) * (COLUMNS // 32) + tl.arange(0, COLUMNS // 32)


@triton.jit
def lane_sums(x, order, w, expert, outputs, first, count, F: tl.constexpr, COLUMNS: tl.constexpr):
    """[outputs], for the row at `x`."""
    PIECES: tl.constexpr = 32 // F.piece
    total = tl.zeros((outputs.shape[0], COLUMNS // 32, PIECES), tl.float32)  # lanes are summed once, after the loop
    within = tl.arange(0, PIECES)[:, None] * F.piece + tl.arange(0, F.piece)[None, :]
    for step in range(count // COLUMNS):
        runs = _runs(first, step, COLUMNS)
        inputs = load_inputs(x, order, runs[:, None, None] * 32 + within[None, :, :], w.k, F.inside).to(tl.float32)
        levels, scale, shift = run_terms(w, expert, outputs, runs, F)
        total += tl.sum(levels * inputs[None, :, :, :], 3) * scale
        if F.shifted:
            total += shift * tl.sum(inputs, 2)[None, :, :]
    return tl.sum(tl.sum(total, 2), 1)


@triton.jit
def dealt(places, WIDTH: tl.constexpr):
    """The column that a matrix unit meets at each place along K.

    Four threads share a row of its left operand, and take `WIDTH` places each in turn. A sum does not care for the
    order of its terms, so each is dealt a whole run of 32 columns, which it can decode without the others.
    """
    if WIDTH < 32:
        places = places // 128 * 128 + places // WIDTH % 4 * 32 + places % 128 // (4 * WIDTH) * WIDTH + places % WIDTH
        places = tl.max_contiguous(tl.multiple_of(places, WIDTH), WIDTH)
    return places


@triton.jit
def _deal(weights, B: tl.constexpr):
    """[slices, outputs, columns] in the order of `dealt`, and with one slice, without that dimension."""
    BLOCK: tl.constexpr = 128 if B.width < 32 else 32
    weights = tl.reshape(weights, (B.outputs, B.slices, B.columns // BLOCK, BLOCK // 32, 32 // B.width, B.width))
    weights = tl.permute(weights, (1, 0, 2, 4, 3, 5))
    return tl.reshape(weights, (B.slices, B.outputs, B.columns) if B.slices > 1 else (B.outputs, B.columns))


@triton.jit
def unit_sums(x, order, w, expert, outputs, first, count, F: tl.constexpr, B: tl.constexpr):
    """[outputs, rows], for the rows at `x`, which is [1, rows].

    It computes W @ x.T: the left operand is the one that the units take from registers, and the right may be narrow.
    """
    STEP: tl.constexpr = B.slices * B.columns
    DTYPE: tl.constexpr = x.dtype.element_ty
    places = tl.arange(0, B.columns)
    columns = (places if B.arranged else dealt(places, B.width))[:, None]
    if B.slices > 1:  # Triton gives each warp its own member of a batch
        columns = tl.arange(0, B.slices)[:, None, None] * B.columns + columns[None, :, :]
        x = x[None, :, :]
        total = tl.zeros((B.slices, B.outputs, B.rows), tl.float32)
    else:
        total = tl.zeros((B.outputs, B.rows), tl.float32)
    if F.nibbles and F.ptx:
        table = table_bytes(w, expert, DTYPE)
    length = (w.k + 127) // 128 * 128 if B.arranged else w.k

    for step in range(count // STEP):
        inputs = load_inputs(x, order, first.to(tl.int64) + tl.cast(step, tl.int64) * STEP + columns, length, F.inside)
        runs = _runs(first, step, STEP)
        if F.nibbles and F.ptx:
            weights = nibble_weights(w, table, outputs, runs, F, DTYPE)
        else:
            weights, scale, shift = run_terms(w, expert, outputs, runs, F)
            weights *= scale[:, :, :, None]
            if F.shifted:
                weights += shift[:, :, :, None]
            if F.ptx:  # as a plain cast, but every release of Triton then picks the width that `Gpu` expects
                even, odd = tl.split(tl.reshape(weights, (B.outputs, STEP // 2, 2)))
                weights = halves(pair(even, odd, DTYPE), DTYPE)
        total = tl.dot(_deal(weights.to(DTYPE), B), inputs, total)

    if B.slices > 1:
        total = tl.sum(total, 0)
    if F.nibbles and F.ptx:
        total = true_sums(total, w, expert, F, DTYPE)
    return total
