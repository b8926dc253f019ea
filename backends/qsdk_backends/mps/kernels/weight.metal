// Decoding, shared by every kernel. source.py puts the format's types and constants before this file.
//
// A thread decodes four neighbouring outputs at a time. The layout keeps their words side by side, so that is one
// 16-byte load, and the threads beside it load the bytes beside it.

#define TILE 64u
#define CHUNK 4u             // columns whose codes fit one word at every width
#define PITCH (TILE + 4u)    // of a decoded block in threadgroup memory; the padding spreads it over the banks
#define LEVELS (HAS_TABLE ? 1u << BITS : 1u)

// torch binds a tuple of integers as an array of int64.
struct Sizes {
  long n, k, m, has_bias;
};

// One thread's view of the weight. Buffers that the format lacks are bound to something, and never read.
struct Weight {
  device const packed_uint4* codes;  // packed, since a tensor is aligned to no more than its element
  device const Scale* scales;
  device const uint8_t* zeros;
  device const Scale* offsets;
  device const SuperScale* super_scales;
  device const SuperScale* super_offsets;
  threadgroup const float* levels;
  uint k;
  uint output;  // the first of the four
};

struct Group {
  float4 scale, zero, offset;
};

// Threads look up different entries at once, which threadgroup memory is good at.
inline void share_table(threadgroup float* levels, device const float* table, uint index) {
  if (HAS_TABLE) {
    for (uint i = index; i < LEVELS; i += THREADS) levels[i] = table[i];
    threadgroup_barrier(mem_flags::mem_threadgroup);
  }
}

// The column of W that a stored column holds. Not even a corrupt permutation leads outside a row.
inline ulong true_column(device const uint* permutation, ulong stored, uint k) {
  return PERMUTED ? ulong(min(permutation[stored], k - 1u)) : stored;
}

template <typename T>
inline float4 read_four(device const T* values) {
  return float4(float(values[0]), float(values[1]), float(values[2]), float(values[3]));
}

inline void write_four(threadgroup float* to, float4 values) {
  to[0] = values.x;
  to[1] = values.y;
  to[2] = values.z;
  to[3] = values.w;
}

// Where the thread's outputs are in a tensor that has one value for each `span` columns.
inline ulong group_index(thread const Weight& weight, uint column, uint span) {
  const uint last = weight.k - 1u;
  const uint group = (RAGGED ? min(column, last) : column) / span;
  return (ulong(weight.output / TILE) * (last / span + 1u) + group) * TILE + weight.output % TILE;
}

// The E4M3 floats in the low bytes. Subnormals, which the GPU would flush, are built a binade higher and moved down.
inline float4 from_e4m3(uint4 bytes) {
  const uint4 size = bytes & 127u, below = (size - 8u) >> 31u;
  const float4 raised = as_type<float4>((size + below * 8u + 120u * 8u) << 20u);
  return as_type<float4>(as_type<uint4>(fma(float4(below), float4(-0.015625f), raised)) | (bytes & 128u) << 24u);
}

inline Group read_group(thread const Weight& weight, uint column) {
#ifdef POINT_LENGTH
  const ulong at = group_index(weight, column, 8u * GROUP_SIZE);
  const uint4 fields = uint4(weight.scales[at], weight.scales[at + 1u], weight.scales[at + 2u], weight.scales[at + 3u]);
  const float4 scale = float4((fields >> (column / GROUP_SIZE % 8u * 4u) & 15u) * 2u + 1u);
#else
  const ulong at = group_index(weight, column, GROUP_SIZE);
  const float4 scale = read_four(weight.scales + at);
#endif
  Group group = {FLOAT_SCALES ? from_e4m3(uint4(scale)) : scale, float4(float(ZERO_POINT)), float4(0.0f)};
#ifdef SCALES_E8M0
  group.scale = as_type<float4>(max(uint4(group.scale) << 23u, uint4(1u << 22u)));
#endif
  if (HAS_ZEROS) group.zero = read_four(weight.zeros + at);
  if (HAS_OFFSETS) group.offset = read_four(weight.offsets + at);
  if (HAS_SUPER) {
    const ulong wide = group_index(weight, column, SUPER_SIZE);
    group.scale *= read_four(weight.super_scales + wide);
    if (HAS_OFFSETS) group.offset *= read_four(weight.super_offsets + wide);
  }
  return group;
}

// The codes of one chunk of a block, in the low bits.
#ifdef POINT_LENGTH
inline uint4 read_chunk(thread const Weight& weight, uint block, uint chunk) {
  const uint index_words = 8u / POINT_LENGTH * INDEX_BITS, length = index_words + 8u * SIGNED;  // for 256 columns
  const ulong first = (ulong(weight.output / TILE) * (weight.k / 256u) + block / 8u) * length;
  device const packed_uint4* words = weight.codes + first * (TILE / 4u) + weight.output % TILE / 4u;
  const uint column = block % 8u * BLOCK + chunk * CHUNK, bit = column / POINT_LENGTH * INDEX_BITS;
  uint4 index = uint4(words[bit / 32u * (TILE / 4u)]) >> (bit % 32u);
  if (bit % 32u + INDEX_BITS > 32u) index |= uint4(words[(bit / 32u + 1u) * (TILE / 4u)]) << (32u - bit % 32u);
  index = index & ((1u << INDEX_BITS) - 1u);
  uint4 codes = uint4(POINTS[index.x], POINTS[index.y], POINTS[index.z], POINTS[index.w]) >> (column % POINT_LENGTH * 4u);
  if (SIGNED) {
    const uint4 signs = uint4(words[(index_words + block % 8u) * (TILE / 4u)]);
    codes |= (signs >> (chunk / 2u + chunk % 2u * 16u) & 0x1111u) << 3u;
  }
  return codes;
}
#else
inline uint4 read_chunk(thread const Weight& weight, uint block, uint chunk) {
  const uint blocks = (weight.k - 1u) / BLOCK + 1u;
  const ulong first = (ulong(weight.output / TILE) * blocks + block) * (BITS * TILE / 4u) + weight.output % TILE / 4u;
  const uint word = chunk * CHUNK * BITS / 32u;
  const uint shift = chunk * CHUNK * BITS % 32u;
  device const packed_uint4* words = weight.codes + first + word * (TILE / 4u);
  uint4 codes = uint4(words[0]) >> shift;
  if (32u % (CHUNK * BITS) != 0u && shift + CHUNK * BITS > 32u) codes |= uint4(words[TILE / 4u]) << (32u - shift);
  return codes;
}
#endif

// table[code] - zero, for column i of a chunk.
inline float4 unscaled(thread const Weight& weight, uint4 codes, uint i, float4 zero) {
  const uint mask = (1u << BITS) - 1u;
  if (FLOAT_CODES) return from_e4m3(codes >> (i * BITS));
  if (HAS_TABLE) {
    const uint4 code = (codes >> (i * BITS)) & mask;
    threadgroup const float* levels = weight.levels;
    const float4 values = float4(levels[code.x], levels[code.y], levels[code.z], levels[code.w]);
    return HAS_ZEROS ? values - zero : values;
  }
  // A code needs neither a shift nor a conversion: left where it is, under an exponent that makes its lowest bit
  // worth 1, it reads as the float `base + code`. All of this is exact.
  const uint shift = (i + 1u) * BITS > 23u ? 16u : 0u;
  const uint place = i * BITS - shift;
  const uint base = (127u + 23u - place) << 23u;
  return as_type<float4>(((codes >> shift) & (mask << place)) | base) - (zero + as_type<float>(base));
}

// Decodes a block of a tile into [BLOCK][PITCH], with 128 threads. Thread `index` has outputs 4 * (index % 16) on.
inline void decode_block(thread const Weight& weight, uint block, uint index, threadgroup float* decoded) {
  const uint chunk = index / (TILE / 4u);
  const uint first = block * BLOCK + chunk * CHUNK;
  const uint4 codes = read_chunk(weight, block, chunk);
  Group group = read_group(weight, first);
#pragma unroll
  for (uint i = 0; i < CHUNK; i++) {
    if (i != 0u && i % RUN == 0u) group = read_group(weight, first + i);  // RUN columns are sure to share a group
    const float4 values = fma(unscaled(weight, codes, i, group.zero), group.scale, group.offset);
    write_four(decoded + (chunk * CHUNK + i) * PITCH + weight.output % TILE, values);
  }
}
