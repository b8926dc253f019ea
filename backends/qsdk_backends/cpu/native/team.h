// Keeps threads at hand while one of them, the leader, runs a long list of small jobs. There is no barrier: a job is
// done by whoever turns up, and only those are waited for. A thread that has waited long sleeps.
#pragma once
#include "system.h"
#include "warming.h"

namespace qsdk {
namespace {

class Team {
 public:
  constexpr explicit Team(int64_t threads) : threads(threads) {}

  Due upcoming = {};  // what comes after the next job

  void share(Body* job, void* job_context) {
    body = job, context = job_context, after = upcoming;
    change(JOB + OPEN);
    job(job_context, 0);
    leaders_warming.aim(upcoming, 0, threads);
    __atomic_fetch_sub(&state, OPEN, __ATOMIC_SEQ_CST);
    wait([](uint64_t now) { return now % OPEN == 0; }, leaders_warming);
  }

  // Until the team ends.
  void help(int64_t rank) {
    Warming warming;
    for (uint64_t last = 0;;) {
      uint64_t seen = wait([&](uint64_t now) { return now & ENDED || (now & OPEN && now / JOB != last); }, warming);
      if (seen & ENDED) return;
      // It enters first and looks afterwards. With many helpers, most would fail a comparison and have to try again.
      if ((seen = __atomic_fetch_add(&state, 1, __ATOMIC_SEQ_CST)) & OPEN) {
        last = seen / JOB;
        warming.aim(after, rank, threads);
        body(context, rank);
      }
      change(-1);
    }
  }

  void end() { change(ENDED); }
  bool has_ended() const { return __atomic_load_n(&state, __ATOMIC_SEQ_CST) & ENDED; }

 private:
  // `state` counts the helpers inside the job, then has two flags, and then counts the jobs.
  static constexpr uint64_t OPEN = 1 << 20, ENDED = 2 * OPEN, JOB = 4 * OPEN;
  static constexpr int64_t PATIENCE = 100000;  // nanoseconds

  alignas(64) uint64_t state = 0;
  Body* body = nullptr;
  void* context = nullptr;
  Due after = {};
  alignas(64) int sleepers = 0;
  int64_t threads;
  Monitor monitor;

  alignas(64) Warming leaders_warming;

  void change(uint64_t by) {
    __atomic_fetch_add(&state, by, __ATOMIC_SEQ_CST);
    if (!__atomic_load_n(&sleepers, __ATOMIC_SEQ_CST)) return;
    monitor.lock();
    monitor.unlock();
    monitor.wake_all();
  }

  template <class Done>
  uint64_t wait(Done done, Warming& warming) {
    uint64_t now;
    auto look = [&] { return done(now = __atomic_load_n(&state, __ATOMIC_SEQ_CST)); };
    for (int64_t turns = 1, start = 0; !look(); turns++) {
      if (warming.advance()) continue;
#if defined(__x86_64__)
      __builtin_ia32_pause();
#endif
      if (turns % 256 || nanoseconds() - (start = start ? start : nanoseconds()) < PATIENCE) continue;
      monitor.lock();
      __atomic_fetch_add(&sleepers, 1, __ATOMIC_SEQ_CST);
      while (!look()) monitor.sleep();
      __atomic_fetch_sub(&sleepers, 1, __ATOMIC_SEQ_CST);
      monitor.unlock();
      break;
    }
    return now;
  }
};

}  // namespace
}  // namespace qsdk
