// The product for few rows, where reading the weight is the cost. Decoded values never leave the registers.
//
// A threadgroup takes ROWS rows and a strip of 32 outputs. Eight lanes span the strip, 128 bytes a load, and the
// 32 such teams deal out the blocks of K, so that even a narrow layer keeps many threads busy. Their sums are then
// added in a fixed order: within each SIMD group, and then across them.

#define STRIP 32u
#define TEAM (STRIP / 4u)
#define SIMD_GROUPS (THREADS / 32u)
// The GPU flushes subnormals, and an unscaled sum of faint inputs can be one though the result is not. Only with
// integer levels and 16-bit inputs is that loss within the contract.
#define SCALES_FIRST (HAS_TABLE || FLOAT_CODES || sizeof(Real) == 4)

static_assert(ROWS * STRIP <= THREADS, "a thread writes one result");

kernel void gemv(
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
  threadgroup float partial[SIMD_GROUPS * ROWS * STRIP];
  const uint index = simd_index * 32u + lane;
  share_table(levels, table, index);

  const uint n = uint(sizes.n), k = uint(sizes.k), m = uint(sizes.m);
  const uint first_row = position.y * ROWS, first_output = position.z * STRIP;
  const uint output = first_output + lane % TEAM * 4u;
  const Weight weight = {codes, scales, zeros, offsets, super_scales, super_offsets, levels, k, output};

  float4 sums[ROWS];
  ulong starts[ROWS];
#pragma unroll
  for (uint r = 0; r < ROWS; r++) {
    sums[r] = float4(0.0f);
    starts[r] = ulong(min(first_row + r, m - 1u)) * k;  // a spare row repeats the last, and is not written
  }

  for (uint block = index / TEAM; block <= (k - 1u) / BLOCK; block += THREADS / TEAM) {
#pragma unroll
    for (uint run = 0; run < BLOCK; run += RUN) {
      // The offset is applied once for the run, and so is the scale where that is safe.
      const Group group = read_group(weight, block * BLOCK + run);
      float4 dots[ROWS];
      float totals[ROWS];
#pragma unroll
      for (uint r = 0; r < ROWS; r++) {
        dots[r] = float4(0.0f);
        totals[r] = 0.0f;
      }
#pragma unroll
      for (uint j = 0; j < RUN; j++) {
        const uint i = run + j;
        const ulong stored = ulong(block) * BLOCK + i;
        if (RAGGED && stored >= k) continue;
        const ulong column = true_column(permutation, stored, k);
        float4 values = unscaled(weight, read_chunk(weight, block, i / CHUNK), i % CHUNK, group.zero);
        if (SCALES_FIRST) values = values * group.scale;
#pragma unroll
        for (uint r = 0; r < ROWS; r++) {
          const float input = float(x[starts[r] + column]);
          dots[r] = fma(values, float4(input), dots[r]);
          totals[r] += input;
        }
      }
#pragma unroll
      for (uint r = 0; r < ROWS; r++) {
        sums[r] = SCALES_FIRST ? sums[r] + dots[r] : fma(dots[r], group.scale, sums[r]);
        if (HAS_OFFSETS) sums[r] = fma(float4(totals[r]), group.offset, sums[r]);
      }
    }
  }

#pragma unroll
  for (uint r = 0; r < ROWS; r++) {
    float4 sum = sums[r];
    sum += simd_shuffle_xor(sum, ushort(TEAM));
    sum += simd_shuffle_xor(sum, ushort(2u * TEAM));
    if (lane < TEAM) write_four(partial + (simd_index * ROWS + r) * STRIP + lane * 4u, sum);
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);

  const uint row = first_row + index / STRIP, place = first_output + index % STRIP;
  if (index >= ROWS * STRIP || row >= m || place >= n) return;
  float total = 0.0f;
  for (uint s = 0; s < SIMD_GROUPS; s++) total += partial[s * ROWS * STRIP + index];
  if (sizes.has_bias != 0) total += float(biases[place]);
  out[ulong(row) * n + place] = Real(total);
}
