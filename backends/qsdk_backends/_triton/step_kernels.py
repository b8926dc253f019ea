"""The kernels of the fused steps. Each computes in float32, and a row is one token of one sequence."""

import triton
import triton.language as tl

_CACHE_SIZES = ["tokens", "heads", "length"]  # these change from call to call, and no address rests on their alignment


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
def _place(places, token, tokens, length):
    """Of a new token's key."""
    return length - tokens + token if places is None else tl.load(places + token).to(tl.int32)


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
def _turned(head, weight, epsilon, offset, cos, sin, size, turned, BLOCK: tl.constexpr):
    columns, half = tl.arange(0, BLOCK), turned // 2
    others = tl.where(columns < half, columns + half, columns - half)
    own = _load(head, columns, size)
    squares = tl.sum(own * own)
    own = _normed(own, squares, weight, columns, size, epsilon, offset)
    other = _normed(_load(head, others, size), squares, weight, others, size, epsilon, offset)
    other = tl.where(columns < half, -other, other)
    return tl.where(columns < turned, own * _load(cos, columns, turned) + other * _load(sin, columns, turned), own)


@triton.jit(do_not_specialize=[*_CACHE_SIZES, "angle_rows"])
def rotate_heads(
    queries, keys, values, query_weight, key_weight, cos, sin, places, out, cached_keys, cached_values,
    tokens, heads, size, length, batch_stride, head_stride, turned, angle_rows, query_stride, key_stride,
    query_epsilon, query_offset, key_epsilon, key_offset, BLOCK: tl.constexpr,
):  # fmt: skip
    """One head of one row. The heads after the queries' are the keys', which bring their values along."""
    row, head, columns = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, BLOCK)
    cos, sin = cos + row % angle_rows * turned, sin + row % angle_rows * turned
    if head < heads:
        given = queries + row * query_stride + head * size
        query = _turned(given, query_weight, query_epsilon, query_offset, cos, sin, size, turned, BLOCK)
        _store(out + (row * heads + head) * size, columns, size, query)
    else:
        key_head = (head - heads).to(tl.int64)
        source, place = row * key_stride + key_head * size, _place(places, row % tokens, tokens, length)
        target = row // tokens * batch_stride + key_head * head_stride + place.to(tl.int64) * size
        key = _turned(keys + source, key_weight, key_epsilon, key_offset, cos, sin, size, turned, BLOCK)
        _store(cached_keys + target, columns, size, key)
        _store(cached_values + target, columns, size, _load(values + source, columns, size))


@triton.jit(do_not_specialize=[*_CACHE_SIZES, "sharing", "window", "flags"])
def attend(
    queries, cached_keys, cached_values, visible, places, sums, scores,
    tokens, heads, size, length, batch_stride, head_stride, sharing, window, flags, scale, softcap,
    BLOCK: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """One query over one share of the keys that it sees. It leaves the weighted sum of their values in `sums`, and in
    `scores` the best score and the sum of the weights, which are relative to that.
    """
    query, split, splits = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    row, columns = query // heads, tl.arange(0, BLOCK)
    sequence = (row // tokens).to(tl.int64)
    start = sequence * batch_stride + (query % heads // sharing).to(tl.int64) * head_stride
    end = _place(places, row % tokens, tokens, length) + 1
    first = tl.maximum(end - window, 0)
    share = tl.cdiv(end - first, splits)
    first, end = first + split * share, tl.minimum(end, first + (split + 1) * share)

    own = _load(queries + query * size, columns, size) * scale
    best, total, mixed = tl.full((), -1e38, tl.float32), tl.zeros((), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for block in range(first, end, KEYS):
        which = block + tl.arange(0, KEYS)
        seen = which < end
        if visible is not None:
            seen &= tl.load(visible + (sequence + 1) * flags - length + which, mask=seen, other=0) != 0
        where, wanted = start + which[:, None].to(tl.int64) * size + columns, seen[:, None] & (columns < size)
        score = tl.sum(tl.load(cached_keys + where, mask=wanted, other=0).to(tl.float32) * own, 1)
        if softcap != 0:
            score = softcap * (2 * tl.sigmoid(2 * score / softcap) - 1)
        score = tl.where(seen, score, float("-inf"))
        better = tl.maximum(best, tl.max(score))
        weights, fade = tl.exp(score - better), tl.exp(best - better)
        taken = tl.load(cached_values + where, mask=wanted, other=0).to(tl.float32)
        best, total, mixed = better, total * fade + tl.sum(weights), mixed * fade + tl.sum(weights[:, None] * taken, 0)
    part = query * splits + split
    _store(sums + part * size, columns, size, mixed)
    tl.store(scores + 2 * part, best)
    tl.store(scores + 2 * part + 1, total)


@triton.jit(do_not_specialize=["heads", "splits"])
def merge(sums, scores, sinks, out, heads, size, splits, BLOCK: tl.constexpr, SPLITS: tl.constexpr):
    """Puts together one query's shares from `attend`."""
    query, columns, exists = tl.program_id(0), tl.arange(0, BLOCK), tl.arange(0, SPLITS) < splits
    parts = query * splits + tl.arange(0, SPLITS)
    bests = tl.load(scores + 2 * parts, mask=exists, other=-1e38)
    sink = float("-inf") if sinks is None else tl.load(sinks + query % heads).to(tl.float32)
    best = tl.maximum(tl.max(bests), sink)
    fades = tl.exp(bests - best)
    total = tl.sum(fades * tl.load(scores + 2 * parts + 1, mask=exists, other=0)) + tl.exp(sink - best)
    shares = tl.load(sums + parts[:, None] * size + columns, mask=exists[:, None] & (columns < size), other=0)
    _store(out + query * size, columns, size, tl.sum(fades[:, None] * shares, 0) / tl.where(total == 0, 1, total))


@triton.jit
def gate(gs, ups, out, width, row_stride, column_stride, slope, cubic, limit, offset, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    g = _load(gs + row * row_stride, columns * column_stride, width * column_stride)
    up = _load(ups + row * row_stride, columns * column_stride, width * column_stride)
    g, up = tl.where(g > limit, limit, g), tl.where(up > limit, limit, tl.where(up < -limit, -limit, up))
    _store(out + row * width, columns, width, g * tl.sigmoid(g * (slope + cubic * g * g)) * (up + offset))
