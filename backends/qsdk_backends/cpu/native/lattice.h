// Turns a lattice's indices and signs into the words of plain 4-bit codes. docs/format.md has the layout.
#pragma once
#include "simd.h"

namespace qsdk {
namespace {

// table[indices[lane]]. Plain loads beat the gather instruction on a Zen 3.
INLINE Words gather(const uint32_t* table, const uint32_t* indices) {
#if defined(QSDK_AVX2) || defined(QSDK_AVX512)
  auto four = [&](const uint32_t* at) INLINED {
    uint64_t first = load<uint64_t>(at), second = load<uint64_t>(at + 2);
    asm("" : "+r"(first), "+r"(second));  // loads are the limit, so each must bring two indices
    __m128i lanes = _mm_insert_epi32(_mm_cvtsi32_si128(table[uint32_t(first)]), table[first >> 32], 1);
    lanes = _mm_insert_epi32(lanes, table[uint32_t(second)], 2);
    return (__m128)_mm_insert_epi32(lanes, table[second >> 32], 3);
  };
  __m256 eights[LANES / 8];
  UNROLLED_FOR (int half = 0; half < LANES / 8; half++)
    eights[half] = _mm256_set_m128(four(indices + 8 * half + 4), four(indices + 8 * half));
#if defined(QSDK_AVX512)
  return (Words)_mm512_insertf32x8(_mm512_castps256_ps512(eights[0]), eights[1], 1);
#else
  return (Words)eights[0];
#endif
#else
  return Words{table[indices[0]], table[indices[1]], table[indices[2]], table[indices[3]]};
#endif
}

// 32 columns of a tile, where a point has LENGTH columns.
template <int LENGTH>
class LatticeRun {
 public:
  // `codes` is the tile's.
  INLINE void read(const Call& call, const uint32_t* codes, uint64_t column) {
    const uint32_t bits = call.index_bits, run = column / 32 % 8, words = lattice_words(call);
    const uint32_t* block = codes + column / LATTICE_BLOCK * words * TILE;
    static constexpr uint32_t NONE[TILE] = {};
    points = call.points, signs = call.signs ? block + (words - 8 + run) * TILE : NONE;
    for (uint32_t line = 0; line < (words + 7) / 8 * 4 * TILE; line += 64)
      prefetch_far(block + words * TILE, run * words * TILE / 2 + line);
    ROLLED_FOR (uint32_t point = 0, bit = run * COUNT * bits; point < COUNT; point++, bit += bits) {
      const uint32_t *word = block + bit / 32 * TILE, shift = bit % 32, mask = (1 << bits) - 1;
      if (shift + bits <= 32)
        UNROLLED_FOR (int i = 0; i < TILE; i += LANES) store(indices[point] + i, load<Words>(word + i) >> shift & mask);
      else
        UNROLLED_FOR (int i = 0; i < TILE; i += LANES)
          store(indices[point] + i,
                (load<Words>(word + i) >> shift | load<Words>(word + TILE + i) << (32 - shift)) & mask);
    }
  }

  // Word `step` of four, for the outputs from `i` on.
  INLINE Words word(int i, int step) const {
    Words codes = gather(points, indices[step * 8 / LENGTH] + i);
    if (LENGTH == 4) codes |= gather(points, indices[2 * step + 1] + i) << 16;
    return codes | (load<Words>(signs + i) << (3 - step) & 0x88888888);
  }

 private:
  static constexpr int COUNT = 32 / LENGTH;
  alignas(64) uint32_t indices[COUNT][TILE];
  const uint32_t *points, *signs;
};

// `first` is a multiple of 32.
template <int LENGTH>
__attribute__((noinline)) void expand(const Call& call, const uint32_t* codes, int64_t first, int count, uint32_t* to) {
  LatticeRun<LENGTH> run;
  for (int column = 0; column < count; column += 32, to += 4 * TILE) {
    run.read(call, codes, first + column);
    ROLLED_FOR (int i = 0; i < TILE; i += LANES)
      UNROLLED_FOR (int step = 0; step < 4; step++) store(to + step * TILE + i, run.word(i, step));
  }
}

}  // namespace
}  // namespace qsdk
