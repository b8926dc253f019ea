// Codecs turn packed codes into the lanes that their Math multiplies, in registers.
//
// fetch(codes, step) reads STEP columns, from column step * STEP on, of the LANES outputs that `codes` points at.
// lanes(fetched, j) then gives each of their STEP / Math::COLUMNS vectors. A lane's number r stands for the level
// `centre + unit * r`, where the caller that made the codec keeps track of centre and unit.
#pragma once
#include "arithmetic.h"
#include "grouped.h"
#include "work.h"

namespace qsdk {
namespace {

// The LENGTH bits of the stream from `bit` on, in the low bits. ALIGNED says that they never cross a word.
template <int LENGTH, bool ALIGNED = 32 % LENGTH == 0>
INLINE Words window(const uint32_t* codes, uint64_t bit) {
  const int shift = LENGTH == 32 ? 0 : bit % 32;
  const Words low = load<Words>(codes + bit / 32 * TILE) >> shift;
  if (ALIGNED || shift + LENGTH <= 32) return low;
  return low | load<Words>(codes + (bit / 32 + 1) * TILE) << (32 - shift);
}

// Flipping each field's top bit makes it code - 2 ** (BITS - 1), in two's complement.
constexpr uint32_t top_bits(int bits, int fields) {
  return fields ? top_bits(bits, fields - 1) | 1u << (fields * bits - 1) : 0;
}

// Integers of any width as floats, by shifts.
template <int BITS>
struct IntegerCodec {
  using Math = FloatMath;
  static constexpr int STEP = BITS <= 4 ? 8 : 4, STEP_BITS = STEP * BITS;

  INLINE Words fetch(const uint32_t* codes, uint64_t step) const {
    return window<STEP_BITS>(codes, step * STEP_BITS) ^ top_bits(BITS, STEP);
  }
  INLINE Words lanes(Words fields, int j) const {
    return (Words)to_floats((Ints)(fields << (32 - BITS - j * BITS)) >> (32 - BITS));
  }
};

// E4M3 codes as floats, by way of float16.
struct Float8Codec {
  using Math = FloatMath;
  static constexpr int STEP = 4, STEP_BITS = 32;

  INLINE Words fetch(const uint32_t* codes, uint64_t step) const { return load<Words>(codes + step * TILE); }
  INLINE Words lanes(Words word, int j) const {
#if defined(QSDK_AVX2)
    // Two columns at once: this one, and the one that is asked for next.
    const uint16_t odd = j % 2;
    const Shorts order = (Shorts{0, 4, 8, 12, 2, 6, 10, 14, 0, 4, 8, 12, 2, 6, 10, 14} + odd) << 8;
    const Shorts both = (Shorts)_mm256_permute4x64_epi64((__m256i)look_up_bytes(word, (Words)order), 0xd8);
    const Floats value = from_float16(half_of(e4m3_as_float16(both), j / 2));
#else
    const Halves two = __builtin_convertvector(word >> (j / 2 * 16), Halves);
    const Floats value = from_float16(e4m3_as_float16(j % 2 ? two : two << 8));
#endif
    return (Words)(value * E4M3_UNIT);
  }
};

// The value of each 4-bit code. Integers get a table too, so one kernel serves int4, NF4, FP4 and MXFP4.
struct Levels {
  alignas(64) float value[16];

  explicit Levels(const Grouped& weight) {
    if (weight.table) memcpy(value, weight.table, sizeof value);
    else
      for (int code = 0; code < 16; code++) value[code] = code - 8;
  }

  Levels in_bfloat16() const {
    Levels rounded = *this;
    for (int i = 0; i < 16; i += LANES) store(rounded.value + i, to_bfloat16(load<Floats>(value + i)) << 16);
    return rounded;
  }
  bool fit_bfloat16() const { return memcmp(value, in_bfloat16().value, sizeof value) == 0; }
  uint16_t half(int code, int which) const { return load<uint32_t>(value + code) >> (16 * which); }
};

#if defined(QSDK_AVX2) || defined(QSDK_AVX512) || defined(QSDK_NEON)
// Sixteen bytes, repeated to fill a vector.
template <class Entry>
INLINE Words byte_table(const Entry& entry) {
  uint8_t bytes[4 * LANES];
  for (int i = 0; i < 4 * LANES; i++) bytes[i] = entry(i % 16);
  return load<Words>(bytes);
}

// Sixteen 16-bit entries, looked up for columns j and j + 4.
template <class PairsMath>
struct PairCodec {
  using Math = PairsMath;
  static constexpr int STEP = 8, STEP_BITS = 32;

#if defined(QSDK_AVX512)
  Words table;  // vpermw reads five bits of each index, so the entries stand twice

  template <class Entry>
  explicit PairCodec(const Entry& entry) {
    uint16_t halves[32];
    for (int i = 0; i < 32; i++) halves[i] = entry(i % 16);
    table = load<Words>(halves);
  }
  INLINE Words fetch(const uint32_t* codes, uint64_t step) const { return load<Words>(codes + step * TILE); }
  INLINE Words lanes(Words word, int j) const {
    return (Words)_mm512_permutexvar_epi16((__m512i)(word >> (4 * j)), (__m512i)table);
  }
  INLINE Ints level(const uint32_t* codes, uint64_t column) const {
    return (Ints)(lanes(window<4>(codes, column * 4), 0) << 16) >> 16;
  }
#else
  Words low, high;  // the only fast lookup is of bytes

  template <class Entry>
  explicit PairCodec(const Entry& entry)
      : low(byte_table([&](int i) { return entry(i); })), high(byte_table([&](int i) { return entry(i) >> 8; })) {}

  INLINE Words fetch(const uint32_t* codes, uint64_t step) const {
    // Interleaving moves bytes between lanes. This order makes each pair land in its own output's lane.
    static constexpr uint8_t ORDER[32] = {0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15,
                                          0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15};
    return look_up_bytes(load<Words>(codes + step * TILE), load<Words>(ORDER));
  }
  INLINE Words lanes(Words word, int j) const {
    const Words index = word >> (j % 2 * 4) & 0x0f0f0f0f;
    return interleave_bytes(look_up_bytes(low, index), look_up_bytes(high, index), j / 2);
  }
  INLINE Ints level(const uint32_t* codes, uint64_t column) const {
    const Words index = window<4>(codes, column * 4) & 15;
    return (Ints)(look_up_bytes(high, index) << 24) >> 16 | (Ints)(look_up_bytes(low, index) & 255);
  }
#endif
};
#endif

#if defined(QSDK_AVX2) || defined(QSDK_NEON)
// Floats from a table, as one or both of their 16-bit halves. One is enough if the table fits bfloat16.
template <int HALVES>
struct SplitTableCodec {
  using Math = FloatMath;
  static constexpr int STEP = 8, STEP_BITS = 32;
  PairCodec<void> top, bottom;

  explicit SplitTableCodec(const Levels& levels)
      : top([&](int i) { return levels.half(i, 1); }), bottom([&](int i) { return levels.half(i, 0); }) {}

  INLINE Words fetch(const uint32_t* codes, uint64_t step) const {
    if (HALVES == 1) return top.fetch(codes, step);
    static constexpr uint8_t ORDER[32] = {0, 4, 8, 12, 2, 6, 10, 14, 1, 5, 9, 13, 3, 7, 11, 15,
                                          0, 4, 8, 12, 2, 6, 10, 14, 1, 5, 9, 13, 3, 7, 11, 15};
    return look_up_bytes(load<Words>(codes + step * TILE), load<Words>(ORDER));
  }
  INLINE Words lanes(Words word, int j) const {
    const Words pair = top.lanes(word, j % 4);
    if (HALVES == 2) return interleave_halves(bottom.lanes(word, j % 4), pair, j / 4);
    return j < 4 ? pair << 16 : pair & 0xffff0000;
  }
};
using TableCodec = SplitTableCodec<2>;

#else
struct TableCodec {
  using Math = FloatMath;
  static constexpr int STEP = 8, STEP_BITS = 32;
  Levels levels;

  explicit TableCodec(const Levels& levels) : levels(levels) {}

  INLINE Words fetch(const uint32_t* codes, uint64_t step) const { return load<Words>(codes + step * TILE); }
  INLINE Words lanes(Words word, int j) const {
    word >>= 4 * j;
#if defined(QSDK_AVX512)
    return (Words)_mm512_permutexvar_ps((__m512i)word, load<Floats>(levels.value));  // it reads only four bits
#else
    const float* value = levels.value;
    return (Words)Floats{value[word[0] & 15], value[word[1] & 15], value[word[2] & 15], value[word[3] & 15]};
#endif
  }
};
#endif

// Calls body with the fastest codec that yields floats. With `may_round`, a table may be rounded to bfloat16.
template <class Body>
INLINE auto with_float_codec(const Grouped& weight, [[maybe_unused]] bool may_round, const Body& body) {
  if (weight.call.float_codes) return body(Float8Codec{});
  return with_constant<2, 8>(weight.call.bits, [&](auto bits) {
    if constexpr (decltype(bits)::value != 4) {
      return body(IntegerCodec<decltype(bits)::value>{});
    } else {
      const Levels levels(weight);
#if defined(QSDK_AVX2) || defined(QSDK_NEON)
      if (may_round || levels.fit_bfloat16()) return body(SplitTableCodec<1>(levels.in_bfloat16()));
#elif !defined(QSDK_AVX512)
      if (!weight.table) return body(IntegerCodec<4>{});
#endif
      return body(TableCodec(levels));
    }
  });
}

#if defined(QSDK_FIXED_MATH)
// Integers of any width as pairs of int16.
template <int BITS>
struct FixedCodec {
  using Math = FixedMath;
  static constexpr int STEP = 8, STEP_BITS = 8 * BITS, FIT = BITS <= 4 ? 4 : 2;  // fields that fit 16 bits

  struct Fetched {
    Words half[4 / FIT];  // FIT fields from column j in the low halves, and from column j + 4 in the high
  };

  INLINE Fetched fetch(const uint32_t* codes, uint64_t step) const {
    constexpr uint32_t FLIP = top_bits(BITS, FIT) * 0x10001;
    if constexpr (BITS == 4) return {{load<Words>(codes + step * TILE) ^ FLIP}};
    const Words low = window<(BITS < 4 ? 8 : 4) * BITS>(codes, step * STEP_BITS);
    const Words high = BITS < 4 ? low >> (4 * BITS % 32) : window<4 * BITS>(codes, step * STEP_BITS + 4 * BITS);
    Fetched fetched;
    UNROLLED_FOR (int h = 0; h < 4 / FIT; h++) {
      const int skipped = h * FIT * BITS;
      fetched.half[h] = join_halves(low >> skipped, high << (16 - skipped)) ^ FLIP;
    }
    return fetched;
  }
  INLINE Words lanes(const Fetched& fetched, int j) const {
    typedef int16_t Signed __attribute__((vector_size(4 * LANES)));
    return (Words)((Signed)((Shorts)fetched.half[j / FIT] << (16 - BITS - j % FIT * BITS)) >> (16 - BITS));
  }
  INLINE Ints level(const uint32_t* codes, uint64_t column) const {
    return (Ints)(window<BITS>(codes, column * BITS) & ((1 << BITS) - 1)) - (1 << (BITS - 1));
  }
};
#endif

// Floats that another codec has decoded, [column][64]. With that codec's STEP, they are summed in its order.
template <int COLUMNS>
struct PanelCodec {
  using Math = FloatMath;
  static constexpr int STEP = COLUMNS, STEP_BITS = 32 * STEP;

  INLINE const uint32_t* fetch(const uint32_t* codes, uint64_t step) const { return codes + step * STEP * TILE; }
  INLINE Words lanes(const uint32_t* columns, int j) const { return load<Words>(columns + j * TILE); }
};

// Lanes that are already decoded, [step][64]. So are 8-bit codes, for ByteMath.
template <class LanesMath>
struct PlainCodec {
  using Math = LanesMath;
  static constexpr int STEP = Math::COLUMNS, STEP_BITS = 32;

  INLINE Words fetch(const uint32_t* codes, uint64_t step) const { return load<Words>(codes + step * TILE); }
  INLINE Words lanes(Words word, int) const { return word; }
#if defined(QSDK_FIXED_MATH)
  INLINE Ints level(const uint32_t* codes, uint64_t column) const {  // of int16 pairs
    const Words pair = fetch(codes, column / 8 * 4 + column % 4), pick = Words{} + (1u << (column & 4) * 4);
    return add_half_products(pair, pick);
  }
#endif
};

}  // namespace
}  // namespace qsdk
