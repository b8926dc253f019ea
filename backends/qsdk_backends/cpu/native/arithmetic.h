// The ways to multiply. In each, a 32-bit lane holds COLUMNS consecutive steps of one output's sum, and
// `step` adds their products with as many inputs, which are broadcast from one word.
#pragma once
#include "simd.h"

namespace qsdk {
namespace {

enum class Input {
  FLOAT,    // exact
  PAIRS,    // exact: bfloat16, columns j and j + 4 of each eight in word j
  FIXED,    // exact: int16 in that order, times a power of two for the row; what does not fit is added apart
  ROUNDED,  // asked for by the caller: int8, with a scale for each 32 columns
  DIGITS,   // fixed point of four bytes, likewise; see one_row.h
};

INLINE Words broadcast(const float* word) { return Words{} + load<uint32_t>(word); }

// Keeps the steps of a sum in their order. Left to itself, the compiler regroups them and spills registers.
template <class Sum>
INLINE Sum pinned(Sum sum) {
#if defined(QSDK_AVX2) || (defined(QSDK_AVX512) && !defined(QSDK_EMULATED))
#if defined(__clang__)  // it takes a volatile one to write memory, and would load each input again for every vector
  asm("" : "+v"(sum));
#else
  asm volatile("" : "+v"(sum));
#endif
#endif
  return sum;
}

// Makes the compiler write this memory before going on, and read it again afterwards.
INLINE void publish(const void* memory) { asm volatile("" : : "r"(memory) : "memory"); }

struct FloatMath {
  using Sum = Floats;
  static constexpr Input INPUT = Input::FLOAT;
  static constexpr int COLUMNS = 1;
  static INLINE Sum step(Words weights, const float* x, Sum sum) {
    return pinned(multiply_add((Floats)weights, splat(*x), sum));
  }
  static INLINE Floats finish(Sum sum) { return sum; }
};

#if defined(QSDK_AVX512_BF16) || defined(QSDK_NEON_BF16)
#define QSDK_PAIR_MATH
struct PairMath {
  using Sum = Floats;
  static constexpr Input INPUT = Input::PAIRS;
  static constexpr int COLUMNS = 2;
  static INLINE Words pair(Floats low, Floats high) {
#if defined(QSDK_AVX512)
    constexpr Words LANE = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    const Words interleaved = LANE | (LANE + 16) << 16;
    return (Words)_mm512_permutexvar_epi16((__m512i)interleaved, (__m512i)_mm512_cvtne2ps_pbh(high, low));
#else
    return to_bfloat16(low) | to_bfloat16(high) << 16;
#endif
  }
  static INLINE Sum step(Words weights, const float* x, Sum sum) {
#if defined(QSDK_AVX512)
    return _mm512_dpbf16_ps(sum, (__m512bh)weights, (__m512bh)broadcast(x));
#else
    return vbfdotq_f32(sum, vreinterpretq_bf16_u32(weights), vreinterpretq_bf16_u32(broadcast(x)));
#endif
  }
  static INLINE Floats finish(Sum sum) { return sum; }
};
#endif

#if defined(QSDK_AVX2) || defined(QSDK_AVX512)
#if defined(QSDK_AVX2)
INLINE Shorts add_byte_products(Words a, Words b) { return (Shorts)_mm256_maddubs_epi16((__m256i)a, (__m256i)b); }
INLINE Ints add_half_products(Words a, Words b) { return (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b); }
#else
INLINE Shorts add_byte_products(Words a, Words b) { return (Shorts)_mm512_maddubs_epi16((__m512i)a, (__m512i)b); }
INLINE Ints add_half_products(Words a, Words b) { return (Ints)_mm512_madd_epi16((__m512i)a, (__m512i)b); }
#endif
INLINE Ints add_halves(Shorts a) { return add_half_products((Words)a, Words{} + 0x10001); }

#define QSDK_FIXED_MATH
// Where there is no bfloat16 product, int16 is still faster than float32, and does not round.
struct FixedMath {
  using Sum = Ints;
  static constexpr Input INPUT = Input::FIXED;
  static constexpr int COLUMNS = 2;
  static INLINE Sum step(Words weights, const float* x, Sum sum) {
#if defined(QSDK_AVX_VNNI)
    return (Ints)_mm256_dpwssd_avx_epi32((__m256i)sum, (__m256i)weights, (__m256i)broadcast(x));
#elif defined(QSDK_AVX512_VNNI) && !defined(QSDK_EMULATED)
    asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(broadcast(x)));
    return sum;
#else
    return pinned(sum + add_half_products(weights, broadcast(x)));
#endif
  }
  static INLINE Floats finish(Sum sum) { return to_floats(sum); }
};
#endif

#if defined(QSDK_AVX2) || defined(QSDK_AVX512) || defined(QSDK_NEON_DOTPROD)
// Unsigned weights up to TOP, by signed inputs.
struct ByteMath {
  using Sum = Ints;
  static constexpr Input INPUT = Input::ROUNDED;
  static constexpr int COLUMNS = 4;
#if defined(QSDK_AVX512_VNNI) || defined(QSDK_AVX_VNNI) || defined(QSDK_NEON_I8MM)
  static constexpr int TOP = 255;
#else
  static constexpr int TOP = 127;  // above that, x86's pairs of products saturate, and sdot sees a sign
#endif
  static INLINE Sum step(Words weights, const float* x, Sum sum) {
#if defined(QSDK_AVX512_VNNI) && !defined(QSDK_EMULATED)
    asm("vpdpbusd %2, %1, %0"
        : "+v"(sum)
        : "v"(weights), "v"(broadcast(x)));  // GCC copies the intrinsic's sum each time
    return sum;
#elif defined(QSDK_AVX512_VNNI)
    return (Ints)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)weights, (__m512i)broadcast(x));
#elif defined(QSDK_AVX_VNNI)
    return (Ints)_mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)weights, (__m256i)broadcast(x));
#elif defined(QSDK_NEON_I8MM)
    return vusdotq_s32(sum, vreinterpretq_u8_u32(weights), vreinterpretq_s8_u32(broadcast(x)));
#elif defined(QSDK_NEON)
    return vdotq_s32(sum, vreinterpretq_s8_u32(weights), vreinterpretq_s8_u32(broadcast(x)));
#else
    return pinned(sum + add_halves(add_byte_products(weights, broadcast(x))));
#endif
  }
  static INLINE Floats finish(Sum sum) { return to_floats(sum); }
  // What a sum starts from, given what to add to the first two products of every step, and to the last two.
  static INLINE uint32_t first_word(int low, int high) { return low + high; }
};

// Weights up to 255, where ByteMath takes only half of that.
struct SplitByteMath : ByteMath {
  static INLINE Sum step(Words weights, const float* x, Sum sum) {
    return ByteMath::step(weights & 0x0f0f0f0f, x, sum) + ByteMath::step(weights >> 4 & 0x0f0f0f0f, x, Sum{}) * 16;
  }
};

// If a span's length, times a weight's greatest distance from its centre, is no more than this, then its products with
// int8 inputs sum into two int16.
constexpr int NARROW_REACH = 2 * INT16_MAX / 127;

#if defined(QSDK_AVX512_VNNI) || defined(QSDK_AVX_VNNI) || defined(QSDK_NEON)
using NarrowMath = ByteMath;
#else
// For weights within that reach. It saves widening at each step.
struct NarrowMath : ByteMath {
  static INLINE Sum step(Words weights, const float* x, Sum sum) {
    return pinned((Ints)((Shorts)sum + add_byte_products(weights, broadcast(x))));
  }
  static INLINE Floats finish(Sum sum) { return to_floats(add_halves((Shorts)sum)); }
  static INLINE uint32_t first_word(int low, int high) { return uint16_t(low) | uint32_t(high) << 16; }
};
#endif
#endif

}  // namespace
}  // namespace qsdk
