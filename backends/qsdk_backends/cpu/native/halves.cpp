// The part that multiplies bfloat16 inputs exactly, two to a lane.
#include "codebook.h"
#include "scale_after.h"
#include "scale_first.h"

namespace qsdk {
namespace {

#if !defined(QSDK_PAIR_MATH)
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

}  // namespace

Status QSDK_PART(const Call* calls, int) {
  const Call& call = *calls;
  if (call.type != BFLOAT16) return UNSUITED;
#if !defined(QSDK_PAIR_MATH)
  return scales_spans(call) && !call.float_codes ? with_fixed_point(Grouped(call)) : UNSUITED;
#else
  if (call.codebooks) return scale_first<PairMath>(call, Codebook{call});
  const Grouped weight(call);
  if (scales_spans(call) && call.bits == 4 && call.rows <= 4 * FEW_ROWS) {  // pairs are far cheaper to decode
    const Levels levels = Levels(weight).in_bfloat16();
    return scale_after(weight, PairCodec<PairMath>([&](int code) { return levels.half(code, 1); }), {});
  }
  return has_few_rows(call) ? UNSUITED : scale_first<PairMath>(call, weight);
#endif
}

}  // namespace qsdk
