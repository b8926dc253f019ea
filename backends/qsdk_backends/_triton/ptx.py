"""NVIDIA instructions that Triton's language lacks, on int32 registers. `interpreter.py` has their meanings."""

import triton
import triton.language as tl

TIMES_ONE = tl.constexpr("{ .reg .b32 one; mov.b32 one, %lanemask_eq; popc.b32 one, one; mul.lo.s32 $0, $1, one; }")


@triton.jit
def _instruction(TEXT: tl.constexpr, a, b, c):
    return tl.inline_asm_elementwise(TEXT, "=r,r,r,r", [a, b, c], tl.int32, is_pure=True, pack=1)


@triton.jit
def pick_bytes(low, high, choices):
    """Four of the eight bytes of `low` and `high`, by the four low nibbles of `choices`, each of them below 8."""
    return _instruction("prmt.b32 $0, $1, $2, $3;", low, high, choices)


@triton.jit
def and_xor(value, kept, flipped):
    """`value & kept ^ flipped`. Written so, it takes two instructions, since each holds only one constant."""
    return _instruction("lop3.b32 $0, $1, $2, $3, 0x6A;", value, kept, flipped)


@triton.jit
def shift_in(low, high, bit):
    """The 32 bits from `bit` on. LLVM would merge a plain shift with the next one, at the price of a mask."""
    return _instruction("shf.r.wrap.b32 $0, $1, $2, $3;", low, high, bit)


@triton.jit
def per_thread(value):
    """A value that all threads share, which ptxas would keep once for the warp, and copy before every use."""
    return tl.inline_asm_elementwise(TIMES_ONE, "=r,r", [value], tl.int32, is_pure=True, pack=1)


@triton.jit
def pair(low, high, DTYPE: tl.constexpr):
    """Two float32 values, rounded to 16 bits, in one register."""
    TEXT: tl.constexpr = "cvt.rn.bf16x2.f32 $0, $1, $2;" if tl.bfloat16 == DTYPE else "cvt.rn.f16x2.f32 $0, $1, $2;"
    return tl.inline_asm_elementwise(TEXT, "=r,f,f", [high, low], tl.int32, is_pure=True, pack=1)


@triton.jit
def halves(pairs, DTYPE: tl.constexpr):
    """The two floats of each register, in a new last dimension. It takes no instruction."""
    return tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16)).to(DTYPE, bitcast=True)


@triton.jit
def pair_fma(a, b, c, DTYPE: tl.constexpr):
    """`a * b + c`, rounded once, on each of the two 16-bit floats in a register."""
    if tl.bfloat16 == DTYPE:
        result = _instruction("fma.rn.bf16x2 $0, $1, $2, $3;", a, b, c)
    else:
        result = _instruction("fma.rn.f16x2 $0, $1, $2, $3;", a, b, c)
    return result
