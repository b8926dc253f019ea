// What the decoder does to a row between its products.
#pragma once
#include <math.h>

#include "work.h"

namespace qsdk {
namespace {

constexpr float INFINITE = __builtin_inff();

INLINE Floats pick(Ints mask, Floats yes, Floats no) { return mask ? yes : no; }
INLINE Floats larger(Floats a, Floats b) { return pick(a < b, b, a); }  // a NaN in `a` stays

// Combines the lanes by halves, which takes few steps one after another.
template <class Combine>
INLINE float reduce(Floats values, const Combine& combine) {
  typedef float Four __attribute__((vector_size(16)));
  Four parts[LANES / 4];
  memcpy(parts, &values, sizeof values);
  UNROLLED_FOR (int half = LANES / 8; half; half /= 2)
    UNROLLED_FOR (int i = 0; i < half; i++) parts[i] = combine(parts[i], parts[half + i]);
  const Four pairs = combine(*parts, Four{(*parts)[2], (*parts)[3], 0, 0});
  return combine(pairs[0], pairs[1]);
}

INLINE float total(Floats values) {
  return reduce(values, [](auto a, auto b) INLINED { return a + b; });
}

INLINE float largest(Floats values) {
  return reduce(values, [](auto a, auto b) INLINED { return a < b ? b : a; });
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

inline void rotate(float* __restrict values, const float* cos, const float* sin, int64_t half) {
  for (int64_t i = 0; i < half; i++) {
    const float first = values[i], second = values[half + i];
    values[i] = first * cos[i] - second * sin[i];
    values[half + i] = second * cos[i] + first * sin[i];
  }
}

INLINE Floats soft_capped(Floats values, float cap) { return times_sigmoid(splat(2 * cap), values * (2 / cap)) - cap; }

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
