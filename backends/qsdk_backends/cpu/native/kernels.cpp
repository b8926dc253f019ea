// Picks the kernel for a call. Compiled once for each instruction set, with QSDK_KERNELS naming its entry point.
#include "codebook.h"
#include "moves.h"
#include "one_row.h"
#include "scale_after.h"
#include "scale_first.h"

namespace qsdk {
namespace {

[[maybe_unused]] inline float magnitude(float value) { return value < 0 ? -value : value; }
[[maybe_unused]] inline float nearest(float value) { return value + 0x1.8p23f - 0x1.8p23f; }

#if defined(QSDK_BYTE_MATH)
// Calls body(codec, folding) with the codec that yields the weight's levels as bytes. Only with `may_round` has a table
// one.
template <class Body>
Status with_byte_codec(const Grouped& weight, bool may_round, const Body& body) {
  Folding folding;
  folding.span = ROUNDED_BLOCK;
  folding.byte_centre = weight.centre;
  folding.nibbles = weight.call.bits == 4;
  if (!weight.table)
    return with_constant<2, 8>(weight.call.bits, [&](auto bits) {
      constexpr int BITS = decltype(bits)::value;
      if constexpr (BITS == 4) return body(NibbleCodec<NibbleMath, false>{}, folding);
      else if constexpr (BITS < 8) return body(SpreadCodec<BITS>{}, folding);
      else if constexpr (ByteMath::TOP == 255) return body(PlainCodec<ByteMath>{}, folding);
      else return body(PlainCodec<SplitByteMath>{}, folding);
    });
  if (!may_round) return UNSUITED;

  // The table goes onto a grid of bytes that holds 0.
  const Levels levels(weight);
  float low = 0, high = 0;
  for (float value : levels.value) {
    if (!(magnitude(value) < 0x1p40f)) return UNSUITED;
    low = value < low ? value : low, high = value > high ? value : high;
  }
  if (high - low < 0x1p-40f) return UNSUITED;
  folding.unit = (high - low) / (ByteMath::TOP - 1);
  folding.byte_centre = -nearest(low / folding.unit);
  const Words table =
      byte_table([&](int code) { return int(nearest(levels.value[code] / folding.unit)) + folding.byte_centre; });
  return body(NibbleCodec<ByteMath, true>{table}, folding);
}

// Whether `one_row` takes these two in one job.
bool alike(const Call& a, const Call& b) {
  const auto *table = a.tensors[TABLE], *other = b.tensors[TABLE];
  return !b.codebooks && a.bits == b.bits && a.group_size == b.group_size && a.int8_inputs == b.int8_inputs &&
         Grouped(a, true).centre == Grouped(b, true).centre && !a.tensors[PERMUTATION] && !b.tensors[PERMUTATION] &&
         (table && other ? !memcmp(table, other, sizeof(float) << a.bits) : table == other);
}

Status row_by_bytes(const Call* calls, int count) {
  const Grouped weight(*calls, true);
  if (weight.span < 16) return UNSUITED;
  return with_byte_codec(weight, calls->int8_inputs, [&](const auto& codec, const Folding& folding) {
    return calls->int8_inputs ? one_row<1>(calls, count, codec, folding) : one_row<4>(calls, count, codec, folding);
  });
}
#endif

#if defined(QSDK_AVX2)
// With bfloat16 inputs held exactly in fixed point.
Status with_fixed_point(const Grouped& weight) {
  if (!weight.table)
    return with_constant<2, 8>(weight.call.bits,
                               [&](auto bits) { return scale_after(weight, FixedCodec<decltype(bits)::value>{}, {}); });

  // 32 columns of levels up to 2048 cannot overflow. NF4, rounded to bfloat16, is whole in units of 1 / 2048.
  const Levels levels = Levels(weight).in_bfloat16();
  Folding folding;
  folding.span = 32;
  folding.unit = 0x1p-20f;
  for (float value : levels.value)
    while (magnitude(value) > 2048 * folding.unit && folding.unit < 0x1p20f) folding.unit *= 2;
  for (float value : levels.value)
    if (nearest(value / folding.unit) * folding.unit != value || magnitude(value) > 2048 * folding.unit)
      return UNSUITED;
  return scale_after(weight, PairCodec<FixedMath>([&](int code) { return int(levels.value[code] / folding.unit); }),
                     folding);
}
#endif

// Beyond this many rows of floats, decoding again for each block costs more than a panel does.
constexpr int FEW_ROWS = 8;

Status product(const Grouped& weight) {
  const Call& call = weight.call;
  if (weight.span < 16) return scale_first(call, weight);
  const bool bfloat16 = call.type == BFLOAT16;
#if defined(QSDK_BYTE_MATH)
  const Grouped bytes(call, true);
  auto by_bytes = [&](const auto& codec, const Folding& folding) { return scale_after(bytes, codec, folding); };
  if (call.int8_inputs)
    if (const Status status = with_byte_codec(bytes, true, by_bytes); status != UNSUITED) return status;
#endif
#if defined(QSDK_AVX2)
  if (bfloat16)
    if (const Status status = with_fixed_point(weight); status != UNSUITED) return status;
#endif
#if defined(QSDK_PAIR_MATH)
  if (bfloat16 && call.bits == 4 && call.rows <= 4 * FEW_ROWS) {  // pairs are far cheaper to decode
    const Levels levels = Levels(weight).in_bfloat16();
    return scale_after(weight, PairCodec<PairMath>([&](int code) { return levels.half(code, 1); }), {});
  }
#endif
  if (call.rows > FEW_ROWS) return scale_first(call, weight);
  return with_float_codec(weight, bfloat16, [&](const auto& codec) { return scale_after(weight, codec, {}); });
}

Status one_call(const Call& call) {
  if (call.codebooks) {
    const Codebook weight{call};
    return call.operation == DEQUANTIZE ? dequantize(call, weight) : scale_first(call, weight);
  }
  const Grouped weight(call);
  if (call.operation == DEQUANTIZE) return dequantize(call, weight);
  if (call.operation == ROWS) return decode_rows(weight);
  return call.operation == PRODUCT ? product(weight) : scale_first(call, weight);
}

}  // namespace

Status QSDK_KERNELS(const Call* calls, int count) {
  if (calls->operation == MOVES) return move_bits(*calls);
  for (int done = 0, taken; done < count; done += taken) {
    const Call& call = calls[done];
    Status status = UNSUITED;
#if defined(QSDK_BYTE_MATH)
    for (taken = 1; done + taken < count && alike(call, calls[done + taken]);) taken++;
    if (call.operation == PRODUCT && call.rows == 1 && !call.codebooks) status = row_by_bytes(&call, taken);
#endif
    if (status == UNSUITED) status = one_call(call), taken = 1;
    if (status) return status;
  }
  return OK;
}

}  // namespace qsdk
