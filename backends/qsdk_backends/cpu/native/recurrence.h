// The gated delta rule with its convolution, over a state in slots. state.py sizes the same layout.
//
// A slot has a record for each key head: the matrices of its heads, and then recent rows of its inputs. A matrix is in
// strips of columns, [strip][key][STRIP], and a strip stays in the first cache while a run of tokens passes. Tokens go
// through the same operations one by one, so a result is the same to the bit however they were cut into passes.
#pragma once
#include "workspace.h"

namespace qsdk {
namespace {

constexpr int STRIP = 32;

class Recurrence {
 public:
  // `inputs` are the channels, the strengths and the time steps.
  Recurrence(const Pass& pass, const State& state, const Rows* inputs, Rows out)
      : call(pass.call),
        batch(pass.batch),
        state(state),
        inputs(inputs),
        out(out),
        sharing(state.heads / state.key_heads),
        keys(room(state.key_size)),
        columns(round_up(state.size, STRIP)),
        channels(2 * keys + sharing * columns),
        width(channels + 2 * room(sharing)),
        before(state.taps - 1),
        matrix(state.key_size * columns),
        record(sharing * matrix + (before + MOST_PENDING) * width) {}

  Status run() const {
    const int64_t items = batch.sequence_count * state.key_heads;
    const int64_t scratch = state.taps * channels + (before + 2 * TOKENS) * width + max(state.key_size * STRIP, channels * state.taps + 16);
    // The heads come first, so that each thread's share has every sequence.
    return for_each_item(threads_for(call, 8 * call.rows * state.heads * matrix), items, scratch, [&](int64_t item, float* memory) {
      advance(item % batch.sequence_count, item / batch.sequence_count, memory);
    });
  }

 private:
  static constexpr int TOKENS = 32, VECTORS = 2;  // in a run; of a strip at a time
  static_assert(TOKENS >= MOST_PENDING, "the last run must have every pending token");

  const Call& call;
  const Batch& batch;
  const State& state;
  const Rows* const inputs;
  const Rows out;
  // A row of one key head has its query, its key and its heads' values, which are the `channels`, and then the heads'
  // strengths and time steps. Each part is padded with zeros.
  const int64_t sharing, keys, columns, channels, width, before, matrix, record;

  float* record_of(int64_t slot, int64_t key_head) const {
    return state.memory + (slot * state.key_heads + key_head) * record;
  }

  // Calls body(its first channel in the step, its first in a row of this key head, its length) for each part.
  template <class Body>
  void for_each_part(int64_t key_head, const Body& body) const {
    for (int part = 0; part < 2; part++)
      body((part * state.key_heads + key_head) * state.key_size, part * keys, state.key_size);
    for (int64_t own = 0, head = key_head * sharing; own < sharing; own++, head++)
      body(2 * state.key_heads * state.key_size + head * state.size, 2 * keys + own * columns, state.size);
  }

  void advance(int64_t sequence, int64_t key_head, float* weights) const {
    const Carry carry = load<Carry>(batch.carries + 4 * sequence);
    const int64_t first_row = batch.starts[sequence] - carry.replayed;  // were the replayed tokens in the batch
    const int64_t total = batch.starts[sequence + 1] - first_row;
    float *raw = weights + state.taps * channels, *cooked = raw + (before + TOKENS) * width, *spare = cooked + TOKENS * width;
    float *matrices = record_of(carry.target, key_head), *source = carry.source < 0 ? nullptr : record_of(carry.source, key_head);
    auto recall = [&](float* to, int64_t first, int64_t count) {
      source ? memcpy(to, source + first, count * sizeof(float)) : memset(to, 0, count * sizeof(float));
    };
    if (source != matrices) recall(matrices, 0, sharing * matrix);
    recall(raw, sharing * matrix, before * width);
    read_weights(key_head, weights, spare);

    for (int64_t first = 0, count = (total - 1) % TOKENS + 1;; first += count, count = TOKENS) {
      for (int64_t token = first; token < first + count; token++) {
        float* row = raw + (before + token - first) * width;
        if (token < carry.replayed) recall(row, sharing * matrix + (before + token) * width, width);
        else read_row(first_row + token, key_head, row);
        cook(row, key_head, weights, cooked + (token - first) * width);
        if (token >= carry.replayed && batch.snapshots[first_row + token] >= 0)
          memcpy(record_of(batch.snapshots[first_row + token], key_head) + sharing * matrix, row + (1 - before) * width,
                 before * width * sizeof(float));
      }
      const Run run = {cooked, count, first_row + first, carry.replayed - first, total - carry.pending - first, key_head};
      for (int64_t own = 0; own < sharing; own++)
        for (int64_t column = 0; column < state.size; column += VECTORS * LANES) pass_by(run, own, column, matrices, spare);
      if (first + count == total) {
        memcpy(matrices + sharing * matrix, raw + (count - carry.pending) * width, (before + carry.pending) * width * sizeof(float));
        return;
      }
      memmove(raw, raw + count * width, before * width * sizeof(float));
    }
  }

  // As [tap][channel].
  void read_weights(int64_t key_head, float* weights, float* spare) const {
    memset(weights, 0, state.taps * channels * sizeof(float));
    for_each_part(key_head, [&](int64_t first, int64_t place, int64_t count) {
      read_values(call.type, state.convolution, first * state.taps, count * state.taps, spare);
      const float* __restrict from = spare;
      float* __restrict to = weights + place;
      auto spread = [&](int64_t taps) INLINED {
        for (int64_t tap = 0; tap < taps; tap++)
          for (int64_t i = 0; i < count; i++) to[tap * channels + i] = from[i * taps + tap];
      };
      state.taps == 4 ? spread(4) : spread(state.taps);  // the usual number, for which the compiler makes shuffles
    });
  }

  void read_row(int64_t row, int64_t key_head, float* to) const {
    if (keys != state.key_size || columns != state.size) memset(to, 0, channels * sizeof(float));
    for_each_part(key_head, [&](int64_t first, int64_t place, int64_t count) { inputs[0].read(row, first, count, to + place); });
    for (int part = 0; part < 2; part++) inputs[1 + part].read(row, key_head * sharing, sharing, to + channels + part * room(sharing));
  }

  // From a row, and those before it, to the rule's operands. Each time step becomes a decay.
  void cook(const float* row, int64_t key_head, const float* weights, float* to) const {
    for (int64_t i = 0; i < channels; i += LANES) {
      Floats sum = {};
      for (int64_t tap = 0; tap <= before; tap++)
        sum = multiply_add(load<Floats>(weights + tap * channels + i), load<Floats>(row + (tap - before) * width + i), sum);
      store(to + i, times_sigmoid(sum, sum));
    }
    for (float* unit = to; unit <= to + keys; unit += keys) {
      Floats squares = {};
      for (int64_t i = 0; i < keys; i += LANES) squares = multiply_add(load<Floats>(unit + i), load<Floats>(unit + i), squares);
      const float factor = 1 / sqrtf((total(squares) + 1e-6f) * (unit == to ? state.key_size : 1));
      for (int64_t i = 0; i < keys; i += LANES) store(unit + i, load<Floats>(unit + i) * factor);
    }
    for (int64_t own = 0, strength = channels, step = channels + room(sharing); own < sharing; own++, strength++, step++) {
      float log_rate[LANES], bias[LANES];
      read_values(call.type, state.log_rates, key_head * sharing + own, 1, log_rate);
      read_values(call.type, state.time_biases, key_head * sharing + own, 1, bias);
      const float time = row[step] + *bias;
      to[strength] = 1 / (1 + expf(-row[strength]));
      to[step] = expf(-expf(*log_rate) * (time > 20 ? time : log1pf(expf(time))));
    }
  }

  struct Run {
    const float* rows;
    int64_t count, first_row;
    int64_t replayed, settled;  // how many of its tokens are; these may be any number
    int64_t key_head;
  };

  // Takes some columns of one matrix through a run. Each sweep also finds what the next token's key recalls.
  __attribute__((noinline)) void pass_by(const Run& run, int64_t own, int64_t column, float* matrices, float* spare) const {
    const int64_t depth = state.key_size, place = own * matrix + column / STRIP * STRIP * depth + column % STRIP;
    float* from = matrices + place;
    const float* row = run.rows;
    Floats recalled[VECTORS] = {};
    ROLLED_FOR (int64_t i = 0; i < depth; i++)
      UNROLLED_FOR (int v = 0; v < VECTORS; v++)
        recalled[v] = multiply_add(splat(row[keys + i]), load<Floats>(from + i * STRIP + v * LANES), recalled[v]);

    for (int64_t token = 0; token < run.count; token++, row += width) {
      const float *key = row + keys, *next_key = key + (token + 1 < run.count ? width : 0);
      const Floats decay = splat(row[channels + room(sharing) + own]);
      float* to = token < run.settled ? from : spare;
      Floats corrections[VECTORS], results[VECTORS] = {};
      UNROLLED_FOR (int v = 0; v < VECTORS; v++) {
        const Floats value = load<Floats>(row + 2 * keys + own * columns + column + v * LANES);
        corrections[v] = (value - decay * recalled[v]) * row[channels + own], recalled[v] = Floats{};
      }
      auto sweep = [&](bool fetches) INLINED {
        ROLLED_FOR (int64_t i = 0; i < depth; i++)
          UNROLLED_FOR (int v = 0; v < VECTORS; v++) {
            const int64_t at = i * STRIP + v * LANES;
            if (fetches && v * LANES % 16 == 0) prefetch_far(from + at, depth * STRIP * sizeof(float));  // the next strip
            const Floats entry = multiply_add(splat(key[i]), corrections[v], load<Floats>(from + at) * decay);
            store(to + at, entry);
            results[v] = multiply_add(splat(row[i]), entry, results[v]);
            recalled[v] = multiply_add(splat(next_key[i]), entry, recalled[v]);
          }
      };
      token ? sweep(false) : sweep(true);
      from = to;
      if (token < run.replayed) continue;

      alignas(64) float result[VECTORS * LANES];
      UNROLLED_FOR (int v = 0; v < VECTORS; v++) store(result + v * LANES, results[v]);
      const int64_t head = run.key_head * sharing + own, slot = batch.snapshots[run.first_row + token];
      out.write(run.first_row + token, head * state.size + column, min(VECTORS * LANES, state.size - column), result);
      for (int64_t i = 0; slot >= 0 && i < depth; i++)
        memcpy(record_of(slot, run.key_head) + place + i * STRIP, from + i * STRIP, sizeof result);
    }
  }
};

inline Status delta_rule_step(Workspace& work, const Step& step) {
  const State& state = step.state;
  Rows normed, inputs[MOST_INPUTS] = {};
  const Rows results = work.new_rows(work.rows, state.heads * state.size);
  TRY(work.normed(step.norm, normed));
  TRY(work.project(step.main.inputs, MOST_INPUTS, normed, inputs, {&step.main.output, 1}));
  TRY(Recurrence(work.pass, state, inputs, results).run());
  TRY(work.for_each(work.rows, results.stride, [&](int64_t row, float* values, float* gates) {
    for (int64_t first = 0; first < results.stride; first += state.size) {
      results.read(row, first, state.size, values);
      normalize(step.value_norm, work.type, values, state.size, gates);
      inputs[3].read(row, first, state.size, gates);
      apply_gate({1, 0, INFINITE, 0, 0}, gates, values, state.size);
      results.write(row, first, state.size, gates);
    }
  }));
  return work.finish(step, results);
}

}  // namespace
}  // namespace qsdk
