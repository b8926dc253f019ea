// Vectors of the instruction set being compiled, and conversions between the three float types.
// Everything has internal linkage: the linker must never merge one instruction set's code into another's.
#pragma once
#include <string.h>

#include "abi.h"
#include "types.h"

// Each instruction set includes the ones before it.
#if defined(QSDK_AMX)
#define QSDK_AVX512_BF16
#endif
#if defined(QSDK_AVX512_BF16)
#define QSDK_AVX512_VNNI
#endif
#if defined(QSDK_AVX512_VNNI)
#define QSDK_AVX512
#endif
#if defined(QSDK_AVX_VNNI)
#define QSDK_AVX2
#endif
#if defined(QSDK_NEON_BF16)
#define QSDK_NEON_I8MM
#endif
#if defined(QSDK_NEON_I8MM)
#define QSDK_NEON_DOTPROD
#endif
#if defined(QSDK_NEON_DOTPROD)
#define QSDK_NEON
#endif

#if defined(QSDK_AVX2) || defined(QSDK_AVX512)
#include <immintrin.h>
#elif defined(QSDK_NEON)
#include <arm_neon.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define INLINED __attribute__((always_inline))
#if defined(QSDK_NO_UNROLL)  // for builds that are only tested: they compile much faster
#define UNROLLED_FOR for
#else
#define UNROLLED_FOR _Pragma("GCC unroll 16") for
#endif
#define ROLLED_FOR _Pragma("GCC unroll 1") for

namespace qsdk {
namespace {

#if defined(QSDK_AVX512)
constexpr int LANES = 16, REGISTERS = 32;
#elif defined(QSDK_AVX2)
constexpr int LANES = 8, REGISTERS = 16;
#elif defined(QSDK_NEON)
constexpr int LANES = 4, REGISTERS = 32;
#else
constexpr int LANES = 4, REGISTERS = 16;
#endif

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));
typedef uint16_t Shorts __attribute__((vector_size(4 * LANES)));
typedef uint16_t Halves __attribute__((vector_size(2 * LANES)));

constexpr int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }
constexpr int64_t max(int64_t a, int64_t b) { return a > b ? a : b; }
constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// Nothing that comes from Python is assumed to be aligned.
template <class V>
INLINE V load(const void* from) {
  V value;
  memcpy(&value, from, sizeof value);
  return value;
}

template <class V>
INLINE void store(void* to, V value) {
  memcpy(to, &value, sizeof value);
}

// A prefetch past the end of a buffer does no harm, but a pointer there would.
INLINE void prefetch(const void* base, int64_t bytes) { __builtin_prefetch((const void*)((uintptr_t)base + bytes)); }

// Only as far as the second cache, which can wait for more lines at once.
INLINE void prefetch_far(const void* base, int64_t bytes) {
  __builtin_prefetch((const void*)((uintptr_t)base + bytes), 0, 2);
}

constexpr float magnitude(float value) { return value < 0 ? -value : value; }
constexpr float nearest(float value) { return value + 0x1.8p23f - 0x1.8p23f; }

INLINE Floats splat(float value) { return value - Floats{}; }
INLINE Floats to_floats(Ints value) { return __builtin_convertvector(value, Floats); }
INLINE Words select(Ints mask, Words yes, Words no) { return ((Words)mask & yes) | (~(Words)mask & no); }

INLINE Floats multiply_add(Floats a, Floats b, Floats sum) {
#if defined(QSDK_AVX512)
  return _mm512_fmadd_ps(a, b, sum);
#elif defined(QSDK_AVX2)
  return _mm256_fmadd_ps(a, b, sum);
#elif defined(QSDK_NEON)
  return vfmaq_f32(sum, a, b);
#else
  return a * b + sum;
#endif
}

// Ties go to even.
INLINE Ints nearest_integers(Floats value) {
#if defined(QSDK_AVX512)
  return (Ints)_mm512_cvtps_epi32(value);
#elif defined(QSDK_AVX2)
  return (Ints)_mm256_cvtps_epi32(value);
#elif defined(QSDK_NEON)
  return vcvtnq_s32_f32(value);
#else
  for (int lane = 0; lane < LANES; lane++) value[lane] = __builtin_rintf(value[lane]);
  return __builtin_convertvector(value, Ints);
#endif
}

INLINE void store_low_bytes(int8_t* to, Ints value) {
#if defined(QSDK_AVX2)
  const __m256i lows = _mm256_shuffle_epi8((__m256i)value, _mm256_set1_epi32(0x0c080400));
  store(to, _mm_cvtsi128_si64(_mm_unpacklo_epi32(_mm256_castsi256_si128(lows), _mm256_extracti128_si256(lows, 1))));
#else
  typedef int8_t Bytes __attribute__((vector_size(LANES)));
  store(to, __builtin_convertvector(value, Bytes));
#endif
}

// LANES narrow integers, each widened to 32 bits. Compilers make poor code of the generic form on x86.
template <class T>
INLINE Ints widen(const T* from) {
  [[maybe_unused]] constexpr bool is_signed = T(-1) < T(0);
#if defined(QSDK_AVX512)
  if constexpr (sizeof(T) == 2) return (Ints)_mm512_cvtepu16_epi32(load<__m256i>(from));
  else if constexpr (is_signed) return (Ints)_mm512_cvtepi8_epi32(load<__m128i>(from));
  else return (Ints)_mm512_cvtepu8_epi32(load<__m128i>(from));
#elif defined(QSDK_AVX2)
  if constexpr (sizeof(T) == 2) return (Ints)_mm256_cvtepu16_epi32(load<__m128i>(from));
  else if constexpr (is_signed) return (Ints)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<int64_t>(from)));
  else return (Ints)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<int64_t>(from)));
#else
  typedef T Narrow __attribute__((vector_size(sizeof(T) * LANES)));
  return __builtin_convertvector(load<Narrow>(from), Ints);
#endif
}

INLINE Floats from_float16(Halves halves) {
#if defined(QSDK_AVX512)
  return _mm512_cvtph_ps((__m256i)halves);
#elif defined(QSDK_AVX2)
  return _mm256_cvtph_ps((__m128i)halves);
#elif defined(QSDK_NEON)
  return vcvt_f32_f16(vreinterpret_f16_u16(halves));
#else
  const Words bits = __builtin_convertvector(halves, Words), magnitude = bits & 0x7fff;
  const Words normal = (magnitude << 13) + (112 << 23), special = magnitude << 13 | 0x7f800000;
  const Words subnormal = (Words)(to_floats((Ints)magnitude) * 0x1p-24f);
  const Words value = select(magnitude < 0x400, subnormal, select(magnitude < 0x7c00, normal, special));
  return (Floats)(value | (bits & 0x8000) << 16);
#endif
}

// From E4M3 in each high byte to a float16 that is E4M3_UNIT times too small. Their subnormals match.
constexpr float E4M3_UNIT = 256;
template <class Vector>
INLINE Vector e4m3_as_float16(Vector raised) {
  typedef int16_t Signed __attribute__((vector_size(sizeof(Vector))));
  return (Vector)((Signed)raised >> 1 & ~0x407f);
}

INLINE Halves half_of(Shorts whole, int which) {
#if defined(QSDK_AVX2)
  return (Halves)(which ? _mm256_extracti128_si256((__m256i)whole, 1) : _mm256_castsi256_si128((__m256i)whole));
#else
  return load<Halves>((const Halves*)&whole + which);
#endif
}

INLINE Floats load_e4m3(const uint8_t* from) {
#if defined(QSDK_AVX2)
  const Halves raised = (Halves)_mm_unpacklo_epi8(__m128i{}, _mm_cvtsi64_si128(load<int64_t>(from)));
#elif defined(QSDK_AVX512)
  const Halves raised = (Halves)_mm256_cvtepu8_epi16(load<__m128i>(from)) << 8;
#else
  typedef uint8_t Bytes __attribute__((vector_size(LANES)));
  const Halves raised = __builtin_convertvector(load<Bytes>(from), Halves) << 8;
#endif
  return from_float16(e4m3_as_float16(raised)) * E4M3_UNIT;
}

INLINE Halves to_float16(Floats value) {
#if defined(QSDK_AVX512)
  return (Halves)_mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT);
#elif defined(QSDK_AVX2)
  return (Halves)_mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT);
#elif defined(QSDK_NEON)
  return vreinterpret_u16_f16(vcvt_f16_f32(value));
#else
  const Words bits = (Words)value, magnitude = bits & 0x7fffffff;
  // Adding 0.5 leaves float16's subnormal step as the last place, so the adder does the rounding.
  const Words subnormal = (Words)((Floats)magnitude + 0.5f) - 0x3f000000;
  const Words normal = (magnitude - (112 << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  const Words special = select(magnitude > 0x7f800000, Words{} + 0x7e00, Words{} + 0x7c00);
  const Words half = select(magnitude < 113 << 23, subnormal, select(magnitude < 143 << 23, normal, special));
  return __builtin_convertvector(half | (bits >> 16 & 0x8000), Halves);
#endif
}

// The nearest bfloat16, ties to even, in the low half of each lane.
INLINE Words to_bfloat16(Floats value) {
  const Words bits = (Words)value;
  return select(value == value, (bits + 0x7fff + (bits >> 16 & 1)) >> 16, Words{} + 0x7fc0);
}

// These three are all that the kernels know of each Type.
constexpr int size_of(Type type) { return type == FLOAT32 ? 4 : type == E8M0 ? 1 : 2; }

// Calls `use` with a constant, so that it is compiled once for each type.
template <class Use>
INLINE void with_constant(Type type, Use use) {
  type == BFLOAT16 ? use(BFLOAT16) : type == FLOAT16 ? use(FLOAT16) : type == FLOAT32 ? use(FLOAT32) : use(E8M0);
}

INLINE Floats load_as(Type type, const void* base, int64_t index) {
  if (type == BFLOAT16) return (Floats)((Words)widen((const uint16_t*)base + index) << 16);
  if (type == FLOAT16) return from_float16(load<Halves>((const uint16_t*)base + index));
  if (type == FLOAT32) return load<Floats>((const float*)base + index);
  const Words exponent = (Words)widen((const uint8_t*)base + index);
  return (Floats)select(exponent == 0, Words{} + (1 << 22), exponent << 23);
}

INLINE void store_as(Type type, void* base, int64_t index, Floats value) {
  if (type == BFLOAT16) store((uint16_t*)base + index, __builtin_convertvector(to_bfloat16(value), Halves));
  else if (type == FLOAT16) store((uint16_t*)base + index, to_float16(value));
  else store((float*)base + index, value);
}

// Reads exactly `count` values. `to` has room for a whole last vector, whose spare lanes get zeros.
inline void read_values(Type type, const void* base, int64_t index, int64_t count, float* to) {
  int64_t i = 0;
  for (; i + LANES <= count; i += LANES) store(to + i, load_as(type, base, index + i));
  if (i == count) return;
  Floats tail = {};
  memcpy(&tail, (const char*)base + (index + i) * size_of(type), (count - i) * size_of(type));
  store(to + i, load_as(type, &tail, 0));
}

// Writes exactly `count` values. `from` is readable to the end of the last vector.
inline void write_values(Type type, void* base, int64_t index, int64_t count, const float* from) {
  int64_t i = 0;
  for (; i + LANES <= count; i += LANES) store_as(type, base, index + i, load<Floats>(from + i));
  if (i == count) return;
  Floats tail = {};
  store_as(type, &tail, 0, load<Floats>(from + i));
  memcpy((char*)base + (index + i) * size_of(type), &tail, (count - i) * size_of(type));
}

// to[c][r] = from[r][c], for `rows` and `columns` that are multiples of 8.
inline void transpose(const float* from, int64_t from_stride, float* to, int64_t to_stride, int rows, int columns) {
#if defined(QSDK_AVX2) || defined(QSDK_AVX512)
  for (int r = 0; r < rows; r += 8)
    for (int c = 0; c < columns; c += 4) {
      __m256 v[4];  // row i in the low half, row i + 4 in the high half
      UNROLLED_FOR (int i = 0; i < 4; i++) {
        const float* row = from + (r + i) * from_stride + c;
        v[i] = _mm256_insertf128_ps(_mm256_castps128_ps256(load<__m128>(row)), load<__m128>(row + 4 * from_stride), 1);
      }
      const __m256 a = _mm256_unpacklo_ps(v[0], v[1]), b = _mm256_unpackhi_ps(v[0], v[1]);
      const __m256 d = _mm256_unpacklo_ps(v[2], v[3]), e = _mm256_unpackhi_ps(v[2], v[3]);
      float* column = to + c * to_stride + r;
      store(column, _mm256_shuffle_ps(a, d, 0x44));
      store(column + to_stride, _mm256_shuffle_ps(a, d, 0xee));
      store(column + 2 * to_stride, _mm256_shuffle_ps(b, e, 0x44));
      store(column + 3 * to_stride, _mm256_shuffle_ps(b, e, 0xee));
    }
#else
  for (int r = 0; r < rows; r++)
    for (int c = 0; c < columns; c++) to[c * to_stride + r] = from[r * from_stride + c];
#endif
}

// The low half of each lane of a, and the high half of b's.
INLINE Words join_halves(Words a, Words b) {
#if defined(QSDK_AVX2)
  return (Words)_mm256_blend_epi16((__m256i)a, (__m256i)b, 0xaa);
#else
  return (a & 0xffff) | (b & 0xffff0000);
#endif
}

// These work within each 16 bytes of a vector. Interleaving takes the low or the high half of both.
#if defined(QSDK_AVX512)
INLINE Words look_up_bytes(Words table, Words index) {
  return (Words)_mm512_shuffle_epi8((__m512i)table, (__m512i)index);
}
#elif defined(QSDK_AVX2)
INLINE Words look_up_bytes(Words table, Words index) {
  return (Words)_mm256_shuffle_epi8((__m256i)table, (__m256i)index);
}
INLINE Words interleave_bytes(Words a, Words b, bool high) {
  return (Words)(high ? _mm256_unpackhi_epi8((__m256i)a, (__m256i)b) : _mm256_unpacklo_epi8((__m256i)a, (__m256i)b));
}
INLINE Words interleave_halves(Words a, Words b, bool high) {
  return (Words)(high ? _mm256_unpackhi_epi16((__m256i)a, (__m256i)b) : _mm256_unpacklo_epi16((__m256i)a, (__m256i)b));
}
#elif defined(QSDK_NEON)
INLINE Words look_up_bytes(Words table, Words index) { return (Words)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)index); }
INLINE Words interleave_bytes(Words a, Words b, bool high) {
  return (Words)(high ? vzip2q_u8((uint8x16_t)a, (uint8x16_t)b) : vzip1q_u8((uint8x16_t)a, (uint8x16_t)b));
}
INLINE Words interleave_halves(Words a, Words b, bool high) {
  return (Words)(high ? vzip2q_u16((uint16x8_t)a, (uint16x8_t)b) : vzip1q_u16((uint16x8_t)a, (uint16x8_t)b));
}
#endif

}  // namespace
}  // namespace qsdk
