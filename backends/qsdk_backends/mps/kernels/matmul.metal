// The product for many rows, on SIMD-group matrices. x arrives in the weight's stored order.
//
// A threadgroup takes ROWS rows and one tile, and decodes a block at a time into threadgroup memory. Each of its
// four SIMD groups has half of the outputs and 8 of every 16 rows. The matrices are float whatever x is: no weight
// is rounded, and none can overflow a half.

#define INPUT_PITCH (BLOCK + 4u)
#define DOWN (ROWS / 16u)    // a SIMD group's 8 x 8 matrices along the rows
#define ACROSS (TILE / 16u)  // and along the outputs

static_assert(THREADS == 128u && ROWS % 16u == 0u, "two by two SIMD groups");

kernel void matmul(
    device const packed_uint4* codes [[buffer(0)]],
    device const Scale* scales [[buffer(1)]],
    device const uint8_t* zeros [[buffer(2)]],
    device const Scale* offsets [[buffer(3)]],
    device const SuperScale* super_scales [[buffer(4)]],
    device const SuperScale* super_offsets [[buffer(5)]],
    device const float* table [[buffer(6)]],
    device const uint* permutation [[buffer(7)]],
    constant Sizes& sizes [[buffer(8)]],
    device Real* out [[buffer(9)]],
    device const Real* x [[buffer(10)]],
    device const Real* biases [[buffer(11)]],
    uint3 position [[threadgroup_position_in_grid]],
    uint simd_index [[simdgroup_index_in_threadgroup]],
    uint lane [[thread_index_in_simdgroup]]) {
  threadgroup float levels[LEVELS];
  threadgroup float decoded[BLOCK * PITCH];
  threadgroup float inputs[ROWS * INPUT_PITCH];
  const uint index = simd_index * 32u + lane;
  share_table(levels, table, index);

  const uint n = uint(sizes.n), k = uint(sizes.k);
  const uint first_output = position.y * TILE;
  const ulong first_row = ulong(position.z) * ROWS;
  const uint rows = uint(min(ulong(sizes.m) - first_row, ulong(ROWS)));
  const uint output = first_output + index % (TILE / 4u) * 4u;
  const Weight weight = {codes, scales, zeros, offsets, super_scales, super_offsets, levels, k, output};
  const uint top = simd_index / 2u * 8u, left = simd_index % 2u * (TILE / 2u);

  simdgroup_float8x8 sums[DOWN * ACROSS];
#pragma unroll
  for (uint i = 0; i < DOWN * ACROSS; i++) sums[i] = make_filled_simdgroup_matrix<float, 8>(0.0f);

  for (uint block = 0; block <= (k - 1u) / BLOCK; block++) {
    decode_block(weight, block, index, decoded);
#pragma unroll
    for (uint d = 0; d < DOWN; d++) {
      // Eight threads copy a row. A spare row repeats the last, and is not written; a spare column is zero.
      const uint row = d * 16u + index / 8u, start = index % 8u * 4u, column = block * BLOCK + start;
      const ulong at = (first_row + min(row, rows - 1u)) * k + column;
#pragma unroll
      for (uint i = 0; i < 4u; i++) {
        inputs[row * INPUT_PITCH + start + i] = RAGGED && column + i >= k ? 0.0f : float(x[at + i]);
      }
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);

#pragma unroll
    for (uint depth = 0; depth < BLOCK; depth += 8u) {
      simdgroup_float8x8 weights[ACROSS];
#pragma unroll
      for (uint a = 0; a < ACROSS; a++) simdgroup_load(weights[a], decoded + depth * PITCH + left + a * 8u, PITCH);
#pragma unroll
      for (uint d = 0; d < DOWN; d++) {
        simdgroup_float8x8 input;
        simdgroup_load(input, inputs + (d * 16u + top) * INPUT_PITCH + depth, INPUT_PITCH);
#pragma unroll
        for (uint a = 0; a < ACROSS; a++) {
          simdgroup_multiply_accumulate(sums[d * ACROSS + a], input, weights[a], sums[d * ACROSS + a]);
        }
      }
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
  }

  // Which lane holds which element is unspecified, so the sums leave through threadgroup memory, 16 rows at a time.
  const uint place = first_output + index % TILE;
  const float added = sizes.has_bias != 0 && place < n ? float(biases[place]) : 0.0f;
#pragma unroll
  for (uint d = 0; d < DOWN; d++) {
#pragma unroll
    for (uint a = 0; a < ACROSS; a++) {
      simdgroup_store(sums[d * ACROSS + a], decoded + top * PITCH + left + a * 8u, PITCH);
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
    for (uint r = index / TILE; r < 16u && d * 16u + r < rows && place < n; r += THREADS / TILE) {
      out[(first_row + d * 16u + r) * n + place] = Real(decoded[r * PITCH + index % TILE] + added);
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
  }
}
