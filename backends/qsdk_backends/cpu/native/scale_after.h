// The product that multiplies by raw levels and scales each span's sum afterwards. With few rows, codes go from
// memory through registers into the sums. With many, they are decoded into a panel first.
// Either way a row's terms are added in the same order, whatever the other rows are.
#pragma once
#include "batches.h"

namespace qsdk {
namespace {

// How many rows share each decoded vector, and how many vectors each broadcast input.
template <class Codec>
struct Shape {
  using Math = typename Codec::Math;
  static constexpr bool PLAIN = Codec::STEP_BITS * Math::COLUMNS == 32 * Codec::STEP;
  static constexpr bool INTEGER = Math::INPUT == Input::FIXED;
  static constexpr int ROWS = PLAIN ? BLOCK_ROWS : 4;
  // A float sum takes four cycles a step, so few rows take more outputs at once.
  static constexpr int vectors(int rows) {
    return PLAIN || INTEGER || REGISTERS == 32 ? BLOCK_VECTORS
           : rows == 1 && sizeof(Codec) <= 64  ? 4
           : rows < 4                          ? 2
                                               : 1;
  }
  static constexpr int chains(int) { return 1; }
};

// A codec that needs so many registers that few rows do better with several sums for each output. Their order then
// depends on the number of rows.
template <class Codec>
struct Chained : Codec {};

template <class Codec>
struct Shape<Chained<Codec>> : Shape<Codec> {
  static constexpr int vectors(int) { return 1; }
  static constexpr int chains(int rows) { return ceil_div(4, rows); }
};

// Each span's scale, and its shift: the offset less the scaled zero.
struct ChunkFactors {
  alignas(64) float scale[CHUNK / 16][TILE], shift[CHUNK / 16][TILE];
};

template <class Math>
struct Chunk {
  const Activations<Math>& x;
  ChunkFactors& factors;
  Terms& terms;
  int64_t index;
  int columns;  // a multiple of 32
};

template <int ROWS, bool STREAMING, class Codec>
__attribute__((noinline)) void add_chunk(const Codec codec, const uint32_t* codes,
                                         const Chunk<typename Codec::Math>& chunk, int64_t row, float* totals) {
  using Math = typename Codec::Math;
  using Sum = typename Math::Sum;
  constexpr int VECTORS = Shape<Codec>::vectors(ROWS), CHAINS = Shape<Codec>::chains(ROWS),
                PER_STEP = Codec::STEP / Math::COLUMNS;
  constexpr int STRIDE = Activations<Math>::STRIDE, CHUNK_BYTES = CHUNK / Codec::STEP * Codec::STEP_BITS * TILE / 8;
  constexpr int PASSES = TILE / (VECTORS * LANES), STEPS = 32 / Codec::STEP;
  const int span = chunk.x.folding.span, columns = chunk.columns;
  const float* inputs = chunk.x.at(row, chunk.index);
  // What comes next lies right after this chunk's codes, or this block's rows. Fetch it in order, a little each turn.
  constexpr int NEXT_BYTES = STREAMING ? CHUNK_BYTES : 4 * ROWS * STRIDE,
                TURN_BYTES = NEXT_BYTES / (CHUNK / 32 * PASSES);
  uintptr_t ahead = (STREAMING ? (uintptr_t)codes : (uintptr_t)inputs) + NEXT_BYTES;

  ROLLED_FOR (int i = 0; i < TILE; i += VECTORS * LANES) {
    const uint32_t* block = codes + i;
    const float *x = inputs, *scales = chunk.factors.scale[0] + i;
    Sum sums[CHAINS][ROWS][VECTORS];

    auto begin_span = [&]() INLINED {
      UNROLLED_FOR (int chain = 0; chain < CHAINS; chain++)
        UNROLLED_FOR (int r = 0; r < ROWS; r++)
          UNROLLED_FOR (int v = 0; v < VECTORS; v++) sums[chain][r][v] = Sum{};
    };
    auto end_span = [&]() INLINED {
      UNROLLED_FOR (int r = 0; r < ROWS; r++)
        UNROLLED_FOR (int v = 0; v < VECTORS; v++) {
          UNROLLED_FOR (int chain = 1; chain < CHAINS; chain++) sums[0][r][v] += sums[chain][r][v];
          const Floats scale = load<Floats>(scales + v * LANES);
          float* total = totals + r * TILE + i + v * LANES;
          store(total, multiply_add(Math::finish(sums[0][r][v]), scale, load<Floats>(total)));
        }
      scales += TILE;
      asm volatile("" ::: "memory");  // or the totals would be kept in registers that the sums need
    };
    auto add_steps = [&](int first, int end) INLINED {
      UNROLLED_FOR (int step = first; step < end; step++) {
        prefetch_part<TURN_BYTES, STEPS, STREAMING && PASSES == 1>((const void*)ahead, 0, step);
        decltype(codec.fetch(codes, 0)) fetched[VECTORS];
        UNROLLED_FOR (int v = 0; v < VECTORS; v++) fetched[v] = codec.fetch(block + v * LANES, step);
        UNROLLED_FOR (int turn = 0; turn < PER_STEP; turn++) {
          // In bit-reversed order, vectors that share a table lookup come together, and free its registers.
          const int j = PER_STEP == 8   ? (turn & 1) << 2 | (turn & 2) | turn >> 2
                        : PER_STEP == 4 ? (turn & 1) << 1 | turn >> 1
                                        : turn;
          Words lanes[VECTORS];
          UNROLLED_FOR (int v = 0; v < VECTORS; v++) lanes[v] = codec.lanes(fetched[v], j);
          UNROLLED_FOR (int r = 0; r < ROWS; r++)
            UNROLLED_FOR (int v = 0; v < VECTORS; v++) {
              Sum& sum = sums[turn % CHAINS][r][v];
              sum = Math::step(lanes[v], x + r * STRIDE + step * PER_STEP + j, sum);
            }
        }
      }
    };

    // 32 columns fill whole words at every width, so within them every shift is a constant.
    ROLLED_FOR (int column = 0; column < columns;) {
      begin_span();
      do {
        add_steps(0, STEPS / 2);
        if (__builtin_expect(span == 16, 0)) end_span(), begin_span();
        add_steps(STEPS / 2, STEPS);
        ahead += TURN_BYTES, block += STEPS * Codec::STEP_BITS / 32 * TILE, x += STEPS * PER_STEP, column += 32;
      } while (column & (span - 1) && column < columns);
      end_span();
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
    UNROLLED_FOR (int v = 0; v < VECTORS; v++) sums[v] = load<Floats>(totals + i + v * LANES);
    for (int s = 0; x.folding.shifts && s << span_bits < chunk.columns; s++) {
      const Floats sum = splat(x.span_inputs(row, chunk.index)[s].sum);
      UNROLLED_FOR (int v = 0; v < VECTORS; v++)
        sums[v] = multiply_add(load<Floats>(chunk.factors.shift[s] + i + v * LANES), sum, sums[v]);
    }
    if constexpr (Codec::Math::INPUT == Input::FIXED)
      for (auto *left = x.leftovers(row, chunk.index), *end = x.leftovers(row + 1, chunk.index); left < end; left++) {
        const float* scales = chunk.factors.scale[left->column >> span_bits] + i;
        UNROLLED_FOR (int v = 0; v < VECTORS; v++) {
          const Floats level = to_floats(codec.level(codes + i + v * LANES, left->column));
          sums[v] = multiply_add(level * left->value, load<Floats>(scales + v * LANES), sums[v]);
        }
      }
    UNROLLED_FOR (int v = 0; v < VECTORS; v++) store(totals + i + v * LANES, sums[v]);
  }
}

template <bool STREAMING, class Codec>
INLINE void add_rows(const Codec& codec, const uint32_t* codes, const Chunk<typename Codec::Math>& chunk,
                     int64_t first_row, int rows, float* totals) {
  for_each_block<Shape<Codec>::ROWS>(rows, [&](int row, auto size) INLINED {
    add_chunk<decltype(size)::value, STREAMING>(codec, codes, chunk, first_row + row, totals + row * TILE);
  });
  if (Codec::Math::INPUT == Input::FIXED || chunk.x.folding.shifts)
    for (int row = 0; row < rows; row++) add_extras(codec, codes, chunk, first_row + row, totals + row * TILE);
}

// For the chunk's columns from `first` to `end`. They must be read in order.
template <class Math>
__attribute__((noinline)) void read_factors(const Chunk<Math>& chunk, int first, int end) {
  const int span = chunk.x.folding.span;
  ChunkFactors& to = chunk.factors;
  for (int s = first >> __builtin_ctz(span); s * span < end; s++)
    if (!chunk.terms.advance(chunk.index * CHUNK + s * span, to.scale[s], to.shift[s])) {
      const int before = s ? s - 1 : CHUNK / span - 1;  // the group goes on, perhaps from the last chunk
      memcpy(to.scale[s], to.scale[before], sizeof to.scale[s]);
      memcpy(to.shift[s], to.shift[before], sizeof to.shift[s]);
    }
}

// Above this many rows it pays to decode into a panel.
constexpr int STREAMED_ROWS = REGISTERS == 32 ? 16 : 8;

// Beyond this many rows of floats, decoding again for each block costs more than a panel does.
constexpr int FEW_ROWS = 8;

inline bool scales_spans(const Call& call) {
  return call.operation == PRODUCT && !call.codebooks && Grouped(call).span >= 16;
}
inline bool is_odd_lattice(const Call& call) { return call.vector_length == 4 && call.group_size == 16; }  // in no file
inline bool has_few_rows(const Call& call) { return call.rows <= FEW_ROWS && scales_spans(call); }

template <class Codec>
INLINE void store_lanes(const Codec& codec, const uint32_t* codes, int columns, uint32_t* panel) {
  constexpr int PER_STEP = Codec::STEP / Codec::Math::COLUMNS;
  for (int step = 0; step < columns / Codec::STEP; step++)
    UNROLLED_FOR (int i = 0; i < TILE; i += LANES) {
      if (i % 16 == 0) prefetch(codes + i, (CHUNK / Codec::STEP + step) * Codec::STEP_BITS * TILE / 8);
      const auto fetched = codec.fetch(codes + i, step);
      UNROLLED_FOR (int j = 0; j < PER_STEP; j++)
        store(panel + (step * PER_STEP + j) * TILE + i, codec.lanes(fetched, j));
    }
}

// Calls add(chunk, codes, panel, first_row, rows, totals), which must read the chunk's factors.
template <class Math, class Add>
Status for_each_chunk(const Call* calls, int count, Folding folding, bool with_panel, const Add& add) {
  constexpr bool ROUNDED = Math::INPUT == Input::ROUNDED;
  const Grouped first(*calls, ROUNDED);
  folding.span = min(folding.span ? folding.span : CHUNK, first.span);
  folding.shifts = first.has_zeros || first.has_offsets;
  constexpr int FACTOR_FLOATS = sizeof(ChunkFactors) / sizeof(float);
  auto one_tile = [&](const Call& call, const auto& x, int64_t tile, int64_t first_row, int rows, float* totals,
                      float* scratch) {
    const Grouped weight(call, ROUNDED);
    ChunkFactors& factors = *(ChunkFactors*)scratch;
    Terms terms(weight, tile);
    Expanded room;
    for (int64_t index = 0; index < x.chunks; index++) {
      const Chunk<Math> chunk = {x, factors, terms, index, int(round_up(min(CHUNK, call.k - index * CHUNK), 32))};
      const uint32_t* codes = weight.codes(tile, index * CHUNK, chunk.columns, room);
      add(chunk, codes, (uint32_t*)scratch + FACTOR_FLOATS, first_row, rows, totals);
    }
  };
  return multiply<Math>(calls, count, folding, FACTOR_FLOATS + with_panel * TILE * CHUNK / Math::COLUMNS, one_tile);
}

template <class Codec>
Status scale_after(const Grouped& weight, const Codec& codec, const Folding& folding) {
  using Math = typename Codec::Math;
  constexpr bool MAY_STORE = Math::INPUT != Input::PAIRS && !Shape<Codec>::PLAIN;
  constexpr int MOST_STREAMED = Shape<Codec>::INTEGER ? STREAMED_ROWS : FEW_ROWS;
  using Stored = Either<Shape<Codec>::INTEGER, PlainCodec<Math>, PanelCodec<Codec::STEP>>;
  auto add = [&](const auto& chunk, const uint32_t* codes, uint32_t* panel, int64_t first_row, int rows,
                 float* totals) {
    read_factors(chunk, 0, chunk.columns);
    if constexpr (MAY_STORE)
      if (rows > MOST_STREAMED) {
        store_lanes(codec, codes, chunk.columns, panel);
        return add_rows<false>(Stored{}, panel, chunk, first_row, rows, totals);
      }
    add_rows<true>(codec, codes, chunk, first_row, rows, totals);
  };
  return for_each_chunk<Math>(&weight.call, 1, folding, MAY_STORE && weight.call.rows > MOST_STREAMED, add);
}

}  // namespace
}  // namespace qsdk
