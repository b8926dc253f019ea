// Turns another format's blocks into the spec's codes, by a list of moves that the core works out.
#pragma once
#include "work.h"

namespace qsdk {
namespace {

// A block's word `to` takes the bits `mask` from its word `from`, shifted left or, if that is negative, right.
// The source's words are counted from its end, and the last overlaps the one before if it must.
struct Move {
  int32_t to, from, shift;
  uint32_t mask;
};

// to[word][lane], from a block of `size` bytes in each of `used` rows. Four by four, as far as that goes.
INLINE void turn_words(const char* from, int64_t stride, int64_t size, int used, uint32_t* to) {
  typedef uint32_t Four __attribute__((vector_size(16)));
  const int64_t whole = used % 4 ? 0 : size / 16 * 4;
  for (int lane = 0; whole && lane < used; lane += 4)
    for (int64_t word = 0; word < whole; word += 4) {
      const char* first = from + lane * stride + size - 4 * (word + 4);
      Four rows[4];
      UNROLLED_FOR (int i = 0; i < 4; i++) rows[i] = load<Four>(first + i * stride);
      const Four &a = rows[0], &b = rows[1], &c = rows[2], &d = rows[3];
      const Four low[] = {{a[0], b[0], a[1], b[1]}, {c[0], d[0], c[1], d[1]}};
      const Four high[] = {{a[2], b[2], a[3], b[3]}, {c[2], d[2], c[3], d[3]}};
      uint32_t* own = to + word * TILE + lane;
      store(own + 3 * TILE, Four{low[0][0], low[0][1], low[1][0], low[1][1]});
      store(own + 2 * TILE, Four{low[0][2], low[0][3], low[1][2], low[1][3]});
      store(own + TILE, Four{high[0][0], high[0][1], high[1][0], high[1][1]});
      store(own, Four{high[0][2], high[0][3], high[1][2], high[1][3]});
    }
  for (int64_t word = whole; 4 * word < size; word++)
    for (int lane = 0; lane < used; lane++)
      to[word * TILE + lane] = load<uint32_t>(from + lane * stride + max(0, size - 4 * (word + 1)));
}

// One block of each of a tile's rows.
INLINE void make_words(const Call& call, const uint32_t* turned, uint32_t* out) {
  const Move *move = (const Move*)call.tensors[0], *end = move + call.rows;
  for (int64_t word = 0; word < call.bits; word++, out += TILE) {
    Words sums[TILE / LANES];
    UNROLLED_FOR (int v = 0; v < TILE / LANES; v++)
      sums[v] = Words{} + load<uint32_t>((const uint32_t*)call.bias + word);
    for (; move < end && move->to == word; move++) {
      const uint32_t* from = turned + move->from * TILE;
      const int shift = move->shift;
      if (shift > 0)
        UNROLLED_FOR (int v = 0; v < TILE / LANES; v++) sums[v] ^= load<Words>(from + v * LANES) << shift & move->mask;
      else
        UNROLLED_FOR (int v = 0; v < TILE / LANES; v++) sums[v] ^= load<Words>(from + v * LANES) >> -shift & move->mask;
    }
    UNROLLED_FOR (int v = 0; v < TILE / LANES; v++) store(out + v * LANES, sums[v]);
  }
}

// x is [n][k] blocks of `group_size` bytes. Each makes `bits` words, which start as the words of `bias`.
// tensors[0] has `rows` moves, in the order of `to`. A lane is a row, so every move is a few vector instructions.
inline Status move_bits(const Call& call) {
  const int64_t size = call.group_size, words = call.bits;
  auto one_tile = [&](int64_t tile, float* scratch) {
    const int used = min(TILE, call.n - tile * TILE);
    for (int64_t block = 0; block < call.k; block++) {
      uint32_t* out = (uint32_t*)call.out + (tile * call.k + block) * words * TILE;
      turn_words((const char*)call.x + (tile * TILE * call.k + block) * size, call.k * size, size, used,
                 (uint32_t*)scratch);
      make_words(call, (uint32_t*)scratch, out);
      for (int64_t word = 0; used < TILE && word < words; word++)
        memset(out + word * TILE + used, 0, (TILE - used) * sizeof(uint32_t));
    }
  };
  const int64_t threads = threads_for(call, call.n * call.k * size);
  return for_each_item(threads, ceil_div(call.n, TILE), ceil_div(size, 4) * TILE, one_tile);
}

}  // namespace
}  // namespace qsdk
