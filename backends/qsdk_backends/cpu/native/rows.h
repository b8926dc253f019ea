// What the fused steps do to a row between its products.
#pragma once
#include <math.h>

#include "work.h"

namespace qsdk {
namespace {

constexpr float INFINITE = __builtin_inff();

INLINE Floats pick(Ints mask, Floats yes, Floats no) { return mask ? yes : no; }
INLINE Floats larger(Floats a, Floats b) { return pick(a < b, b, a); }  // a NaN in `a` stays

INLINE float total(Floats values) {
  float sum = 0;
  UNROLLED_FOR (int lane = 0; lane < LANES; lane++) sum += values[lane];
  return sum;
}

INLINE float largest(Floats values) {
  float most = values[0];
  UNROLLED_FOR (int lane = 1; lane < LANES; lane++) most = values[lane] > most ? values[lane] : most;
  return most;
}

// Within two units in the last place up to e ** 88, and 0 below e ** -87.
INLINE Floats exponential(Floats x) {
  constexpr float ROUNDER = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
  const Floats held = pick(x > 88, splat(88), x), raised = multiply_add(held, splat(1.44269504f), splat(ROUNDER));
  const Floats power = raised - ROUNDER;
  const Floats rest = multiply_add(power, splat(2.12194440e-4f), multiply_add(power, splat(-0.693359375f), held));
  constexpr float TAYLOR[] = {1 / 720.f, 1 / 120.f, 1 / 24.f, 1 / 6.f, 0.5f, 1, 1};
  Floats series = splat(1 / 5040.f);
  UNROLLED_FOR (int i = 0; i < 7; i++) series = multiply_add(series, rest, splat(TAYLOR[i]));
  return pick(x < -87, Floats{}, series * (Floats)(((Words)raised + 127) << 23));
}

INLINE Floats times_sigmoid(Floats value, Floats of) { return value / (1 + exponential(-of)); }

// Memory for a row of `count` floats, to the end of its last vector.
constexpr int64_t room(int64_t count) { return round_up(count, 16); }

// In place. The spare lanes of the last vector are zero, and `spare` has room for another row.
inline void normalize(const Norm& norm, Type type, float* values, int64_t count, float* spare) {
  if (!norm.weight) return;
  Floats squares = {};
  for (int64_t i = 0; i < count; i += LANES)
    squares = multiply_add(load<Floats>(values + i), load<Floats>(values + i), squares);
  const float factor = 1 / sqrtf(total(squares) / count + float(norm.epsilon));
  read_values(type, norm.weight, 0, count, spare);
  for (int64_t i = 0; i < count; i += LANES)
    store(values + i, load<Floats>(values + i) * factor * (load<Floats>(spare + i) + float(norm.offset)));
}

inline void rotate(float* values, const float* cos, const float* sin, int64_t half) {
  for (int64_t i = 0; i < half; i++) {
    const float first = values[i], second = values[half + i];
    values[i] = first * cos[i] - second * sin[i];
    values[half + i] = second * cos[half + i] + first * sin[half + i];
  }
}

// Leaves the result in `gates`.
inline void apply_gate(const Gate& gate, float* gates, const float* ups, int64_t count) {
  const Floats limit = splat(gate.limit), slope = splat(gate.slope), cubic = splat(gate.cubic);
  const float offset = gate.offset;
  for (int64_t i = 0; i < count; i += LANES) {
    Floats g = load<Floats>(gates + i), up = load<Floats>(ups + i);
    g = pick(g > limit, limit, g), up = larger(pick(up > limit, limit, up), -limit);
    store(gates + i, times_sigmoid(g, multiply_add(g * cubic, g, slope) * g) * (up + offset));
  }
}

}  // namespace
}  // namespace qsdk
