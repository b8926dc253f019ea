// A batch of input rows, converted once into the words that a Math broadcasts; and the way back out.
#pragma once
#include "panel.h"

namespace qsdk {
namespace {

constexpr int ROUNDED_BLOCK = 32;  // columns that share a scale, when inputs are rounded to int8

// What a product that scales its sums afterwards needs from its inputs.
struct Folding {
  int span = 0;           // columns in each such sum
  bool shifts = false;    // zeros or offsets come in through each span's sum of x
  float unit = 1;         // what 1 in the codec's lanes is worth
  int byte_centre = 0;    // what 0 is in unsigned lanes: each integer sum starts from minus that times x's sum
  bool nibbles = false;   // bytes go even columns first, then odd, as NibbleCodec yields them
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

template <class Math>
class Activations {
 public:
  static constexpr int STRIDE = CHUNK / Math::COLUMNS;  // from one row to the next, within a chunk
  static constexpr bool FIXED = Math::INPUT == Input::FIXED, ROUNDED = Math::INPUT == Input::ROUNDED;
  const Call& call;
  const Folding folding;
  const int64_t first_row, rows, depth, chunks;
  const int spans;  // in a chunk

  Activations(const Call& call, int64_t first_row, int64_t rows, Folding folding = {})
      : call(call), folding(folding), first_row(first_row), rows(rows),
        depth(call.operation == BACKWARD ? call.n : call.k), chunks(ceil_div(depth, CHUNK)),
        spans(folding.shifts || ROUNDED ? CHUNK / folding.span : 0), capacity(FIXED ? chunks * CHUNK / 4 : 0),
        memory(rows * (chunks * (STRIDE + 3 * spans + 1) + 2 * capacity + 2)) {}

  // Laid out as [chunk][row][column], so that a kernel reaches several rows from one pointer.
  float* at(int64_t row, int64_t chunk) const { return memory.data() + (chunk * rows + row) * STRIDE; }
  SpanInput* span_inputs(int64_t row, int64_t chunk) const { return (SpanInput*)at(0, chunks) + (chunk * rows + row) * spans; }
  // Those of a chunk end where the next chunk's begin.
  const Leftover* leftovers(int64_t row, int64_t chunk) const { return row_leftovers(row) + leftover_starts(row)[chunk]; }

  // UNSUITED: so many inputs are left over that floats would be faster.
  Status fill() {
    if (!memory) return OUT_OF_MEMORY;
    const int64_t threads = threads_for(call, 4 * rows * depth), padded = chunks * CHUNK;
    const Status status = for_each_item(threads, rows, 2 * padded, [&](int64_t row, float* scratch) { fill_row(row, scratch); });
    int64_t total = 0;
    for (int64_t row = 0; FIXED && !status && row < rows; row++) {
      if (leftover_starts(row)[chunks] > capacity) return UNSUITED;
      total += leftover_starts(row)[chunks];
    }
    return total > rows * padded / 10 ? UNSUITED : status;
  }

  // Finishes one row's sums for the 64 results from `first` on, and writes those that exist.
  void write(int64_t row, int64_t first, float* sums) const {
    const int count = min(TILE, (call.operation == BACKWARD ? call.k : call.n) - first);
    alignas(64) float bias[TILE];
    if (call.bias) read_values(call.type, call.bias, first, count, bias);
    for (int i = 0; i < count; i += LANES) {
      const Floats value = load<Floats>(sums + i) * folding.unit * gain(row);
      store(sums + i, call.bias ? value + load<Floats>(bias + i) : value);
    }
    if (call.operation == BACKWARD) write_columns(call, first_row + row, first, count, sums);
    else write_values(call.type, call.out, (first_row + row) * call.n + first, count, sums);
  }

 private:
  const int64_t capacity;  // leftovers in a row
  const Scratch memory;

  Leftover* row_leftovers(int64_t row) const { return (Leftover*)span_inputs(0, chunks) + row * capacity; }
  uint32_t* leftover_starts(int64_t row) const { return (uint32_t*)row_leftovers(rows) + row * (chunks + 1); }
  float& gain(int64_t row) const { return ((float*)leftover_starts(rows))[row]; }  // what the row was divided by

  void fill_row(int64_t row, float* values) const {
    const int64_t used = round_up(depth, 32), padded = chunks * CHUNK;
    memset(values + used - 32, 0, 32 * sizeof(float));
    auto* permutation = call.operation == BACKWARD ? nullptr : (const int32_t*)call.tensors[PERMUTATION];
    read_values(call.type, call.x, (first_row + row) * depth, depth, permutation ? values + padded : values);
    if (permutation)
      for (int64_t j = 0; j < depth; j++) values[j] = values[padded + permutation[j]];

    const bool hopeless = !normalize(values, used, gain(row));
    uint32_t left = 0;
    for (int64_t chunk = 0; chunk < chunks; chunk++, values += CHUNK) {
      const int count = min(CHUNK, used - chunk * CHUNK);
      if constexpr (ROUNDED) {
        round_to_bytes(values, count, at(row, chunk), span_inputs(row, chunk));
        continue;
      }
      for (int s = 0; s < spans && s * folding.span < count; s++)
        span_inputs(row, chunk)[s].sum = sum_of(values + s * folding.span, min(folding.span, count - s * folding.span)) / folding.unit;
      if constexpr (FIXED) {
        leftover_starts(row)[chunk] = left;
        left = to_fixed_point(values, count, row_leftovers(row), left);
        leftover_starts(row)[chunks] = hopeless ? UINT32_MAX : left;
      }
      if constexpr (Math::COLUMNS == 1) memcpy(at(row, chunk), values, count * sizeof(float));
      else pair_up(values, count, at(row, chunk));
    }
  }

  // Divides the row by a power of two, which loses nothing. False if no power suits this Math.
  bool normalize(float* values, int64_t count, float& gain) const {
    Ints top = {}, exponents = {}, nonzero = {};
    for (int64_t j = 0; j < count; j += LANES) {
      const Ints size = load<Ints>(values + j) & 0x7fffffff;
      top = (Ints)select(size > top, (Words)size, (Words)top);
      if (FIXED && j < 1 << 20) exponents += size >> 23, nonzero -= size != 0;
    }
    int64_t peak = 0, total = 0, counted = 0;
    for (int lane = 0; lane < LANES; lane++) peak = max(peak, top[lane]), total += exponents[lane], counted += nonzero[lane];
    if (Math::INPUT >= Input::FIXED && (ROUNDED ? peak >= 0x7f800000 : peak > 0x7f800000)) {
      gain = __builtin_nanf("");  // integers cannot carry it, so the way out does
      memset(values, 0, count * sizeof(float));
      return true;
    }
    // A float sum that is not yet scaled could overflow where the result does not, so a huge row is scaled down.
    int shift = peak >> 23 > 127 + 96 ? 32 : 0;
    // int16 holds any bfloat16 within eight binades. They end some four above the typical input's, or at the peak.
    if (FIXED) shift = counted ? max(-126, min(peak >> 23, (4 * total + 14 * counted) / (4 * counted)) - 127 - 14) : 0;
    gain = power_of_two(shift);
    if (shift)
      for (int64_t j = 0; j < count; j += LANES) store(values + j, load<Floats>(values + j) * power_of_two(-shift));
    return (peak >> 23) - 127 - shift < 48;
  }

  static float power_of_two(int exponent) {
    const uint32_t bits = uint32_t(exponent + 127) << 23;
    return load<float>(&bits);
  }

  static float sum_of(const float* values, int count) {
    float sums[8] = {};
    for (int j = 0; j < count; j += 8)
      for (int i = 0; i < 8; i++) sums[i] += values[j + i];
    return ((sums[0] + sums[4]) + (sums[1] + sums[5])) + ((sums[2] + sums[6]) + (sums[3] + sums[7]));
  }

  // Leaves an int16 in the top half of each value. One that is no such integer becomes 0, and a leftover.
  uint32_t to_fixed_point([[maybe_unused]] float* values, [[maybe_unused]] int count, [[maybe_unused]] Leftover* out,
                          uint32_t left) const {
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
  static void pair_up(const float* values, int count, float* to) {
    typedef uint32_t Quad __attribute__((vector_size(16)));
    for (int j = 0; j < count; j += 8)
      store(to + j / 2, load<Quad>(values + j) >> 16 | (load<Quad>(values + j + 4) & 0xffff0000));
  }

  void round_to_bytes(const float* values, int count, float* words, SpanInput* inputs) const {
    for (int first = 0; first < count; first += ROUNDED_BLOCK) {
      int32_t size = 0, whole[ROUNDED_BLOCK];
      for (int j = 0; j < ROUNDED_BLOCK; j++) size = max(size, load<int32_t>(values + first + j) & 0x7fffffff);
      const float peak = load<float>(&size), inverse = peak > 0x1p-120f ? 127 / peak : 0;
      for (int j = 0; j < ROUNDED_BLOCK; j += LANES)  // adding and taking away 1.5 * 2 ** 23 rounds to nearest
        store(whole + j, __builtin_convertvector(load<Floats>(values + first + j) * inverse + 0x1.8p23f - 0x1.8p23f, Ints));
      int8_t bytes[ROUNDED_BLOCK];
      if (folding.nibbles) {
        UNROLL for (int j = 0; j < ROUNDED_BLOCK; j += 8)
          UNROLL for (int i = 0; i < 8; i++) bytes[j + i] = whole[j + i % 4 * 2 + i / 4];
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
};

}  // namespace
}  // namespace qsdk
