// The C interface. Compiled for the baseline processor, so it may safely ask what else there is.
#include <string.h>

#include "abi.h"
#include "experts.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

#define EXPORT extern "C" __attribute__((visibility("default")))

namespace qsdk {
namespace {

struct Isa {
  const char* name;
  Kernels* kernels;
};

struct Isas {
  Isa list[6] = {};
  int count = 0;

  void add(bool runs_here, const char* name, Kernels* kernels) {
    if (runs_here) list[count++] = {name, kernels};
  }

  Isas() {
#if defined(__x86_64__)
    unsigned a, b, c = 0, d;
    __builtin_cpu_init();  // its answers also cover whether the operating system saves the registers
    const bool f16c = __get_cpuid(1, &a, &b, &c, &d) && (c >> 29 & 1);
    [[maybe_unused]] const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && f16c;
#if defined(QSDK_EMULATED_AVX512)
    const bool avx512 = avx2, bf16 = avx2;
#else
    [[maybe_unused]] const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") &&
                                         __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") &&
                                         __builtin_cpu_supports("avx512dq");
    [[maybe_unused]] const bool bf16 =
        avx512 && __builtin_cpu_supports("avx512vnni") && __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a >> 5 & 1);
#endif
#elif defined(__aarch64__) && defined(__APPLE__)
    auto has = [](const char* name) {
      int value = 0;
      size_t size = sizeof value;
      return sysctlbyname(name, &value, &size, nullptr, 0) == 0 && value;
    };
    [[maybe_unused]] const bool dotprod = has("hw.optional.arm.FEAT_DotProd");
    [[maybe_unused]] const bool i8mm = dotprod && has("hw.optional.arm.FEAT_I8MM"),
                                bf16 = i8mm && has("hw.optional.arm.FEAT_BF16");
#elif defined(__aarch64__) && defined(__linux__)
    // HWCAP_ASIMDDP, HWCAP2_I8MM and HWCAP2_BF16, which older headers lack.
    [[maybe_unused]] const bool dotprod = getauxval(AT_HWCAP) >> 20 & 1;
    [[maybe_unused]] const bool i8mm = dotprod && (getauxval(AT_HWCAP2) >> 13 & 1),
                                bf16 = i8mm && (getauxval(AT_HWCAP2) >> 14 & 1);
#else
    [[maybe_unused]] const bool dotprod = false, i8mm = false, bf16 = false;
#endif
#if defined(QSDK_HAS_AVX512_BF16)
    add(bf16, "avx512_bf16", avx512_bf16_kernels);
#endif
#if defined(QSDK_HAS_AVX512)
    add(avx512, "avx512", avx512_kernels);
#endif
#if defined(QSDK_HAS_AVX2)
    add(avx2, "avx2", avx2_kernels);
#endif
#if defined(QSDK_HAS_NEON_BF16)
    add(bf16, "neon_bf16", neon_bf16_kernels);
#endif
#if defined(QSDK_HAS_NEON_I8MM)
    add(i8mm, "neon_i8mm", neon_i8mm_kernels);
#endif
#if defined(QSDK_HAS_NEON_DOTPROD)
    add(dotprod, "neon_dotprod", neon_dotprod_kernels);
#endif
#if defined(QSDK_HAS_NEON)
    add(true, "neon", neon_kernels);
#endif
    add(true, "portable", portable_kernels);
  }
};

const Isas isas;

using TorchParallelFor = int32_t(int64_t, int64_t, int64_t, void (*)(int64_t, int64_t, void*), void*);
using GompParallel = void(void (*)(void*), void*, unsigned, unsigned);
TorchParallelFor* torch_parallel_for;
GompParallel* gomp_parallel;

bool has_memory(const Call& call) {
  for (int part = 0; part < PARTS; part++)
    if ((call.present >> part & 1) && !call.tensors[part]) return false;
  return call.x && call.out;
}

Status run(const Call& call) {
  if (auto* permutation = (const uint32_t*)call.tensors[PERMUTATION]) {
    uint32_t outside = 0;
    for (int64_t i = 0; i < call.k; i++) outside |= permutation[i] >= uint32_t(call.k);
    if (outside) return BAD_PERMUTATION;
  }
  return isas.list[call.isa].kernels(call);
}

}  // namespace

void run_on_threads(int64_t threads, void (*body)(void*), void* context) {
  if (threads > 1 && torch_parallel_for) {
    struct Task {
      void (*body)(void*);
      void* context;
    } task = {body, context};
    auto run = [](int64_t, int64_t, void* task) { ((Task*)task)->body(((Task*)task)->context); };
    if (torch_parallel_for(0, threads, 1, run, &task) == 0) return;
  } else if (threads > 1 && gomp_parallel) {
    return gomp_parallel(body, context, unsigned(threads), 0);
  }
  body(context);
}

EXPORT int qsdk_abi_version() { return ABI_VERSION; }

#if defined(QSDK_EMULATED_AVX512)
EXPORT void qsdk_emulated() {}
#endif

EXPORT const char* qsdk_isa_name(int index) { return isas.list[index].name; }

EXPORT void qsdk_use_threads(TorchParallelFor* torch_loop, GompParallel* gomp_loop) {
  torch_parallel_for = torch_loop;
  gomp_parallel = gomp_loop;
}

EXPORT int qsdk_run(const char* bytes) {
  Call call;
  memcpy(&call, bytes, sizeof call);
  if (!has_memory(call)) return NULL_TENSOR;
  if (call.operation != EXPERTS) return run(call);
  Stack stack;
  memcpy(&stack, bytes + sizeof call, sizeof stack);
  return stack.chosen ? Routed(call, stack, run).multiply() : NULL_TENSOR;
}

}  // namespace qsdk
