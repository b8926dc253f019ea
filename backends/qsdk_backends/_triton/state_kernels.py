"""The kernels of the recurrent state, which is in the layout of `qsdk.backend.State`.

A sequence's *rows* are those that its source slot has for it, and then its own.
The first TAPS - 1 only feed the convolution.
"""

import triton
import triton.language as tl

from qsdk.backend import MOST_PENDING

_MOST_PENDING = tl.constexpr(MOST_PENDING)


@triton.jit
def _rows_of(inputs, recent, carries, starts, width, TAPS: tl.constexpr):
    """Where the two kinds begin, how many are the slot's, and whether there is a slot."""
    sequence = tl.program_id(0)
    source = tl.load(carries + 4 * sequence).to(tl.int64)
    earlier = recent + tl.maximum(source, 0) * (TAPS - 1 + _MOST_PENDING) * width
    own = inputs + tl.load(starts + sequence).to(tl.int64) * width
    return earlier, own, TAPS - 1 + tl.load(carries + 4 * sequence + 2), source >= 0


@triton.jit
def _row(rows, width, row, columns, wanted):
    earlier, own, kept, has_slot = rows
    old = tl.load(earlier + row * width + columns, mask=wanted & (row < kept) & has_slot, other=0)
    new = tl.load(own + (row - kept).to(tl.int64) * width + columns, mask=wanted & (row >= kept), other=0)
    # Not their sum: Triton's interpreter drops an `other` of 0 from the load of a scalar.
    return tl.where(row < kept, tl.where(has_slot, old, 0), new.to(tl.float32))


@triton.jit
def _convolved(rows, width, token, convolution, columns, wanted, TAPS: tl.constexpr):
    total = tl.zeros(columns.shape, tl.float32)
    for tap in tl.static_range(TAPS):
        weights = tl.load(convolution + columns * TAPS + tap, mask=wanted, other=0).to(tl.float32)
        total += weights * _row(rows, width, token + tap, columns, wanted)
    return total * tl.sigmoid(total)


@triton.jit
def _softplus(x):
    """Where 1 + e ** x would lose most of e ** x, a series stands in for the logarithm."""
    small = tl.exp(-tl.abs(x))
    ratio = small / (2 + small)
    square = ratio * ratio
    series = 2 * ratio * (1 + square * (1 / 3 + square * (1 / 5 + square * (1 / 7))))
    return tl.maximum(x, 0) + tl.where(small < 0.25, series, tl.log(1 + small))


@triton.jit(do_not_specialize=["heads", "key_heads", "width"])
def delta_rule(
    inputs, convolution, log_rates, time_biases, matrices, recent, carries, starts, snapshots, out,
    heads, key_heads, key_size, size, width, query_scale,
    TAPS: tl.constexpr, KEYS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Some columns of one head's matrix, which stay in registers while all of a sequence's tokens pass."""
    sequence, head = tl.program_id(0), tl.program_id(1)
    rows = _rows_of(inputs, recent, carries, starts, width, TAPS)
    source, target = tl.load(carries + 4 * sequence).to(tl.int64), tl.load(carries + 4 * sequence + 1).to(tl.int64)
    replayed, pending = tl.load(carries + 4 * sequence + 2), tl.load(carries + 4 * sequence + 3)
    first = tl.load(starts + sequence)
    total = replayed + tl.load(starts + sequence + 1) - first

    keys, columns = tl.arange(0, KEYS), tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    has_key, has_column = keys < key_size, columns < size
    wanted, slot_size = has_key[:, None] & has_column, heads * key_size * size
    places = matrices + (head * key_size + keys[:, None]) * size + columns
    matrix = tl.load(places + tl.maximum(source, 0) * slot_size, mask=wanted & (source >= 0), other=0)
    tl.store(places + target * slot_size, matrix, mask=wanted & (total == pending))

    query_columns = head // (heads // key_heads) * key_size + keys
    key_columns, value_columns = query_columns + key_heads * key_size, 2 * key_heads * key_size + head * size + columns
    rate, time_bias = tl.exp(tl.load(log_rates + head).to(tl.float32)), tl.load(time_biases + head).to(tl.float32)
    for token in range(total):
        query = _convolved(rows, width, token, convolution, query_columns, has_key, TAPS)
        key = _convolved(rows, width, token, convolution, key_columns, has_key, TAPS)
        value = _convolved(rows, width, token, convolution, value_columns, has_column, TAPS)
        query *= tl.rsqrt(tl.sum(query * query) + 1e-6) * query_scale
        key *= tl.rsqrt(tl.sum(key * key) + 1e-6)
        strength = tl.sigmoid(_row(rows, width, token + TAPS - 1, width - 2 * heads + head, head < heads))
        time_step = _row(rows, width, token + TAPS - 1, width - heads + head, head < heads)

        matrix *= tl.exp(-rate * _softplus(time_step + time_bias))
        matrix += key[:, None] * (strength * (value - tl.sum(key[:, None] * matrix, 0)))
        row, is_new = (first + token - replayed).to(tl.int64), token >= replayed
        result = tl.sum(query[:, None] * matrix, 0).to(out.dtype.element_ty)
        tl.store(out + (row * heads + head) * size + columns, result, mask=has_column & is_new)
        if token + 1 == total - pending:
            tl.store(places + target * slot_size, matrix, mask=wanted)
        snapshot = tl.load(snapshots + row, mask=is_new, other=-1).to(tl.int64)
        if snapshot >= 0:
            tl.store(places + snapshot * slot_size, matrix, mask=wanted)


@triton.jit(do_not_specialize=["width"])
def keep_recent(inputs, recent, carries, starts, snapshots, width, TAPS: tl.constexpr, COLUMNS: tl.constexpr):
    """Some columns of the rows that a sequence leaves in its slots. In place, a row only moves to an earlier one."""
    sequence, columns = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    rows, wanted = _rows_of(inputs, recent, carries, starts, width, TAPS), columns < width
    replayed, pending = tl.load(carries + 4 * sequence + 2), tl.load(carries + 4 * sequence + 3)
    first, slot_size = tl.load(starts + sequence), (TAPS - 1 + _MOST_PENDING) * width
    count = tl.load(starts + sequence + 1) - first
    for token in range(count):
        snapshot = tl.load(snapshots + first + token).to(tl.int64)
        if snapshot >= 0:
            for back in range(TAPS - 1):
                seen = _row(rows, width, replayed + token + 1 + back, columns, wanted)
                tl.store(recent + snapshot * slot_size + back * width + columns, seen, mask=wanted)
    target = recent + tl.load(carries + 4 * sequence + 1).to(tl.int64) * slot_size
    for row in range(TAPS - 1 + pending):
        kept = _row(rows, width, replayed + count - pending + row, columns, wanted)
        tl.store(target + row * width + columns, kept, mask=wanted)
