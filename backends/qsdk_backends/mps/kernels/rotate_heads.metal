// Norms and rotates one head of one row, in one SIMD group. The heads after the queries' are the keys', which go to
// the cache with their values.

struct Sizes {
  long tokens, heads, size, length, batch_stride, head_stride, turned, angle_rows, query_stride, key_stride, given;
};

struct Reals {
  Norm query, key;
};

kernel void rotate_heads(
    device const Real* queries [[buffer(0)]],
    device const Real* keys [[buffer(1)]],
    device const Real* values [[buffer(2)]],
    device const Real* query_weights [[buffer(3)]],
    device const Real* key_weights [[buffer(4)]],
    device const Real* cosines [[buffer(5)]],
    device const Real* sines [[buffer(6)]],
    device const long* places [[buffer(7)]],
    device Real* out [[buffer(8)]],
    device Real* cached_keys [[buffer(9)]],
    device Real* cached_values [[buffer(10)]],
    constant Sizes& sizes [[buffer(11)]],
    constant Reals& reals [[buffer(12)]],
    uint3 position [[threadgroup_position_in_grid]],
    uint lane [[thread_index_in_simdgroup]]) {
  const bool is_key = long(position.z) >= sizes.heads, has_norm = has(sizes.given, is_key ? 4u : 3u);
  const long row = long(position.y), token = row % sizes.tokens, size = sizes.size, middle = sizes.turned / 2;
  const long head = long(position.z) - (is_key ? sizes.heads : 0);
  const long source = row * (is_key ? sizes.key_stride : sizes.query_stride) + head * size;
  const long place = has(sizes.given, 7u) ? places[token] : sizes.length - sizes.tokens + token;
  const long cached = row / sizes.tokens * sizes.batch_stride + head * sizes.head_stride + place * size;
  const long angles = row % sizes.angle_rows * sizes.turned;
  device const Real* from = (is_key ? keys : queries) + source;
  device const Real* weights = is_key ? key_weights : query_weights;
  device Real* to = is_key ? cached_keys + cached : out + (row * sizes.heads + head) * size;
  const Norm norm = {is_key ? reals.key.epsilon : reals.query.epsilon, is_key ? reals.key.offset : reals.query.offset};

  float own = 0.0f;
  for (long i = long(lane); i < size; i += 32) own += float(from[i]) * float(from[i]);
  const float squares = simd_sum(own);

  for (long i = long(lane); i < size; i += 32) {
    float value = has_norm ? normed(float(from[i]), squares, size, norm, weights, i) : float(from[i]);
    if (i < sizes.turned) {
      const long j = i < middle ? i + middle : i - middle;
      const float other = has_norm ? normed(float(from[j]), squares, size, norm, weights, j) : float(from[j]);
      value = value * float(cosines[angles + i]) + (i < middle ? -other : other) * float(sines[angles + i]);
    }
    to[i] = Real(value);
    if (is_key) cached_values[cached + i] = values[source + i];
  }
}
