// The product of one row, at the speed of memory. Codes become bytes, and x becomes DIGITS signed bytes a value.
//
// One digit is the rounding to int8 that a caller may allow. Four hold x in fixed point, to 2 ** -30 of the largest of
// each 32 inputs. That is far below what a float32 sum of those terms loses, and needs half the instructions.
// Two digits are of 16 bits each, and do the same.
//
// One digit serves only lattices, whose points are best fetched among the products. Its roundings are those of
// rounded_rows.h, in its order, so a row is the same alone or among others.
#pragma once
#include "byte_codecs.h"

namespace qsdk {
namespace {

template <int DIGITS>
struct Block {  // of 32 inputs
  float words[DIGITS][DIGITS == 2 ? 16 : 8];
  uint32_t first_words[2][DIGITS];  // for each span
  float sums[2], step;
  bool high_only;
};

template <int DIGITS, class Math>
INLINE void fill_block(const float* values, const Folding& folding, Block<DIGITS>& block) {
  const float peak = peak_of_block(values);
  float inverse = peak > 0x1p-120f ? 127 / peak : 0;
  block.step = peak / 127;
  if constexpr (DIGITS == 4) {
    const int exponent = max(-96, int(load<uint32_t>(&peak) >> 23) - 127) - 29;
    block.step = power_of_two(exponent), inverse = power_of_two(-exponent);
  }
  int8_t bytes[DIGITS][32];
  UNROLLED_FOR (int j = 0; j < 32; j += LANES) {
    // Carrying half of each lower digit's range upwards leaves them all signed.
    const Ints whole =
        (nearest_integers(load<Floats>(values + j) * inverse) + 0x808080 * (DIGITS > 1)) ^ 0x808080 * (DIGITS > 1);
    UNROLLED_FOR (int d = 0; d < DIGITS; d++) store_low_bytes(bytes[d] + j, whole >> (8 * d));
  }
  UNROLLED_FOR (int d = 0; d < DIGITS; d++) copy_in_order(bytes[d], folding.apart, block.words[d]);
  for (int s = 0; s * folding.span < 32; s++) {
    float total = 0;
    UNROLLED_FOR (int d = DIGITS - 1; d >= 0; d--)
      total = 256 * total + sum_of_span<Math>(block.words[d] + 4 * s, folding, block.first_words[s][d]);
    block.sums[s] = total * block.step / folding.unit;
  }
}

// Two digits of 16 bits. The high one alone holds most blocks of bfloat16.
INLINE void fill_wide_block(const float* values, const Folding& folding, Block<2>& block) {
  const float peak = peak_of_block(values) * (1 + 0x1p-14f);  // which leaves room for the carry
  const int exponent = max(-96, int(load<uint32_t>(&peak) >> 23) - 127) - 30;
  block.step = power_of_two(exponent);
  int32_t digits[2][32], any_low = 0;
  UNROLLED_FOR (int j = 0; j < 32; j += LANES) {
    const Ints whole = nearest_integers(load<Floats>(values + j) * power_of_two(-exponent));
    store(digits[0] + j, (Words)whole << 16), store(digits[1] + j, whole + 0x8000);
  }
  for (int j = 0; j < 32; j++) any_low |= digits[0][j];
  block.high_only = !any_low;
  for (int d = 0; d < 2; d++) pair_up((const float*)digits[d], 32, block.words[d]);
  for (int s = 0; s * folding.span < 32; s++) {
    int sums[2] = {};
    for (int d = 0; d < 2; d++) {
      for (int j = 0; j < folding.span; j++) sums[d] += digits[d][16 * s + j] >> 16;
      block.first_words[s][d] = -folding.byte_centre * sums[d];
    }
    block.sums[s] = (65536.f * sums[1] + sums[0]) * block.step / folding.unit;
  }
}

// A lattice's points, of LENGTH columns, are fetched among the products and never stored.
template <int DIGITS, int SPAN, int LENGTH, class Codec>
__attribute__((noinline)) void add_tile(const Codec codec, const Grouped& weight, int64_t tile,
                                        const Block<DIGITS>* block, float* totals) {
  using Math = typename Codec::Math;
  constexpr int STEPS = SPAN / Codec::STEP, PER_STEP = Codec::STEP / Math::COLUMNS;
  constexpr int WORDS = Codec::STEP_BITS / Codec::STEP * TILE;  // in a block
  constexpr int DISTANCE = 4096;  // of the prefetch, in bytes
  constexpr float BASE = DIGITS == 2 ? 65536 : 256;
  const uint32_t* codes = weight.codes(tile);
  Terms terms(weight, tile);
  const bool shifts = weight.has_zeros || weight.has_offsets;
  constexpr int SPANS = CHUNK / SPAN;
  alignas(64) float scale[TILE], shift[DIGITS == 1 ? SPANS : 1][TILE];  // one digit adds a chunk's shifts at its end
  const float* shift_of[SPANS];
  unsigned groups = 0;
  [[maybe_unused]] LatticeRun<LENGTH ? LENGTH : 8> run;

  auto add_span = [&](int s, auto lowest_digit) INLINED {
    constexpr int LOWEST = decltype(lowest_digit)::value, VECTORS = LENGTH                 ? 2
                                                                    : DIGITS - LOWEST == 1 ? 4
                                                                                           : BLOCK_VECTORS;
    const float step_size = LOWEST ? BASE * block->step : block->step;
    ROLLED_FOR (int i = 0; i < TILE; i += VECTORS * LANES) {
      constexpr int SHARE = 4 * WORDS * SPAN / 32 * VECTORS * LANES / TILE;
      const int64_t ahead = DISTANCE + s * 4 * WORDS * SPAN / 32 + i / (VECTORS * LANES) * SHARE;
      Ints sums[DIGITS][VECTORS];
      UNROLLED_FOR (int d = LOWEST; d < DIGITS; d++)
        UNROLLED_FOR (int v = 0; v < VECTORS; v++) sums[d][v] = (Ints)(Words{} + block->first_words[s][d]);
      UNROLLED_FOR (int step = s * STEPS; step < (s + 1) * STEPS; step++) {
        if (!LENGTH) prefetch_part<SHARE, STEPS, true>(codes, ahead, step % STEPS);
        Words fetched[VECTORS];
        UNROLLED_FOR (int v = 0; v < VECTORS; v++)
          fetched[v] = LENGTH ? run.word(i + v * LANES, step) : codec.fetch(codes + i + v * LANES, step);
        UNROLLED_FOR (int turn = 0; turn < PER_STEP; turn++)
          UNROLLED_FOR (int v = 0; v < VECTORS; v++) {
            const int j = PER_STEP == 4 ? (turn & 1) << 1 | turn >> 1 : turn;  // those that share a lookup together
            const Words lanes = codec.lanes(fetched[v], j);
            UNROLLED_FOR (int d = LOWEST; d < DIGITS; d++)
              sums[d][v] = Math::step(lanes, block->words[d] + step * PER_STEP + j, sums[d][v]);
          }
      }
      UNROLLED_FOR (int v = 0; v < VECTORS; v++) {
        const int at = i + v * LANES;
        Floats sum = Math::finish(sums[DIGITS - 1][v]), total = load<Floats>(totals + at);
        UNROLLED_FOR (int d = DIGITS - 2; d >= LOWEST; d--)
          sum = multiply_add(sum, splat(BASE), Math::finish(sums[d][v]));
        if constexpr (DIGITS == 1) {
          store(totals + at, multiply_add(sum, load<Floats>(scale + at) * step_size, total));
        } else {
          if (shifts) total = multiply_add(load<Floats>(*shift + at), splat(block->sums[s]), total);
          store(totals + at, multiply_add(sum * step_size, load<Floats>(scale + at), total));
        }
      }
    }
  };
  auto add_shifts = [&](int blocks) INLINED {
    constexpr int VECTORS = min(8, TILE / LANES);
    const Block<DIGITS>* first = block + 1 - blocks;
    for (int i = 0; i < TILE; i += VECTORS * LANES) {
      Floats sums[VECTORS];
      UNROLLED_FOR (int v = 0; v < VECTORS; v++) sums[v] = load<Floats>(totals + i + v * LANES);
      for (int s = 0; s < blocks * (32 / SPAN); s++) {
        const Floats sum = splat(first[s / (32 / SPAN)].sums[s % (32 / SPAN)]);
        UNROLLED_FOR (int v = 0; v < VECTORS; v++)
          sums[v] = multiply_add(load<Floats>(shift_of[s] + i + v * LANES), sum, sums[v]);
      }
      UNROLLED_FOR (int v = 0; v < VECTORS; v++) store(totals + i + v * LANES, sums[v]);
    }
  };
  for (int64_t column = 0, depth = weight.call.k; column < depth; column += 32, block++, codes += LENGTH ? 0 : WORDS) {
    if (LENGTH) run.read(weight.call, codes, column);
    UNROLLED_FOR (int s = 0; s < 32 / SPAN; s++) {
      groups += terms.advance(column + s * SPAN, scale, shift[DIGITS == 1 ? groups % SPANS : 0]);
      if (DIGITS == 1 && shifts) shift_of[uint64_t(column) % CHUNK / SPAN + s] = shift[(groups - 1) % SPANS];
      // Where one pass covers the tile, the compiler would keep the scales in registers that the sums need.
      if constexpr (DIGITS == 4 && !LENGTH && BLOCK_VECTORS * LANES == TILE)
        publish(scale), publish(shift), publish(&terms);
      if (DIGITS == 2 && block->high_only) add_span(s, Constant<DIGITS == 2>{});
      else add_span(s, Constant<0>{});
    }
    if (DIGITS == 1 && shifts && ((column + 32) % CHUNK == 0 || column + 32 >= depth))
      add_shifts(column % CHUNK / 32 + 1);
  }
}

template <int DIGITS, class Codec>
INLINE auto* tile_kernel(const Call& call, int span) {
  if constexpr (LOOKS_UP<Codec>) {
    if (call.vector_length == 4) return add_tile<DIGITS, 32, 4, Codec>;
    if (call.vector_length == 8) return span == 16 ? add_tile<DIGITS, 16, 8, Codec> : add_tile<DIGITS, 32, 8, Codec>;
  }
  constexpr int LENGTH = DIGITS == 1 ? 8 : 0;
  return span == 16 ? add_tile<DIGITS, 16, LENGTH, Codec> : add_tile<DIGITS, 32, LENGTH, Codec>;
}

// For `count` weights that take the same x in the same way. Their tiles are one job.
template <int DIGITS, class Codec>
Status one_row(const Call* calls, int count, const Codec& codec, Folding folding) {
  const Call& first = *calls;
  const int64_t blocks = ceil_div(first.k, 32);
  const Scratch memory(64 * blocks + blocks * sizeof(Block<DIGITS>) / sizeof(float));
  if (!memory) return OUT_OF_MEMORY;
  float *values = memory.data(), gain;
  auto* inputs = (Block<DIGITS>*)(values + 64 * blocks);
  read_stored_columns(first, 0, values, values + 32 * blocks);
  if (!normalize<DIGITS == 1 ? Input::ROUNDED : Input::DIGITS>(values, 32 * blocks, gain) && DIGITS > 1)
    return UNSUITED;
  folding.span = min(32, Grouped(first).span);
  for (int64_t b = 0; b < blocks; b++)
    if constexpr (DIGITS == 2) fill_wide_block(values + 32 * b, folding, inputs[b]);
    else fill_block<DIGITS, typename Codec::Math>(values + 32 * b, folding, inputs[b]);

  const int64_t tiles = all_tiles(calls, count);
  return for_each_item(threads_for(first, 2 * tiles * TILE * first.k), tiles, 0, [&](int64_t tile, float*) {
    const Call* call = &owner_of(calls, tile);
    alignas(64) float totals[TILE] = {};
    tile_kernel<DIGITS, Codec>(first, folding.span)(codec, Grouped(*call, true), tile, inputs, totals);
    finish_sums(*call, tile * TILE, folding.unit, gain, totals);
    write_values(call->type, call->out, tile * TILE, min(TILE, call->n - tile * TILE), totals);
  });
}

}  // namespace
}  // namespace qsdk
