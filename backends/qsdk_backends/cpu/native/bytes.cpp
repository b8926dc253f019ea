// The part that multiplies bytes: for one row, and for inputs that may be rounded to int8.
#include "one_row.h"
#include "rounded_rows.h"

namespace qsdk {

Status QSDK_PART(const Call* calls, int count) {
  const Call& call = *calls;
  if (!scales_spans(call) || call.float_codes || (call.rows > 1 && !call.int8_inputs)) return UNSUITED;
  if (call.invariant && !call.int8_inputs) return UNSUITED;
  if (is_odd_lattice(call)) return UNSUITED;
  const Grouped weight(call, true);
  if (call.int8_inputs)
    return with_byte_codec<true>(weight, [&](const auto& codec, const Folding& folding) {
      if constexpr (LOOKS_UP<Plain<decltype(codec)>>)
        if (call.points && call.rows == 1) return one_row<1>(calls, count, codec, folding);
      return rounded_rows(calls, count, codec, folding);
    });
  return with_byte_codec<false>(weight, [&](const auto& codec, const Folding& folding) {
#if defined(QSDK_FIXED_MATH) && !defined(QSDK_AVX_VNNI) && !defined(QSDK_AVX512_VNNI)
    // Without VNNI, a table's products of bytes would each need widening.
    if constexpr (LOOKS_UP<Plain<decltype(codec)>>)
      return one_row<2>(calls, count, WidenedCodec{{codec.table}}, folding);
    else
#endif
      return one_row<4>(calls, count, codec, folding);
  });
}

}  // namespace qsdk
