// What Python passes in (abi.py has the same structures), and what each instruction set's kernels provide.
#pragma once
#include <stddef.h>
#include <stdint.h>

namespace qsdk {

static_assert(sizeof(void*) == 8, "the call structure assumes 64-bit pointers");

constexpr int ABI_VERSION = 8;
constexpr int TILE = 64;

enum Type : int64_t { FLOAT32, BFLOAT16, FLOAT16, E8M0, INT8 /* only of a cache */ };
enum Operation : int64_t {
  DEQUANTIZE,
  PRODUCT,
  BACKWARD,
  EXPERTS,
  DECODE,
  ROWS,
  MOVES,
  FIT,
  ROUND,
  WRITE_CACHE,
  ATTEND,
  ADVANCE
};
enum Status : int {
  OK,
  OUT_OF_MEMORY,
  BAD_PERMUTATION,
  NULL_TENSOR,
  BAD_EXPERT,
  BAD_ROW,
  UNSUITED /* try another kernel */
};

struct Call {
  // Fixed for a format.
  int64_t isa, n, k;
  int64_t bits, group_size, super_size, zero_point;  // all 0 for a codebook weight
  int64_t codebooks, vector_length, index_bits, residual_bits, outlier_columns, outlier_length, outlier_bits;
  Type scale_type;      // of the scales, or of a codebook's values, or of a dense weight
  int64_t int8_inputs;  // the caller allows x to be rounded to 8 bits
  int64_t present;      // bit i: tensors[i] belongs to the format

  Operation operation;
  Type type;  // of x, bias and out
  int64_t rows;
  const void* bias;
  const void* tensors[8];

  // Fixed for a format too. A lattice has points, of vector_length codes each, and index_bits.
  int64_t float_codes, float_scales, signs;
  const uint32_t* points;

  int64_t invariant;  // a row's result must not depend on the other rows, or on how many there are
  int64_t threads;
  const void* x;
  void* out;
};

static_assert(sizeof(Call) == 8 * 37);

constexpr int LATTICE_BLOCK = 256;
static inline int64_t lattice_words(const Call& call) {
  return call.index_bits * (call.vector_length == 4 ? 2 : 1) + 8 * call.signs;
}

// Of one output's codes.
static inline int64_t code_words(const Call& call) {
  return call.points ? call.k / LATTICE_BLOCK * lattice_words(call) : (call.k + 31) / 32 * call.bits;
}

// Follows a Call whose operation is EXPERTS.
struct Stack {
  int64_t experts;
  int64_t strides[8];     // of each tensor, in bytes from one expert to the next
  int64_t sharing;        // how many rows of the result share each row of x
  const int64_t* chosen;  // for each row of the result
};

// For ROUND. Each matrix has a row of n for each column or group, and n is a multiple of 16.
struct Rounding {
  const float *carried, *carry;  // what earlier columns' errors add to these, and [k][k] what these add to each other
  const float* prices;
  const float *wide_scales, *wide_offsets;  // for each group, its super-group's
  const float* trials;                      // pairs of levels, for a group's lowest and highest values or its peak
  int64_t trial_count, even_signs;
  double least, most, largest;  // of a narrow factor, and of a real one
  float *scales, *offsets;
  int32_t* codes;
};

// The decoder. An absent part is all zeros, and a dense tensor is of the pass's type unless another is named.
struct Norm {
  const void* weight;
  double epsilon, offset;
};

struct Projection {
  Call call;
  Stack stack;
  int64_t dense;  // the weight is [n][k] in tensors[0], and the result is of its type
  double scale;
  Norm norm;
};

struct Gate {
  double slope, cubic, limit, offset;
  int64_t interleaved;
};

constexpr int MOST_INPUTS = 4;
struct Network {
  Projection inputs[MOST_INPUTS], output;
  Gate gate;
};

struct Rope {
  const float *frequencies, *long_frequencies;
  int64_t count;
  double scale;
};

// What one attention step keeps. cache.h has the layout.
constexpr int BLOCK = 16;  // tokens
struct Cache {
  char* memory;
  Type type;
  int64_t table;  // which of the batch's
  int64_t heads, key_heads, size, window;
  double scale, softcap;
  const void* sinks;
};

// What one delta-rule step keeps. recurrence.h has the layout.
constexpr int MOST_PENDING = 15;  // tokens
struct State {
  float* memory;
  int64_t heads, key_heads, key_size, size, taps;
  const void *convolution, *log_rates, *time_biases;
};

struct Latent {
  Norm norm;
  Projection keys, values, queries;
  int64_t interleaved;
};

struct Routing {
  Projection router, shared_gate;
  Network shared;
  int64_t top, normalized, sigmoid, groups, top_groups;
  const float* bias;
  const void* gains;
  Norm router_norm, shared_norm, post_norm;
};

enum Kind : int64_t { NORM, SCALE, ATTENTION, DELTA_RULE, FEED_FORWARD };

struct Step {
  Kind kind;
  Norm norm, post_norm;  // SCALE has its factor as the first one's weight
  Network main;

  // ATTENTION
  Cache cache;
  int64_t rope;  // which of the decoder's
  Norm query_norm, key_norm, value_norm;
  int64_t gated, shares, query_period;  // the second says that another step writes the cache
  double query_gain;
  Latent latent;

  // DELTA_RULE, which also has the value_norm
  State state;

  // FEED_FORWARD
  Routing routing;
  int64_t layer_input;  // or -1
};

struct Embedding {
  Projection table;
  double scale;
};

struct Decoder {
  Embedding embedding, layer_embedding;
  Projection head, layer_projection;
  Norm layer_norm;
  double softcap;
  const Step* steps;
  const Rope* ropes;
  int64_t step_count, remembering_steps, rope_count, layer_input_size;
};

struct Carry {
  int32_t source, target, replayed, pending;
};

// The tokens of several sequences, end to end.
struct Batch {
  const int32_t *tokens, *positions, *sequences, *long_rope;  // for each token
  const int32_t *starts, *wanted, *tables;                    // the last is [table][sequence][width]
  const int32_t *carries, *snapshots;                         // a Carry for each sequence; a slot for each token
  int64_t sequence_count, wanted_count, width;
};

// Its Call has a row for each token, and the operation DECODE, WRITE_CACHE, ATTEND or ADVANCE.
struct Pass {
  Call call;
  Batch batch;
  const Decoder* decoder;  // for the first
  const Cache* cache;      // for the next two
  const State* state;      // for the last
  const void* others[2];   // the inputs beside x: the values to write, or the strengths and the time steps
};

enum Part { CODES, SCALES, ZEROS, OFFSETS, SUPER_SCALES, SUPER_OFFSETS, TABLE, PERMUTATION, PARTS };
enum CodebookPart { INDICES, CENTROIDS, RESIDUALS, OUTLIER_INDICES, OUTLIER_CENTROIDS, COLUMN_SCALES, COLUMN_OFFSETS };

// Products that share their input.
Status run_products(const Call* calls, int count);
// Likewise with stacks, which all have the first one's choice. `multiply` is given the products with single experts.
using Kernels = Status(const Call* calls, int count);
Status run_experts(const Call* calls, const Stack* stacks, int count, Kernels* multiply);

// Runs body(context, 0) on this thread, and at the same time on some helpers with other ranks, which may pass
// `threads`.
using Body = void(void* context, int64_t rank);
void run_on_threads(int64_t threads, Body* body, void* context);
// Within a pass: which weights are due after the next product.
struct Due {
  const Projection* projections;
  int count;
};
void expect(Due due);

// Every processor with AVX-512 VNNI has these byte shuffles, but for Cascade Lake and Cooper Lake.
bool has_vbmi();

// An instruction set is made of parts, each compiled from the file of its name, with QSDK_PART naming its entry point.
// Only `bytes` is given more than one call: products of one x, with weights that are alike.
using Passes = Status(const Pass&);

}  // namespace qsdk
