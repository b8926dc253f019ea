// The part that takes any call, in float32.
#include "codebook.h"
#include "fit.h"
#include "float8_row.h"
#include "moves.h"
#include "rounding.h"
#include "scale_after.h"
#include "scale_first.h"

namespace qsdk {

Status QSDK_PART(const Call* calls, int) {
  const Call& call = *calls;
  if (call.operation == MOVES) return move_bits(call);
  if (call.operation == FIT) return fit(call);
  if (call.operation == ROUND) return round_columns(call);
  if (call.codebooks) {
    const Codebook weight{call};
    return call.operation == DEQUANTIZE ? dequantize(call, weight) : scale_first<FloatMath>(call, weight);
  }
  const Grouped weight(call);
  if (call.operation == DEQUANTIZE) return dequantize(call, weight);
  if (call.operation == ROWS) return decode_rows(weight);
  if (!(call.invariant ? scales_spans(call) : has_few_rows(call))) return scale_first<FloatMath>(call, weight);
  if (call.float_codes && call.rows == 1 && !call.invariant) return float8_row(weight);
  return with_float_codec(weight, call.type == BFLOAT16, [&](const auto& codec) {
#if defined(QSDK_AVX2)
    if constexpr (SAME<Plain<decltype(codec)>, TableCodec>)
      if (!call.invariant) return scale_after(weight, Chained<TableCodec>{codec}, {});
#endif
    return scale_after(weight, codec, {});
  });
}

}  // namespace qsdk
