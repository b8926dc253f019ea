// The product that multiplies by raw levels and scales each span's sum afterwards. With few rows, codes go from
// memory through registers into the sums. With many, and integer arithmetic, they are decoded into a panel first.
#pragma once
#include "batches.h"

namespace qsdk {
namespace {

// How many rows share each decoded vector, and how many vectors each broadcast input.
template <class Codec>
struct Shape {
  using Math = typename Codec::Math;
  static constexpr bool PLAIN = Codec::STEP == Math::COLUMNS, INTEGER = Math::INPUT >= Input::FIXED;
  static constexpr int ROWS = PLAIN ? BLOCK_ROWS : REGISTERS == 32 ? 4 : 8;
  static constexpr int vectors(int rows) { return PLAIN || REGISTERS == 32 ? BLOCK_VECTORS : INTEGER && rows <= 2 ? 2 : 1; }
  // A float sum takes four cycles a step, so a small block keeps several going for each output.
  static constexpr int chains(int rows) { return INTEGER ? 1 : min(Codec::STEP / Math::COLUMNS, ceil_div(LANES == 16 ? 8 : 4, rows * vectors(rows))); }
};

// Each span's scale, and its shift: the offset less the scaled zero.
struct ChunkFactors {
  alignas(64) float scale[CHUNK / 8][TILE], shift[CHUNK / 8][TILE];
};

template <class Math>
struct Chunk {
  const Activations<Math>& x;
  const ChunkFactors& factors;
  int64_t index;
  int columns;  // a multiple of 8
};

template <int ROWS, bool STREAMING, class Codec>
__attribute__((noinline)) void add_chunk(const Codec codec, const uint32_t* codes, const Chunk<typename Codec::Math>& chunk,
                                         int64_t row, float* totals) {
  using Math = typename Codec::Math;
  using Sum = typename Math::Sum;
  constexpr int VECTORS = Shape<Codec>::vectors(ROWS), CHAINS = Shape<Codec>::chains(ROWS), PER_STEP = Codec::STEP / Math::COLUMNS;
  constexpr int STRIDE = Activations<Math>::STRIDE, CHUNK_BYTES = CHUNK / Codec::STEP * Codec::STEP_BITS * TILE / 8;
  constexpr int EIGHT = 8 / Codec::STEP;
  constexpr bool ROUNDED = Math::INPUT == Input::ROUNDED;
  const int span_steps = chunk.x.folding.span / Codec::STEP, steps = chunk.columns / Codec::STEP, spans = chunk.x.spans;
  const float* inputs = chunk.x.at(row, chunk.index);

  NO_UNROLL for (int i = 0; i < TILE; i += VECTORS * LANES) {
    const float* x = inputs;
    const float* scales = chunk.factors.scale[0] + i;
    const SpanInput* span = chunk.x.span_inputs(row, chunk.index);
    NO_UNROLL for (int step = 0; step < steps; scales += TILE, span += ROUNDED) {
      Sum sums[CHAINS][ROWS][VECTORS] = {};
      if constexpr (ROUNDED)
        UNROLL for (int r = 0; r < ROWS; r++)
          UNROLL for (int v = 0; v < VECTORS; v++) sums[0][r][v] = (Sum)(Words{} + span[r * spans].first_word);

      const int end = min(steps, step + span_steps);
      NO_UNROLL do {
        if (!STREAMING) prefetch(x, 4 * ROWS * STRIDE + (i * ROWS / TILE) * 4 * STRIDE);  // the next block's rows
        UNROLL for (int repeat = 0; repeat < EIGHT; repeat++, step++, x += PER_STEP) {
          if (STREAMING && (Codec::STEP_BITS >= 32 || repeat == 0))
            UNROLL for (int line = 0; line < VECTORS * LANES * 4; line += 64)
              UNROLL for (int word = 0; word < ceil_div(EIGHT * Codec::STEP_BITS, 32); word++)
                prefetch(codes + i, CHUNK_BYTES + (uint32_t(step) * Codec::STEP_BITS / 32 + word) * TILE * 4 + line);
          decltype(codec.fetch(codes, 0)) fetched[VECTORS];
          UNROLL for (int v = 0; v < VECTORS; v++) fetched[v] = codec.fetch(codes + i + v * LANES, uint32_t(step));
          UNROLL for (int turn = 0; turn < PER_STEP; turn++) {
            // In bit-reversed order, vectors that share a table lookup come together, and free its registers.
            const int j = PER_STEP == 8 ? (turn & 1) << 2 | (turn & 2) | turn >> 2 : PER_STEP == 4 ? (turn & 1) << 1 | turn >> 1 : turn;
            Words lanes[VECTORS];
            UNROLL for (int v = 0; v < VECTORS; v++) lanes[v] = codec.lanes(fetched[v], j);
            UNROLL for (int r = 0; r < ROWS; r++)
              UNROLL for (int v = 0; v < VECTORS; v++) {
                Sum& sum = sums[turn % CHAINS][r][v];
                sum = Math::step(lanes[v], x + r * STRIDE + j, sum);
              }
          }
        }
      } while (step < end);

      UNROLL for (int r = 0; r < ROWS; r++)
        UNROLL for (int v = 0; v < VECTORS; v++) {
          UNROLL for (int chain = 1; chain < CHAINS; chain++) sums[0][r][v] += sums[chain][r][v];
          Floats scale = load<Floats>(scales + v * LANES);
          if constexpr (ROUNDED) scale *= span[r * spans].scale;
          float* total = totals + r * TILE + i + v * LANES;
          store(total, multiply_add(Math::finish(sums[0][r][v]), scale, load<Floats>(total)));
        }
    }
  }
}

// What one row adds beside its main sums: its shifts, and its leftovers.
template <class Codec>
INLINE void add_extras(const Codec& codec, const uint32_t* codes, const Chunk<typename Codec::Math>& chunk, int64_t row,
                       float* totals) {
  constexpr int VECTORS = min(8, TILE / LANES);
  const auto& x = chunk.x;
  const int span_bits = __builtin_ctz(x.folding.span);
  for (int i = 0; i < TILE; i += VECTORS * LANES) {
    Floats sums[VECTORS];
    UNROLL for (int v = 0; v < VECTORS; v++) sums[v] = load<Floats>(totals + i + v * LANES);
    for (int s = 0; x.folding.shifts && s << span_bits < chunk.columns; s++) {
      const Floats sum = splat(x.span_inputs(row, chunk.index)[s].sum);
      UNROLL for (int v = 0; v < VECTORS; v++) sums[v] = multiply_add(load<Floats>(chunk.factors.shift[s] + i + v * LANES), sum, sums[v]);
    }
    if constexpr (Codec::Math::INPUT == Input::FIXED)
      for (auto *left = x.leftovers(row, chunk.index), *end = x.leftovers(row, chunk.index + 1); left < end; left++) {
        const float* scales = chunk.factors.scale[left->column >> span_bits] + i;
        UNROLL for (int v = 0; v < VECTORS; v++) {
          const Floats level = to_floats(codec.level(codes + i + v * LANES, left->column));
          sums[v] = multiply_add(level * left->value, load<Floats>(scales + v * LANES), sums[v]);
        }
      }
    UNROLL for (int v = 0; v < VECTORS; v++) store(totals + i + v * LANES, sums[v]);
  }
}

template <bool STREAMING, class Codec>
INLINE void add_rows(const Codec& codec, const uint32_t* codes, const Chunk<typename Codec::Math>& chunk, int64_t first_row,
                     int rows, float* totals) {
  for_each_block<Shape<Codec>::ROWS>(rows, [&](int row, auto size) INLINED {
    add_chunk<decltype(size)::value, STREAMING>(codec, codes, chunk, first_row + row, totals + row * TILE);
  });
  if (Codec::Math::INPUT == Input::FIXED || chunk.x.folding.shifts)
    for (int row = 0; row < rows; row++) add_extras(codec, codes, chunk, first_row + row, totals + row * TILE);
}

inline void read_factors(const Grouped& weight, int64_t tile, int64_t first, int columns, int span, ChunkFactors& to) {
  const Call& call = weight.call;
  const int scale_bytes = TILE * (call.super_size ? 1 : size_of(call.scale_type));
  int64_t group = uint32_t(first) / uint32_t(call.group_size);
  alignas(64) float zero[TILE];
  for (int s = 0; s * span < columns; s++) {
    group += first + s * span == (group + 1) * call.group_size;
    for (int line = 0; line < scale_bytes; line += 64)
      prefetch(call.tensors[SCALES], (tile * weight.groups + group + 16) * scale_bytes + line);
    weight.read_group(tile, group, to.scale[s], zero, to.shift[s]);
    if (weight.has_zeros)
      UNROLL for (int i = 0; i < TILE; i += LANES) {
        const Floats offset = weight.has_offsets ? load<Floats>(to.shift[s] + i) : Floats{};
        store(to.shift[s] + i, multiply_add(-load<Floats>(zero + i), load<Floats>(to.scale[s] + i), offset));
      }
  }
}

// Above this many rows it pays to decode into a panel.
constexpr int STREAMED_ROWS = REGISTERS == 32 ? 32 : 16;

template <class Codec>
Status scale_after(const Grouped& weight, const Codec& codec, Folding folding) {
  using Math = typename Codec::Math;
  const Call& call = weight.call;
  folding.span = min(folding.span ? folding.span : CHUNK, weight.span);
  folding.shifts = weight.has_zeros || weight.has_offsets;
  constexpr int PER_STEP = Codec::STEP / Math::COLUMNS, FACTOR_FLOATS = sizeof(ChunkFactors) / sizeof(float);
  constexpr bool MAY_STORE = Shape<Codec>::INTEGER && !Shape<Codec>::PLAIN;
  const int64_t scratch_floats = FACTOR_FLOATS + (MAY_STORE && call.rows > STREAMED_ROWS ? TILE * CHUNK / Math::COLUMNS : 0);

  return multiply<Math>(call, folding, scratch_floats, [&](const auto& x, int64_t tile, int64_t first_row, int rows, float* totals, float* scratch) {
    ChunkFactors& factors = *(ChunkFactors*)scratch;
    for (int64_t index = 0; index < x.chunks; index++) {
      const Chunk<Math> chunk = {x, factors, index, int(round_up(min(CHUNK, call.k - index * CHUNK), 8))};
      const uint32_t* codes = weight.codes(tile) + index * (CHUNK / 32 * call.bits * TILE);
      read_factors(weight, tile, index * CHUNK, chunk.columns, folding.span, factors);
      if constexpr (MAY_STORE)
        if (rows > STREAMED_ROWS) {
          auto* panel = (uint32_t*)scratch + FACTOR_FLOATS;
          for (int step = 0; step < chunk.columns / Codec::STEP; step++)
            UNROLL for (int i = 0; i < TILE; i += LANES) {
              if (i % 16 == 0) prefetch(codes + i, (CHUNK + step * Codec::STEP) * call.bits / 32 * TILE * 4);
              const auto fetched = codec.fetch(codes + i, step);
              UNROLL for (int j = 0; j < PER_STEP; j++) store(panel + (step * PER_STEP + j) * TILE + i, codec.lanes(fetched, j));
            }
          add_rows<false>(PlainCodec<Math>{}, panel, chunk, first_row, rows, totals);
          continue;
        }
      add_rows<true>(codec, codes, chunk, first_row, rows, totals);
    }
  });
}

}  // namespace
}  // namespace qsdk
