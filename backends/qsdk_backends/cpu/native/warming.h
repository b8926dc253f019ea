// Fetches the weights that a thread will soon need, while it has nothing else to do.
#pragma once
#include "abi.h"

namespace qsdk {
namespace {

class Warming {
 public:
  // The start of one thread's share of the tiles of some projections, as `multiply` deals them.
  void aim(Due due, int64_t rank, int64_t threads) {
    const Projection* projections = due.projections;
    if (projections == aimed) return;
    aimed = projections, done = end = 0;
    int64_t tile = 0, count = 0;
    for (; count < due.count && projections[count].call.n; count++) tile += tiles(projections[count].call);
    if (!count) return;
    const Projection* own = projections;
    for (tile = tile * rank / threads; tile >= tiles(own->call); own++) tile -= tiles(own->call);
    const Call& call = own->call;
    if (call.codebooks || own->stack.experts || own->dense) return;
    const int64_t code_bytes = code_words(call) * 4 * TILE;
    const int64_t scale_size = call.super_size || call.scale_type == E8M0 ? 1 : call.scale_type == FLOAT32 ? 4 : 2;
    const int64_t scale_bytes =
        (call.k + call.group_size - 1) / call.group_size * scale_size * (call.points ? TILE / 2 : TILE);
    codes = (const char*)call.tensors[CODES] + tile * code_bytes;
    scales = (const char*)call.tensors[SCALES] + tile * scale_bytes;
    end = (tiles(call) - tile) * code_bytes, scale_share = float(scale_bytes) / code_bytes;
    if (end > MOST) end = MOST;
  }

  // False if nothing was left.
  bool advance() {
    if (done >= end) return false;
    for (const int64_t stop = done + 512; done < stop && done < end; done += 64) __builtin_prefetch(codes + done, 0, 2);
    __builtin_prefetch(scales + int64_t((done - 64) * scale_share), 0, 2);
    return true;
  }

 private:
  static constexpr int64_t MOST = 256 << 10;  // bytes, which any second-level cache holds
  const Projection* aimed = nullptr;
  const char *codes = nullptr, *scales = nullptr;
  int64_t done = 0, end = 0;
  float scale_share = 0;

  static int64_t tiles(const Call& call) { return (call.n + TILE - 1) / TILE; }
};

}  // namespace
}  // namespace qsdk
