// Threads and time, as each operating system has them. C++'s own would tie the library to a runtime that users may lack.
#pragma once
#include <stdint.h>

#if defined(_WIN32)
#define WIN32_LEAN_AND_MEAN
#include <windows.h>
#else
#include <pthread.h>
#include <time.h>
#endif

namespace qsdk {
namespace {

constexpr int STACK_BYTES = 8 << 20;  // as on Linux; macOS would give half a megabyte

#if defined(_WIN32)

int64_t nanoseconds() {
  LARGE_INTEGER ticks, rate;
  QueryPerformanceCounter(&ticks);
  QueryPerformanceFrequency(&rate);
  return ticks.QuadPart / rate.QuadPart * 1000000000 + ticks.QuadPart % rate.QuadPart * 1000000000 / rate.QuadPart;
}

class Monitor {
 public:
  void lock() { AcquireSRWLockExclusive(&mutex); }
  void unlock() { ReleaseSRWLockExclusive(&mutex); }
  void sleep() { SleepConditionVariableSRW(&changed, &mutex, INFINITE, 0); }
  void wake_all() { WakeAllConditionVariable(&changed); }

 private:
  SRWLOCK mutex = SRWLOCK_INIT;
  CONDITION_VARIABLE changed = CONDITION_VARIABLE_INIT;
};

template <void (*RUN)(void*)>
bool start_thread(void* context) {
  const auto run = [](void* context) -> DWORD { return RUN(context), 0; };
  const HANDLE thread = CreateThread(nullptr, STACK_BYTES, run, context, STACK_SIZE_PARAM_IS_A_RESERVATION, nullptr);
  return thread && (CloseHandle(thread), true);
}

void in_forked_child(void (*)()) {}

#else

int64_t nanoseconds() {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1000000000 + now.tv_nsec;
}

class Monitor {
 public:
  void lock() { pthread_mutex_lock(&mutex); }
  void unlock() { pthread_mutex_unlock(&mutex); }
  void sleep() { pthread_cond_wait(&changed, &mutex); }
  void wake_all() { pthread_cond_broadcast(&changed); }

 private:
  pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
  pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
};

template <void (*RUN)(void*)>
bool start_thread(void* context) {
  const auto run = [](void* context) -> void* { return RUN(context), nullptr; };
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, STACK_BYTES);
  pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
  pthread_t thread;
  const bool started = !pthread_create(&thread, &attributes, run, context);
  pthread_attr_destroy(&attributes);
  return started;
}

void in_forked_child(void (*handle)()) { pthread_atfork(nullptr, nullptr, handle); }

#endif

}  // namespace
}  // namespace qsdk
