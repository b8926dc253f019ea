// A codebook weight. Its panels feed the same products as a grouped weight's.
#pragma once
#include "panel.h"

namespace qsdk {
namespace {

struct Codebook {
  const Call& call;
};

// One table of vectors.
struct Vectors {
  Type type;
  const void* values;
  int64_t first, length, mask, total;  // where the table starts, and how many values the whole tensor has

  INLINE Floats read(uint32_t index, int from) const {
    const int64_t at = first + (index & mask) * length + from;
    if (at + LANES <= total) return load_as(type, values, at);
    Floats tail;
    read_values(type, values, at, total - at, (float*)&tail);
    return tail;
  }
};

// Decodes one column's field from each stream of `words` words that the tile's outputs fall in.
inline void decode_vectors(const Call& call, int64_t tile, const uint32_t* streams, int64_t words, int64_t column,
                           int bits, const Vectors& main, const Vectors* residual, float* to) {
  // Vectors straddle tiles, and each is written a whole register at a time, so they go through a wider buffer.
  alignas(64) float buffer[4 * TILE];
  const int length = main.length, shift = column * bits % 32;
  const int64_t start = tile * TILE, outputs = min(TILE, call.n - start), first = uint32_t(start) / uint32_t(length);
  const uint32_t* word = streams + first * words + column * bits / 32;
  for (int64_t at = first * length - start; at < outputs; at += length, word += words) {
    uint32_t field = word[0] >> shift;
    if (shift + bits > 32) field |= word[1] << (32 - shift);
    for (int i = 0; i < length; i += LANES) {
      const Floats value = main.read(field, i);
      store(buffer + TILE + at + i, residual ? value + residual->read(field >> call.index_bits, i) : value);
    }
  }
  if (outputs < TILE) memset(buffer + TILE + outputs, 0, (TILE - outputs) * sizeof(float));
  memcpy(to, buffer + TILE, TILE * sizeof(float));
}

inline void decode_panel(const Codebook& weight, int64_t tile, int64_t first, int count, bool, float* panel) {
  const Call& call = weight.call;
  auto table = [&](CodebookPart part, int64_t book, int64_t books, int64_t bits, int64_t length) {
    return Vectors{call.scale_type, call.tensors[part], book * length << bits,
                   length,          (1 << bits) - 1,    books * length << bits};
  };
  const int bits = call.index_bits + call.residual_bits;
  const uint32_t width = (call.k - call.outlier_columns) / call.codebooks;
  const int64_t words = ceil_div(int64_t(width) * bits, 32);
  auto* permutation = (const int32_t*)call.tensors[PERMUTATION];

  for (int64_t column = first; column < first + count; column++, panel += TILE) {
    if (column < call.outlier_columns) {
      decode_vectors(call, tile, (const uint32_t*)call.tensors[OUTLIER_INDICES],
                     ceil_div(call.outlier_columns * call.outlier_bits, 32), column, call.outlier_bits,
                     table(OUTLIER_CENTROIDS, 0, 1, call.outlier_bits, call.outlier_length), nullptr, panel);
    } else {
      const uint32_t inner = column - call.outlier_columns, book = inner / width;
      const Vectors residual = table(RESIDUALS, book, call.codebooks, call.residual_bits, call.vector_length);
      decode_vectors(call, tile, (const uint32_t*)call.tensors[INDICES] + book * words, call.codebooks * words,
                     inner % width, bits, table(CENTROIDS, book, call.codebooks, call.index_bits, call.vector_length),
                     call.residual_bits ? &residual : nullptr, panel);
    }
    if (!call.tensors[COLUMN_SCALES]) continue;
    float scale[LANES], offset[LANES];
    read_values(call.scale_type, call.tensors[COLUMN_SCALES], permutation ? permutation[column] : column, 1, scale);
    read_values(call.scale_type, call.tensors[COLUMN_OFFSETS], permutation ? permutation[column] : column, 1, offset);
    UNROLLED_FOR (int i = 0; i < TILE; i += LANES) store(panel + i, load<Floats>(panel + i) * scale[0] + offset[0]);
  }
  memset(panel, 0, (round_up(count, 8) - count) * TILE * sizeof(float));
}

}  // namespace
}  // namespace qsdk
