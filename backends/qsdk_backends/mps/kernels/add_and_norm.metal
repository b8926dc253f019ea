// Adds a step's update to one row, and norms the sum for the next step.

struct Sizes {
  long width, given;
};

struct Reals {
  Norm post, norm;
};

inline float sum_of_all(float own, threadgroup float* partial, uint simd_index, uint lane) {
  const float sum = simd_sum(own);
  if (lane == 0u) partial[simd_index] = sum;
  threadgroup_barrier(mem_flags::mem_threadgroup);
  float total = 0.0f;
  for (uint s = 0; s < THREADS / 32u; s++) total += partial[s];
  return total;
}

kernel void add_and_norm(
    device const Real* x [[buffer(0)]],
    device const Real* update [[buffer(1)]],
    device const Real* post_weights [[buffer(2)]],
    device const Real* weights [[buffer(3)]],
    device Real* summed [[buffer(4)]],
    device Real* out [[buffer(5)]],
    constant Sizes& sizes [[buffer(6)]],
    constant Reals& reals [[buffer(7)]],
    uint3 position [[threadgroup_position_in_grid]],
    uint simd_index [[simdgroup_index_in_threadgroup]],
    uint lane [[thread_index_in_simdgroup]]) {
  threadgroup float of_update[THREADS / 32u];
  threadgroup float of_sum[THREADS / 32u];
  const long width = sizes.width, start = long(position.y) * width, first = long(simd_index * 32u + lane);
  const Norm post_norm = {reals.post.epsilon, reals.post.offset}, norm = {reals.norm.epsilon, reals.norm.offset};
  const bool adds = has(sizes.given, 1u), post = has(sizes.given, 2u);

  float own = 0.0f;
  for (long i = first; post && i < width; i += THREADS) own += float(update[start + i]) * float(update[start + i]);
  const float update_squares = post ? sum_of_all(own, of_update, simd_index, lane) : 0.0f;

  own = 0.0f;
  for (long i = first; i < width; i += THREADS) {
    float value = float(x[start + i]);
    if (adds) {
      const float added = float(update[start + i]);
      summed[start + i] = Real(value + (post ? normed(added, update_squares, width, post_norm, post_weights, i) : added));
      value = float(summed[start + i]);
    }
    own += value * value;
  }
  const float squares = sum_of_all(own, of_sum, simd_index, lane);

  for (long i = first; i < width; i += THREADS) {  // a thread reads back only what it wrote itself
    const float value = adds ? float(summed[start + i]) : float(x[start + i]);
    out[start + i] = Real(has(sizes.given, 3u) ? normed(value, squares, width, norm, weights, i) : value);
  }
}
