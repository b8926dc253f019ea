// Norms and rotates one head of one row, in one SIMD group. The heads after the queries' are the keys'.

struct Sizes {
  long heads, key_heads, size, pairs, query_stride, key_stride, given;
};

struct Reals {
  Norm query, key;
};

kernel void rotate_heads(
    device const Real* queries [[buffer(0)]],
    device const Real* keys [[buffer(1)]],
    device const Real* query_weights [[buffer(2)]],
    device const Real* key_weights [[buffer(3)]],
    device const float* angles [[buffer(4)]],
    device Real* turned_queries [[buffer(5)]],
    device Real* turned_keys [[buffer(6)]],
    constant Sizes& sizes [[buffer(7)]],
    constant Reals& reals [[buffer(8)]],
    uint3 position [[threadgroup_position_in_grid]],
    uint lane [[thread_index_in_simdgroup]]) {
  const bool is_key = long(position.z) >= sizes.heads, has_norm = has(sizes.given, is_key ? 3u : 2u);
  const long row = long(position.y), size = sizes.size, pairs = sizes.pairs;
  const long head = long(position.z) - (is_key ? sizes.heads : 0);
  const long source = row * (is_key ? sizes.key_stride : sizes.query_stride) + head * size;
  const long target = (row * (is_key ? sizes.key_heads : sizes.heads) + head) * size;
  device const Real* from = (is_key ? keys : queries) + source;
  device const Real* weights = is_key ? key_weights : query_weights;
  device const float* cosines = angles + row * 2 * pairs;
  device Real* to = (is_key ? turned_keys : turned_queries) + target;
  const Norm norm = {is_key ? reals.key.epsilon : reals.query.epsilon, is_key ? reals.key.offset : reals.query.offset};

  float own = 0.0f;
  for (long i = long(lane); i < size; i += 32) own += float(from[i]) * float(from[i]);
  const float squares = simd_sum(own);

  for (long i = long(lane); i < size; i += 32) {
    float value = has_norm ? normed(float(from[i]), squares, size, norm, weights, i) : float(from[i]);
    if (i < 2 * pairs) {
      const long pair = i % pairs, j = i < pairs ? i + pairs : pair;
      const float other = has_norm ? normed(float(from[j]), squares, size, norm, weights, j) : float(from[j]);
      value = value * cosines[pair] + (i < pairs ? -other : other) * cosines[pairs + pair];
    }
    to[i] = Real(value);
  }
}
