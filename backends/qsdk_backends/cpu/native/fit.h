// Quantizes to a grouped format with one zero point, by the search in the core's fitting.py. A lane is an output, and
// nothing is fused, so every processor gives the same bits.
#pragma once
#include "work.h"

namespace qsdk {
namespace {

struct NearestInteger {
  float zero, highest;

  INLINE Floats level(Floats value) const { return clamped(value, -zero, highest - zero) + 0x1.8p23f - 0x1.8p23f; }
  INLINE Words code(Floats value) const { return (Words) __builtin_convertvector(level(value) + zero, Ints); }
  float reach() const { return highest; }

  static INLINE Floats clamped(Floats value, float low, float high) {
    return value < low ? splat(low) : value > high ? splat(high) : value;
  }
};

// Of sixteen entries. Where two are equal, the first has the code.
class NearestEntry {
 public:
  explicit NearestEntry(const float* table) {
    for (int i = 0; i < 16; i++) {
      int place = i;
      for (; place && levels[place - 1] > table[i]; place--)
        levels[place] = levels[place - 1], codes[place] = codes[place - 1];
      levels[place] = table[i], codes[place] = place && levels[place - 1] == table[i] ? codes[place - 1] : i;
    }
    for (int i = 1; i < 16; i++) starts[i] = (levels[i - 1] + levels[i]) / 2;
  }

  INLINE Floats level(Floats value) const { return pick(levels, value); }
  INLINE Words code(Floats value) const { return (Words) __builtin_convertvector(pick(codes, value), Ints); }
  float reach() const { return magnitude(levels[0]) + magnitude(levels[15]); }

 private:
  float levels[16], codes[16], starts[16];

  INLINE Floats pick(const float* entries, Floats value) const {
    Floats picked = splat(entries[0]);
    UNROLLED_FOR (int i = 1; i < 16; i++) picked = value >= starts[i] ? splat(entries[i]) : picked;
    return picked;
  }
};

// `values` are one group's, [count][LANES].
template <class Grid>
INLINE Floats best_scale(const Grid& grid, const Floats* values, int64_t count, Floats peak, const float* peaks,
                         int64_t trials) {
  const Floats inverse = 1 / (peak == 0 ? splat(1) : peak);
  Floats best = {}, most = splat(-1);
  for (int64_t trial = 0; trial < trials; trial++) {
    Floats overlap = {}, squares = {};
    for (int64_t j = 0; j < count; j++) {
      const Floats value = values[j] * inverse, level = grid.level(value * peaks[trial]);
      overlap += level * value, squares += level * level;
    }
    const Floats scale = overlap / (squares == 0 ? splat(1) : squares), gain = overlap * scale;
    best = gain > most ? scale : best, most = gain > most ? gain : most;
  }
  return best * peak;
}

// LANES outputs, from `first` on. False if a value is too large or too small to be sure of, or is no number.
template <class Grid>
bool fit_lanes(const Call& call, const Grid grid, int64_t first, float* scratch) {
  const int64_t padded = round_up(call.k, 32), groups = ceil_div(call.k, call.group_size), tile = first / TILE;
  auto* values = (Floats*)scratch;
  float* rows = scratch + padded * LANES;
  for (int64_t column = 0; column < padded; column += 32) {
    memset(rows, 0, 32 * LANES * sizeof(float));
    for (int lane = 0; lane < min(LANES, call.n - first); lane++)
      read_values(call.type, call.x, (first + lane) * call.k + column, min(32, call.k - column), rows + 32 * lane);
    if constexpr (LANES >= 8) transpose(rows, 32, scratch + column * LANES, LANES, LANES, 32);
    else
      for (int i = 0; i < 32 * LANES; i++) values[column + i % 32][i / 32] = rows[i];
  }

  const float limit = call.type == FLOAT16 ? 65504 : 0x1p120f;
  const Ints exists = [&] {
    Ints mask = {};
    for (int lane = 0; lane < LANES; lane++) mask[lane] = -(first + lane < call.n);
    return mask;
  }();
  for (int64_t group = 0; group < groups; group++) {
    Floats *own = values + group * call.group_size, low = *own, high = *own;
    const int64_t count = min(call.group_size, call.k - group * call.group_size);
    Ints doubtful = {};
    for (int64_t j = 0; j < count; j++)
      low = own[j] < low ? own[j] : low, high = own[j] > high ? own[j] : high, doubtful |= own[j] != own[j];
    const Floats peak = high >= -low ? high : low, size = high >= -low ? high : -low;
    const int64_t index = (tile * groups + group) * TILE + first % TILE;
    void* scales = (void*)call.tensors[SCALES];
    store_as(BFLOAT16, scales, index, best_scale(grid, own, count, peak, (const float*)call.bias, call.rows));
    const Floats scale = load_as(BFLOAT16, scales, index), largest = (scale < 0 ? -scale : scale) * grid.reach();
    doubtful |= ~(largest <= limit) | (size > limit) | ((size != 0) & (size < 0x1p-100f));
    for (int lane = 0; lane < LANES; lane++)
      if (doubtful[lane]) return false;
    for (int64_t j = 0; j < count; j++)
      own[j] = (Floats)(grid.code(own[j] / (scale == 0 ? splat(1) : scale)) & (Words)exists);
  }

  uint32_t* out = (uint32_t*)call.out + tile * padded / 32 * call.bits * TILE + first % TILE;
  Words word = {};
  for (int64_t column = 0, filled = 0; column < padded; column++) {
    const Words code = (Words)values[column];
    word |= code << int(filled);
    if ((filled += call.bits) < 32) continue;
    store(out, word), out += TILE, filled -= 32;
    word = code >> int(call.bits - filled);
  }
  return true;
}

// x is the dense matrix, `bias` has the `rows` levels at which to try each group's peak, and `out` takes the codes.
// The scales, which are bfloat16, are written too. UNSUITED leaves the work to the core.
inline Status fit(const Call& call) {
  bool doubtful = false;
  const int64_t items = round_up(call.n, TILE) / LANES, floats = (round_up(call.k, 32) + 32) * LANES;
  const Status status =
      for_each_item(threads_for(call, 64 * call.n * call.k), items, floats, [&](int64_t item, float* scratch) {
        const auto* table = (const float*)call.tensors[TABLE];
        const NearestInteger integers = {float(call.zero_point), float((1 << call.bits) - 1)};
        if (!(table ? fit_lanes(call, NearestEntry(table), item * LANES, scratch)
                    : fit_lanes(call, integers, item * LANES, scratch)))
          __atomic_store_n(&doubtful, true, __ATOMIC_RELAXED);
      });
  return !status && doubtful ? UNSUITED : status;
}

}  // namespace
}  // namespace qsdk
