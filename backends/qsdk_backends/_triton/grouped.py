"""Device functions that decode a grouped weight. `w` and `F` come from `arguments.describe`."""

import triton
import triton.language as tl

from qsdk_backends._triton.bits import e4m3, join4, load_or, locate, real, straddling
from qsdk_backends._triton.ptx import and_xor, shift_in


@triton.jit
def _fetch(part, w, outputs, index, length, F: tl.constexpr, IS_CODES: tl.constexpr = False):
    """Entry `index` of `length` along K, for each of `outputs`. Anything outside the weight reads as zero."""
    if F.tiled:
        place = (outputs // 64).to(tl.int64) * length * 64 + outputs % 64 + index.to(tl.int64) * 64
    elif IS_CODES:
        place = outputs.to(tl.int64) * length + index
    else:
        place = index.to(tl.int64) * w.n + outputs
    return load_or(0, part + place, (outputs < w.n) & (index < length), F.inside)


@triton.jit
def _words(w, outputs, index, step, F: tl.constexpr):
    """`step` is the word's place in its run. Unless it is a constant, Triton decodes through shared memory."""
    if F.point_length:
        words = _lattice_words(w, outputs, (index - step) // 4, step, F)
    else:
        words = _fetch(w.codes, w, outputs, index, (w.k + 31) // 32 * F.bits, F, True)
    return words


@triton.jit
def _lattice_words(w, outputs, run, step, F: tl.constexpr):
    """The word that plain 4-bit codes would have. Addresses go by the run, so that its four words share loads."""
    POINTS: tl.constexpr = 8 // F.point_length  # in such a word
    INDEX_WORDS: tl.constexpr = POINTS * F.index_bits
    WORDS: tl.constexpr = INDEX_WORDS + 8 * F.signed
    block, own, length = run // 8 * WORDS, (run % 8).to(tl.int32), w.k // 256 * WORDS
    if 32 % INDEX_WORDS == 0:
        word = own * (INDEX_WORDS // 8) + step * INDEX_WORDS // 32
        fields = _fetch(w.codes, w, outputs, block + word, length, F, True) >> step * INDEX_WORDS % 32
    else:
        word, bit = locate(own * 4 + step, INDEX_WORDS)
        after = _fetch(w.codes, w, outputs, block + tl.minimum(word + 1, INDEX_WORDS - 1), length, F, True)
        fields = straddling(_fetch(w.codes, w, outputs, block + word, length, F, True), after, bit)
    codes = tl.load(w.points + (fields & (1 << F.index_bits) - 1))
    if POINTS == 2:
        codes |= tl.load(w.points + (fields >> F.index_bits & (1 << F.index_bits) - 1)) << 16
    if F.signed:
        signs = _fetch(w.codes, w, outputs, block + INDEX_WORDS + own, length, F, True)
        codes |= (signs >> step & 0x11111111) << 3
    return codes


@triton.jit
def _by_group(part, w, outputs, pieces, SIZE: tl.constexpr, F: tl.constexpr):
    """For a part with an entry for every SIZE columns. Column c is in piece `c // F.piece`."""
    index = pieces if F.piece == SIZE else pieces.to(tl.uint32) // (SIZE // F.piece)
    return _fetch(part, w, outputs, index, (w.k - 1) // SIZE + 1, F)


@triton.jit
def _factor(part, wide_part, w, outputs, pieces, F: tl.constexpr):
    stored = _by_group(part, w, outputs, pieces, 8 * F.group if F.point_length else F.group, F)
    if F.point_length:  # a piece is then a group
        stored = 2 * (stored >> (pieces % 8 * 4).to(tl.int32) & 15) + 1
    if F.super_size:
        wide = _by_group(wide_part, w, outputs, pieces, F.super_size, F)
        value = (e4m3(stored.to(tl.int32) << 24) if F.float_scales else stored.to(tl.float32)) * real(wide, F)
    else:
        value = real(stored, F)
    return value


@triton.jit
def _zero(w, outputs, pieces, F: tl.constexpr):
    return F.zero_point * 1.0 if w.zeros is None else _by_group(w.zeros, w, outputs, pieces, F.group, F).to(tl.float32)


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
        codes = _words(w, outputs, word, word % 4, F) >> bit.to(tl.int32)
    else:
        codes = straddling(_words(w, outputs, word, 0, F), _words(w, outputs, word + 1, 0, F), bit)
    codes &= (1 << F.bits) - 1
    if F.float_codes:
        levels = e4m3(codes << 24)
    else:
        levels = codes.to(tl.float32) if w.table is None else _look_up(w.table, codes, F)
    pieces = columns // F.piece
    weights = (levels - _zero(w, outputs, pieces, F)) * _factor(w.scales, w.super_scales, w, outputs, pieces, F)
    if w.offsets is not None:
        weights += _factor(w.offsets, w.super_offsets, w, outputs, pieces, F)
    return weights


@triton.jit
def run_words(w, outputs, runs, F: tl.constexpr):
    """A run is 32 columns, which fill `F.bits` words at any width. Those words, each [outputs, runs, 1].

    Without that last dimension, Triton takes them for a matrix operand, and copies them four bytes at a time.
    """
    words = ()
    for word in tl.static_range(F.bits):
        words += (_words(w, outputs[:, None, None], runs[None, :, None] * F.bits + word, word, F),)
    return words


@triton.jit
def run_factors(w, outputs, runs, F: tl.constexpr):
    """Scales, zeros and offsets, [outputs, runs, pieces]. A piece is a part of a run that no group ends in."""
    outputs = outputs[:, None, None]
    pieces = runs[None, :, None] * (32 // F.piece) + tl.arange(0, 32 // F.piece)[None, None, :]
    offset = 0.0 if w.offsets is None else _factor(w.offsets, w.super_offsets, w, outputs, pieces, F)
    return _factor(w.scales, w.super_scales, w, outputs, pieces, F), _zero(w, outputs, pieces, F), offset


@triton.jit
def _four_codes(words, INDEX: tl.constexpr, F: tl.constexpr):
    """Codes `4 * INDEX` and on of each run, in the low bits."""
    WORD: tl.constexpr = 4 * INDEX * F.bits // 32
    BIT: tl.constexpr = 4 * INDEX * F.bits % 32
    if BIT == 0:
        codes = words[WORD]
    elif F.ptx:
        codes = shift_in(words[WORD], words[WORD + (BIT + 4 * F.bits > 32)], BIT)
    else:
        codes = straddling(words[WORD], words[WORD + (BIT + 4 * F.bits > 32)], BIT)
    return codes


@triton.jit
def _moved(codes, INDEX: tl.constexpr, BIT: tl.constexpr, F: tl.constexpr):
    """Code INDEX of four, at BIT, among other bits."""
    return codes << (BIT - INDEX * F.bits) if INDEX * F.bits <= BIT else codes >> (INDEX * F.bits - BIT)


@triton.jit
def _spread(words, BIT: tl.constexpr, F: tl.constexpr):
    """A register for each code of a run, which has the code at BIT, among other bits."""
    # Joins keep a run's codes in one thread. A broadcast shift spreads them, and doubles the instructions.
    fours = ()
    for index in tl.static_range(8):
        fours += (_four_codes(words, index, F),)
    codes = tl.join(join4(fours[0], fours[2], fours[4], fours[6]), join4(fours[1], fours[3], fours[5], fours[7]))
    return join4(_moved(codes, 0, BIT, F), _moved(codes, 1, BIT, F), _moved(codes, 2, BIT, F), _moved(codes, 3, BIT, F))


@triton.jit
def _raised(words, F: tl.constexpr):
    """2 ** bits + code. As the top of a float's fraction, a code needs no conversion."""
    BIT: tl.constexpr = 23 - F.bits
    KEPT: tl.constexpr = (1 << F.bits) - 1 << BIT
    EXPONENT: tl.constexpr = 127 + F.bits << 23
    codes = _spread(words, BIT, F)
    patterns = and_xor(codes, KEPT, EXPONENT) if F.ptx else codes & KEPT | EXPONENT
    return patterns.to(tl.float32, bitcast=True)


@triton.jit
def run_terms(w, expert, outputs, runs, F: tl.constexpr):
    """Whole runs in float32: their weights are `levels * scale + shift`.

    `levels` is [outputs, runs, pieces, F.piece], and the others lack the last dimension. `expert` picks a stack's
    table, and is otherwise 0.
    """
    words = run_words(w, outputs, runs, F)
    scale, zero, offset = run_factors(w, outputs, runs, F)
    if F.float_codes:
        levels = e4m3(_spread(words, 24, F))
    elif w.table is None:
        levels = _raised(words, F)
        zero += 1 << F.bits
    else:
        levels = _look_up(w.table + (expert << F.bits), _spread(words, 0, F) & (1 << F.bits) - 1, F)
    shift = -zero * scale
    if w.offsets is not None:
        shift += offset
    return tl.reshape(levels, (scale.shape[0], scale.shape[1], scale.shape[2], F.piece)), scale, shift
