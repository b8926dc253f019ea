// A feed-forward network's activation, for COLUMNS columns of one row.

struct Sizes {
  long width, row_stride, column_stride, given;
};

struct Reals {
  float slope, cubic, limit, offset;
};

kernel void gate(
    device const Real* gs [[buffer(0)]],
    device const Real* ups [[buffer(1)]],
    device Real* out [[buffer(2)]],
    constant Sizes& sizes [[buffer(3)]],
    constant Reals& reals [[buffer(4)]],
    uint3 position [[threadgroup_position_in_grid]],
    uint index [[thread_index_in_threadgroup]]) {
  const long row = long(position.y), start = long(position.z) * COLUMNS;
  for (long i = start + index; i < start + COLUMNS && i < sizes.width; i += THREADS) {
    const long source = row * sizes.row_stride + i * sizes.column_stride;
    float g = float(gs[source]), up = float(ups[source]);
    g = g > reals.limit ? reals.limit : g;
    up = up > reals.limit ? reals.limit : up < -reals.limit ? -reals.limit : up;
    const float opened = g / (1.0f + exp(-g * (reals.slope + reals.cubic * g * g)));
    out[row * sizes.width + i] = Real(opened * (up + reals.offset));
  }
}
