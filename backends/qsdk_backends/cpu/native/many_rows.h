// The product for many rows, forward and backward: decode a panel once into cache, and run every row over it.
#pragma once
#include "activations.h"

namespace qsdk {
namespace {

constexpr int BLOCK_ROWS = 6;
#if defined(QSDK_AVX512)
constexpr int BLOCK_VECTORS = 4;
#else
constexpr int BLOCK_VECTORS = 2;
#endif

constexpr int BATCH_ROWS = 96 * BLOCK_ROWS;  // rows converted at a time, which bounds the working memory

// totals[ROWS][64] += x[ROWS][steps] * panel[steps][64]
template <int ROWS, class Math>
__attribute__((noinline)) void add_block(const float* x, const float* panel, int steps, float* totals) {
  constexpr int STRIDE = Activations<Math>::STRIDE;
  _Pragma("GCC unroll 1") for (int i = 0; i < TILE; i += BLOCK_VECTORS * LANES) {
    Floats sums[ROWS][BLOCK_VECTORS] = {};
    _Pragma("GCC unroll 1") for (int s = 0; s < steps; s += 4) {
      // The next block's rows follow these in memory; each pass fetches its share of them.
      constexpr int SHARE = ROWS * BLOCK_VECTORS * LANES / TILE + 1;
      UNROLL for (int line = 0; line < SHARE * 4; line += 16)
        __builtin_prefetch((const void*)((uintptr_t)x + 4 * (ROWS * STRIDE + i * ROWS * STRIDE / TILE + s * SHARE + line)));
      UNROLL for (int j = 0; j < 4; j++) {
        Floats weights[BLOCK_VECTORS];
        UNROLL for (int v = 0; v < BLOCK_VECTORS; v++) weights[v] = load<Floats>(panel + (s + j) * TILE + i + v * LANES);
        UNROLL for (int r = 0; r < ROWS; r++)
          UNROLL for (int v = 0; v < BLOCK_VECTORS; v++) sums[r][v] = Math::step(weights[v], x + r * STRIDE + s + j, sums[r][v]);
      }
    }
    UNROLL for (int r = 0; r < ROWS; r++)
      UNROLL for (int v = 0; v < BLOCK_VECTORS; v++) {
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

template <class Math, class Weight>
void many_rows_tile(const Weight& weight, const Activations<Math>& x, int64_t tile, int64_t first_row, int rows,
                    float* panel) {
  // Pairs round the whole weight, and the contract allows only one rounding.
  const bool may_round = weight.call.type == BFLOAT16 && Math::COLUMNS == 1;
  float* totals = panel + CHUNK * TILE;
  memset(totals, 0, rows * TILE * sizeof(float));
  for (int64_t first = 0; first < x.depth; first += CHUNK) {
    const int count = min(CHUNK, x.depth - first), steps = round_up(count, 8) / Math::COLUMNS;
    if (weight.call.operation == BACKWARD) decode_transposed(weight, tile, first, count, may_round, panel);
    else decode_panel(weight, tile, first, count, may_round, panel);
    pack_panel<Math>(panel, count);
    for (int row = 0; row < rows;) {
      // Too few sums in flight leave the multipliers waiting, so the last two blocks share their rows evenly.
      const int left = rows - row, block = left <= BLOCK_ROWS ? left : min(BLOCK_ROWS, (left + 1) / 2);
      with_constant<1, BLOCK_ROWS>(block, [&](auto size) INLINED {
        add_block<decltype(size)::value, Math>(x.at(first_row + row, first), panel, steps, totals + row * TILE);
      });
      row += block;
    }
  }
  for (int row = 0; row < rows; row++) x.write(first_row + row, tile * TILE, totals + row * TILE);
}

template <class Math, class Weight>
Status many_rows_with(const Call& call, const Weight& weight) {
  const int64_t tiles = ceil_div(call.operation == BACKWARD ? call.k : call.n, TILE);
  const int64_t batch = ceil_div(call.rows, ceil_div(call.rows, BATCH_ROWS));
  for (int64_t first_row = 0; first_row < call.rows; first_row += batch) {
    Activations<Math> x(call, first_row, min(batch, call.rows - first_row));
    if (const Status status = x.fill()) return status;
    // With too few tiles to go round, threads share out the rows as well, at the cost of decoding again.
    const int64_t threads = threads_for(call, (x.rows + 2) * call.n * call.k);
    const int64_t wanted = tiles % threads ? min(ceil_div(8 * threads, tiles), ceil_div(x.rows, 64)) : 1;
    const int64_t share = round_up(ceil_div(x.rows, wanted), BLOCK_ROWS), shares = ceil_div(x.rows, share);
    const Status status = for_each_item(threads, tiles * shares, (CHUNK + share) * TILE, [&](int64_t item, float* panel) {
      const int64_t row = item % shares * share;
      many_rows_tile(weight, x, item / shares, row, min(share, x.rows - row), panel);
    });
    if (status) return status;
  }
  return OK;
}

template <class Weight>
Status many_rows(const Call& call, const Weight& weight) {
#if defined(QSDK_AVX512_BF16)
  if (call.type == BFLOAT16) return many_rows_with<PairMath>(call, weight);
#endif
  return many_rows_with<FloatMath>(call, weight);
}

}  // namespace
}  // namespace qsdk
