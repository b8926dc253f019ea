// The product of one row with E4M3 codes. They become float16 where they lie, two columns to an output, and stay
// paired until a span's sums are scaled. So no byte moves to another lane.
#pragma once
#include "grouped.h"
#include "inputs.h"
#include "work.h"

namespace qsdk {
namespace {

// `x` has each four columns in the order 0, 2, 1, 3.
inline void add_float8_tile(const Grouped& weight, int64_t tile, const float* x, float* totals) {
  typedef uint64_t Pairs __attribute__((vector_size(4 * LANES)));
  constexpr int VECTORS = 4, PASSES = TILE / (VECTORS * LANES), STEP_BYTES = 4 * TILE / PASSES;
  const int span = min(weight.span, PASSES == 1 ? 128 : 64);
  const int64_t depth = round_up(weight.call.k, 32);
  Terms terms(weight, tile);
  alignas(64) float scale[TILE], unused[TILE], paired[2 * TILE];
  for (int64_t column = 0; column < depth; column += span) {
    terms.advance(column, scale, unused);
    const uint32_t* codes = weight.codes(tile) + column / 4 * TILE;
    const int steps = min(span, depth - column) / 4;
    int64_t ahead = 4096 + 4 * steps * TILE * (PASSES > 1);
    ROLLED_FOR (int i = 0; i < TILE; i += VECTORS * LANES) {
      Floats sums[2 * VECTORS] = {};
      ROLLED_FOR (int step = 0; step < steps; step++, ahead += STEP_BYTES) {
        prefetch_part<STEP_BYTES, 1, true>(codes, ahead, 0);
        UNROLLED_FOR (int odd = 0; odd < 2; odd++) {
          const Floats inputs = (Floats)(Pairs{} + load<uint64_t>(x + column + 4 * step + 2 * odd));
          UNROLLED_FOR (int v = 0; v < VECTORS; v++) {
            const Shorts bytes = load<Shorts>(codes + step * TILE + i + v * LANES);
            const Shorts halves = e4m3_as_float16(odd ? bytes : bytes << 8);
            UNROLLED_FOR (int h = 0; h < 2; h++)
              sums[2 * v + h] = multiply_add(from_float16(half_of(halves, h)), inputs, sums[2 * v + h]);
          }
        }
      }
      UNROLLED_FOR (int v = 0; v < 2 * VECTORS; v++) store(paired + 2 * i + v * LANES, sums[v]);
    }
    for (int i = 0; i < TILE; i++) totals[i] += (paired[2 * i] + paired[2 * i + 1]) * scale[i];
  }
}

inline Status float8_row(const Grouped& weight) {
  const Call& call = weight.call;
  const int64_t depth = round_up(call.k, 32);
  const Scratch memory(2 * depth);
  if (!memory) return OUT_OF_MEMORY;
  float *x = memory.data(), gain;
  read_stored_columns(call, 0, x, x + depth);
  normalize<Input::FLOAT>(x, depth, gain);
  for (int64_t j = 0; j < depth; j += 4) {
    const float second = x[j + 1];
    x[j + 1] = x[j + 2], x[j + 2] = second;
  }
  return for_each_item(threads_for(call, 2 * call.n * call.k), ceil_div(call.n, TILE), 0, [&](int64_t tile, float*) {
    alignas(64) float totals[TILE] = {};
    add_float8_tile(weight, tile, x, totals);
    finish_sums(call, tile * TILE, E4M3_UNIT, gain, totals);
    write_values(call.type, call.out, tile * TILE, min(TILE, call.n - tile * TILE), totals);
  });
}

}  // namespace
}  // namespace qsdk
