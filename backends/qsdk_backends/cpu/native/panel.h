// A panel is a piece of one tile, decoded to float32: panel[column][64 outputs].
#pragma once
#include "codecs.h"

namespace qsdk {
namespace {

struct Group {
  alignas(64) float scale[TILE], zero[TILE], offset[TILE];
};

// Eight columns at a time, from `first` to `end` in those units.
template <bool SHIFTED, class Math, class Codec>
INLINE void decode_eights(const Codec& codec, const uint32_t* codes, int64_t first, int64_t end, const Group& group,
                          float* panel) {
  for (int i = 0; i < TILE; i += LANES) {
    const Floats scale = load<Floats>(group.scale + i);
    const Floats zero = load<Floats>(group.zero + i), offset = load<Floats>(group.offset + i);
    float* to = panel + i;
    for (int64_t eight = first; eight < end; eight++, to += 8 / Math::COLUMNS * TILE) {
      constexpr int STEPS = 8 / Codec::STEP;
      decltype(codec.fetch(codes, 0)) fetched[STEPS];
      UNROLLED_FOR (int s = 0; s < STEPS; s++) fetched[s] = codec.fetch(codes + i, eight * STEPS + s);
      if constexpr (Math::COLUMNS == 2) prefetch(codes + i, (eight + CHUNK / 8) * STEPS * Codec::STEP_BITS * TILE / 8);
      auto column = [&](int j) INLINED {
        const Floats value = (Floats)codec.lanes(fetched[j / Codec::STEP], j % Codec::STEP);
        return SHIFTED ? (value - zero) * scale + offset : value * scale;
      };
      UNROLLED_FOR (int j = 0; j < 8 / Math::COLUMNS; j++)
        if constexpr (Math::COLUMNS == 2) store(to + j * TILE, Math::pair(column(j), column(j + 4)));
        else store(to + j * TILE, column(j));
    }
  }
}

// For what no codec takes: groups that are no multiple of 8, and tables of other widths than 4 bits.
inline void decode_column(const Grouped& weight, const uint32_t* codes, int64_t column, const Group& group, float* to) {
  const int bits = weight.call.bits, shift = column * bits % 32;
  codes += column * bits / 32 * TILE;
  for (int i = 0; i < TILE; i += LANES) {
    Words code = load<Words>(codes + i) >> shift;
    if (shift + bits > 32) code |= load<Words>(codes + TILE + i) << (32 - shift);
    code &= (1 << bits) - 1;
    Floats value = to_floats((Ints)code - weight.centre);
    if (weight.call.float_codes) value = (Floats)Float8Codec{}.lanes(code, 0);
    if (weight.table)
      for (int lane = 0; lane < LANES; lane++) value[lane] = load<float>(weight.table + code[lane]);
    store(to + i,
          (value - load<Floats>(group.zero + i)) * load<Floats>(group.scale + i) + load<Floats>(group.offset + i));
  }
}

// Decodes `count` stored columns from `first`, a multiple of 64, and pads with zeros to a multiple of 8.
// For pairs the weight must have a span, and the padding is any finite number.
template <class Math = FloatMath>
void decode_panel(const Grouped& weight, int64_t tile, int64_t first, int count, bool may_round, float* panel) {
  Expanded room;
  const uint32_t* codes = weight.codes(tile, first, count, room);
  const int64_t size = weight.call.group_size, end = first + count;
  Group group;
  for (int i = 0; i < TILE; i++) group.zero[i] = 0, group.offset[i] = -0.f;  // adding -0 changes no value

  auto for_each_group = [&](const auto& decode) INLINED {
    for (int64_t g = first / size; g * size < end; g++) {
      weight.read_group(tile, g, group.scale, group.zero, group.offset);
      const int64_t from = max(0, g * size - first);
      decode(from, min(count, (g + 1) * size - first), panel + from / Math::COLUMNS * TILE);
    }
  };
  if (weight.span) {
    with_float_codec(weight, may_round, [&](const auto codec) {
      for_each_group([&](int64_t from, int64_t to, float* out) INLINED {
        const int64_t start = from / 8, stop = ceil_div(to, 8);
        if (weight.has_zeros || weight.has_offsets) decode_eights<true, Math>(codec, codes, start, stop, group, out);
        else decode_eights<false, Math>(codec, codes, start, stop, group, out);
      });
    });
  } else {
    for_each_group([&](int64_t from, int64_t to, float* out) {
      for (int64_t column = from; column < to; column++, out += TILE) decode_column(weight, codes, column, group, out);
    });
  }
  if (Math::COLUMNS == 1) memset(panel + count * TILE, 0, (round_up(count, 8) - count) * TILE * sizeof(float));
}

// Writes stored columns [first, first + count) of one row of a [rows, K] result to their own places.
inline void write_columns(const Call& call, int64_t row, int64_t first, int count, const float* values) {
  auto* permutation = (const int32_t*)call.tensors[PERMUTATION];
  if (!permutation) return write_values(call.type, call.out, row * call.k + first, count, values);
  uint16_t halves[CHUNK];
  if (call.type != FLOAT32) write_values(call.type, halves, 0, count, values);
  for (int j = 0; j < count; j++) {
    const int64_t at = row * call.k + permutation[first + j];
    if (call.type == FLOAT32) ((float*)call.out)[at] = values[j];
    else ((uint16_t*)call.out)[at] = halves[j];
  }
}

// An embedding: x holds int64 indices.
inline Status decode_rows(const Grouped& weight) {
  const Call& call = weight.call;
  auto index = [&](int64_t row) { return load<int64_t>((const int64_t*)call.x + row); };
  for (int64_t row = 0; row < call.rows; row++)
    if (uint64_t(index(row)) >= uint64_t(call.n)) return BAD_ROW;
  return for_each_item(threads_for(call, 8 * call.rows * call.k), call.rows, CHUNK, [&](int64_t row, float* values) {
    const int64_t tile = index(row) / TILE, lane = index(row) % TILE, bits = call.bits;
    Expanded room;
    Group group;
    group.zero[lane] = 0, group.offset[lane] = -0.f;
    for (int64_t first = 0, next = 0; first < call.k; first += CHUNK) {
      const int count = min(CHUNK, call.k - first);
      const uint32_t* codes = weight.codes(tile, first, count, room) + lane;
      for (int64_t column = first; column < first + count; column++) {
        if (column == next * call.group_size) weight.read_group(tile, next++, group.scale, group.zero, group.offset);
        const uint64_t word = (column - first) * bits / 32, shift = column * bits % 32;
        uint32_t code = load<uint32_t>(codes + word * TILE) >> shift;
        if (shift + bits > 32) code |= load<uint32_t>(codes + (word + 1) * TILE) << (32 - shift);
        code &= (1 << bits) - 1;
        float level = weight.table ? load<float>(weight.table + code) : int(code) - weight.centre;
        if (call.float_codes) level = ((Floats)Float8Codec{}.lanes(Words{} + code, 0))[0];
        values[column - first] = (level - group.zero[lane]) * group.scale[lane] + group.offset[lane];
      }
      write_columns(call, row, first, count, values);
    }
  });
}

template <class Weight>
Status dequantize(const Call& call, const Weight& weight) {
  const int64_t threads = threads_for(call, 4 * call.n * call.k);
  return for_each_item(threads, ceil_div(call.n, TILE), (TILE + 8) * CHUNK, [&](int64_t tile, float* panel) {
    float* rows = panel + CHUNK * TILE;
    const int outputs = min(TILE, call.n - tile * TILE);
    for (int64_t first = 0; first < call.k; first += CHUNK) {
      const int count = min(CHUNK, call.k - first);
      decode_panel(weight, tile, first, count, false, panel);
      for (int i = 0; i < outputs; i++) {
        if (i % 8 == 0) transpose(panel + i, TILE, rows, CHUNK, round_up(count, 8), 8);
        write_columns(call, tile * TILE + i, first, count, rows + i % 8 * CHUNK);
      }
    }
  });
}

}  // namespace
}  // namespace qsdk
