// The part that multiplies bytes: for one row, and for inputs that may be rounded to int8.
#include "one_row.h"
#include "scale_after.h"

namespace qsdk {

Status QSDK_PART(const Call* calls, int count) {
  const Call& call = *calls;
  if (!scales_spans(call) || (call.rows > 1 && !call.int8_inputs)) return UNSUITED;
  const Grouped weight(call, true);
  return with_byte_codec(weight, call.int8_inputs, [&](const auto& codec, const Folding& folding) {
    if (call.rows > 1) return scale_after(weight, codec, folding);
    return call.int8_inputs ? one_row<1>(calls, count, codec, folding) : one_row<4>(calls, count, codec, folding);
  });
}

}  // namespace qsdk
