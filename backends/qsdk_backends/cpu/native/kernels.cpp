// Compiled once for each instruction set, with QSDK_KERNELS naming its entry point.
#include "codebook.h"
#include "few_rows.h"
#include "many_rows.h"

qsdk::Status qsdk::QSDK_KERNELS(const Call& call) {
  if (call.codebooks) {
    const Codebook weight{call};
    return call.operation == DEQUANTIZE ? dequantize(call, weight) : many_rows(call, weight);
  }
  const Grouped weight(call);
  if (call.operation == DEQUANTIZE) return dequantize(call, weight);
  if (call.operation == PRODUCT && call.rows <= FEW_ROWS && weight.span) return few_rows(weight);
  return many_rows(call, weight);
}
