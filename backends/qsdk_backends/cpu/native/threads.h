// Where helpers come from: torch's threads if it lends them, since two pools would fight for the cores, or else our own.
// Compiled for the baseline processor.
#pragma once
#include "team.h"

namespace qsdk {
namespace {

using TorchParallelFor = int32_t(int64_t, int64_t, int64_t, void (*)(int64_t, int64_t, void*), void*);
using GompParallel = void(void (*)(void*), void*, unsigned, unsigned);
TorchParallelFor* torch_parallel_for;
GompParallel* gomp_parallel;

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
  if (!account.pays(start)) return body(context, 0);
  struct Task {
    Body* body;
    void* context;
    const Account* callers;
    int64_t worked, helpers;
    static void run(void* self) {
      Task& task = *(Task*)self;
      if (&account != task.callers)
        return task.body(task.context, __atomic_add_fetch(&task.helpers, 1, __ATOMIC_RELAXED));
      const int64_t start = nanoseconds();
      task.body(task.context, 0);
      task.worked += nanoseconds() - start;
    }
  } task = {body, context, &account, 0, 0};
  if (!torch_parallel_for) gomp_parallel(Task::run, &task, unsigned(threads), 0);
  else if (torch_parallel_for(0, threads, 1, [](int64_t, int64_t, void* task) { Task::run(task); }, &task))
    return body(context, 0);
  const int64_t end = nanoseconds();
  account.settle(threads, task.worked, end - start - task.worked, end);
}

// A team that never ends, and grows as it is asked to. It serves one caller at a time, and the others work alone.
class Pool {
 public:
  void run(int64_t threads, Body* body, void* context) {
    if (__atomic_exchange_n(&taken, true, __ATOMIC_ACQUIRE)) return body(context, 0);
    while (started + 1 < threads && start_thread<help>(this)) started++;
    struct Job {
      Body* body;
      void* context;
      int64_t threads;
    } job = {body, context, threads};
    const auto work = [](void* context, int64_t rank) {
      if (const Job& job = *(Job*)context; rank < job.threads) job.body(job.context, rank);
    };
    team.share(work, &job);
    __atomic_store_n(&taken, false, __ATOMIC_RELEASE);
  }

 private:
  Team team{1};  // the number is for warming, which only a pass does
  bool taken = false;
  int64_t started = 0, ranks = 0;

  static void help(void* self) {
    Pool& pool = *(Pool*)self;
    pool.team.help(__atomic_add_fetch(&pool.ranks, 1, __ATOMIC_RELAXED));
  }
};
Pool pool;

void on_helpers(int64_t threads, Body* body, void* context) {
  if (torch_parallel_for || gomp_parallel) on_torchs_threads(threads, body, context);
  else pool.run(threads, body, context);
}

thread_local Team* led = nullptr;  // by this thread

// Runs lead(context, 0) on this thread, as the leader of a team.
void with_team(int64_t threads, Body* lead, void* context) {
  struct Gathering {
    Team team;
    Body* lead;
    void* context;
  } gathering = {Team(threads), lead, context};
  const auto join = [](void* context, int64_t rank) {
    Gathering& gathering = *(Gathering*)context;
    if (gathering.team.has_ended()) return;
    if (rank) return gathering.team.help(rank);
    led = &gathering.team;
    gathering.lead(gathering.context, 0);
    led = nullptr;
    gathering.team.end();
  };
  on_helpers(threads, join, &gathering);
}

}  // namespace
}  // namespace qsdk
