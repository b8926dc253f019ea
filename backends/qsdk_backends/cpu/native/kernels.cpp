// Picks the kernel for a call. Compiled once for each instruction set, with QSDK_KERNELS naming its entry point.
#include "codebook.h"
#include "scale_after.h"
#include "scale_first.h"

namespace qsdk {
namespace {

[[maybe_unused]] inline float magnitude(float value) { return value < 0 ? -value : value; }
[[maybe_unused]] inline float nearest(float value) { return value + 0x1.8p23f - 0x1.8p23f; }

#if defined(QSDK_BYTE_MATH)
// With inputs rounded to int8, which the caller has asked for.
Status with_bytes(const Grouped& weight) {
  Folding folding;
  folding.span = ROUNDED_BLOCK;
  folding.byte_centre = weight.centre;
  if constexpr (ByteMath::TOP == 255)
    if (weight.call.bits == 8) return scale_after(weight, PlainCodec<ByteMath>{}, folding);
  if (weight.call.bits != 4) return UNSUITED;
  folding.nibbles = true;
  if (!weight.table) return scale_after(weight, NibbleCodec<NibbleMath, false>{}, folding);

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
  return scale_after(weight, NibbleCodec<ByteMath, true>{table}, folding);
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
  if (call.int8_inputs)
    if (const Status status = with_bytes(weight); status != UNSUITED) return status;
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
  return call.operation == PRODUCT ? product(weight) : scale_first(call, weight);
}

}  // namespace

Status QSDK_KERNELS(const Call* calls, int count) {
  for (int i = 0; i < count; i++)
    if (const Status status = one_call(calls[i])) return status;
  return OK;
}

}  // namespace qsdk
