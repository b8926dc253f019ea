// The C interface. Compiled for the baseline processor, so it may safely ask what else there is.
#include <string.h>

#include "abi.h"
#include "experts.h"
#include "threads.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

#define EXPORT extern "C" __attribute__((visibility("default")))

#define ADD(runs_here, NAME) \
  if (runs_here) list[count++] = {#NAME, NAME##_kernels, NAME##_steps}

namespace qsdk {

Kernels portable_kernels, avx2_kernels, avx_vnni_kernels, avx512_kernels, avx512_vnni_kernels, avx512_bf16_kernels;
Kernels neon_kernels, neon_dotprod_kernels, neon_i8mm_kernels, neon_bf16_kernels;
Steps portable_steps, avx2_steps, avx_vnni_steps, avx512_steps, avx512_vnni_steps, avx512_bf16_steps;
Steps neon_steps, neon_dotprod_steps, neon_i8mm_steps, neon_bf16_steps;

namespace {

struct Isa {
  const char* name;
  Kernels* kernels;
  Steps* steps;
};

struct Isas {
  Isa list[8] = {};
  int count = 0;

  Isas() {
#if defined(__x86_64__)
    unsigned a, b, c = 0, d;
    __builtin_cpu_init();  // its answers also cover whether the operating system saves the registers
    const bool f16c = __get_cpuid(1, &a, &b, &c, &d) && (c >> 29 & 1);
    [[maybe_unused]] const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && f16c;
#if defined(QSDK_EMULATED_AVX512)
    [[maybe_unused]] const bool avx_vnni = avx2, avx512 = avx2, vnni = avx2, bf16 = avx2;
#else
    [[maybe_unused]] const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") &&
                                         __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") &&
                                         __builtin_cpu_supports("avx512dq");
    const unsigned later = __get_cpuid_count(7, 1, &a, &b, &c, &d) ? a : 0;
    [[maybe_unused]] const bool avx_vnni = avx2 && (later >> 4 & 1);
    [[maybe_unused]] const bool vnni = avx512 && __builtin_cpu_supports("avx512vnni"), bf16 = vnni && (later >> 5 & 1);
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
    ADD(bf16, avx512_bf16);
#endif
#if defined(QSDK_HAS_AVX512_VNNI)
    ADD(vnni, avx512_vnni);
#endif
#if defined(QSDK_HAS_AVX512)
    ADD(avx512, avx512);
#endif
#if defined(QSDK_HAS_AVX_VNNI)
    ADD(avx_vnni, avx_vnni);
#endif
#if defined(QSDK_HAS_AVX2)
    ADD(avx2, avx2);
#endif
#if defined(QSDK_HAS_NEON_BF16)
    ADD(bf16, neon_bf16);
#endif
#if defined(QSDK_HAS_NEON_I8MM)
    ADD(i8mm, neon_i8mm);
#endif
#if defined(QSDK_HAS_NEON_DOTPROD)
    ADD(dotprod, neon_dotprod);
#endif
#if defined(QSDK_HAS_NEON)
    ADD(true, neon);
#endif
    ADD(true, portable);
  }
};

const Isas isas;

bool has_memory(const Call& call) {
  for (int part = 0; part < PARTS; part++)
    if ((call.present >> part & 1) && !call.tensors[part]) return false;
  return call.x && call.out;
}

Status run_steps(const Pass& pass) {
  struct Task {
    const Pass& pass;
    Status status;
  } task = {pass, OK};
  auto lead = [](void* context, int64_t) {
    Task& task = *(Task*)context;
    task.status = isas.list[task.pass.call.isa].steps(task.pass);
  };
  pass.call.threads > 1 ? Team::gather(pass.call.threads, lead, &task) : lead(&task, 0);
  return task.status;
}

}  // namespace

Status run_products(const Call* calls, int count) {
  for (const Call* call = calls; call < calls + count; call++) {
    if (!has_memory(*call)) return NULL_TENSOR;
    if (auto* permutation = (const uint32_t*)call->tensors[PERMUTATION]) {
      uint32_t outside = 0;
      for (int64_t i = 0; i < call->k; i++) outside |= permutation[i] >= uint32_t(call->k);
      if (outside) return BAD_PERMUTATION;
    }
  }
  return isas.list[calls->isa].kernels(calls, count);
}

Status run_experts(const Call& call, const Stack& stack) {
  return has_memory(call) && stack.chosen ? Routed(call, stack).multiply() : NULL_TENSOR;
}

void run_on_threads(int64_t threads, Body* body, void* context) {
  if (threads == 1) return body(context, 0);
  Team::led ? Team::led->share(body, context) : on_torchs_threads(threads, body, context);
}

void expect(Due due) {
  if (Team::led) Team::led->upcoming = due;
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
  if (call.operation == STEPS) return has_memory(call) ? run_steps(*(const Pass*)bytes) : NULL_TENSOR;
  if (call.operation != EXPERTS) return run_products(&call, 1);
  Stack stack;
  memcpy(&stack, bytes + sizeof call, sizeof stack);
  return run_experts(call, stack);
}

}  // namespace qsdk
