"""Device functions that decode 4-bit weights on NVIDIA GPUs, two to a register, in the input's own 16-bit type."""

import triton
import triton.language as tl

from qsdk_backends._triton.bits import join4
from qsdk_backends._triton.grouped import run_factors, run_words
from qsdk_backends._triton.ptx import and_xor, halves, pair, pair_fma, per_thread, pick_bytes

# Scales are made this much larger for float16. Then what underflow takes from one, times the largest level, is less
# than the contract lets it take from a weight.
FLOAT16_BOOST = tl.constexpr(256.0)


@triton.jit
def table_bytes(w, expert, DTYPE: tl.constexpr):
    """The table's low bytes and then its high bytes, four entries to a register."""
    lows, highs = (), ()
    if w.table is not None:
        # Not scalars: Triton keeps the decoding in registers only if all that it starts from is loaded or constant.
        table = w.table + expert * 16 + tl.zeros((1, 1, 1, 1, 1), tl.int32)
        for code in tl.static_range(0, 16, 4):
            first = pair(_entry(table + code), _entry(table + code + 1), DTYPE)
            second = pair(_entry(table + code + 2), _entry(table + code + 3), DTYPE)
            lows += (per_thread(pick_bytes(first, second, 0x6420)),)
            highs += (per_thread(pick_bytes(first, second, 0x7531)),)
    return lows + highs


@triton.jit
def _entry(place):
    return tl.load(place).to(tl.float32, bitcast=True)


@triton.jit
def _boost(F: tl.constexpr, DTYPE: tl.constexpr):
    return FLOAT16_BOOST if tl.float16 == DTYPE and (F.reals != "float16" or F.super_size != 0) else 1.0


@triton.jit
def true_sums(total, w, expert, F: tl.constexpr, DTYPE: tl.constexpr):
    """From sums over `nibble_weights`. They are NaN, and so done again, if float16 is too narrow for the table."""
    if tl.float16 == DTYPE and w.table is not None:
        largest = tl.max(tl.abs(_entry(w.table + expert * 16 + tl.arange(0, 16))))
        total = tl.where((largest >= 2.0**-4) & (largest <= FLOAT16_BOOST / 2), total, float("nan"))
    return total * (1.0 / _boost(F, DTYPE))


@triton.jit
def _looked_up(codes, tops, table):
    """Two pairs of levels. `codes` has the low three bits of four codes, and `tops` picks by their top bits."""
    lows = pick_bytes(pick_bytes(table[0], table[1], codes), pick_bytes(table[2], table[3], codes), tops)
    highs = pick_bytes(pick_bytes(table[4], table[5], codes), pick_bytes(table[6], table[7], codes), tops)
    return pick_bytes(lows, highs, 0x5140), pick_bytes(lows, highs, 0x7362)


@triton.jit
def _table_pairs(words, table):
    codes, tops = words & 0x77777777, and_xor(words >> 1, 0x44444444, 0x32103210)
    first, second = _looked_up(codes, tops, table)
    third, fourth = _looked_up(codes >> 16, tops >> 16, table)
    return join4(first, second, third, fourth)


@triton.jit
def _integer_pairs(words, DTYPE: tl.constexpr):
    """Each code less 143 in bfloat16, or 1039 in float16, where the last bit of the fraction is worth 1."""
    odd = words >> 4
    pairs = join4(
        pick_bytes(words, odd, 0x4400), pick_bytes(words, odd, 0x5511),
        pick_bytes(words, odd, 0x6622), pick_bytes(words, odd, 0x7733),
    )  # fmt: skip
    return and_xor(pairs, 0x000F000F, 0xC30FC30F - 2**32 if tl.bfloat16 == DTYPE else 0xE40FE40F - 2**32)


@triton.jit
def nibble_weights(w, table, outputs, runs, F: tl.constexpr, DTYPE: tl.constexpr):
    """[outputs, runs, ...] with 32 weights to a run. `table` comes from `table_bytes`."""
    words = run_words(w, outputs, runs, F)
    words = join4(words[0], words[1], words[2], words[3])
    scale, zero, _ = run_factors(w, outputs, runs, F)
    SHAPE: tl.constexpr = (scale.shape[0], scale.shape[1], scale.shape[2], F.piece // 2)
    if w.table is None:
        if w.zeros is None:  # as bits, since Triton does not fold a cast of a constant
            back = ((0x430F if tl.bfloat16 == DTYPE else 0x640F) - F.zero_point) * 0x10001
        else:  # 143 - zero fits bfloat16 for any zero of one byte, where 128 + zero would not
            back = (143.0 if tl.bfloat16 == DTYPE else 1039.0) - zero[:, :, :, None]
            back = pair(back, back, DTYPE)
        ONES: tl.constexpr = 0x3F803F80 if tl.bfloat16 == DTYPE else 0x3C003C00
        levels = pair_fma(tl.reshape(_integer_pairs(words, DTYPE), SHAPE), ONES, back, DTYPE)
    else:
        levels = tl.reshape(_table_pairs(words, table), SHAPE)

    scale = scale[:, :, :, None] * _boost(F, DTYPE)
    rest = 0x80008000 - 2**32  # -0.0 twice, which makes the fma a plain product
    if F.super_size != 0 or F.reals == "float32" or (F.reals == "float16" and tl.bfloat16 == DTYPE):
        # The scale has more bits than DTYPE. Rounding it, and then the product, would err twice.
        left = scale - pair(scale, scale, DTYPE).to(tl.int16).to(DTYPE, bitcast=True).to(tl.float32)
        rest = pair_fma(levels, pair(left, left, DTYPE), rest, DTYPE)
    return halves(pair_fma(levels, pair(scale, scale, DTYPE), rest, DTYPE), DTYPE)
