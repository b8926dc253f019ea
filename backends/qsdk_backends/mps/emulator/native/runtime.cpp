// Runs one launch: threads-in-a-group groups-x groups-y groups-z {bytes address%16 writable}...
// Every buffer comes on standard input, and the writable ones go back on standard output.
//
// Threads are fibers, kept as far apart as the kernel allows: each runs until it has to wait, and a SIMD group
// reaches the next barrier before another starts. Every second threadgroup runs them in reverse. So where a barrier
// is missing, some thread reads too early or too late every time, and not once in a while.

#include "runtime.h"

#include <math.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>
#ifdef __linux__
#include <sys/prctl.h>
#endif
#ifdef __SSE__
#include <xmmintrin.h>
#endif

extern "C" const char* __asan_default_options() { return "detect_leaks=0:detect_stack_use_after_return=0"; }

namespace emulator {
namespace {

constexpr unsigned kLanes = 32, kMaxThreads = 1024, kMaxBuffers = 31;
constexpr size_t kStackBytes = 32 << 10, kThreadgroupBytes = 32 << 10;

enum class Wait { kNothing, kShuffle, kBarrier, kFinished };

struct Fiber {
  ucontext_t context;
  Position position;
  Wait wait;
  int line;
  size_t history;  // a hash of its matrix operations, which all lanes must do alike
  float* values;   // in a shuffle
  unsigned mask;
};

Fiber fibers[kMaxThreads];
Fiber* current;
ucontext_t scheduler;
char* stacks;
void* buffers[kMaxBuffers];
Fiber* first;  // the one that starts this threadgroup
size_t shared_bytes;

void require(bool condition, const char* problem) {
  if (condition) return;
  fprintf(stderr, "%s\n", problem);
  _exit(1);
}

void suspend(Wait wait, int line) {
  current->wait = wait;
  current->line = line;
  swapcontext(&current->context, &scheduler);
}

void start() {
  run_thread(current->position, buffers);
  current->wait = Wait::kFinished;
  current->line = 0;
}

bool together(const Fiber& a, const Fiber& b) { return a.wait == b.wait && a.line == b.line; }

// Runs a SIMD group to its next barrier, or to its end.
void advance(Fiber* lanes, bool reverse) {
  for (;;) {
    for (unsigned i = 0; i < kLanes; i++) {
      current = &lanes[reverse ? kLanes - 1 - i : i];
      swapcontext(&scheduler, &current->context);
    }
    for (unsigned i = 0; i < kLanes; i++) {
      require(together(lanes[i], lanes[0]), "divergence: only some lanes reached a barrier or a shuffle");
      require(lanes[i].history == lanes[0].history, "divergence: the lanes' matrix operations differ");
    }
    if (lanes[0].wait != Wait::kShuffle) return;
    float sent[kLanes][4];
    for (unsigned i = 0; i < kLanes; i++) memcpy(sent[i], lanes[i].values, sizeof sent[i]);
    for (unsigned i = 0; i < kLanes; i++) memcpy(lanes[i].values, sent[i ^ lanes[i].mask], sizeof sent[i]);
  }
}

void run_threadgroup(Coordinates where, unsigned threads, bool reverse) {
  for (unsigned i = 0; i < threads; i++) {
    Fiber& fiber = fibers[i];
    fiber.position = {where, i, i / kLanes, i % kLanes};
    fiber.history = 0;
    getcontext(&fiber.context);
    fiber.context.uc_stack.ss_sp = stacks + i * kStackBytes;
    fiber.context.uc_stack.ss_size = kStackBytes;
    fiber.context.uc_link = &scheduler;
    makecontext(&fiber.context, start, 0);
  }
  first = &fibers[reverse ? threads - 1 : 0];
  shared_bytes = 0;
  do {
    for (unsigned i = 0; i < threads; i += kLanes) advance(&fibers[reverse ? threads - kLanes - i : i], reverse);
    for (unsigned i = 0; i < threads; i += kLanes) {
      require(together(fibers[i], fibers[0]), "divergence: only some SIMD groups reached a barrier");
    }
  } while (fibers[0].wait != Wait::kFinished);
}

// A matrix is opaque, so one lane can do the work of all, if all ask for the same.
bool leads(size_t operation) {
  current->history = current->history * 1000003 + operation;
  return current->position.thread_index_in_simdgroup == 0;
}

// Memory that ends where the buffer does: at a red zone under AddressSanitizer, and otherwise at a forbidden page.
char* allocate(size_t bytes, size_t misalignment) {
  if (QSDK_SANITIZED) return static_cast<char*>(malloc(misalignment + bytes)) + misalignment;
  const size_t page = sysconf(_SC_PAGESIZE), inner = (bytes + page - 1) / page * page;
  char* region = static_cast<char*>(mmap(nullptr, inner + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANON, -1, 0));
  require(region != MAP_FAILED && mprotect(region + page, inner, PROT_READ | PROT_WRITE) == 0, "out of memory");
  memset(region + page, 0xFF, inner - bytes);
  return region + page + inner - bytes;
}

}  // namespace

void share(void* memory, unsigned long bytes) {
  if (current != first) return;
  memset(memory, 0xFF, bytes);  // NaN, until the kernel writes it
  shared_bytes += bytes;
  require(shared_bytes <= kThreadgroupBytes, "more than 32 KB of threadgroup memory");
}

void barrier(int line) { suspend(Wait::kBarrier, line); }

void shuffle_xor(float (&values)[4], unsigned mask, int line) {
  require(mask < kLanes, "a shuffle names a lane outside its SIMD group");
  current->values = values;
  current->mask = mask;
  suspend(Wait::kShuffle, line);
}

void fill(Matrix& matrix, float value) {
  if (!leads(1)) return;
  for (auto& row : matrix.values) {
    for (float& element : row) element = value;
  }
}

void load(Matrix& matrix, const float* from, unsigned long pitch) {
  if (!leads(size_t(from) + pitch)) return;
  for (int i = 0; i < 8; i++) memcpy(matrix.values[i], from + i * pitch, sizeof matrix.values[i]);
}

void store(const Matrix& matrix, float* to, unsigned long pitch) {
  if (!leads(size_t(to) - pitch)) return;
  for (int i = 0; i < 8; i++) memcpy(to + i * pitch, matrix.values[i], sizeof matrix.values[i]);
}

void multiply_accumulate(Matrix& d, const Matrix& a, const Matrix& b, const Matrix& c) {
  if (!leads(2)) return;
  Matrix sum = c;
  for (int i = 0; i < 8; i++) {
    for (int k = 0; k < 8; k++) {
      for (int j = 0; j < 8; j++) sum.values[i][j] += a.values[i][k] * b.values[k][j];
    }
  }
  d = sum;
}

float from_half(unsigned short bits) {
  const int exponent = bits >> 10 & 31, fraction = bits & 1023;
  const float finite = exponent ? ldexpf(1024 + fraction, exponent - 25) : ldexpf(fraction, -24);
  const float size = exponent < 31 ? finite : fraction ? NAN : INFINITY;
  return bits >> 15 ? -size : size;
}

unsigned short to_half(float value) {
  const int sign = signbit(value) ? 0x8000 : 0;
  const float size = fabsf(value);
  if (!(size < 65536)) return sign | (isnan(size) ? 0x7E00 : 0x7C00);
  const int exponent = size < 0x1p-14f ? -14 : ilogbf(size);
  return sign | (((exponent + 14) << 10) + lrintf(ldexpf(size, 10 - exponent)));  // a carry raises the exponent
}

unsigned short to_bfloat(float value) {
  const unsigned bits = __builtin_bit_cast(unsigned, value);
  return isnan(value) ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

}  // namespace emulator

int main(int count, char** arguments) {
  using namespace emulator;
#ifdef __linux__
  prctl(PR_SET_PDEATHSIG, SIGKILL);  // a kernel that hangs must not outlive the suite's worker
#endif
#ifdef __SSE__
  _mm_setcsr(_mm_getcsr() | 0x8040);  // Apple's GPUs flush float subnormals to zero
#endif
  auto number = [&](unsigned i) { return size_t(strtoull(arguments[i], nullptr, 10)); };
  const unsigned threads = number(1), bound = (count - 5) / 3;
  require(threads <= kMaxThreads && bound <= kMaxBuffers, "too many threads or buffers");
  for (unsigned i = 0; i < bound; i++) {
    const size_t bytes = number(5 + 3 * i);
    buffers[i] = allocate(bytes, number(6 + 3 * i));
    require(fread(buffers[i], 1, bytes, stdin) == bytes, "a buffer was cut short");
  }
  stacks = allocate(threads * kStackBytes, 0);

  bool reverse = false;
  for (unsigned z = 0; z < number(4); z++) {
    for (unsigned y = 0; y < number(3); y++) {
      for (unsigned x = 0; x < number(2); x++, reverse = !reverse) run_threadgroup({x, y, z}, threads, reverse);
    }
  }
  for (unsigned i = 0; i < bound; i++) {
    if (number(7 + 3 * i)) fwrite(buffers[i], 1, number(5 + 3 * i), stdout);
  }
  return fflush(stdout) || ferror(stdout);
}
