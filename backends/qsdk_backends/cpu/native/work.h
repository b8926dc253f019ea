// Scratch memory, and the sharing of work between threads. Nothing outlives a call.
#pragma once
#include <stdlib.h>

#include "simd.h"

namespace qsdk {
namespace {

class Scratch {
 public:
  explicit Scratch(int64_t floats) : memory(malloc(floats * sizeof(float) + 64)) {}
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

// Calls body(item, scratch) once for each item, with `scratch_floats` of memory for each thread.
// Threads take runs of items as they come free, long runs first: a slow core holds nobody up, and each still
// streams through memory. No sum spans two items, so the result does not depend on who took what.
template <class Body>
Status for_each_item(int64_t threads, int64_t items, int64_t scratch_floats, const Body& body) {
  struct Job {
    const Body& body;
    int64_t threads, items, scratch_floats;
    alignas(64) int64_t next;
  } job = {body, min(threads, items), items, scratch_floats, 0};

  auto work = [](void* context) {
    Job& job = *(Job*)context;
    const Scratch scratch(job.scratch_floats);
    while (scratch) {
      const int64_t run = max(1, (job.items - __atomic_load_n(&job.next, __ATOMIC_RELAXED)) / (2 * job.threads));
      const int64_t first = __atomic_fetch_add(&job.next, run, __ATOMIC_RELAXED);
      if (first >= job.items) break;
      for (int64_t item = first; item < min(first + run, job.items); item++) job.body(item, scratch.data());
    }
  };
  run_on_threads(job.threads, work, &job);
  return job.next >= items ? OK : OUT_OF_MEMORY;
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

}  // namespace
}  // namespace qsdk
