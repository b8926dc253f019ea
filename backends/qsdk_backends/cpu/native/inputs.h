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
  bool nibbles = false;  // bytes go even columns first, then odd, as NibbleCodec yields them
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

// Divides the row by a power of two, which loses nothing. False if no power suits it.
template <Input INPUT>
bool normalize(float* values, int64_t count, float& gain) {
  constexpr bool FIXED = INPUT == Input::FIXED, ROUNDED = INPUT == Input::ROUNDED;
  Ints top = {}, exponents = {}, nonzero = {};
  for (int64_t j = 0; j < count; j += LANES) {
    const Ints size = load<Ints>(values + j) & 0x7fffffff;
    top = (Ints)select(size > top, (Words)size, (Words)top);
    if (FIXED && j < 1 << 20) exponents += size >> 23, nonzero -= size != 0;
  }
  int64_t peak = 0, total = 0, counted = 0;
  for (int lane = 0; lane < LANES; lane++)
    peak = max(peak, top[lane]), total += exponents[lane], counted += nonzero[lane];
  if ((FIXED || ROUNDED) && (ROUNDED ? peak >= 0x7f800000 : peak > 0x7f800000)) {
    gain = __builtin_nanf("");  // integers cannot carry it, so the way out does
    memset(values, 0, count * sizeof(float));
    return true;
  }
  // A float sum that is not yet scaled could overflow where the result does not, so a huge row is scaled down.
  int shift = peak >> 23 > 127 + 96 ? 32 : 0;
  if (ROUNDED && peak && peak >> 23 < 127 - 64) shift = -64;  // or 127 / peak would overflow
  // int16 holds any bfloat16 within eight binades. They end some four above the typical input's, or at the peak.
  if (FIXED) shift = counted ? max(-126, min(peak >> 23, (4 * total + 15 * counted) / (4 * counted)) - 127 - 14) : 0;
  gain = power_of_two(shift);
  if (shift)
    for (int64_t j = 0; j < count; j += LANES) store(values + j, load<Floats>(values + j) * power_of_two(-shift));
  return (peak >> 23) - 127 - shift < 48;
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
#if defined(QSDK_AVX2)
  for (int j = 0; j < count; j += LANES) {
    const Floats value = load<Floats>(values + j);
    const Words raised = (Words)_mm256_cvttps_epi32(value) << 16;
    const Ints misfit = (to_floats((Ints)raised >> 16) != value) | (raised == 0x80000000);
    for (int mask = _mm256_movemask_ps((Floats)misfit); mask; mask &= mask - 1, left++) {
      const uint32_t column = j + __builtin_ctz(mask);
      if (left < capacity) out[left] = {column, values[column]};
    }
    store(values + j, raised & ~(Words)misfit);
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

template <class Math>
void round_to_bytes(const float* values, int count, const Folding& folding, float* words, SpanInput* inputs) {
  for (int first = 0; first < count; first += ROUNDED_BLOCK) {
    int32_t size = 0, whole[ROUNDED_BLOCK];
    for (int j = 0; j < ROUNDED_BLOCK; j++) size = max(size, load<int32_t>(values + first + j) & 0x7fffffff);
    const float peak = load<float>(&size), inverse = peak > 0x1p-120f ? 127 / peak : 0;
    for (int j = 0; j < ROUNDED_BLOCK; j += LANES)  // adding and taking away 1.5 * 2 ** 23 rounds to nearest
      store(whole + j,
            __builtin_convertvector(load<Floats>(values + first + j) * inverse + 0x1.8p23f - 0x1.8p23f, Ints));
    int8_t bytes[ROUNDED_BLOCK];
    if (folding.nibbles) {
      UNROLLED_FOR (int j = 0; j < ROUNDED_BLOCK; j += 8)
        UNROLLED_FOR (int i = 0; i < 8; i++) bytes[j + i] = whole[j + i % 4 * 2 + i / 4];
    } else {
      for (int j = 0; j < ROUNDED_BLOCK; j++) bytes[j] = whole[j];
    }
    memcpy(words + first / 4, bytes, sizeof bytes);
    for (int j = 0; j < ROUNDED_BLOCK; j += folding.span) {
      int sum = 0;
      for (int i = 0; i < folding.span; i++) sum += whole[j + i];
      *inputs++ = {sum * (peak / 127) / folding.unit, peak / 127, Math::first_word(-folding.byte_centre * sum)};
    }
  }
}

}  // namespace
}  // namespace qsdk
