"""Device functions that decode a grouped weight. `w` and `F` come from `arguments.describe`."""

import triton
import triton.language as tl

from qsdk_backends._triton.bits import locate, real, straddling


@triton.jit
def _fetch(part, w, outputs, index, length, F: tl.constexpr, IS_CODES: tl.constexpr = False):
    """Entry `index` of `length` along K, for each of `outputs`. Anything outside the weight reads as zero."""
    if F.tiled:
        place = (outputs // 64).to(tl.int64) * length * 64 + outputs % 64 + index.to(tl.int64) * 64
    elif IS_CODES:
        place = outputs.to(tl.int64) * length + index
    else:
        place = index.to(tl.int64) * w.n + outputs
    return tl.load(part + place, mask=(outputs < w.n) & (index < length), other=0)


@triton.jit
def _words(w, outputs, index, F: tl.constexpr):
    return _fetch(w.codes, w, outputs, index, (w.k + 31) // 32 * F.bits, F, True)


@triton.jit
def _factor(part, wide_part, w, outputs, columns, F: tl.constexpr):
    stored = _fetch(part, w, outputs, columns // F.group, (w.k - 1) // F.group + 1, F)
    if F.super_size:
        wide = _fetch(wide_part, w, outputs, columns // F.super_size, (w.k - 1) // F.super_size + 1, F)
        value = stored.to(tl.float32) * real(wide, F)
    else:
        value = real(stored, F)
    return value


@triton.jit
def _zero(w, outputs, columns, F: tl.constexpr):
    if w.zeros is None:
        value = F.zero_point * 1.0
    else:
        value = _fetch(w.zeros, w, outputs, columns // F.group, (w.k - 1) // F.group + 1, F).to(tl.float32)
    return value


@triton.jit
def _look_up(table, codes, F: tl.constexpr):
    # A flat gather compiles to one read of shared memory a code. A load by code takes three times the instructions.
    entries = tl.arange(0, 1 << F.bits)
    levels = tl.load(table + entries, mask=entries < (1 << F.bits), other=0).to(tl.float32, bitcast=True)
    return tl.reshape(tl.gather(levels, tl.ravel(codes), 0), codes.shape)


@triton.jit
def grouped_values(w, outputs, columns, F: tl.constexpr):
    """Weights by stored column, one at a time: any width and any group size, in the spec's order of roundings."""
    word, bit = locate(columns, F.bits)
    if 32 % F.bits == 0:
        codes = _words(w, outputs, word, F) >> bit.to(tl.int32)
    else:
        codes = straddling(_words(w, outputs, word, F), _words(w, outputs, word + 1, F), bit)
    codes &= (1 << F.bits) - 1
    levels = codes.to(tl.float32) if w.table is None else _look_up(w.table, codes, F)
    weights = (levels - _zero(w, outputs, columns, F)) * _factor(w.scales, w.super_scales, w, outputs, columns, F)
    if w.offsets is not None:
        weights += _factor(w.offsets, w.super_offsets, w, outputs, columns, F)
    return weights


@triton.jit
def word_terms(w, expert, outputs, words, F: tl.constexpr):
    """Whole words, for formats where no group ends inside one: their weights are `levels * scale + shift`.

    `outputs` is a column and `words` a row. `levels` has a third dimension, for the codes of a word.
    `expert` picks a stack's table, and is otherwise 0.
    """
    PER_WORD: tl.constexpr = 32 // F.bits
    codes = _words(w, outputs, words, F)
    scale = _factor(w.scales, w.super_scales, w, outputs, words * PER_WORD, F)
    zero = _zero(w, outputs, words * PER_WORD, F)

    # Joins keep a word's codes in one thread. A broadcast shift spreads them, and doubles the instructions.
    codes = tl.join(codes, codes >> 16)
    codes = tl.join(codes, codes >> 8)
    if F.bits <= 4:
        codes = tl.join(codes, codes >> 4)
    if F.bits == 2:
        codes = tl.join(codes, codes >> 2)
    codes = tl.reshape(codes, (scale.shape[0], scale.shape[1], PER_WORD)) & ((1 << F.bits) - 1)
    if w.table is None:
        # As the top of a float's fraction, a code reads as 2 ** bits + code, and needs no conversion.
        levels = (codes << (23 - F.bits) | (127 + F.bits) << 23).to(tl.float32, bitcast=True)
        zero += 1 << F.bits
    else:
        levels = _look_up(w.table + (expert << F.bits), codes, F)

    shift = -zero * scale
    if w.offsets is not None:
        shift += _factor(w.offsets, w.super_offsets, w, outputs, words * PER_WORD, F)
    return levels, scale, shift
