// Chooses the scales and codes of some columns, for the core's _ops/rounding.py. A lane is an output.
//
// Each group tries several scales. A trial rounds its columns in turn and carries each error into those that remain,
// so a scale is judged by the loss that it really brings.
#pragma once
#include "fit.h"

namespace qsdk {
namespace {

constexpr int RUN = 8;  // columns that are rounded together; a lattice takes them as one vector
constexpr int LARGEST_GROUP = 128;

// What a group's codes are multiplied by and added to, as they are stored and as they decode.
struct Line {
  Floats stored_scale, scale, stored_offset, offset;
};

struct Run {
  Floats targets[RUN], levels[RUN];
  Ints codes[RUN];
};

// Rounds a run's columns one after another.
template <class Nearest>
struct OneByOne {
  Nearest nearest;

  INLINE void round(Run& run, const Floats* best, const Line& line, Floats inverse, const float*, const float* carry,
                    int64_t stride, bool coded) const {
    UNROLLED_FOR (int j = 0; j < RUN; j++) {
      const Floats steps = (run.targets[j] - line.offset) * inverse;
      run.levels[j] = nearest.level(steps);
      if (coded) run.codes[j] = (Ints)nearest.code(steps);
      if (!carry) continue;
      const Floats error = best[j] - (run.levels[j] * line.scale + line.offset);
      UNROLLED_FOR (int later = j + 1; later < RUN; later++)
        run.targets[later] = multiply_add(error, splat(carry[j * stride + later]), run.targets[later]);
    }
  }
};

// Searches all points. A point's cost is that of its first half plus that of its second, and there are few halves.
class OnLattice {
 public:
  OnLattice(const Call& call, bool even_signs)
      : points(call.points),
        sizes((const float*)call.tensors[TABLE]),
        count(1 << call.index_bits),
        length(call.vector_length),
        base(length == 8 ? 3 : 8),
        even_signs(even_signs) {
    for (int point = 0; point < count; point++) ends[half_of_point(point, 1)]++;
    for (int second = 0, start = 0; second < MOST_HALVES; second++) {
      const int size = ends[second];
      ends[second] = start, start += size;
    }
    for (int point = 0; point < count; point++) {
      const int first = half_of_point(point, 0), second = half_of_point(point, 1);
      firsts[ends[second]++] = first * sizeof(Floats), indices[second][first] = point;
    }
  }

  // A code is its point's index, and below that its sign.
  void round(Run& run, const Floats*, const Line& line, Floats inverse, const float* prices, const float*, int64_t,
             bool) const {
    Floats wanted[RUN];
    Ints negative[RUN], odd = {}, cheapest = {};
    Floats least = splat(__builtin_inff());
    for (int j = 0; j < RUN; j++) {
      const Floats steps = (run.targets[j] - line.offset) * inverse;
      negative[j] = steps < 0, odd ^= negative[j];
      wanted[j] = negative[j] ? -steps : steps;
      const Floats cost = wanted[j] * prices[j];
      cheapest = cost < least ? Ints{} + j : cheapest, least = cost < least ? cost : least;
    }
    for (int j = 0; even_signs && j < RUN; j++) {
      const Ints flipped = odd & (cheapest == j);
      negative[j] ^= flipped, wanted[j] = flipped ? -wanted[j] : wanted[j];
    }
    for (int first = 0; first < RUN; first += length) {
      const Ints index = nearest_point(wanted + first, prices + first);
      Words digits;
      for (int lane = 0; lane < LANES; lane++) digits[lane] = points[index[lane]];
      for (int j = first; j < first + length; j++, digits >>= 4) {
        Floats size = splat(sizes[0]);
        for (int digit = 1; digit < base; digit++) size = (digits & 7) == uint32_t(digit) ? splat(sizes[digit]) : size;
        run.levels[j] = negative[j] ? -size : size;
        run.codes[j] = index * 2 - negative[j];
      }
    }
  }

 private:
  static constexpr int MOST_POINTS = 1024, MOST_HALVES = 81;
  const uint32_t* points;
  const float* sizes;
  int count, length, base;
  bool even_signs;
  // The points in order of their second halves: where each one's end, and the first halves, as offsets in bytes.
  uint16_t ends[MOST_HALVES] = {}, firsts[MOST_POINTS], indices[MOST_HALVES][MOST_HALVES] = {};

  int half_of_point(int point, int half) const {
    int number = 0;
    for (int j = 0; j < length / 2; j++) number = number * base + (points[point] >> 4 * (half * length / 2 + j) & 7);
    return number;
  }

  template <int BASE, int COLUMNS>
  void price_halves(const Floats* wanted, const float* prices, Floats* costs) const {
    costs[0] = splat(0x1p-100f);  // with an owner in its lowest bits, zero would be a subnormal, and slow
    for (int j = 0, known = 1; j < COLUMNS; j++, known *= BASE) {
      Floats own[BASE], least = splat(__builtin_inff());
      for (int digit = 0; digit < BASE; digit++) {
        own[digit] = (wanted[j] - sizes[digit]) * (wanted[j] - sizes[digit]) * prices[j];
        least = own[digit] < least ? own[digit] : least;
      }
      // What all points must pay is left out, or a dear column would leave the others no bits.
      for (int digit = 0; digit < BASE; digit++) own[digit] -= least;
      for (int start = known - 1; start >= 0; start--)
        for (int digit = BASE - 1; digit >= 0; digit--) costs[start * BASE + digit] = costs[start] + own[digit];
    }
  }

  Ints nearest_point(const Floats* wanted, const float* prices) const {
    Floats first[MOST_HALVES], second[MOST_HALVES];
    if (length == 8) price_halves<3, 4>(wanted, prices, first), price_halves<3, 4>(wanted + 4, prices + 4, second);
    else price_halves<8, 2>(wanted, prices, first), price_halves<8, 2>(wanted + 2, prices + 2, second);
    // Costs are never negative, so their bits compare as they do, and the lowest bits can say whose they are.
    constexpr int OWNER = 127;
    const int halves = length == 8 ? 81 : 64;
    for (int half = 0; half < halves; half++) first[half] = (Floats)(((Ints)first[half] & 0x7fffffff & ~OWNER) | half);
    Floats least = splat(__builtin_inff());
    Ints best_first = {}, best_second = {}, index;
    for (int half = 0, point = 0; half < halves; half++) {
      if (point == ends[half]) continue;
      Ints partner = load<Ints>((const char*)first + firsts[point++]);
      ROLLED_FOR (; point < ends[half]; point++) {
        const Ints other = load<Ints>((const char*)first + firsts[point]);
        partner = other < partner ? other : partner;
      }
      const Floats cost = (Floats)partner + second[half];
      best_first = cost < least ? partner : best_first;
      best_second = cost < least ? Ints{} + half : best_second;
      least = cost < least ? cost : least;
    }
    for (int lane = 0; lane < LANES; lane++) index[lane] = indices[best_second[lane]][best_first[lane] & OWNER];
    return index;
  }
};

// One group of LANES outputs.
template <class Grid>
class ScaleSearch {
 public:
  ScaleSearch(const Call& call, const Grid& grid, int64_t start, int64_t output, const Floats* best)
      : call(call),
        job(*(const Rounding*)call.bias),
        grid(grid),
        size(call.group_size),
        start(start),
        output(output),
        best(best),
        prices(job.prices + start),
        carry(job.carry ? job.carry + start * call.k + start : nullptr) {
    low = high = best[0];
    for (int j = 1; j < size; j++) low = best[j] < low ? best[j] : low, high = best[j] > high ? best[j] : high;
    const Floats reach = high >= -low ? high : -low;
    peak = call.points ? reach : high >= -low ? high : low;
    per_peak = 1 / (reach < 0x1p-100f ? splat(1) : reach);
    const int64_t place = start / size * call.n + output;
    if (job.wide_scales) wide_scale = load<Floats>(job.wide_scales + place);
    if (job.wide_offsets) wide_offset = load<Floats>(job.wide_offsets + place), low = low < 0 ? low : Floats{};
  }

  // Writes its codes and factors, and leaves its values in `decoded`.
  void round(Floats* decoded) {
    for (const float* ends = job.trials; ends < job.trials + 2 * job.trial_count; ends += 2) {
      const Floats scale = job.offsets ? (high - low) / (ends[1] - ends[0]) : peak / ends[1];
      consider(storable(scale, (low + high) / 2, splat((ends[0] + ends[1]) / 2)), ends == job.trials);
    }
    consider(refitted(), false);
    attempt(kept, true);
    for (int j = 0; j < size; j++) {
      const Run& run = runs[j / RUN];
      store(job.codes + (start + j) * call.n + output, run.codes[j % RUN]);
      decoded[j] = run.levels[j % RUN] * kept.scale + kept.offset;
    }
    store(job.scales + start / size * call.n + output, kept.stored_scale);
    if (job.offsets) store(job.offsets + start / size * call.n + output, kept.stored_offset);
  }

 private:
  const Call& call;
  const Rounding& job;
  const Grid& grid;
  const int64_t size, start, output;
  const Floats* best;  // the values that would cost nothing
  const float *prices, *carry;
  Floats low, high, peak, per_peak, wide_scale = {}, wide_offset = {}, least = {};
  Line kept = {};
  Run runs[LARGEST_GROUP / RUN];

  static INLINE Floats nonzero(Floats value) { return value == 0 ? splat(1) : value; }

  INLINE Floats narrow(Floats value) const {
    return NearestInteger::clamped(value, job.least, job.most) + 0x1.8p23f - 0x1.8p23f;
  }

  INLINE Floats real(Floats value) const {
    Floats stored;
    store_as(call.scale_type, &stored, 0, NearestInteger::clamped(value, -job.largest, job.largest));
    return load_as(call.scale_type, &stored, 0);
  }

  // The nearest that the format holds to the line of this slope that has `value` at `level`.
  Line storable(Floats scale, Floats value, Floats level) const {
    Line line = {};
    if (!job.wide_scales) {
      line.scale = line.stored_scale = real(scale);
    } else if (call.points) {
      line.stored_scale = narrow((scale / nonzero(wide_scale) - 1) / 2);
      line.scale = (2 * line.stored_scale + 1) * wide_scale;
    } else {
      line.stored_scale = narrow(scale / nonzero(wide_scale));
      line.scale = line.stored_scale * wide_scale;
    }
    if (job.wide_offsets) {
      line.stored_offset = narrow((value - level * line.scale) / nonzero(wide_offset));
      line.offset = line.stored_offset * wide_offset;
    } else if (job.offsets) {
      line.offset = line.stored_offset = real(value - level * line.scale);
    }
    return line;
  }

  // Its loss, in squares of the peak, which neither overflow nor vanish.
  __attribute__((noinline)) Floats attempt(const Line& line, bool coded) {
    const Ints vanishes = (line.scale < 0x1p-126f) & (line.scale > -0x1p-126f);
    const Floats inverse = 1 / (vanishes ? splat(1) : line.scale);
    Floats errors[LARGEST_GROUP], loss = {};
    for (int first = 0; first < size; first += RUN) {
      Run run;
      UNROLLED_FOR (int j = 0; j < RUN; j++) run.targets[j] = best[first + j], run.codes[j] = Ints{};
      for (int i = 0; carry && i < first; i++)
        UNROLLED_FOR (int j = 0; j < RUN; j++)
          run.targets[j] = multiply_add(errors[i], splat(carry[i * call.k + first + j]), run.targets[j]);
      const float* own = carry ? carry + first * call.k + first : nullptr;
      grid.round(run, best + first, line, inverse, prices + first, own, call.k, coded);
      UNROLLED_FOR (int j = 0; j < RUN; j++) {
        const Floats decoded = run.levels[j] * line.scale + line.offset, miss = (run.targets[j] - decoded) * per_peak;
        errors[first + j] = best[first + j] - decoded;
        loss += miss * miss * prices[first + j];
      }
      runs[first / RUN] = run;
    }
    return loss;
  }

  void consider(const Line& line, bool first) {
    const Floats loss = attempt(line, false);
    const Ints better = first ? ~Ints{} : loss < least;
    least = better ? loss : least;
    kept.stored_scale = better ? line.stored_scale : kept.stored_scale;
    kept.scale = better ? line.scale : kept.scale;
    kept.stored_offset = better ? line.stored_offset : kept.stored_offset;
    kept.offset = better ? line.offset : kept.offset;
  }

  // By least squares, for the codes of the best line so far.
  Line refitted() {
    attempt(kept, false);
    Floats level = {}, value = {}, overlap = {}, squares = {};
    float total = 0;
    for (int j = 0; job.offsets && j < size; j++) {
      level += runs[j / RUN].levels[j % RUN] * prices[j];
      value += runs[j / RUN].targets[j % RUN] * prices[j];
      total += prices[j];
    }
    if (total > 0) level /= total, value /= total;
    for (int j = 0; j < size; j++) {
      const Floats centred = runs[j / RUN].levels[j % RUN] - level;
      overlap += centred * (runs[j / RUN].targets[j % RUN] - value) * prices[j];
      squares += centred * centred * prices[j];
    }
    return storable(overlap / nonzero(squares), value, level);
  }
};

// `errors` has room for all columns.
template <class Grid>
void round_lanes(const Call& call, const Grid& grid, int64_t output, Floats* errors) {
  const Rounding& job = *(const Rounding*)call.bias;
  const auto at = [&](const void* matrix, int64_t column) {
    return load<Floats>((const float*)matrix + column * call.n + output);
  };
  for (int64_t start = 0; start < call.k; start += call.group_size) {
    Floats best[LARGEST_GROUP], decoded[LARGEST_GROUP];
    for (int64_t first = start; first < start + call.group_size; first += RUN) {
      // The group's own columns count as not rounded at all, and so as having moved by just what was carried in.
      Floats moves[RUN];
      UNROLLED_FOR (int j = 0; j < RUN; j++) moves[j] = job.carried ? at(job.carried, first + j) : Floats{};
      for (int64_t i = 0; job.carry && i < first; i++)
        UNROLLED_FOR (int j = 0; j < RUN; j++)
          moves[j] = multiply_add(errors[i], splat(job.carry[i * call.k + first + j]), moves[j]);
      for (int j = 0; j < RUN; j++) {
        for (int i = 0; job.carry && i < j; i++) moves[j] -= moves[i] * job.carry[(first + i) * call.k + first + j];
        errors[first + j] = -moves[j];
        best[first - start + j] = at(call.x, first + j) + moves[j];
      }
    }
    ScaleSearch<Grid>(call, grid, start, output, best).round(decoded);
    for (int64_t j = start; j < start + call.group_size; j++) {
      errors[j] = at(call.x, j) - decoded[j - start];
      store((float*)call.out + j * call.n + output, errors[j]);
    }
  }
}

template <class Grid>
Status round_on(const Call& call, const Grid& grid) {
  const auto round = [&](int64_t item, float* scratch) { round_lanes(call, grid, item * LANES, (Floats*)scratch); };
  return for_each_item(threads_for(call, 64 * call.n * call.k), call.n / LANES, call.k * LANES, round);
}

// x has the values, `out` takes the errors, and `bias` points to a Rounding.
inline Status round_columns(const Call& call) {
  if (call.points) return round_on(call, OnLattice(call, ((const Rounding*)call.bias)->even_signs));
  if (const auto* table = (const float*)call.tensors[TABLE])
    return round_on(call, OneByOne<NearestEntry>{NearestEntry(table)});
  return round_on(call, OneByOne<NearestInteger>{{float(call.zero_point), float((1 << call.bits) - 1)}});
}

}  // namespace
}  // namespace qsdk
