"""The kernels of a decoder's steps. Each computes in float32, and a row is one token."""

import triton
import triton.language as tl


@triton.jit
def _load(start, columns, width):
    return tl.load(start + columns, mask=columns < width, other=0).to(tl.float32)


@triton.jit
def _store(start, columns, width, values):
    tl.store(start + columns, values.to(start.dtype.element_ty), mask=columns < width)


@triton.jit
def _normed(values, squares, weight, columns, width, epsilon, offset):
    if weight is not None:
        values = values * tl.rsqrt(squares / width + epsilon) * (_load(weight, columns, width) + offset)
    return values


@triton.jit
def add_and_norm(
    x, update, post_weight, weight, summed, normed, width, post_epsilon, post_offset, norm_epsilon, norm_offset,
    BLOCK: tl.constexpr,
):  # fmt: skip
    start, columns = tl.program_id(0).to(tl.int64) * width, tl.arange(0, BLOCK)
    total = _load(x + start, columns, width)
    if update is not None:
        added = _load(update + start, columns, width)
        total += _normed(added, tl.sum(added * added), post_weight, columns, width, post_epsilon, post_offset)
        _store(summed + start, columns, width, total)
        total = total.to(x.dtype.element_ty).to(tl.float32)
    total = _normed(total, tl.sum(total * total), weight, columns, width, norm_epsilon, norm_offset)
    _store(normed + start, columns, width, total)


@triton.jit
def _turned(head, weight, epsilon, offset, angles, size, pairs, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    others = tl.where(columns < pairs, columns + pairs, columns - pairs)
    own = _load(head, columns, size)
    squares = tl.sum(own * own)
    own = _normed(own, squares, weight, columns, size, epsilon, offset)
    other = _normed(_load(head, others, size), squares, weight, others, size, epsilon, offset)
    other, pair = tl.where(columns < pairs, -other, other), tl.minimum(columns, others)
    turned = own * _load(angles, pair, pairs) + other * _load(angles + pairs, pair, pairs)
    return tl.where(columns < 2 * pairs, turned, own)


@triton.jit(do_not_specialize=["heads", "key_heads"])
def rotate_heads(
    queries, keys, query_weight, key_weight, angles, turned_queries, turned_keys,
    heads, key_heads, size, pairs, query_stride, key_stride,
    query_epsilon, query_offset, key_epsilon, key_offset, BLOCK: tl.constexpr,
):  # fmt: skip
    """One head of one row. The heads after the queries' are the keys'."""
    row, head, columns = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, BLOCK)
    angles += row * 2 * pairs
    if head < heads:
        given = queries + row * query_stride + head * size
        query = _turned(given, query_weight, query_epsilon, query_offset, angles, size, pairs, BLOCK)
        _store(turned_queries + (row * heads + head) * size, columns, size, query)
    else:
        given_key = keys + row * key_stride + (head - heads) * size
        key = _turned(given_key, key_weight, key_epsilon, key_offset, angles, size, pairs, BLOCK)
        _store(turned_keys + (row * key_heads + head - heads) * size, columns, size, key)


@triton.jit
def gate(gs, ups, out, width, row_stride, column_stride, slope, cubic, limit, offset, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    g = _load(gs + row * row_stride, columns * column_stride, width * column_stride)
    up = _load(ups + row * row_stride, columns * column_stride, width * column_stride)
    g, up = tl.where(g > limit, limit, g), tl.where(up > limit, limit, tl.where(up < -limit, -limit, up))
    _store(out + row * width, columns, width, g * tl.sigmoid(g * (slope + cubic * g * g)) * (up + offset))
