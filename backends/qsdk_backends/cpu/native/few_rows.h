// The product for few rows: codes go from memory through registers into the sums, and are never stored.
#pragma once
#include "activations.h"

namespace qsdk {
namespace {

#if defined(QSDK_AVX512)
constexpr int FEW_ROWS = 32, ROWS_AT_ONCE = 4;
constexpr int vectors_at_once(int) { return 4; }
#else
constexpr int FEW_ROWS = 8, ROWS_AT_ONCE = 4;
constexpr int vectors_at_once(int rows) { return rows == 1 ? 4 : 2; }
#endif

constexpr int PREFETCH_BYTES = 4096;

// Adds one span of columns to the totals of ROWS rows. The scale costs one multiply for the whole span.
template <int ROWS, class Codec>
INLINE void add_span(const Codec& codec, const uint32_t* codes, int64_t first_step, int steps, const float* x,
                     const float* scales, float* totals) {
  using Math = typename Codec::Math;
  constexpr int VECTORS = vectors_at_once(ROWS), STRIDE = Activations<Math>::STRIDE;
  _Pragma("GCC unroll 1") for (int i = 0; i < TILE; i += VECTORS * LANES) {
    Floats sums[ROWS][VECTORS] = {};
    const float* column = x;
    _Pragma("GCC unroll 1") for (int s = 0; s < steps; s++, column += Codec::STEP / Math::COLUMNS) {
      UNROLL for (int v = 0; v < VECTORS; v++)
        codec.decode(codes + i + v * LANES, first_step + s, [&](int j, Floats values) INLINED {
          UNROLL for (int r = 0; r < ROWS; r++) sums[r][v] = Math::step(values, column + r * STRIDE + j, sums[r][v]);
        });
    }
    UNROLL for (int v = 0; v < VECTORS; v++) {
      const Floats scale = load<Floats>(scales + i + v * LANES);
      UNROLL for (int r = 0; r < ROWS; r++) {
        float* total = totals + r * TILE + i + v * LANES;
        store(total, multiply_add(sums[r][v], scale, load<Floats>(total)));
      }
    }
  }
}

// Asks early for the bytes that follow [from, from + bytes). A prefetch past the end does no harm.
INLINE void prefetch_ahead(const void* base, int64_t from, int bytes, int distance) {
  for (int i = 0; i < bytes; i += 64) __builtin_prefetch((const void*)((uintptr_t)base + from + distance + i));
}

template <class Codec>
void few_rows_tile(const Grouped& weight, const Codec codec, const Activations<typename Codec::Math>& x, int64_t tile) {
  const Call& call = weight.call;
  const uint32_t* codes = weight.codes(tile);
  const int rows = x.rows, span = weight.span, span_bytes = span * call.bits * TILE / 8;
  const int scale_bytes = TILE * (call.super_size ? 1 : size_of(call.scale_type));
  const bool shifted = weight.has_zeros || weight.has_offsets;
  alignas(64) float totals[FEW_ROWS * TILE], shift[TILE];
  memset(totals, 0, rows * TILE * sizeof(float));
  Group group;

  for (int64_t s = 0, g = 0, column = 0; column < call.k; s++, column += span) {
    prefetch_ahead(codes, s * span_bytes, span_bytes, PREFETCH_BYTES);
    if (column == g * call.group_size) {
      prefetch_ahead(call.tensors[SCALES], (tile * weight.groups + g) * scale_bytes, scale_bytes, PREFETCH_BYTES / 4);
      weight.read_group(tile, g++, group);
      for (int i = 0; shifted && i < TILE; i += LANES) {
        const Floats offset = weight.has_offsets ? load<Floats>(group.offset + i) : Floats{};
        const Floats zero = weight.has_zeros ? load<Floats>(group.zero + i) : Floats{};
        store(shift + i, multiply_add(-zero, load<Floats>(group.scale + i), offset));
      }
    }
    const int steps = ceil_div(min(span, call.k - column), Codec::STEP);
    for (int row = 0; row < rows; row += ROWS_AT_ONCE)
      with_constant<1, ROWS_AT_ONCE>(min(ROWS_AT_ONCE, rows - row), [&](auto count) INLINED {
        add_span<decltype(count)::value>(codec, codes, column / Codec::STEP, steps, x.at(row, column), group.scale,
                                         totals + row * TILE);
      });
    for (int row = 0; shifted && row < rows; row++) {
      const Floats sum = splat(x.span_sums(row)[s]);
      UNROLL for (int i = 0; i < TILE; i += LANES) {
        float* total = totals + row * TILE + i;
        store(total, multiply_add(load<Floats>(shift + i), sum, load<Floats>(total)));
      }
    }
  }
  for (int row = 0; row < rows; row++) x.write(row, tile * TILE, totals + row * TILE);
}

template <class Codec>
Status few_rows(const Grouped& weight, const Codec& codec) {
  const Call& call = weight.call;
  Activations<typename Codec::Math> x(call, 0, call.rows, weight.has_zeros || weight.has_offsets ? weight.span : 0);
  if (const Status status = x.fill()) return status;
  const int64_t threads = threads_for(call, (call.rows + 1) * call.n * call.k);
  return for_each_item(threads, ceil_div(call.n, TILE), 0,
                       [&](int64_t tile, float*) { few_rows_tile(weight, codec, x, tile); });
}

inline Status few_rows(const Grouped& weight) {
  const bool may_round = weight.call.type == BFLOAT16;
#if defined(QSDK_AVX512_BF16)
  if (may_round && weight.call.bits == 4) return few_rows(weight, PairCodec(Levels(weight).in_bfloat16()));
#endif
  return with_float_codec(weight, may_round, [&](const auto& codec) { return few_rows(weight, codec); });
}

}  // namespace
}  // namespace qsdk
