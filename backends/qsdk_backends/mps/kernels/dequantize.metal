// A threadgroup decodes one block of one tile. The layout runs along N and the result along K, so it is turned
// in threadgroup memory, and both the loads and the stores are coalesced.

static_assert(THREADS * 4u * CHUNK == TILE * BLOCK, "a thread decodes one chunk of four outputs");

kernel void dequantize(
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
    uint3 position [[threadgroup_position_in_grid]],
    uint index [[thread_index_in_threadgroup]]) {
  threadgroup float levels[LEVELS];
  threadgroup float decoded[BLOCK * PITCH];
  share_table(levels, table, index);

  const uint n = uint(sizes.n), k = uint(sizes.k);
  const uint block = position.y, first_output = position.z * TILE;
  const uint output = first_output + index % (TILE / 4u) * 4u;
  const Weight weight = {codes, scales, zeros, offsets, super_scales, super_offsets, levels, k, output};
  decode_block(weight, block, index, decoded);
  threadgroup_barrier(mem_flags::mem_threadgroup);

  const uint stored = block * BLOCK + index % BLOCK;
  if (stored >= k) return;
  const ulong column = true_column(permutation, stored, k);
  for (uint i = index / BLOCK; i < TILE && first_output + i < n; i += THREADS / BLOCK) {
    out[ulong(first_output + i) * k + column] = Real(decoded[index % BLOCK * PITCH + i]);
  }
}
