// A batch of input rows, converted once into the words that a Math broadcasts; and the way back out.
#pragma once
#include "inputs.h"
#include "panel.h"

namespace qsdk {
namespace {

template <class Math>
class Activations {
 public:
  static constexpr int STRIDE = CHUNK / Math::COLUMNS;  // from one row to the next, within a chunk
  static constexpr bool FIXED = Math::INPUT == Input::FIXED, ROUNDED = Math::INPUT == Input::ROUNDED;
  const Call& call;
  const Folding folding;
  const int64_t first_row, rows, depth, chunks;
  const int spans;  // in a chunk

  Activations(const Call& call, int64_t first_row, int64_t rows, Folding folding = {})
      : call(call),
        folding(folding),
        first_row(first_row),
        rows(rows),
        depth(call.operation == BACKWARD ? call.n : call.k),
        chunks(ceil_div(depth, CHUNK)),
        spans(folding.shifts || ROUNDED ? CHUNK / folding.span : 0),
        capacity(FIXED ? chunks * CHUNK / 4 : 0),
        memory(rows * (chunks * (STRIDE + 3 * spans + 2) + 3 * capacity + 2) + 1) {}

  // Laid out as [chunk][row][column], so that a kernel reaches several rows from one pointer.
  float* at(int64_t row, int64_t chunk) const { return memory.data() + (chunk * rows + row) * STRIDE; }
  SpanInput* span_inputs(int64_t row, int64_t chunk) const {
    return (SpanInput*)at(0, chunks) + (chunk * rows + row) * spans;
  }
  // A row's end where the next row's begin.
  const Leftover* leftovers(int64_t row, int64_t chunk) const {
    return gathered() + gathered_starts()[chunk * rows + row];
  }

  // UNSUITED: so many inputs are left over that floats would be faster.
  Status fill() {
    if (!memory) return OUT_OF_MEMORY;
    const int64_t threads = threads_for(call, 4 * rows * depth), padded = chunks * CHUNK;
    const Status status =
        for_each_item(threads, rows, 2 * padded, [&](int64_t row, float* scratch) { fill_row(row, scratch); });
    return FIXED && !status ? gather_leftovers() : status;
  }

  // Finishes one row's sums for the 64 results from `first` on, and writes those that exist. `call` has this x.
  void write(const Call& call, int64_t row, int64_t first, float* sums) const {
    const int count = min(TILE, (call.operation == BACKWARD ? call.k : call.n) - first);
    finish_sums(call, first, folding.unit, gain(row), sums);
    if (call.operation == BACKWARD) write_columns(call, first_row + row, first, count, sums);
    else write_values(call.type, call.out, (first_row + row) * call.n + first, count, sums);
  }

 private:
  const int64_t capacity;  // leftovers in a row
  const Scratch memory;

  Leftover* row_leftovers(int64_t row) const { return (Leftover*)span_inputs(0, chunks) + row * capacity; }
  uint32_t* leftover_starts(int64_t row) const { return (uint32_t*)row_leftovers(rows) + row * (chunks + 1); }
  float& gain(int64_t row) const { return ((float*)leftover_starts(rows))[row]; }  // what the row was divided by

  uint32_t* gathered_starts() const { return (uint32_t*)&gain(rows); }
  Leftover* gathered() const { return (Leftover*)(gathered_starts() + chunks * rows + 1); }

  // Lines the rows' leftovers up in the order that the kernel takes them.
  Status gather_leftovers() const {
    int64_t total = 0;
    for (int64_t row = 0; row < rows; row++) {
      if (leftover_starts(row)[chunks] > capacity) return UNSUITED;
      total += leftover_starts(row)[chunks];
    }
    if (total > rows * chunks * CHUNK / (rows > 8 ? 16 : 8)) return UNSUITED;
    uint32_t *start = gathered_starts(), count = 0;
    for (int64_t chunk = 0; chunk < chunks; chunk++)
      for (int64_t row = 0; row < rows; row++) {
        *start++ = count;
        for (uint32_t i = leftover_starts(row)[chunk]; i < leftover_starts(row)[chunk + 1]; i++)
          gathered()[count++] = row_leftovers(row)[i];
      }
    *start = count;
    return OK;
  }

  void fill_row(int64_t row, float* values) const {
    const int64_t used = round_up(depth, 32);
    read_stored_columns(call, first_row + row, values, values + chunks * CHUNK);
    const bool hopeless = !normalize<Math::INPUT>(values, used, gain(row));
    uint32_t left = 0;
    for (int64_t chunk = 0; chunk < chunks; chunk++, values += CHUNK) {
      const int count = min(CHUNK, used - chunk * CHUNK);
      if constexpr (ROUNDED) {
        round_to_bytes<Math>(values, count, folding, at(row, chunk), span_inputs(row, chunk));
        continue;
      }
      for (int s = 0; s < spans && s * folding.span < count; s++)
        span_inputs(row, chunk)[s].sum =
            sum_of(values + s * folding.span, min(folding.span, count - s * folding.span)) / folding.unit;
      if constexpr (FIXED) {
        leftover_starts(row)[chunk] = left;
        left = to_fixed_point(values, count, row_leftovers(row), left, capacity);
        leftover_starts(row)[chunks] = hopeless ? UINT32_MAX : left;
      }
      if constexpr (Math::COLUMNS == 1) memcpy(at(row, chunk), values, count * sizeof(float));
      else pair_up(values, count, at(row, chunk));
    }
  }
};

}  // namespace
}  // namespace qsdk
