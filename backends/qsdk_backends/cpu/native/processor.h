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
struct Leaf {
  unsigned a = 0, b = 0, c = 0, d = 0;
  explicit Leaf(unsigned leaf, unsigned part = 0) { __get_cpuid_count(leaf, part, &a, &b, &c, &d); }
};

constexpr bool all_of(unsigned word, unsigned bits) { return (word & bits) == bits; }

// Which registers the operating system saves.
inline unsigned saved_registers() {
  constexpr unsigned OSXSAVE = 1 << 27;
  unsigned low = 0, high;
  if (Leaf(1).c & OSXSAVE) __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
}
#endif

struct Processor {
  bool portable = true, neon = true, neon_dotprod = false, neon_i8mm = false, neon_bf16 = false;
  bool avx2 = false, avx_vnni = false, avx512 = false, avx512_vnni = false, avx512_bf16 = false, amx = false;
  bool vbmi = false;

  Processor() {
#if defined(__x86_64__)
    constexpr unsigned YMM = 0x06, FMA = 1 << 12, AVX = 1 << 28, F16C = 1 << 29, AVX2 = 1 << 5;
    constexpr unsigned VBMI = 1 << 1, VBMI2 = 1 << 6;
    const Leaf basic(1), extended(7);
    const unsigned saved = saved_registers();
    avx2 = all_of(saved, YMM) && all_of(basic.c, FMA | AVX | F16C) && (extended.b & AVX2);
    vbmi = all_of(extended.c, VBMI | VBMI2);
#if defined(QSDK_EMULATED)
    avx_vnni = avx512 = avx512_vnni = avx512_bf16 = amx = avx2;
#else
    constexpr unsigned ZMM = 0xe0, AVX512_F_DQ_BW_VL = 1 << 16 | 1 << 17 | 1 << 30 | 1u << 31, AVX512_VNNI = 1 << 11;
    constexpr unsigned AVX_VNNI = 1 << 4, AVX512_BF16 = 1 << 5;
    const unsigned later = extended.a >= 1 ? Leaf(7, 1).a : 0;
    avx_vnni = avx2 && (later & AVX_VNNI);
    avx512 = avx2 && all_of(saved, ZMM) && all_of(extended.b, AVX512_F_DQ_BW_VL);
    avx512_vnni = avx512 && (extended.c & AVX512_VNNI);
    avx512_bf16 = avx512_vnni && (later & AVX512_BF16);
#if defined(__linux__)
    // Linux lends the tiles only to a process that has asked for them.
    constexpr unsigned AMX_BF16_TILE = 1 << 22 | 1 << 24, ARCH_REQ_XCOMP_PERM = 0x1023, XFEATURE_XTILEDATA = 18;
    amx = avx512_bf16 && all_of(extended.d, AMX_BF16_TILE) &&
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
