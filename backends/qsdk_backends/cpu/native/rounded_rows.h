// The product of rows that are rounded to int8.
//
// Each span of codes is decoded once, into registers, and meets the rows there. So the weights stream in at an even
// pace, behind the arithmetic. A row's terms are added in the same order, whatever the other rows are.
#pragma once
#include "scale_after.h"

namespace qsdk {
namespace {

// With ALONE, there is one row. If it `reads` the factors, it does so bit by bit, or memory would be idle meanwhile.
template <int SPAN, bool ALONE, class Codec>
__attribute__((noinline)) void add_spans(const Codec codec, const uint32_t* codes,
                                         const Chunk<typename Codec::Math>& chunk, int64_t first_row, int count,
                                         bool reads, float* totals) {
  using Math = typename Codec::Math;
  constexpr int DEPTH = SPAN / Math::COLUMNS, PER_STEP = Codec::STEP / Math::COLUMNS, SPANS = CHUNK / SPAN;
  constexpr int VECTORS = ALONE ? 4 : REGISTERS / 2 / DEPTH, TOGETHER = ALONE ? 1 : max(2, 4 / VECTORS);
  constexpr int STRIDE = Activations<Math>::STRIDE, WORDS = Codec::STEP_BITS / Codec::STEP * TILE;  // in 32 columns
  constexpr int SHARE = 4 * WORDS * SPAN / 32 * VECTORS * LANES / TILE;  // of the bytes, for one turn
  constexpr int DISTANCE = 8192;                                         // of the prefetch, in bytes
  const int rows = ALONE ? 1 : count;
  const float *x = chunk.x.at(first_row, chunk.index), *scales = chunk.factors.scale[0];
  const SpanInput* inputs = chunk.x.span_inputs(first_row, chunk.index);

  ROLLED_FOR (int column = 0; column < chunk.columns; column += 32, codes += WORDS) {
    if (reads) read_factors(chunk, column, column + 32);
    UNROLLED_FOR (int s = 0; s < 32 / SPAN; s++, x += DEPTH, scales += TILE, inputs++)
      ROLLED_FOR (int i = 0; i < TILE; i += VECTORS * LANES) {
        const int64_t ahead = DISTANCE + s * 4 * WORDS * SPAN / 32 + i / (VECTORS * LANES) * SHARE;
        Words lanes[DEPTH][VECTORS];
        auto decode = [&](int d) INLINED {
          prefetch_part<SHARE, DEPTH, true>(codes, ahead, d);
          UNROLLED_FOR (int v = 0; v < VECTORS; v++)
            lanes[d][v] = codec.lanes(codec.fetch(codes + i + v * LANES, (s * DEPTH + d) / PER_STEP), d % PER_STEP);
        };
        auto add_rows = [&](int64_t row, auto size) INLINED {
          constexpr int ROWS = decltype(size)::value;
          Ints sums[ROWS][VECTORS];
          UNROLLED_FOR (int r = 0; r < ROWS; r++)
            UNROLLED_FOR (int v = 0; v < VECTORS; v++)
              sums[r][v] = (Ints)(Words{} + inputs[(row + r) * SPANS].first_word);
          UNROLLED_FOR (int d = 0; d < DEPTH; d++) {
            if (ALONE) decode(d);
            UNROLLED_FOR (int r = 0; r < ROWS; r++)
              UNROLLED_FOR (int v = 0; v < VECTORS; v++)
                sums[r][v] = Math::step(lanes[d][v], x + (row + r) * STRIDE + d, sums[r][v]);
          }
          UNROLLED_FOR (int r = 0; r < ROWS; r++)
            UNROLLED_FOR (int v = 0; v < VECTORS; v++) {
              const Floats scale = load<Floats>(scales + i + v * LANES) * inputs[(row + r) * SPANS].scale;
              float* total = totals + (row + r) * TILE + i + v * LANES;
              store(total, multiply_add(Math::finish(sums[r][v]), scale, load<Floats>(total)));
            }
        };
        UNROLLED_FOR (int d = 0; !ALONE && d < DEPTH; d++) decode(d);
        int64_t row = 0;
        ROLLED_FOR (; row + TOGETHER <= rows; row += TOGETHER) add_rows(row, Constant<TOGETHER>{});
        if (TOGETHER > 2 && rows & 2) add_rows(row, Constant<2>{}), row += 2;
        if (TOGETHER > 1 && rows & 1) add_rows(row, Constant<1>{});
      }
  }
}

template <class Codec>
Status rounded_rows(const Call* calls, int count, const Codec& codec, const Folding& folding) {
  constexpr int MOST = 64;  // rows at a time, so that their inputs and totals stay close
  auto add = [&](const auto& chunk, const uint32_t* codes, uint32_t*, int64_t first_row, int rows, float* totals) {
    const bool halves = chunk.x.folding.span == 16;
    auto* kernel = rows == 1 ? (halves ? add_spans<16, true, Codec> : add_spans<32, true, Codec>)
                             : (halves ? add_spans<16, false, Codec> : add_spans<32, false, Codec>);
    for (int first = 0; first < rows; first += MOST) {
      const int size = min(MOST, rows - first);
      kernel(codec, codes, chunk, first_row + first, size, !first, totals + first * TILE);
      for (int row = first; chunk.x.folding.shifts && row < first + size; row++)
        add_extras(codec, codes, chunk, first_row + row, totals + row * TILE);
    }
  };
  return for_each_chunk<typename Codec::Math>(calls, count, folding, false, add);
}

}  // namespace
}  // namespace qsdk
