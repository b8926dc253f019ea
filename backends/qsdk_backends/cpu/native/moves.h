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

// x is [n][k] blocks of `group_size` bytes. Each makes `bits` words, which start as the words of `bias`.
// tensors[0] has `rows` moves, in the order of `to`. A lane is a row, so every move is a few vector instructions.
inline Status move_bits(const Call& call) {
  const int64_t size = call.group_size, words = call.bits, read = ceil_div(size, 4);
  const Move* moves = (const Move*)call.tensors[0];
  return for_each_item(threads_for(call, call.n * call.k * size), ceil_div(call.n, TILE), read * TILE,
                       [&](int64_t tile, float* scratch) {
                         auto* turned = (uint32_t*)scratch;
                         const int used = min(TILE, call.n - tile * TILE);
                         for (int64_t block = 0; block < call.k; block++) {
                           for (int lane = 0; lane < used; lane++) {
                             const char* from = (const char*)call.x + ((tile * TILE + lane) * call.k + block) * size;
                             for (int64_t word = 0; word < read; word++)
                               turned[word * TILE + lane] = load<uint32_t>(from + max(0, size - 4 * (word + 1)));
                           }
                           uint32_t* out = (uint32_t*)call.out + (tile * call.k + block) * words * TILE;
                           const Move* move = moves;
                           for (int64_t word = 0; word < words; word++, out += TILE) {
                             Words sums[TILE / LANES];
                             UNROLLED_FOR (int v = 0; v < TILE / LANES; v++)
                               sums[v] = Words{} + load<uint32_t>((const uint32_t*)call.bias + word);
                             for (; move < moves + call.rows && move->to == word; move++)
                               UNROLLED_FOR (int v = 0; v < TILE / LANES; v++) {
                                 const Words value = load<Words>(turned + move->from * TILE + v * LANES);
                                 sums[v] ^= value << int(max(0, move->shift)) >> int(max(0, -move->shift)) & move->mask;
                               }
                             memcpy(out, sums, sizeof sums);
                             memset(out + used, 0, (TILE - used) * sizeof(uint32_t));
                           }
                         }
                       });
}

}  // namespace
}  // namespace qsdk
