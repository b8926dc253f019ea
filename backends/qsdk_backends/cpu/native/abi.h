// What Python passes in (backend.py fills it), and what each instruction set's kernels provide.
#pragma once
#include <stddef.h>
#include <stdint.h>

namespace qsdk {

static_assert(sizeof(void*) == 8, "the call structure assumes 64-bit pointers");

constexpr int ABI_VERSION = 2;
constexpr int TILE = 64;

enum Type : int64_t { FLOAT32, BFLOAT16, FLOAT16, E8M0 };
enum Operation : int64_t { DEQUANTIZE, PRODUCT, BACKWARD, EXPERTS };
enum Status : int { OK, OUT_OF_MEMORY, BAD_PERMUTATION, NULL_TENSOR, BAD_EXPERT, UNSUITED /* try another kernel */ };

struct Call {
  // Fixed for a format.
  int64_t isa, n, k;
  int64_t bits, group_size, super_size, zero_point;  // all 0 for a codebook weight
  int64_t codebooks, vector_length, index_bits, residual_bits, outlier_columns, outlier_length, outlier_bits;
  Type scale_type;      // of the scales, or of a codebook's values
  int64_t int8_inputs;  // the caller allows x to be rounded to 8 bits
  int64_t present;      // bit i: tensors[i] belongs to the format

  Operation operation;
  Type type;  // of x, bias and out
  int64_t rows;
  const void* bias;
  const void* tensors[8];

  int64_t threads;
  const void* x;
  void* out;
};

// Follows a Call whose operation is EXPERTS.
struct Stack {
  int64_t experts;
  int64_t strides[8];     // of each tensor, in bytes from one expert to the next
  int64_t sharing;        // how many rows of the result share each row of x
  const int64_t* chosen;  // for each row of the result
};

enum Part { CODES, SCALES, ZEROS, OFFSETS, SUPER_SCALES, SUPER_OFFSETS, TABLE, PERMUTATION, PARTS };
enum CodebookPart { INDICES, CENTROIDS, RESIDUALS, OUTLIER_INDICES, OUTLIER_CENTROIDS, COLUMN_SCALES, COLUMN_OFFSETS };

// Runs body(context) on up to `threads` of torch's threads at once.
void run_on_threads(int64_t threads, void (*body)(void*), void* context);

using Kernels = Status(const Call&);
Kernels portable_kernels, avx2_kernels, avx512_kernels, avx512_bf16_kernels;
Kernels neon_kernels, neon_dotprod_kernels, neon_i8mm_kernels, neon_bf16_kernels;

}  // namespace qsdk
