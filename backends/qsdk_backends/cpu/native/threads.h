// Lends work to torch's threads. Compiled for the baseline processor.
#pragma once
#include <pthread.h>
#include <time.h>

#include "warming.h"

namespace qsdk {
namespace {

using TorchParallelFor = int32_t(int64_t, int64_t, int64_t, void (*)(int64_t, int64_t, void*), void*);
using GompParallel = void(void (*)(void*), void*, unsigned, unsigned);
TorchParallelFor* torch_parallel_for;
GompParallel* gomp_parallel;

int64_t nanoseconds() {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1000000000 + now.tv_nsec;
}

// torch's loop ends only when every thread has been scheduled, which on a busy machine takes milliseconds. So each
// caller keeps an account of what its helpers have saved and cost it, and works alone for a while if it is in debt.
class Account {
 public:
  bool pays(int64_t now) const { return now >= alone_until; }

  void settle(int64_t threads, int64_t worked, int64_t waited, int64_t now) {
    balance += (threads - 1) * worked - waited;
    if (balance > MOST_SAVED) balance = MOST_SAVED;
    if (balance < -MOST_OWED) alone_until = now + (-balance < LONGEST / 16 ? -16 * balance : LONGEST), balance = 0;
  }

 private:
  static constexpr int64_t MOST_SAVED = 20000000, MOST_OWED = 2000000, LONGEST = 200000000;
  int64_t balance = 0, alone_until = 0;
};
thread_local Account account;

void on_torchs_threads(int64_t threads, Body* body, void* context) {
  const int64_t start = nanoseconds();
  if (!(torch_parallel_for || gomp_parallel) || !account.pays(start)) return body(context, 0);
  struct Task {
    Body* body;
    void* context;
    pthread_t caller;
    int64_t worked, helpers;
    static void run(void* self) {
      Task& task = *(Task*)self;
      if (!pthread_equal(pthread_self(), task.caller))
        return task.body(task.context, __atomic_add_fetch(&task.helpers, 1, __ATOMIC_RELAXED));
      const int64_t start = nanoseconds();
      task.body(task.context, 0);
      task.worked += nanoseconds() - start;
    }
  } task = {body, context, pthread_self(), 0, 0};
  if (!torch_parallel_for) gomp_parallel(Task::run, &task, unsigned(threads), 0);
  else if (torch_parallel_for(0, threads, 1, [](int64_t, int64_t, void* task) { Task::run(task); }, &task))
    return body(context, 0);
  const int64_t end = nanoseconds();
  account.settle(threads, task.worked, end - start - task.worked, end);
}

// Keeps threads at hand while one of them, the leader, runs a long list of small jobs. There is no barrier: a job is
// done by whoever turns up, and only those are waited for. A thread that has waited long sleeps.
class Team {
 public:
  static inline thread_local Team* led = nullptr;

  static void gather(int64_t threads, Body* lead, void* context) {
    Team team(threads, lead, context);
    on_torchs_threads(threads, [](void* team, int64_t rank) { ((Team*)team)->join(rank); }, &team);
  }

  Due upcoming = {};  // what comes after the next job

  void share(Body* job, void* job_context) {
    body = job, context = job_context, after = upcoming;
    change(JOB + OPEN);
    job(job_context, 0);
    leaders_warming.aim(upcoming, 0, threads);
    __atomic_fetch_sub(&state, OPEN, __ATOMIC_SEQ_CST);
    wait([](uint64_t now) { return now % OPEN == 0; }, leaders_warming);
  }

 private:
  // `state` counts the helpers inside the job, then has two flags, and then counts the jobs.
  static constexpr uint64_t OPEN = 1 << 20, ENDED = 2 * OPEN, JOB = 4 * OPEN;
  static constexpr int64_t PATIENCE = 100000;  // nanoseconds

  alignas(64) uint64_t state = 0;
  Body* body;
  void* context;
  Due after = {};
  alignas(64) int sleepers = 0;
  const int64_t threads;
  pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
  pthread_cond_t changed = PTHREAD_COND_INITIALIZER;

  alignas(64) Warming leaders_warming;

  Team(int64_t threads, Body* lead, void* context) : body(lead), context(context), threads(threads) {}

  void join(int64_t rank) {
    if (__atomic_load_n(&state, __ATOMIC_SEQ_CST) & ENDED) return;
    if (rank) return help(rank);
    led = this;
    body(context, 0);
    led = nullptr;
    change(ENDED);
  }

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

  void change(uint64_t by) {
    __atomic_fetch_add(&state, by, __ATOMIC_SEQ_CST);
    if (!__atomic_load_n(&sleepers, __ATOMIC_SEQ_CST)) return;
    pthread_mutex_lock(&mutex);
    pthread_mutex_unlock(&mutex);
    pthread_cond_broadcast(&changed);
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
      pthread_mutex_lock(&mutex);
      __atomic_fetch_add(&sleepers, 1, __ATOMIC_SEQ_CST);
      while (!look()) pthread_cond_wait(&changed, &mutex);
      __atomic_fetch_sub(&sleepers, 1, __ATOMIC_SEQ_CST);
      pthread_mutex_unlock(&mutex);
      break;
    }
    return now;
  }
};

}  // namespace
}  // namespace qsdk
