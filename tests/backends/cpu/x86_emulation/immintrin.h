// Stands in for <immintrin.h> so that the AVX-512, AVX-VNNI and AMX kernels run on a processor with only AVX2.
// Each function does, lane by lane, what Intel's manual says of its instruction.
#pragma once
#include_next <immintrin.h>
#include <stdint.h>
#include <string.h>

namespace emulated {
namespace {

typedef int32_t i32x16 __attribute__((vector_size(64)));
typedef uint16_t u16x32 __attribute__((vector_size(64)));
typedef uint16_t u16x16 __attribute__((vector_size(32)));
typedef uint8_t u8x16 __attribute__((vector_size(16)));
typedef uint8_t u8x64 __attribute__((vector_size(64)));
typedef int8_t i8x16 __attribute__((vector_size(16)));

#define EMULATE __attribute__((noinline, unused))

EMULATE __m512 fmadd_ps(__m512 a, __m512 b, __m512 c) {
  for (int i = 0; i < 16; i++) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
  return c;
}

template <class Narrow, class From>
EMULATE __m512i extend(From from) {
  return (__m512i) __builtin_convertvector((Narrow)from, i32x16);
}

// For an instruction that AVX2 has at half the width.
template <class Half>
EMULATE __m512i by_halves(__m512i a, __m512i b, Half half) {
  __m256i x[2], y[2];
  memcpy(x, &a, 64), memcpy(y, &b, 64);
  for (int i = 0; i < 2; i++) x[i] = half(x[i], y[i]);
  memcpy(&a, x, 64);
  return a;
}

EMULATE __m512 join(__m256 low, __m256 high) {
  __m512 out;
  memcpy(&out, &low, 32), memcpy((char*)&out + 32, &high, 32);
  return out;
}

EMULATE __m512 cvtph_ps(__m256i halves) {
  __m512 out = {};
  for (int i = 0; i < 16; i++) out[i] = _cvtsh_ss(((u16x16)halves)[i]);
  return out;
}

EMULATE __m256i cvtps_ph(__m512 floats, int) {
  u16x16 out = {};
  for (int i = 0; i < 16; i++) out[i] = _mm_extract_epi16(_mm_cvtps_ph(_mm_set_ss(floats[i]), 0), 0);
  return (__m256i)out;
}

EMULATE __m512 permutexvar_ps(__m512i index, __m512 table) {
  __m512 out = {};
  for (int i = 0; i < 16; i++) out[i] = table[((i32x16)index)[i] & 15];
  return out;
}

EMULATE __m512i permutexvar_epi16(__m512i index, __m512i table) {
  u16x32 out = {};
  for (int i = 0; i < 32; i++) out[i] = ((u16x32)table)[((u16x32)index)[i] & 31];
  return (__m512i)out;
}

inline int byte_product(__m512i a, __m512i b, int i) { return ((u8x64)a)[i] * int8_t(((u8x64)b)[i]); }

EMULATE __m512i dpbusd_epi32(__m512i sum, __m512i a, __m512i b) {
  i32x16 out = (i32x16)sum;
  for (int i = 0; i < 64; i++) out[i / 4] += byte_product(a, b, i);
  return (__m512i)out;
}

inline float flushed(float value) { return __builtin_fabsf(value) < 0x1p-126f ? 0 : value; }

inline float from_bfloat16(uint32_t bits) {
  float value;
  bits <<= 16;
  memcpy(&value, &bits, 4);
  return flushed(value);
}

EMULATE __m256i half_dpbusd_epi32(__m256i sum, __m256i a, __m256i b) {
  __m512i wide[3] = {};
  memcpy(wide, &sum, 32), memcpy(wide + 1, &a, 32), memcpy(wide + 2, &b, 32);
  wide[0] = dpbusd_epi32(wide[0], wide[1], wide[2]);
  memcpy(&sum, wide, 32);
  return sum;
}

// The odd element first, then the even one, with subnormals flushed on the way in and out.
EMULATE __m512 dpbf16_ps(__m512 sum, u16x32 a, u16x32 b) {
  for (int i = 0; i < 16; i++)
    for (int j = 2 * i + 1; j >= 2 * i; j--)
      sum[i] = flushed(__builtin_fmaf(from_bfloat16(a[j]), from_bfloat16(b[j]), flushed(sum[i])));
  return sum;
}

// To the nearest, ties to even, with subnormals flushed. The second operand fills the low half.
EMULATE u16x32 cvtne2ps_pbh(__m512 high, __m512 low) {
  u16x32 result;
  for (int i = 0; i < 32; i++) {
    const float value = flushed(i < 16 ? low[i] : high[i - 16]);
    uint32_t bits;
    memcpy(&bits, &value, 4);
    result[i] = value != value ? bits >> 16 | 0x40 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
  return result;
}

// AMX. What would be a fault on the processor is a trap here.
struct Tile {
  int rows, bytes;
  uint8_t data[16][64];
};
inline thread_local Tile tiles[8];

inline void require(bool holds) {
  if (!holds) __builtin_trap();
}

EMULATE void tile_release() { memset(tiles, 0, sizeof tiles); }

EMULATE void tile_loadconfig(const void* config) {
  const uint8_t* bytes = (const uint8_t*)config;
  tile_release();
  require(bytes[0] == 1);
  for (int i = 1; i < 64; i++) require((i >= 16 && i < 32) || (i >= 48 && i < 56) || !bytes[i]);
  for (int t = 0; t < 8; t++) {
    tiles[t].bytes = bytes[16 + 2 * t] | bytes[17 + 2 * t] << 8, tiles[t].rows = bytes[48 + t];
    require(tiles[t].bytes <= 64 && tiles[t].rows <= 16 && !tiles[t].bytes == !tiles[t].rows);
  }
}

inline Tile& usable(int t) {
  require(tiles[t].rows && tiles[t].bytes % 4 == 0);
  return tiles[t];
}

EMULATE void tile_zero(int t) { memset(usable(t).data, 0, sizeof tiles[t].data); }

EMULATE void tile_loadd(int t, const void* from, int64_t stride) {
  tile_zero(t);
  for (int r = 0; r < tiles[t].rows; r++) memcpy(tiles[t].data[r], (const char*)from + r * stride, tiles[t].bytes);
}

EMULATE void tile_stored(int t, void* to, int64_t stride) {
  for (int r = 0; r < usable(t).rows; r++) memcpy((char*)to + r * stride, tiles[t].data[r], tiles[t].bytes);
}

// Calls add(a sum's bytes, a row of a, a column of b's words, their number).
template <class Add>
void tile_product(int c, int a, int b, Add add) {
  Tile &sums = usable(c), &left = usable(a), &right = usable(b);
  require(c != a && c != b && a != b);
  require(sums.rows == left.rows && sums.bytes == right.bytes && left.bytes == 4 * right.rows);
  for (int m = 0; m < sums.rows; m++)
    for (int n = 0; n < sums.bytes; n += 4) add(sums.data[m] + n, left.data[m], right.data[0] + n, right.rows);
}

// The even and the odd elements are summed apart, and then added to the tile.
EMULATE void tile_dpbf16ps(int c, int a, int b) {
  tile_product(c, a, b, [](uint8_t* to, const uint8_t* row, const uint8_t* column, int words) {
    auto value = [](const uint8_t* at) { return from_bfloat16(at[0] | at[1] << 8); };
    float sum, parts[2] = {};
    for (int i = 0; i < 2 * words; i++)
      parts[i % 2] = flushed(__builtin_fmaf(value(row + 2 * i), value(column + i / 2 * 64 + i % 2 * 2), parts[i % 2]));
    memcpy(&sum, to, 4);
    sum = flushed(flushed(sum) + flushed(parts[0] + parts[1]));
    memcpy(to, &sum, 4);
  });
}

}  // namespace
}  // namespace emulated

#undef _tile_zero
#undef _tile_loadd
#undef _tile_stored
#undef _tile_dpbf16ps
#undef _mm512_cvtps_ph
#define _tile_loadconfig emulated::tile_loadconfig
#define _tile_release emulated::tile_release
#define _tile_zero emulated::tile_zero
#define _tile_loadd emulated::tile_loadd
#define _tile_stored emulated::tile_stored
#define _tile_dpbf16ps emulated::tile_dpbf16ps
#define __m512bh emulated::u16x32
#define _mm512_fmadd_ps emulated::fmadd_ps
#define _mm512_cvtepu16_epi32 emulated::extend<emulated::u16x16>
#define _mm512_cvtepu8_epi32 emulated::extend<emulated::u8x16>
#define _mm512_cvtepi8_epi32 emulated::extend<emulated::i8x16>
#undef _mm512_insertf32x8
#define _mm512_castps256_ps512(low) (low)  // only ever to be joined
#define _mm512_insertf32x8(low, high, one) emulated::join(low, high)
#define _mm512_cvtph_ps emulated::cvtph_ps
#define _mm512_cvtps_ph emulated::cvtps_ph
#define _mm512_permutexvar_ps emulated::permutexvar_ps
#define _mm512_permutexvar_epi16 emulated::permutexvar_epi16
#define _mm512_cvtne2ps_pbh emulated::cvtne2ps_pbh
#define _mm512_dpbf16_ps emulated::dpbf16_ps
#define _mm512_dpbusd_epi32 emulated::dpbusd_epi32
#define _mm512_cvtps_epi32(a) \
  emulated::by_halves((__m512i)(a), __m512i{}, [](__m256i x, __m256i) { return _mm256_cvtps_epi32((__m256)x); })
#define _mm256_dpbusd_avx_epi32 emulated::half_dpbusd_epi32
#define _mm256_dpwssd_avx_epi32(sum, a, b) _mm256_add_epi32(sum, _mm256_madd_epi16(a, b))
#define BY_HALVES(name, a, b) emulated::by_halves(a, b, [](__m256i x, __m256i y) { return name(x, y); })
#define _mm512_shuffle_epi8(a, b) BY_HALVES(_mm256_shuffle_epi8, a, b)
#define _mm512_maddubs_epi16(a, b) BY_HALVES(_mm256_maddubs_epi16, a, b)
#define _mm512_madd_epi16(a, b) BY_HALVES(_mm256_madd_epi16, a, b)
