// Codecs turn packed codes into numbers, in registers.
//
// decode(codes, step, use) reads STEP columns, from column step * STEP on, of the LANES outputs that `codes`
// points at, and calls use(j, values) for each of the STEP / Math::COLUMNS vectors.
#pragma once
#include "grouped.h"
#include "work.h"

namespace qsdk {
namespace {

// Integers of any width, by shifts.
template <int BITS>
struct IntegerCodec {
  using Math = FloatMath;
  static constexpr int STEP = BITS <= 4 ? 8 : 4;  // as many as surely fit 32 bits

  static constexpr uint32_t top_bits() {
    uint32_t mask = 0;
    for (int j = 0; j < STEP; j++) mask |= 1u << (j * BITS + BITS - 1);
    return mask;
  }

  template <class Use>
  INLINE void decode(const uint32_t* codes, uint64_t step, const Use& use) const {
    const uint64_t bit = step * (STEP * BITS);
    const int shift = bit % 32;
    Words window = load<Words>(codes + bit / 32 * TILE) >> shift;
    if (32 % (STEP * BITS) && shift + STEP * BITS > 32)
      window |= load<Words>(codes + (bit / 32 + 1) * TILE) << (32 - shift);
    window ^= top_bits();  // each field is now code - centre, in two's complement
    UNROLL for (int j = 0; j < STEP; j++) use(j, to_floats((Ints)(window << (32 - BITS - j * BITS)) >> (32 - BITS)));
  }
};

// The value of each 4-bit code. Integers get a table too, so one kernel serves int4, NF4, FP4 and MXFP4.
struct Levels {
  alignas(64) float value[16];

  explicit Levels(const Grouped& weight) {
    for (int code = 0; code < 16; code++) value[code] = weight.table ? weight.table[code] : code - weight.centre;
  }

  Levels in_bfloat16() const {
    Levels rounded = *this;
    for (int i = 0; i < 16; i += LANES) store(rounded.value + i, to_bfloat16(load<Floats>(value + i)) << 16);
    return rounded;
  }

  bool fit_bfloat16() const { return memcmp(value, in_bfloat16().value, sizeof value) == 0; }
};

#if defined(QSDK_AVX2)
// AVX2's only fast lookup is of bytes, so the table is split into planes: the top PLANES bytes of each float.
template <int PLANES>
struct PlaneCodec {
  using Math = FloatMath;
  static constexpr int STEP = 8;
  __m256i plane[PLANES];

  explicit PlaneCodec(const Levels& levels) {
    for (int p = 0; p < PLANES; p++) {
      uint8_t bytes[32];
      for (int i = 0; i < 32; i++) bytes[i] = ((const uint8_t*)&levels.value[i % 16])[4 - PLANES + p];
      plane[p] = load<__m256i>(bytes);
    }
  }

  template <class Use>
  INLINE void decode(const uint32_t* codes, uint64_t step, const Use& use) const {
    // Interleaving the planes moves bytes between lanes; this order makes each land in its own output's lane.
    const __m128i order = PLANES == 2 ? _mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15)
                                      : _mm_setr_epi8(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
    const Words word = (Words)_mm256_shuffle_epi8(load<__m256i>(codes + step * TILE), _mm256_set_m128i(order, order));
    UNROLL for (int nibble = 0; nibble < 2; nibble++) {
      const __m256i index = (__m256i)(word >> (4 * nibble) & 0x0f0f0f0f);
      __m256i bytes[PLANES];
      UNROLL for (int p = 0; p < PLANES; p++) bytes[p] = _mm256_shuffle_epi8(plane[p], index);
      UNROLL for (int half = 0; half < 2; half++) {
        auto join = [&](int p) INLINED {
          return half ? _mm256_unpackhi_epi8(bytes[p], bytes[p + 1]) : _mm256_unpacklo_epi8(bytes[p], bytes[p + 1]);
        };
        const __m256i top = join(PLANES - 2);
        const int j = 4 * half + nibble;
        if constexpr (PLANES == 2) {
          use(j, (Floats)((Words)top << 16));
          use(j + 2, (Floats)((Words)top & 0xffff0000));
        } else {
          use(j, (Floats)_mm256_unpacklo_epi16(join(0), top));
          use(j + 2, (Floats)_mm256_unpackhi_epi16(join(0), top));
        }
      }
    }
  }
};
using TableCodec = PlaneCodec<4>;

#else
struct TableCodec {
  using Math = FloatMath;
  static constexpr int STEP = 8;
  Levels levels;

  explicit TableCodec(const Levels& levels) : levels(levels) {}

  template <class Use>
  INLINE void decode(const uint32_t* codes, uint64_t step, const Use& use) const {
#if defined(QSDK_AVX512)
    const Words word = load<Words>(codes + step * TILE);
    UNROLL for (int j = 0; j < STEP; j++)  // vpermps reads only the low four bits of each index
      use(j, _mm512_permutexvar_ps((__m512i)(word >> (4 * j)), load<Floats>(levels.value)));
#else
    UNROLL for (int j = 0; j < STEP; j++) {
      auto level = [&](int lane) INLINED { return levels.value[codes[step * TILE + lane] >> (4 * j) & 15]; };
      use(j, Floats{level(0), level(1), level(2), level(3)});
    }
#endif
  }
};
#endif

#if defined(QSDK_AVX512_BF16)
struct PairCodec {
  using Math = PairMath;
  static constexpr int STEP = 8;
  __m512i table;  // vpermw reads five bits of each index, so the sixteen levels stand twice

  explicit PairCodec(const Levels& levels) {
    uint16_t halves[32];
    for (int i = 0; i < 32; i++) halves[i] = load<uint32_t>(&levels.value[i % 16]) >> 16;
    table = load<__m512i>(halves);
  }

  template <class Use>
  INLINE void decode(const uint32_t* codes, uint64_t step, const Use& use) const {
    const Words word = load<Words>(codes + step * TILE);
    UNROLL for (int j = 0; j < 4; j++) use(j, (Floats)_mm512_permutexvar_epi16((__m512i)(word >> (4 * j)), table));
  }
};
#endif

// Calls body with the fastest codec that yields floats. With `may_round`, a table may be rounded to bfloat16.
template <class Body>
INLINE auto with_float_codec(const Grouped& weight, [[maybe_unused]] bool may_round, const Body& body) {
  return with_constant<2, 8>(weight.call.bits, [&](auto bits) {
    if constexpr (decltype(bits)::value != 4) {
      return body(IntegerCodec<decltype(bits)::value>{});
    } else {
      const Levels levels(weight);
#if defined(QSDK_AVX2)
      if (may_round || levels.fit_bfloat16()) return body(PlaneCodec<2>(levels.in_bfloat16()));
#elif !defined(QSDK_AVX512)
      if (weight.centre == 8) return body(IntegerCodec<4>{});
#endif
      return body(TableCodec(levels));
    }
  });
}

}  // namespace
}  // namespace qsdk
