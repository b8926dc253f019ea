// Which instruction sets this processor and its operating system can run.
#pragma once
#include <stddef.h>

#if defined(__x86_64__)
#include <cpuid.h>
#endif
#if defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(__linux__)
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace qsdk {
namespace {

#if defined(__x86_64__)
// Every processor with AVX-512 VNNI has these, but for Cascade Lake and Cooper Lake.
inline bool has_vbmi() { return __builtin_cpu_supports("avx512vbmi") && __builtin_cpu_supports("avx512vbmi2"); }
#endif

struct Processor {
  bool portable = true, neon = true, neon_dotprod = false, neon_i8mm = false, neon_bf16 = false;
  bool avx2 = false, avx_vnni = false, avx512 = false, avx512_vnni = false, avx512_bf16 = false, amx = false;

  Processor() {
#if defined(__x86_64__)
    unsigned a, b, c = 0, d;
    __builtin_cpu_init();  // its answers also cover whether the operating system saves the registers
    const bool f16c = __get_cpuid(1, &a, &b, &c, &d) && (c >> 29 & 1);
    avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && f16c;
#if defined(QSDK_EMULATED)
    avx_vnni = avx512 = avx512_vnni = avx512_bf16 = amx = avx2;
#else
    avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
             __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq");
    const unsigned later = __get_cpuid_count(7, 1, &a, &b, &c, &d) ? a : 0;
    avx_vnni = avx2 && (later >> 4 & 1);
    avx512_vnni = avx512 && __builtin_cpu_supports("avx512vnni");
    avx512_bf16 = avx512_vnni && (later >> 5 & 1);
#if defined(__linux__)
    // AMX-BF16 and AMX-TILE. Linux lends the tiles only to a process that has asked for them.
    constexpr unsigned AMX = 1 << 22 | 1 << 24, ARCH_REQ_XCOMP_PERM = 0x1023, XFEATURE_XTILEDATA = 18;
    amx = avx512_bf16 && __get_cpuid_count(7, 0, &a, &b, &c, &d) && (d & AMX) == AMX &&
          syscall(SYS_arch_prctl, long(ARCH_REQ_XCOMP_PERM), long(XFEATURE_XTILEDATA)) == 0;
#endif
#endif
#elif defined(__aarch64__) && defined(__APPLE__)
    auto has = [](const char* name) {
      int value = 0;
      size_t size = sizeof value;
      return sysctlbyname(name, &value, &size, nullptr, 0) == 0 && value;
    };
    neon_dotprod = has("hw.optional.arm.FEAT_DotProd");
    neon_i8mm = neon_dotprod && has("hw.optional.arm.FEAT_I8MM");
    neon_bf16 = neon_i8mm && has("hw.optional.arm.FEAT_BF16");
#elif defined(__aarch64__) && defined(__linux__)
    // HWCAP_ASIMDDP, HWCAP2_I8MM and HWCAP2_BF16, which older headers lack.
    neon_dotprod = getauxval(AT_HWCAP) >> 20 & 1;
    neon_i8mm = neon_dotprod && (getauxval(AT_HWCAP2) >> 13 & 1);
    neon_bf16 = neon_i8mm && (getauxval(AT_HWCAP2) >> 14 & 1);
#endif
  }
};

}  // namespace
}  // namespace qsdk
