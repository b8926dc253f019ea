// The layout of a cache. cache.py reads the same one.
//
// A block holds a record for each key head: the keys as [column][token], so that a lane is a token and no score is
// summed across lanes; the values as [token][column]; and with INT8, a float scale for each key and then each value.
#pragma once
#include "rows.h"

namespace qsdk {
namespace {

constexpr int cached_size(Type type) { return type == INT8 ? 1 : size_of(type); }

INLINE Floats load_cached(Type type, const char* base, int64_t index) {
  return type == INT8 ? to_floats(widen((const int8_t*)base + index)) : load_as(type, base, index);
}

// One sequence's records of one key head.
class Records {
 public:
  const int64_t columns, values, scales;  // the last two are offsets in a record

  Records(const Cache& cache, const Batch& batch, int64_t sequence, int64_t head)
      : columns(room(cache.size)),
        values(BLOCK * columns * cached_size(cache.type)),
        scales(2 * values),
        bytes(scales + (cache.type == INT8 ? 2 * BLOCK * sizeof(float) : 0)),
        stride(cache.key_heads * bytes),
        first(cache.memory + head * bytes),
        blocks(batch.tables + (cache.table * batch.sequence_count + sequence) * batch.width) {}

  INLINE char* of(uint32_t position) const { return first + blocks[position / BLOCK] * stride; }

 private:
  const int64_t bytes, stride;
  char* const first;
  const int32_t* const blocks;
};

// Gives the scale. A NaN or an infinity makes it NaN, since the bytes cannot carry one.
inline float round_to_int8(const float* values, int64_t count, int8_t* to) {
  Floats most = {}, unusual = {};
  for (int64_t i = 0; i < count; i += LANES) {
    const Floats value = load<Floats>(values + i);
    most = larger(most, larger(value, -value)), unusual += value * 0;
  }
  const float scale = largest(most) / 127 + total(unusual);
  for (int64_t i = 0; i < count; i += LANES)
    store_low_bytes(to + i, scale > 0x1p-120f ? nearest_integers(load<Floats>(values + i) / scale) : Ints{});
  return scale;
}

// `key` and `value` are zero to the end of their last vectors, and `spare` has room for one of them.
inline void write_cache(const Cache& cache, const Batch& batch, int64_t row, int64_t head, const float* key,
                        const float* value, float* spare) {
  const Records records(cache, batch, batch.sequences[row], head);
  const int64_t token = batch.positions[row] % BLOCK, size = cache.size;
  char* record = records.of(batch.positions[row]);
  auto scatter = [&](auto* columns) INLINED {
    for (int64_t i = 0; i < size; i++) ((decltype(columns))record)[i * BLOCK + token] = columns[i];
  };
  if (cache.type == INT8) {
    float* scales = (float*)(record + records.scales) + token;
    scales[0] = round_to_int8(key, size, (int8_t*)spare);
    scales[BLOCK] = round_to_int8(value, size, (int8_t*)record + records.values + token * records.columns);
    return scatter((int8_t*)spare);
  }
  write_values(cache.type, spare, 0, size, key);
  write_values(cache.type, record + records.values, token * records.columns, size, value);
  cache.type == FLOAT32 ? scatter((uint32_t*)spare) : scatter((uint16_t*)spare);
}

}  // namespace
}  // namespace qsdk
