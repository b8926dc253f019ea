// From a row of floats to each kind of Input.
#pragma once
#include "arithmetic.h"

namespace qsdk {
namespace {

constexpr int ROUNDED_BLOCK = 32;  // columns that share a scale, when inputs are rounded to int8

// What a product that scales its sums afterwards needs from its inputs.
struct Folding {
  int span = 0;          // columns in each such sum
  bool shifts = false;   // zeros or offsets come in through each span's sum of x
  float unit = 1;        // what 1 in the codec's lanes is worth
  int byte_centre = 0;   // what 0 is in unsigned lanes: each integer sum starts from minus that times x's sum
  int apart = 1;         // how far apart the columns of a word's bytes are: 1, 2 or 4, as the codec yields them
};

// An input that does not fit its row's int16.
struct Leftover {
  uint32_t column;
  float value;
};

// For each span of a row.
struct SpanInput {
  float sum, scale;
  uint32_t first_word;
};

inline float power_of_two(int exponent) {
  const uint32_t bits = uint32_t(exponent + 127) << 23;
  return load<float>(&bits);
}

// One row of x in the weight's order of columns, with zeros up to a multiple of 32. `spare` has room for as many.
inline void read_stored_columns(const Call& call, int64_t row, float* values, float* spare) {
  const int64_t depth = call.operation == BACKWARD ? call.n : call.k;
  memset(values + round_up(depth, 32) - 32, 0, 32 * sizeof(float));
  auto* permutation = call.operation == BACKWARD ? nullptr : (const int32_t*)call.tensors[PERMUTATION];
  read_values(call.type, call.x, row * depth, depth, permutation ? spare : values);
  if (permutation)
    for (int64_t j = 0; j < depth; j++) values[j] = spare[permutation[j]];
}

// Undoes the scalings of one row's sums for the 64 results from `first` on, and adds the bias.
INLINE void finish_sums(const Call& call, int64_t first, float unit, float gain, float* sums) {
  const int count = min(TILE, (call.operation == BACKWARD ? call.k : call.n) - first);
  alignas(64) float bias[TILE];
  if (call.bias) read_values(call.type, call.bias, first, count, bias);
  for (int i = 0; i < count; i += LANES) {
    const Floats value = load<Floats>(sums + i) * unit * gain;
    store(sums + i, call.bias ? value + load<Floats>(bias + i) : value);
  }
}

// Divides the row by a power of two, which loses nothing. False if no power suits it.
template <Input INPUT>
bool normalize(float* values, int64_t count, float& gain) {
  constexpr bool FIXED = INPUT == Input::FIXED, ROUNDED = INPUT == Input::ROUNDED, DIGITS = INPUT == Input::DIGITS;
  Ints top = {}, exponents = {}, nonzero = {};
  for (int64_t j = 0; j < count; j += LANES) {
    const Ints size = load<Ints>(values + j) & 0x7fffffff;
    top = (Ints)select(size > top, (Words)size, (Words)top);
    if ((FIXED || DIGITS) && j < 1 << 20) exponents += size >> 23, nonzero -= size != 0;
  }
  int64_t peak = 0, total = 0, counted = 0;
  for (int lane = 0; lane < LANES; lane++)
    peak = max(peak, top[lane]), total += exponents[lane], counted += nonzero[lane];
  // Beside a vast input, the others would keep fewer bits than a float32 sum gives them where its weight is zero.
  if (DIGITS && (peak >= 0x7f800000 || (peak >> 23) * counted > total + 14 * counted)) return false;
  if ((FIXED || ROUNDED) && (ROUNDED ? peak >= 0x7f800000 : peak > 0x7f800000)) {
    gain = __builtin_nanf("");  // integers cannot carry it, so the way out does
    memset(values, 0, count * sizeof(float));
    return true;
  }
  // A float sum that is not yet scaled could overflow where the result does not, so a huge row is scaled down.
  int shift = peak >> 23 > 127 + 96 ? 32 : 0;
  // A faint one is scaled up, or 127 / peak would overflow, and the bfloat16 product would flush such a sum to zero.
  if (peak && peak >> 23 < 127 - 64) shift = -64;
  // int16 holds any bfloat16 within eight binades. They end some four above the typical input's, or at the peak.
  if (FIXED) shift = counted ? max(-126, min(peak >> 23, (4 * total + 15 * counted) / (4 * counted)) - 127 - 14) : 0;
  gain = power_of_two(shift);
  if (shift)
    for (int64_t j = 0; j < count; j += LANES) store(values + j, load<Floats>(values + j) * power_of_two(-shift));
  return DIGITS || (peak >> 23) - 127 - shift < 48;
}

inline float sum_of(const float* values, int count) {
  float sums[8] = {};
  for (int j = 0; j < count; j += 8)
    for (int i = 0; i < 8; i++) sums[i] += values[j + i];
  return ((sums[0] + sums[4]) + (sums[1] + sums[5])) + ((sums[2] + sums[6]) + (sums[3] + sums[7]));
}

// Leaves an int16 in the top half of each value. One that is no such integer becomes 0, and a leftover.
inline uint32_t to_fixed_point([[maybe_unused]] float* values, [[maybe_unused]] int count,
                               [[maybe_unused]] Leftover* out, uint32_t left, [[maybe_unused]] int64_t capacity) {
#if defined(QSDK_FIXED_MATH)
  for (int j = 0; j < count; j += 8) {
    const __m256 value = load<__m256>(values + j);
    const __m256i raised = _mm256_slli_epi32(_mm256_cvttps_epi32(value), 16);
    const __m256i misfit = (__m256i)(_mm256_cvtepi32_ps(_mm256_srai_epi32(raised, 16)) != value) |
                           _mm256_cmpeq_epi32(raised, _mm256_set1_epi32(INT32_MIN));
    for (int mask = _mm256_movemask_ps((__m256)misfit); mask; mask &= mask - 1, left++) {
      const uint32_t column = j + __builtin_ctz(mask);
      if (left < capacity) out[left] = {column, values[column]};
    }
    store(values + j, raised & ~misfit);
  }
#endif
  return left;
}

// From the top halves of `values`. A bfloat16's bottom half is zero anyway.
inline void pair_up(const float* values, int count, float* to) {
  typedef uint32_t Quad __attribute__((vector_size(16)));
  for (int j = 0; j < count; j += 8)
    store(to + j / 2, load<Quad>(values + j) >> 16 | (load<Quad>(values + j + 4) & 0xffff0000));
}

INLINE float peak_of_block(const float* values) {
  int32_t size = 0;
  ROLLED_FOR (int j = 0; j < ROUNDED_BLOCK; j++) {
    const int32_t own = load<int32_t>(values + j) & 0x7fffffff;
    size = own > size ? own : size;
  }
  return load<float>(&size);
}

// Of a span's bytes. Sets `first_word` to what takes the centre out of each of the span's products.
template <class Math>
INLINE int sum_of_span(const float* words, const Folding& folding, uint32_t& first_word) {
  int low = 0, high = 0;
  for (int j = 0; j < folding.span / 4; j += 4) {
#if defined(QSDK_AVX2) || defined(QSDK_AVX512)
    const __m128i apart = _mm_set_epi64x(0x0f0e0b0a07060302, 0x0d0c090805040100);
    const __m128i sums =
        _mm_sad_epu8(_mm_shuffle_epi8(load<__m128i>(words + j), apart) ^ _mm_set1_epi8(-128), __m128i{});
    low += sums[0] - 8 * 128, high += sums[1] - 8 * 128;
#else
    for (int i = 0; i < 16; i++) (i & 2 ? high : low) += ((const int8_t*)(words + j))[i];
#endif
  }
  first_word = Math::first_word(-folding.byte_centre * low, -folding.byte_centre * high);
  return low + high;
}

// A block's bytes, in the order of `Folding::apart`.
INLINE void copy_in_order(const int8_t* bytes, int apart, float* words) {
  typedef int8_t Sixteen __attribute__((vector_size(16)));
  UNROLLED_FOR (int j = 0; j < ROUNDED_BLOCK; j += 16) {
    const Sixteen b = load<Sixteen>(bytes + j);
    const Sixteen twos = {b[0], b[2],  b[4],  b[6],  b[1], b[3],  b[5],  b[7],
                          b[8], b[10], b[12], b[14], b[9], b[11], b[13], b[15]};
    const Sixteen fours = {b[0], b[4], b[8],  b[12], b[1], b[5], b[9],  b[13],
                           b[2], b[6], b[10], b[14], b[3], b[7], b[11], b[15]};
    store(words + j / 4, apart == 1 ? b : apart == 2 ? twos : fours);
  }
}

template <class Math>
void round_to_bytes(const float* values, int count, const Folding& folding, float* words, SpanInput* inputs) {
  for (int first = 0; first < count; first += ROUNDED_BLOCK) {
    const float peak = peak_of_block(values + first), inverse = peak > 0x1p-120f ? 127 / peak : 0, step = peak / 127;
    int8_t bytes[ROUNDED_BLOCK];
    UNROLLED_FOR (int j = 0; j < ROUNDED_BLOCK; j += LANES)
      store_low_bytes(bytes + j, nearest_integers(load<Floats>(values + first + j) * inverse));
    copy_in_order(bytes, folding.apart, words + first / 4);
    for (int j = 0; j < ROUNDED_BLOCK; j += folding.span) {
      uint32_t first_word;
      const int sum = sum_of_span<Math>(words + (first + j) / 4, folding, first_word);
      *inputs++ = {sum * step / folding.unit, step, first_word};
    }
  }
}

}  // namespace
}  // namespace qsdk
