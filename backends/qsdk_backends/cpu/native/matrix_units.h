// Instructions that multiply a block of rows by a block of outputs: Intel's AMX, and Arm's usmmla and bfmmla.
//
// A Unit is set up for some rows, and for steps that come `depth` at a time. Its `multiply` takes a panel of lanes,
// [step][64], and calls use(row, first_output, sums) for each vector of the result.
#pragma once
#include "activations.h"

namespace qsdk {
namespace {

#if defined(QSDK_AMX)
constexpr int UNIT_ROWS = 16;
// The fewest rows at which bfloat16 pairs on the unit beat vectors of pairs, and vectors of bytes. The unit's own bytes
// go unused: their sums would leave it after every 32 columns, to be scaled, and that costs all that it gains.
constexpr int BEATS_PAIRS = 5, BEATS_BYTES = 28;

inline void arrange_for_unit(uint32_t*, int) {}  // a panel is already as a tile wants it

// Tiles 0 to 3 hold the sums, 4 the inputs, and 5 and 6 take turns with the weights.
template <class Math>
class Unit {
 public:
  static constexpr int STRIDE = Activations<Math>::STRIDE;
  const int rows;

  Unit(int rows, int depth) : rows(rows), depth(depth) {
    struct alignas(64) {
      uint8_t palette, unused[15];
      uint16_t bytes[16];
      uint8_t rows[16];
    } shapes = {1, {}, {}, {}};
    for (int tile = 0; tile < 7; tile++)
      shapes.bytes[tile] = tile == 4 ? 4 * depth : 64, shapes.rows[tile] = tile > 4 ? depth : rows;
    publish(&shapes);  // GCC's tile intrinsics do not tell the optimizer which memory they read
    _tile_loadconfig(&shapes);
    publish(&shapes);
  }
  Unit(const Unit&) = delete;
  ~Unit() { _tile_release(); }

  template <class Use>
  INLINE void multiply(const float* x, const uint32_t* panel, int steps, const Use& use) const {
    publish(x), publish(panel);
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
    for (int step = 0; step < steps; step += depth) {
      _tile_loadd(4, x + step, 4 * STRIDE);
// A tile's number must be a literal.
#define ADD_TO(SUMS, WEIGHTS)                                         \
  _tile_loadd(WEIGHTS, panel + step * TILE + SUMS * LANES, 4 * TILE); \
  _tile_dpbf16ps(SUMS, 4, WEIGHTS)
      ADD_TO(0, 5);
      ADD_TO(1, 6);
      ADD_TO(2, 5);
      ADD_TO(3, 6);
#undef ADD_TO
    }
    typename Math::Sum sums[UNIT_ROWS][TILE / LANES];
    _tile_stored(0, &sums[0][0], 4 * TILE);
    _tile_stored(1, &sums[0][1], 4 * TILE);
    _tile_stored(2, &sums[0][2], 4 * TILE);
    _tile_stored(3, &sums[0][3], 4 * TILE);
    publish(sums);
    for (int r = 0; r < rows; r++)
      UNROLLED_FOR (int v = 0; v < TILE / LANES; v++) use(r, v * LANES, sums[r][v]);
  }

 private:
  const int depth;
};

#else
constexpr int UNIT_ROWS = 8, BEATS_PAIRS = 17, BEATS_BYTES = 17;

// An instruction takes two steps of two outputs, so each two steps' vectors are interleaved.
inline void arrange_for_unit(uint32_t* panel, int steps) {
  for (uint32_t* pair = panel; pair < panel + steps * TILE; pair += 2 * TILE)
    for (int i = 0; i < TILE; i += LANES) {
      const Words first = load<Words>(pair + i), second = load<Words>(pair + TILE + i);
      store(pair + i, vzip1q_u32(first, second)), store(pair + TILE + i, vzip2q_u32(first, second));
    }
}

// The lanes are output 0's two rows, and then output 1's.
INLINE Ints add_square(Ints sums, Words weights, Words x) {
  return vusmmlaq_s32(sums, vreinterpretq_u8_u32(weights), vreinterpretq_s8_u32(x));
}
#if defined(QSDK_PAIR_MATH)
INLINE Floats add_square(Floats sums, Words weights, Words x) {
  return vbfmmlaq_f32(sums, vreinterpretq_bf16_u32(weights), vreinterpretq_bf16_u32(x));
}
#endif

template <class Math>
struct Unit {
  using Sum = typename Math::Sum;
  static constexpr int STRIDE = Activations<Math>::STRIDE, PAIRS = UNIT_ROWS / 2, VECTORS = 2;
  const int rows;

  Unit(int rows, int) : rows(rows) {}

  template <class Use>
  INLINE void multiply(const float* x, const uint32_t* panel, int steps, const Use& use) const {
    ROLLED_FOR (int i = 0; i < TILE; i += VECTORS * LANES) {
      Sum sums[PAIRS][VECTORS][2] = {};
      ROLLED_FOR (int step = 0; step < steps; step += 2)
        UNROLLED_FOR (int p = 0; p < PAIRS; p++) {
          auto of_row = [&](int r) INLINED { return load<uint32x2_t>(x + min(r, rows - 1) * STRIDE + step); };
          const Words inputs = vcombine_u32(of_row(2 * p), of_row(2 * p + 1));
          UNROLLED_FOR (int v = 0; v < VECTORS; v++)
            UNROLLED_FOR (int h = 0; h < 2; h++)
              sums[p][v][h] = add_square(sums[p][v][h], load<Words>(panel + (step + h) * TILE + i + v * LANES), inputs);
        }
      UNROLLED_FOR (int r = 0; r < UNIT_ROWS; r++)
        UNROLLED_FOR (int v = 0; v < VECTORS; v++) {
          const Words low = (Words)sums[r / 2][v][0], high = (Words)sums[r / 2][v][1];
          if (r < rows) use(r, i + v * LANES, (Sum)(r % 2 ? vuzp2q_u32(low, high) : vuzp1q_u32(low, high)));
        }
    }
  }
};
#endif

}  // namespace
}  // namespace qsdk
