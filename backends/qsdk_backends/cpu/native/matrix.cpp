// The part that gives many rows to a matrix unit: int8 inputs, and bfloat16 ones.
#include "byte_codecs.h"
#include "codebook.h"
#include "matrix_units.h"
#include "scale_after.h"
#include "scale_first.h"

namespace qsdk {
namespace {

// Calls body(unit, row) for blocks of rows. Setting a unit up is slow, so one serves all the blocks of a size.
template <class Math, class Body>
INLINE void on_unit(int rows, int depth, const Body& body) {
  for (int row = 0; row < rows;)
    for (const Unit<Math> unit(min(UNIT_ROWS, rows - row), depth); row + unit.rows <= rows; row += unit.rows)
      body(unit, row);
}

#if !defined(QSDK_AMX)
void add_bytes(const Chunk<ByteMath>& chunk, uint32_t* panel, int64_t first_row, int rows, float* totals) {
  const int span = chunk.x.folding.span, steps = span / ByteMath::COLUMNS, spans = chunk.x.spans;
  arrange_for_unit(panel, chunk.columns / ByteMath::COLUMNS);
  on_unit<ByteMath>(rows, steps, [&](const auto& unit, int row) INLINED {
    const SpanInput* inputs = chunk.x.span_inputs(first_row + row, chunk.index);
    const float* x = chunk.x.at(first_row + row, chunk.index);
    for (int s = 0; s * span < chunk.columns; s++)
      unit.multiply(x + s * steps, panel + s * steps * TILE, steps, [&](int r, int i, Ints sums) INLINED {
        const SpanInput& input = inputs[r * spans + s];
        const Floats scale = load<Floats>(chunk.factors.scale[s] + i) * input.scale;
        float* total = totals + (row + r) * TILE + i;
        store(total, multiply_add(to_floats(sums + int32_t(input.first_word)), scale, load<Floats>(total)));
      });
  });
  for (int row = 0; chunk.x.folding.shifts && row < rows; row++)
    add_extras(PlainCodec<ByteMath>{}, panel, chunk, first_row + row, totals + row * TILE);
}

template <class Codec>
Status by_bytes(const Grouped& weight, const Codec& codec, const Folding& folding) {
  return for_each_chunk<ByteMath>(
      &weight.call, 1, folding, true,
      [&](const auto& chunk, const uint32_t* codes, uint32_t* panel, int64_t first_row, int rows, float* totals) {
        read_factors(chunk, 0, chunk.columns);
        store_lanes(codec, codes, chunk.columns, panel);
        add_bytes(chunk, panel, first_row, rows, totals);
      });
}
#endif

#if defined(QSDK_PAIR_MATH)
void add_pairs(const float* x, float* panel, int used, int rows, float* totals) {
  constexpr int DEPTH = 16;  // steps in 32 columns, to which x is padded
  const int steps = round_up(used, DEPTH);
  memset(panel + used * TILE, 0, (steps - used) * TILE * sizeof(float));
  arrange_for_unit((uint32_t*)panel, steps);
  on_unit<PairMath>(rows, DEPTH, [&](const auto& unit, int row) INLINED {
    unit.multiply(x + row * unit.STRIDE, (uint32_t*)panel, steps, [&](int r, int i, Floats sums) INLINED {
      float* total = totals + (row + r) * TILE + i;
      store(total, load<Floats>(total) + sums);
    });
  });
}
#endif

}  // namespace

Status QSDK_PART(const Call* calls, int) {
  const Call& call = *calls;
  const bool as_bytes = call.int8_inputs && scales_spans(call) && !call.float_codes && !is_odd_lattice(call);
  if (call.rows < (as_bytes ? BEATS_BYTES : BEATS_PAIRS)) return UNSUITED;
#if !defined(QSDK_AMX)
  if (as_bytes) {
    const Grouped weight(call, true);
    return with_byte_codec<true>(
        weight, [&](const auto& codec, const Folding& folding) { return by_bytes(weight, codec, folding); });
  }
#endif
#if defined(QSDK_PAIR_MATH)
  if (call.type == BFLOAT16 && !call.invariant)
    return call.codebooks ? scale_first<PairMath>(call, Codebook{call}, add_pairs)
                          : scale_first<PairMath>(call, Grouped(call), add_pairs);
#endif
  return UNSUITED;
}

}  // namespace qsdk
