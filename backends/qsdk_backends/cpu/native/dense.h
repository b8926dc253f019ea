// The product with a weight that is not packed, such as a head or a router. Lanes go along K, and a result is summed
// in the same order whatever the number of rows.
#pragma once
#include "rows.h"

namespace qsdk {
namespace {

constexpr int DENSE_ROWS = REGISTERS == 32 ? 6 : 2, DENSE_OUTPUTS = 4;

// sums[r][o] = x[r] · weights[o]
template <int ROWS>
INLINE void dot_products(Type type, const char* const* weights, int64_t k, const float* x, float* sums) {
  Floats lanes[ROWS][DENSE_OUTPUTS] = {};
  auto add = [&](int64_t i, const auto& weight) INLINED {
    UNROLLED_FOR (int o = 0; o < DENSE_OUTPUTS; o++) {
      const Floats own = weight(o);
      UNROLLED_FOR (int r = 0; r < ROWS; r++)
        lanes[r][o] = multiply_add(own, load<Floats>(x + r * room(k) + i), lanes[r][o]);
    }
  };
  int64_t i = 0;
  ROLLED_FOR (; i + LANES <= k; i += LANES)
    add(i, [&](int o) INLINED {
      prefetch_far(weights[o], (2 * DENSE_OUTPUTS * k + i) * size_of(type));
      return load_as(type, weights[o], i);
    });
  if (i < k) {
    float tails[DENSE_OUTPUTS][LANES];
    ROLLED_FOR (int o = 0; o < DENSE_OUTPUTS; o++) read_values(type, weights[o], i, k - i, tails[o]);
    add(i, [&](int o) INLINED { return load<Floats>(tails[o]); });
  }
  UNROLLED_FOR (int r = 0; r < ROWS; r++)
    UNROLLED_FOR (int o = 0; o < DENSE_OUTPUTS; o++) sums[r * TILE + o] = total(lanes[r][o]);
}

inline Status dense_product(const Call& call) {
  const Type own_type = call.scale_type;  // of the weight, its bias and the result
  constexpr int SHARE = 16 * DENSE_ROWS;  // rows in an item
  const int64_t k = call.k, tiles = ceil_div(call.n, TILE), items = tiles * ceil_div(call.rows, SHARE);
  const Scratch x(call.rows * room(k));
  if (!x) return OUT_OF_MEMORY;
  for (int64_t row = 0; row < call.rows; row++) read_values(call.type, call.x, row * k, k, x.data() + row * room(k));
  return for_each_item(threads_for(call, (call.rows + 1) * call.n * k), items, 0, [&](int64_t item, float*) {
    const int64_t first = item % tiles * TILE, outputs = min(TILE, call.n - first), first_row = item / tiles * SHARE;
    float sums[DENSE_ROWS * TILE] = {}, bias[TILE] = {};
    if (call.bias) read_values(own_type, call.bias, first, outputs, bias);
    for_each_block<DENSE_ROWS>(min(SHARE, call.rows - first_row), [&](int row, auto rows) INLINED {
      constexpr int ROWS = decltype(rows)::value;
      for (int64_t at = 0; at < outputs; at += DENSE_OUTPUTS) {
        const char* weights[DENSE_OUTPUTS];
        for (int o = 0; o < DENSE_OUTPUTS; o++)
          weights[o] = (const char*)call.tensors[0] + (first + min(at + o, outputs - 1)) * k * size_of(own_type);
        with_constant(own_type, [&](Type type) INLINED {
          if (type != E8M0) dot_products<ROWS>(type, weights, k, x.data() + (first_row + row) * room(k), sums + at);
        });
      }
      for (int r = 0; r < ROWS; r++) {
        for (int o = 0; o < TILE; o++) sums[r * TILE + o] += bias[o];
        write_values(own_type, call.out, (first_row + row + r) * call.n + first, outputs, sums + r * TILE);
      }
    });
  });
}

inline Status dense_products(const Call* calls, int count) {
  const Status status = dense_product(*calls);
  return status || count == 1 ? status : dense_products(calls + 1, count - 1);
}

}  // namespace
}  // namespace qsdk
