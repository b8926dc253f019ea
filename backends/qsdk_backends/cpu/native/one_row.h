// The product of one row, at the speed of memory. Codes become bytes, and x becomes DIGITS signed bytes a value.
//
// One digit is the rounding to int8 that a caller may allow. Four hold x in fixed point, to 2 ** -30 of the largest of
// each 32 inputs. That is far below what a float32 sum of those terms loses, and needs half the instructions.
#pragma once
#include "byte_codecs.h"

namespace qsdk {
namespace {

template <int DIGITS>
struct Block {  // of 32 inputs
  float words[DIGITS][8];
  uint32_t first_words[2][DIGITS];  // for each span
  float sums[2], step;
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
  for (int s = 0; s * folding.span < 32; s++) {
    float total = 0;
    UNROLLED_FOR (int d = DIGITS - 1; d >= 0; d--) {
      const int sum = sum_of_16(bytes[d] + 16 * s) + (folding.span == 32 ? sum_of_16(bytes[d] + 16) : 0);
      block.first_words[s][d] = Math::first_word(-folding.byte_centre * sum), total = 256 * total + sum;
    }
    block.sums[s] = total * block.step / folding.unit;
  }
  UNROLLED_FOR (int d = 0; d < DIGITS; d++) copy_in_order(bytes[d], folding.nibbles, block.words[d]);
}

template <int DIGITS, int SPAN, class Codec>
INLINE void add_tile(const Codec codec, const Grouped& weight, int64_t tile, const Block<DIGITS>* block,
                     float* totals) {
  using Math = typename Codec::Math;
  constexpr int VECTORS = DIGITS == 1 ? 4 : BLOCK_VECTORS, STEPS = SPAN / Codec::STEP, PER_STEP = Codec::STEP / 4;
  constexpr int WORDS = Codec::STEP_BITS / Codec::STEP * TILE, AHEAD = 4096;  // in a block; bytes
  const uint32_t* codes = weight.codes(tile);
  const int64_t depth = weight.call.k;
  Terms terms(weight, tile);
  const bool shifts = weight.has_zeros || weight.has_offsets;
  alignas(64) float scale[TILE], shift[TILE];
  for (int64_t column = 0; column < depth; column += 32, block++, codes += WORDS)
    UNROLLED_FOR (int s = 0; s < 32 / SPAN; s++) {
      terms.advance(column + s * SPAN, scale, shift);
      ROLLED_FOR (int i = 0; i < TILE; i += VECTORS * LANES) {
        constexpr int SHARE = 4 * WORDS * SPAN / 32 * VECTORS * LANES / TILE;
        const int64_t ahead = AHEAD + s * 4 * WORDS * SPAN / 32 + i / (VECTORS * LANES) * SHARE;
        Ints sums[DIGITS][VECTORS];
        UNROLLED_FOR (int d = 0; d < DIGITS; d++)
          UNROLLED_FOR (int v = 0; v < VECTORS; v++) sums[d][v] = (Ints)(Words{} + block->first_words[s][d]);
        UNROLLED_FOR (int step = 0; step < STEPS; step++) {
          prefetch_part<SHARE, STEPS, true>(codes, ahead, step);
          UNROLLED_FOR (int j = 0; j < PER_STEP; j++)
            UNROLLED_FOR (int v = 0; v < VECTORS; v++) {
              const Words lanes = codec.lanes(codec.fetch(codes + i + v * LANES, s * STEPS + step), j);
              UNROLLED_FOR (int d = 0; d < DIGITS; d++)
                sums[d][v] = Math::step(lanes, block->words[d] + (s * STEPS + step) * PER_STEP + j, sums[d][v]);
            }
        }
        UNROLLED_FOR (int v = 0; v < VECTORS; v++) {
          const int at = i + v * LANES;
          Floats sum = Math::finish(sums[DIGITS - 1][v]), total = load<Floats>(totals + at);
          UNROLLED_FOR (int d = DIGITS - 2; d >= 0; d--) sum = multiply_add(sum, splat(256), Math::finish(sums[d][v]));
          if (shifts) total = multiply_add(load<Floats>(shift + at), splat(block->sums[s]), total);
          store(totals + at, multiply_add(sum * block->step, load<Floats>(scale + at), total));
        }
      }
    }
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
  for (int64_t b = 0; b < blocks; b++) fill_block<DIGITS, typename Codec::Math>(values + 32 * b, folding, inputs[b]);

  int64_t tiles = 0;
  for (int i = 0; i < count; i++) tiles += ceil_div(calls[i].n, TILE);
  return for_each_item(threads_for(first, 2 * tiles * TILE * first.k), tiles, 0, [&](int64_t tile, float*) {
    const Call* call = calls;
    for (; tile * TILE >= call->n; call++) tile -= ceil_div(call->n, TILE);
    alignas(64) float totals[TILE] = {};
    if (folding.span == 16) add_tile<DIGITS, 16>(codec, Grouped(*call, true), tile, inputs, totals);
    else add_tile<DIGITS, 32>(codec, Grouped(*call, true), tile, inputs, totals);
    finish_sums(*call, tile * TILE, folding.unit, gain, totals);
    write_values(call->type, call->out, tile * TILE, min(TILE, call->n - tile * TILE), totals);
  });
}

}  // namespace
}  // namespace qsdk
