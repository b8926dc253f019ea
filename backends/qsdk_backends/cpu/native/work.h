// Scratch memory, and the sharing of work between threads. Nothing outlives a call.
#pragma once
#include <stdlib.h>

#include "simd.h"

namespace qsdk {
namespace {

class Scratch {
 public:
  explicit Scratch(int64_t floats) : memory(floats ? malloc(floats * sizeof(float) + 64) : nullptr) {}
  Scratch(const Scratch&) = delete;
  ~Scratch() { free(memory); }
  explicit operator bool() const { return memory; }
  float* data() const { return (float*)round_up((intptr_t)memory, 64); }

 private:
  void* memory;
};

// Waking a thread costs about as much as this many multiply-adds.
constexpr int64_t WORK_PER_THREAD = 1 << 16;

inline int64_t threads_for(const Call& call, int64_t work) { return max(1, min(call.threads, work / WORK_PER_THREAD)); }

// The items that one thread has yet to do. It takes them from the front, and others from the back.
class alignas(64) Share {
 public:
  void set(uint64_t first, uint64_t end) { __atomic_store_n(&range, first | end << 32, __ATOMIC_RELAXED); }

  bool take(int64_t& item) {
    for (uint64_t seen = __atomic_load_n(&range, __ATOMIC_RELAXED); (item = uint32_t(seen)) < int64_t(seen >> 32);)
      if (replace(seen, seen + 1)) return true;
    return false;
  }

  bool take_half_of(Share& other) {
    for (uint64_t seen = __atomic_load_n(&other.range, __ATOMIC_RELAXED); uint32_t(seen) < seen >> 32;) {
      const uint64_t end = seen >> 32, middle = (uint32_t(seen) + end) / 2;
      if (other.replace(seen, uint32_t(seen) | middle << 32)) return set(middle, end), true;
    }
    return false;
  }

 private:
  uint64_t range;

  bool replace(uint64_t& seen, uint64_t wanted) {
    return __atomic_compare_exchange_n(&range, &seen, wanted, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
  }
};

// Calls body(item, scratch) once for each of fewer than 2 ** 32 items, with `scratch_floats` of memory for each thread.
// Each thread streams through a run of its own, and then helps the others: a slow or absent one holds nobody up.
// No sum spans two items, so the result does not depend on who took what.
template <class Body>
Status for_each_item(int64_t threads, int64_t items, int64_t scratch_floats, const Body& body) {
  constexpr int MOST_THREADS = 256, SMALL_SCRATCH = 8192;
  struct Job {
    const Body& body;
    int64_t threads, scratch_floats;
    int workers;
    Share* shares;
  };
  Share shares[MOST_THREADS];
  Job job = {body, min(min(threads, items), MOST_THREADS), scratch_floats, 0, shares};
  for (int64_t i = 0; i < job.threads; i++) shares[i].set(items * i / job.threads, items * (i + 1) / job.threads);

  auto work = [](void* context, int64_t own) {
    Job& job = *(Job*)context;
    if (own >= job.threads) return;
    alignas(64) float small[SMALL_SCRATCH];
    const Scratch large(job.scratch_floats > SMALL_SCRATCH ? job.scratch_floats : 0);
    float* scratch = job.scratch_floats > SMALL_SCRATCH ? large.data() : small;
    if (!scratch) return;
    if (!own) job.workers = 1;
    for (int64_t item, other = 1;;)
      if (job.shares[own].take(item)) job.body(item, scratch);
      else if (other == job.threads) break;
      else other += !job.shares[own].take_half_of(job.shares[(own + other) % job.threads]);
  };
  run_on_threads(job.threads, work, &job);
  return job.workers ? OK : OUT_OF_MEMORY;
}

inline int64_t tiles_of(const Call& call) { return ceil_div(call.operation == BACKWARD ? call.k : call.n, TILE); }

inline int64_t all_tiles(const Call* calls, int count) {
  return count ? tiles_of(*calls) + all_tiles(calls + 1, count - 1) : 0;
}

// Turns a tile's number among all those of some weights into that within its own.
inline const Call& owner_of(const Call* calls, int64_t& tile) {
  for (; tile >= tiles_of(*calls); calls++) tile -= tiles_of(*calls);
  return *calls;
}

// One step's part of fetching BYTES in STEPS steps. Asked for all at once, lines queue up and stall the loads behind
// them, so that waiting for memory no longer overlaps the arithmetic.
template <int BYTES, int STEPS, bool FAR>
INLINE void prefetch_part(const void* base, int64_t ahead, int step) {
  UNROLLED_FOR (int line = round_up(step * BYTES / STEPS, 64); line < (step + 1) * BYTES / STEPS; line += 64)
    FAR ? prefetch_far(base, ahead + line) : prefetch(base, ahead + line);
}

template <int VALUE>
struct Constant {
  static constexpr int value = VALUE;
};

// Calls body(Constant<value>), for a value from LOW to HIGH that is known only at run time.
template <int LOW, int HIGH, class Body>
INLINE auto with_constant(int64_t value, const Body& body) {
  if constexpr (LOW < HIGH)
    if (value != HIGH) return with_constant<LOW, HIGH - 1>(value, body);
  return body(Constant<HIGH>{});
}

// A block of sums that fills the registers, when weights come from a panel.
constexpr int BLOCK_ROWS = 6, BLOCK_VECTORS = REGISTERS / 8;
constexpr int BATCH_ROWS = 96 * BLOCK_ROWS;  // rows converted at a time, which bounds the working memory

// Calls body(row, Constant<size>) for blocks of up to MOST rows.
template <int MOST, class Body>
INLINE void for_each_block(int rows, const Body& body) {
  for (int row = 0; row < rows;) {
    // Too few sums in flight leave the multipliers waiting, so the last two blocks share their rows evenly.
    const int left = rows - row, size = left <= MOST ? left : min(MOST, (left + 1) / 2);
    with_constant<1, MOST>(size, [&](auto constant) INLINED { body(row, constant); });
    row += size;
  }
}

}  // namespace
}  // namespace qsdk
