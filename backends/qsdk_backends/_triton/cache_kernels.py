"""The kernels of the cache, which is in the layout of `qsdk.backend.Cache`."""

import triton
import triton.language as tl

from qsdk.backend import BLOCK

_BLOCK = tl.constexpr(BLOCK)


@triton.jit
def _keep(given, cached, scales, exists, wanted):
    values = tl.load(given, mask=wanted, other=0).to(tl.float32)
    if scales is not None:
        scale = tl.max(tl.abs(values), 1) / 127 + tl.sum(values * 0, 1)  # NaN, if the bytes cannot carry a value
        values = tl.where(scale[:, None] > 0, tl.floor(values / scale[:, None] + 0.5), 0)
        tl.store(scales, scale, mask=exists)
    tl.store(cached, values.to(cached.dtype.element_ty), mask=wanted)


@triton.jit(do_not_specialize=["tokens", "key_heads"])
def write_cache(
    keys, values, slots, cached_keys, cached_values, scales, tokens, key_heads, size, key_stride, value_stride,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """One key head of some tokens."""
    rows, head = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.program_id(1)
    columns, exists = tl.arange(0, COLUMNS), rows < tokens
    places, wanted = tl.load(slots + rows, mask=exists, other=0) * key_heads + head, exists[:, None] & (columns < size)
    source, target = head * size + columns, places[:, None] * size + columns
    keys, values = keys + rows[:, None] * key_stride + source, values + rows[:, None] * value_stride + source
    if scales is None:
        _keep(keys, cached_keys + target, None, exists, wanted)
        _keep(values, cached_values + target, None, exists, wanted)
    else:
        _keep(keys, cached_keys + target, scales + 2 * places, exists, wanted)
        _keep(values, cached_values + target, scales + 2 * places + 1, exists, wanted)


@triton.jit
def _read(cached, scales, part, places, held, size, COLUMNS: tl.constexpr):
    columns = tl.arange(0, COLUMNS)
    values = tl.load(cached + places[:, None] * size + columns, mask=held[:, None] & (columns < size), other=0)
    if scales is not None:
        values = values.to(tl.float32) * tl.load(scales + 2 * places + part, mask=held, other=0)[:, None]
    return values


@triton.jit(do_not_specialize=["key_heads", "sharing", "width", "window", "tiles"])
def attend(
    queries, cached_keys, cached_values, scales, table, starts, positions, sums, scores,
    key_heads, sharing, size, width, window, tiles, scale, softcap,
    ROWS: tl.constexpr, KEYS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """A tile of the queries of one sequence that share a key head, over one share of the keys that they see.

    It leaves the weighted sums of the values in `sums`, and in `scores` the best score and the sum of the weights,
    which are relative to that. More than one row goes to the matrix units.
    """
    sequence, key_head, split, splits = (
        tl.program_id(0) // tiles,
        tl.program_id(1),
        tl.program_id(2),
        tl.num_programs(2),
    )
    first_row, columns = tl.load(starts + sequence), tl.arange(0, COLUMNS)
    query = tl.program_id(0) % tiles * ROWS + tl.arange(0, ROWS)
    rows = first_row + query // sharing
    exists = rows < tl.load(starts + sequence + 1)
    places = (rows.to(tl.int64) * key_heads + key_head) * sharing + query % sharing
    wanted = exists[:, None] & (columns < size)
    own = tl.load(queries + places[:, None] * size + columns, mask=wanted, other=0)
    if ROWS == 1:
        own = own.to(tl.float32)

    position = tl.load(positions + rows, mask=exists, other=-1)
    end = tl.max(position) + 1
    first = tl.maximum(tl.min(tl.where(exists, position, end)) + 1 - window, 0)
    share = tl.cdiv(tl.cdiv(tl.maximum(end - first, 0), splits), KEYS) * KEYS
    first, end = first + split * share, tl.minimum(end, first + (split + 1) * share)

    best, total = tl.full((ROWS,), -1e38, tl.float32), tl.zeros((ROWS,), tl.float32)
    mixed = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(first, end, KEYS):
        which = start + tl.arange(0, KEYS)
        held = which < end
        blocks = tl.load(table + sequence.to(tl.int64) * width + which // _BLOCK, mask=held, other=0)
        slots = (blocks.to(tl.int64) * _BLOCK + which % _BLOCK) * key_heads + key_head
        keys = _read(cached_keys, scales, 0, slots, held, size, COLUMNS).to(own.dtype)
        score = (tl.dot(own, tl.trans(keys)) if ROWS > 1 else tl.sum(keys * own, 1)[None, :]) * scale
        if softcap != 0:
            score = softcap * (2 * tl.sigmoid(2 * score / softcap) - 1)
        behind = position[:, None] - which
        score = tl.where(held & (behind >= 0) & (behind < window), score, float("-inf"))
        better = tl.maximum(best, tl.max(score, 1))
        weights, fade = tl.exp(score - better[:, None]), tl.exp(best - better)
        best, total = better, total * fade + tl.sum(weights, 1)
        values = _read(cached_values, scales, 1, slots, held, size, COLUMNS).to(own.dtype)
        if ROWS > 1:
            mixed = tl.dot(weights.to(own.dtype), values, mixed * fade[:, None])
        else:
            mixed = mixed * fade[:, None] + tl.sum(tl.sum(weights, 0)[:, None] * values, 0)[None, :]
    parts = places * splits + split
    tl.store(sums + parts[:, None] * size + columns, mixed, mask=wanted)
    tl.store(scores + 2 * parts, best, mask=exists)
    tl.store(scores + 2 * parts + 1, total, mask=exists)


@triton.jit(do_not_specialize=["count", "heads", "splits"])
def merge(sums, scores, sinks, out, count, heads, size, splits, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Puts together some queries' shares from `attend`."""
    queries, columns = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.arange(0, COLUMNS)
    exists = queries < count
    wanted = exists[:, None] & (columns < size)
    best, total = tl.full((ROWS,), -1e38, tl.float32), tl.zeros((ROWS,), tl.float32)
    if sinks is not None:
        sink = tl.load(sinks + queries % heads).to(tl.float32)
        best = tl.maximum(best, sink)
        total = tl.exp(sink - best)
    mixed = tl.zeros((ROWS, COLUMNS), tl.float32)
    for split in range(splits):
        parts = queries * splits + split
        own = tl.load(scores + 2 * parts, mask=exists, other=0)
        better = tl.maximum(best, own)
        fade, share = tl.exp(best - better), tl.exp(own - better)
        best, total = better, total * fade + share * tl.load(scores + 2 * parts + 1, mask=exists, other=1)
        taken = tl.load(sums + parts[:, None] * size + columns, mask=wanted, other=0)
        mixed = mixed * fade[:, None] + taken * share[:, None]
    tl.store(out + queries[:, None] * size + columns, (mixed / total[:, None]).to(out.dtype.element_ty), mask=wanted)
