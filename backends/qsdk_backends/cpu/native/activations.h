// A batch of input rows, converted once into the form that the inner loops read; and the way back out.
#pragma once
#include "panel.h"

namespace qsdk {
namespace {

template <class Math>
class Activations {
 public:
  static constexpr int STRIDE = CHUNK / Math::COLUMNS;  // from one row to the next, within a chunk
  const int64_t first_row, rows, depth;

  // With a `span`, it also keeps the sum of each span of columns, through which zeros and offsets are folded in.
  Activations(const Call& call, int64_t first_row, int64_t rows, int span = 0)
      : first_row(first_row), rows(rows), depth(call.operation == BACKWARD ? call.n : call.k), call(call), span(span),
        padded(round_up(depth, CHUNK)), spans(span ? padded / span : 0), memory(rows * (padded / Math::COLUMNS + spans + 1)) {}

  // Laid out as [chunk][row][column], so that a kernel reaches several rows from one pointer.
  float* at(int64_t row, uint64_t column) const {
    return memory.data() + (column / CHUNK * rows + row) * STRIDE + column % CHUNK / Math::COLUMNS;
  }
  float* span_sums(int64_t row) const { return at(0, padded) + row * spans; }

  Status fill() {
    if (!memory) return OUT_OF_MEMORY;
    const int64_t threads = threads_for(call, 2 * rows * depth);
    return for_each_item(threads, rows, 2 * padded, [&](int64_t row, float* scratch) { fill_row(row, scratch); });
  }

  // Finishes one row's sums for the 64 results from `first` on, and writes those that exist.
  void write(int64_t row, int64_t first, float* sums) const {
    const int count = min(TILE, (call.operation == BACKWARD ? call.k : call.n) - first);
    alignas(64) float bias[TILE];
    if (call.bias) read_values(call.type, call.bias, first, count, bias);
    for (int i = 0; i < count; i += LANES) {
      const Floats value = load<Floats>(sums + i) * gain(row);
      store(sums + i, call.bias ? value + load<Floats>(bias + i) : value);
    }
    if (call.operation == BACKWARD) write_columns(call, first_row + row, first, count, sums);
    else write_values(call.type, call.out, (first_row + row) * call.n + first, count, sums);
  }

 private:
  const Call& call;
  const int span;
  const int64_t padded, spans;
  const Scratch memory;

  float& gain(int64_t row) const { return span_sums(rows)[row]; }

  void fill_row(int64_t row, float* values) const {
    const int64_t used = round_up(depth, 32);
    memset(values + used - 32, 0, 32 * sizeof(float));
    auto* permutation = call.operation == BACKWARD ? nullptr : (const int32_t*)call.tensors[PERMUTATION];
    read_values(call.type, call.x, (first_row + row) * depth, depth, permutation ? values + padded : values);
    if (permutation)
      for (int64_t j = 0; j < depth; j++) values[j] = values[padded + permutation[j]];

    // A sum that is not yet scaled could overflow where the result does not, so a huge row is scaled down.
    Ints huge = {};
    for (int64_t j = 0; j < used; j += LANES) huge |= (load<Ints>(values + j) & 0x7fffffff) > (127 + 96) << 23;
    gain(row) = 1;
    for (int lane = 0; lane < LANES; lane++)
      if (huge[lane]) gain(row) = 0x1p32f;
    if (gain(row) != 1)
      for (int64_t j = 0; j < used; j++) values[j] *= 0x1p-32f;

    for (int64_t s = 0; span && s * span < depth; s++) {
      float sums[8] = {};
      for (int64_t j = s * span; j < min(used, (s + 1) * span); j += 8)
        for (int i = 0; i < 8; i++) sums[i] += values[j + i];
      span_sums(row)[s] = ((sums[0] + sums[4]) + (sums[1] + sums[5])) + ((sums[2] + sums[6]) + (sums[3] + sums[7]));
    }

    typedef uint32_t Quad __attribute__((vector_size(16)));
    for (int64_t first = 0; first < used; first += CHUNK) {
      const float* from = values + first;
      float* to = at(row, first);
      const int count = min(CHUNK, used - first);
      if (Math::COLUMNS == 1) memcpy(to, from, count * sizeof(float));
      else  // these came from bfloat16, so dropping the low halves loses nothing
        for (int j = 0; j < count; j += 8)
          store(to + j / 2, load<Quad>(from + j) >> 16 | (load<Quad>(from + j + 4) & 0xffff0000));
    }
  }
};

}  // namespace
}  // namespace qsdk
