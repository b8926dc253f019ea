"""Device functions for what both kinds of weight store: bit streams, and floats as integer patterns."""

import triton
import triton.language as tl


@triton.jit
def load_or(other, places, mask, INSIDE: tl.constexpr):
    """`INSIDE` says that the mask is known to be true, which saves working it out."""
    return tl.load(places) if INSIDE else tl.load(places, mask=mask, other=other)


@triton.jit
def locate(index, BITS: tl.constexpr):
    """The word of a stream in which a field starts, and the bit. `index * BITS` could overflow."""
    bit = index % 32 * BITS
    return index // 32 * BITS + bit // 32, (bit % 32).to(tl.uint32)


@triton.jit
def straddling(word, next_word, bit):
    """The 32 bits from `bit` on."""
    high = next_word.to(tl.uint32, bitcast=True) << 1 << (31 - bit)  # one shift by 32 would be undefined
    return (word.to(tl.uint32, bitcast=True) >> bit | high).to(tl.int32, bitcast=True)


@triton.jit
def join4(first, second, third, fourth):
    """Side by side in two new dimensions, [..., 2, 2], which stay in one thread."""
    return tl.join(tl.join(first, third), tl.join(second, fourth))


@triton.jit
def e4m3(raised):
    """The float32 of an E4M3 byte in bits 24 to 31. As a float16, whose subnormals match, it is 256 times too small."""
    return (raised >> 17 & -0x4080).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32) * 256.0


@triton.jit
def real(pattern, F: tl.constexpr):
    """The float32 that a pattern means. It needs no bfloat16 in the hardware."""
    if F.reals == "bfloat16":
        value = (pattern.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    elif F.reals == "float16":
        value = pattern.to(tl.float16, bitcast=True).to(tl.float32)
    elif F.reals == "e8m0":  # the byte is an exponent, but for 0, which stands for the subnormal 2 ** -127
        value = tl.maximum(pattern.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)
    else:
        value = pattern.to(tl.float32, bitcast=True)
    return value
