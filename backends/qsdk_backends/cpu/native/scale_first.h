// The product that decodes a panel of finished weights into cache, and runs every row over it. It serves many
// rows of floats, the backward product, and the weights that no codec takes.
#pragma once
#include "batches.h"

namespace qsdk {
namespace {

// totals[ROWS][64] += x[ROWS][steps] * panel[steps][64]
template <int ROWS, class Math>
__attribute__((noinline)) void add_block(const float* x, const float* panel, int steps, float* totals) {
  constexpr int STRIDE = Activations<Math>::STRIDE;
  ROLLED_FOR (int i = 0; i < TILE; i += BLOCK_VECTORS * LANES) {
    Floats sums[ROWS][BLOCK_VECTORS] = {};
    ROLLED_FOR (int s = 0; s < steps; s += 4) {
      // The next block's rows follow these in memory; each pass fetches its share of them.
      constexpr int SHARE = ROWS * BLOCK_VECTORS * LANES / TILE + 1;
      UNROLLED_FOR (int line = 0; line < SHARE * 4; line += 16)
        prefetch(x, 4 * (ROWS * STRIDE + i * ROWS * STRIDE / TILE + s * SHARE + line));
      UNROLLED_FOR (int j = 0; j < 4; j++) {
        Words weights[BLOCK_VECTORS];
        UNROLLED_FOR (int v = 0; v < BLOCK_VECTORS; v++)
          weights[v] = load<Words>(panel + (s + j) * TILE + i + v * LANES);
        UNROLLED_FOR (int r = 0; r < ROWS; r++)
          UNROLLED_FOR (int v = 0; v < BLOCK_VECTORS; v++)
            sums[r][v] = Math::step(weights[v], x + r * STRIDE + s + j, sums[r][v]);
      }
    }
    UNROLLED_FOR (int r = 0; r < ROWS; r++)
      UNROLLED_FOR (int v = 0; v < BLOCK_VECTORS; v++) {
        float* total = totals + r * TILE + i + v * LANES;
        store(total, load<Floats>(total) + sums[r][v]);
      }
  }
}

// The backward product's panel: [`count` outputs from `first`][the 64 stored columns of `block`].
template <class Weight>
void decode_transposed(const Weight& weight, int64_t block, int64_t first, int count, bool may_round, float* panel) {
  alignas(64) float square[TILE * TILE];
  const int columns = min(TILE, weight.call.k - block * TILE);
  if (columns < TILE) memset(square, 0, sizeof square);
  for (int i = 0; i < count; i += TILE) {
    decode_panel(weight, (first + i) / TILE, block * TILE, columns, may_round, square);
    transpose(square, TILE, panel + i * TILE, TILE, TILE, TILE);
  }
  memset(panel + count * TILE, 0, (round_up(count, 8) - count) * TILE * sizeof(float));
}

template <class Math>
INLINE void pack_panel([[maybe_unused]] float* panel, [[maybe_unused]] int count) {
  if constexpr (Math::COLUMNS == 2)
    for (int j = 0; j < count; j += 8)
      for (int i = 0; i < 4 * TILE; i += LANES) {
        const float* low = panel + j * TILE + i;
        store(panel + j / 2 * TILE + i, Math::pair(load<Floats>(low), load<Floats>(low + 4 * TILE)));
      }
}

// A chunk of the weight, in the words that Math multiplies.
template <class Math, class Weight>
INLINE void fill_panel(const Weight& weight, int64_t tile, int64_t first, int count, float* panel) {
  // Pairs round the whole weight, and the contract allows only one rounding.
  const bool may_round = weight.call.type == BFLOAT16 && Math::COLUMNS == 1;
  if (weight.call.operation == BACKWARD) {
    decode_transposed(weight, tile, first, count, may_round, panel);
  } else {
    if constexpr (Math::COLUMNS == 2 && SAME<Weight, Grouped>)
      if (weight.span) return decode_panel<Math>(weight, tile, first, count, may_round, panel);
    decode_panel(weight, tile, first, count, may_round, panel);
  }
  pack_panel<Math>(panel, count);
}

template <class Math>
void add_panel(const float* x, float* panel, int steps, int rows, float* totals) {
  for_each_block<BLOCK_ROWS>(rows, [&](int row, auto size) INLINED {
    add_block<decltype(size)::value, Math>(x + row * Activations<Math>::STRIDE, panel, steps, totals + row * TILE);
  });
}

template <class Math, class Weight>
Status scale_first(const Call& call, const Weight& weight, decltype(add_panel<Math>)* add = add_panel<Math>) {
  auto one_tile = [&](const Call&, const auto& x, int64_t tile, int64_t first_row, int rows, float* totals,
                      float* panel) {
    for (int64_t chunk = 0; chunk < x.chunks; chunk++) {
      const int count = min(CHUNK, x.depth - chunk * CHUNK);
      fill_panel<Math>(weight, tile, chunk * CHUNK, count, panel);
      add(x.at(first_row, chunk), panel, round_up(count, 8) / Math::COLUMNS, rows, totals);
    }
  };
  return multiply<Math>(&call, 1, {}, CHUNK * TILE, one_tile);
}

}  // namespace
}  // namespace qsdk
