// The codecs that yield bytes, and which of them suits a weight.
#pragma once
#include "codecs.h"
#include "inputs.h"

namespace qsdk {
namespace {

// Bytes for 4-bit codes: the even columns, then the odd ones, as they are or through a table.
template <class BytesMath, bool LOOK_UP>
struct NibbleCodec {
  using Math = BytesMath;
  static constexpr int STEP = 8, STEP_BITS = 32;
  Words table;

  INLINE Words fetch(const uint32_t* codes, uint64_t step) const { return load<Words>(codes + step * TILE); }
  INLINE Words lanes(Words word, int j) const {
    const Words codes = word >> (4 * j) & 0x0f0f0f0f;
    return LOOK_UP ? look_up_bytes(table, codes) : codes;
  }
};

#if defined(QSDK_FIXED_MATH)
// A table's bytes as int16, for columns j and j + 4.
struct WidenedCodec {
  using Math = FixedMath;
  static constexpr int STEP = 8, STEP_BITS = 32;
  NibbleCodec<ByteMath, true> bytes;

  INLINE Words fetch(const uint32_t* codes, uint64_t step) const { return bytes.fetch(codes, step); }
  INLINE Words lanes(Words word, int j) const {
    const Shorts four = (Shorts)bytes.lanes(word, j % 2);
    return (Words)(j / 2 ? four >> 8 : four & 255);
  }
};
#endif

// Four fields of BITS from `bit` on, each at the foot of a byte, below other bits. Two halves move apart, and then two
// quarters in each.
template <int BITS>
INLINE Words spread(const uint32_t* codes, uint64_t bit) {
  const Words four = window<4 * BITS>(codes, bit), halves = join_halves(four, four << (16 - 2 * BITS));
  return select(Ints{} + 0x00ff00ff, halves, halves << (8 - BITS));
}

// Bytes for codes of the other widths below 8. Where several fit a byte, they move there together.
template <class BytesMath, int BITS>
struct SpreadCodec {
  using Math = BytesMath;
  static constexpr int APART = 8 / BITS, STEP = 4 * APART, STEP_BITS = STEP * BITS;

  INLINE Words fetch(const uint32_t* codes, uint64_t step) const {
    if constexpr (STEP_BITS == 32) return load<Words>(codes + step * TILE);
    else return spread<APART * BITS>(codes, step * STEP_BITS);
  }
  INLINE Words lanes(Words bytes, int j) const { return bytes >> (BITS * j) & ((1 << BITS) - 1) * 0x01010101; }
};

#if defined(QSDK_AVX512_VNNI) && !defined(QSDK_EMULATED)
#define QSDK_PICKS_FIELDS
// The same bytes in half the instructions, with VBMI. As assembly, so that the compiler uses it nowhere else.
template <int BITS>
struct PickingCodec : SpreadCodec<ByteMath, BITS> {
  INLINE Words fetch(const uint32_t* codes, uint64_t step) const {
    constexpr int WIDTH = 8 / BITS * BITS;  // of what goes into one byte
    const uint64_t word = step * 4 * WIDTH / 32;
    uint32_t first = step * 4 * WIDTH % 32;
    Words source = load<Words>(codes + word * TILE), bytes;
    if (first + 4 * WIDTH > 32) {
      const Words next = load<Words>(codes + (word + 1) * TILE);
      asm("vpshrdvd %2, %1, %0" : "+v"(source) : "v"(next), "v"(Words{} + first));
      first = 0;
    }
    // A byte's first bit, within a pair of lanes.
    const uint64_t places = (0x03020100u * WIDTH + 0x01010101u * first) * 0x100000001 + (0x20202020ull << 32);
    asm("vpmultishiftqb %2, %1, %0" : "=v"(bytes) : "v"(_mm512_set1_epi64(places)), "v"(source));
    return bytes;
  }
};
#endif

// Whether a codec may be given a lattice's codes.
template <class Codec>
constexpr bool LOOKS_UP = false;
template <class Math>
constexpr bool LOOKS_UP<NibbleCodec<Math, true>> = true;
#if defined(QSDK_FIXED_MATH)
template <>
[[maybe_unused]] constexpr bool LOOKS_UP<WidenedCodec> = true;
#endif

// Calls body(codec, folding) with the codec that yields the weight's levels as bytes. Unless a table's levels are small
// whole numbers of some unit, that takes inputs that are ROUNDED.
template <bool ROUNDED, class Body>
Status with_byte_codec(const Grouped& weight, const Body& body) {
  Folding folding;
  folding.span = ROUNDED_BLOCK;
  folding.byte_centre = weight.centre;
  folding.apart = 8 / weight.call.bits;
  if (!weight.table)
    return with_constant<2, 8>(weight.call.bits, [&](auto bits) {
      constexpr int BITS = decltype(bits)::value;
#if defined(QSDK_PICKS_FIELDS)
      if constexpr (ROUNDED && (BITS == 3 || BITS == 5 || BITS == 6))
        if (has_vbmi()) return body(PickingCodec<BITS>{}, folding);
#endif
      if constexpr (BITS == 4) return body(NibbleCodec<NarrowMath, false>{}, folding);
      else if constexpr (BITS < 4) return body(SpreadCodec<NarrowMath, BITS>{}, folding);
      else if constexpr (BITS < 8) {
        const int64_t reach = max(weight.centre, (1 << BITS) - 1 - weight.centre) * min(weight.span, ROUNDED_BLOCK);
        if constexpr (ROUNDED && BITS < 7)
          if (reach <= NARROW_REACH) return body(SpreadCodec<NarrowMath, BITS>{}, folding);
        return body(SpreadCodec<ByteMath, BITS>{}, folding);
      } else if constexpr (ByteMath::TOP == 255) return body(PlainCodec<ByteMath>{}, folding);
      else return body(PlainCodec<SplitByteMath>{}, folding);
    });

  // The table goes onto a grid of bytes that holds 0.
  const Levels levels(weight);
  float low = 0, high = 0;
  for (float value : levels.value) {
    if (!(magnitude(value) < 0x1p40f)) return UNSUITED;
    low = value < low ? value : low, high = value > high ? value : high;
  }
  if (high - low < 0x1p-40f) return UNSUITED;
  auto is_whole = [&](float unit) {
    for (float value : levels.value)
      if (nearest(value / unit) * unit != value) return false;
    return high - low <= ByteMath::TOP * unit;
  };
  for (folding.unit = 1; folding.unit >= 0.125f && !is_whole(folding.unit);) folding.unit /= 2;
  if (folding.unit < 0.125f) {
    if (!ROUNDED) return UNSUITED;
    folding.unit = (high - low) / (ByteMath::TOP - 1);
  }
  folding.byte_centre = -nearest(low / folding.unit);
  const Words table =
      byte_table([&](int code) { return int(nearest(levels.value[code] / folding.unit)) + folding.byte_centre; });
  if (high <= 15 * folding.unit && -low <= 15 * folding.unit)
    return body(NibbleCodec<NarrowMath, true>{table}, folding);
  return body(NibbleCodec<ByteMath, true>{table}, folding);
}

}  // namespace
}  // namespace qsdk
