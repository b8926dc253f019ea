// How a product is cut up: into batches of rows, then tiles for the threads, then blocks of rows for the registers.
#pragma once
#include "activations.h"

namespace qsdk {
namespace {

// Calls add(call, x, tile, first_row, rows, totals, scratch) for each share of the work, then writes the totals out.
// The `count` weights take the same x in the same way, so their tiles are one job.
template <class Math, class Add>
Status multiply(const Call* calls, int count, Folding folding, int64_t scratch_floats, const Add& add) {
  const Call& call = *calls;
  const int64_t tiles = all_tiles(calls, count);
  const int64_t batch = ceil_div(call.rows, ceil_div(call.rows, BATCH_ROWS));
  for (int64_t first_row = 0; first_row < call.rows; first_row += batch) {
    Activations<Math> x(call, first_row, min(batch, call.rows - first_row), folding);
    if (const Status status = x.fill()) return status;
    // With too few tiles to go round, threads share out the rows as well, at the cost of decoding again.
    const int64_t threads = threads_for(call, (x.rows + 1) * tiles * TILE * x.depth);
    const int64_t wanted = tiles % threads ? min(ceil_div(8 * threads, tiles), ceil_div(x.rows, 64)) : 1;
    const int64_t share = round_up(ceil_div(x.rows, wanted), BLOCK_ROWS), shares = ceil_div(x.rows, share);
    const Status status =
        for_each_item(threads, tiles * shares, scratch_floats + share * TILE, [&](int64_t item, float* scratch) {
          int64_t tile = item / shares;
          const Call& own = owner_of(calls, tile);
          const int64_t first = item % shares * share, rows = min(share, x.rows - first);
          float* totals = scratch + scratch_floats;
          memset(totals, 0, rows * TILE * sizeof(float));
          add(own, x, tile, first, int(rows), totals, scratch);
          for (int row = 0; row < rows; row++) x.write(own, first + row, tile * TILE, totals + row * TILE);
        });
    if (status) return status;
  }
  return OK;
}

}  // namespace
}  // namespace qsdk
