// An attention step, around the operators of its cache.
#pragma once
#include "attention.h"
#include "workspace.h"

namespace qsdk {
namespace {

class AttentionStep {
 public:
  AttentionStep(Workspace& work, const Step& step)
      : work(work), step(step), cache(step.cache), batch(work.pass.batch), rows(work.rows), size(cache.size) {}

  Status run() {
    const int count = input_count(step.main);
    Rows normed;
    TRY(work.normed(step.norm, normed));
    TRY(work.project(step.main.inputs, count, normed, inputs, {&step.main.output, 1}));
    if (step.latent.norm.weight) TRY(into_latent());
    if (count == 1) inputs[1] = inputs[0].from(cache.heads * size << step.gated);
    if (count < 3) inputs[2] = inputs[1].from(count == 1 ? cache.key_heads * size : 0);

    auto* queries = (float*)work.arena.take(rows * cache.heads * size * sizeof(float));
    Rows mixed = work.new_rows(rows, cache.heads * size);
    TRY(turn_and_write(queries));
    TRY(Attention(work.pass, cache, queries, mixed.data).run());
    if (step.gated) TRY(apply_gates(mixed));
    if (step.latent.norm.weight) TRY(out_of_latent(mixed));
    return work.finish(step, mixed);
  }

 private:
  Workspace& work;
  const Step& step;
  const Cache& cache;
  const Batch& batch;
  const int64_t rows, size;
  Rows inputs[3] = {};  // the queries, keys and values
  Choice by_head;

  Status turn_and_write(float* queries) const {
    const int64_t sharing = cache.heads / cache.key_heads;
    // A write touches many cold lines, so it counts as more work than its length.
    return work.for_each(rows * cache.key_heads, 8 * room(size), [&](int64_t item, float* turned, float* spare) {
      const int64_t row = item % rows, key_head = item / rows;
      const float* cos = work.cosines(row, step.rope);
      auto turn = [&](int part, int64_t head, const Norm& norm) {
        inputs[part].read(row, head * size, size, turned);
        normalize(norm, work.type, turned, size, spare);
        rotate(turned, cos, cos + work.pairs, work.pass.decoder->ropes[step.rope].count);
      };
      float scale = cache.scale;
      if (step.query_gain) scale *= 1 + float(step.query_gain) * log1pf(batch.positions[row] / step.query_period);
      for (int64_t head = key_head * sharing; head < (key_head + 1) * sharing; head++) {
        float* query = queries + (row * cache.heads + head) * size;
        turn(0, head << step.gated, step.query_norm);
        for (int64_t i = 0; i < size; i++) query[i] = turned[i] * scale;
      }
      if (step.shares) return;
      float* value = turned + room(size);
      turn(1, key_head, step.key_norm);
      inputs[2].read(row, key_head * size, size, value);
      normalize(step.value_norm, work.type, value, size, spare);
      write_cache(cache, batch, row, key_head, turned, value, spare);
    });
  }

  Status apply_gates(Rows mixed) const {
    return work.for_each(rows * cache.heads, size, [&](int64_t item, float* values, float* gates) {
      const int64_t row = item / cache.heads, head = item % cache.heads;
      mixed.read(row, head * size, size, values);
      inputs[0].read(row, (2 * head + 1) * size, size, gates);
      for (int64_t i = 0; i < size; i += LANES)
        store(values + i, times_sigmoid(load<Floats>(values + i), load<Floats>(gates + i)));
      mixed.write(row, head * size, size, values);
    });
  }

  // Some columns of each head, each head as a row of its own.
  Status columns_of_heads(Rows from, int64_t first, int64_t count, Rows& to) {
    to = work.new_rows(rows * cache.heads, count);
    const Rows heads = {from.data, from.stride / cache.heads, from.type};
    return work.scale_and_norm(heads.from(first), rows * cache.heads, 1, {}, to);
  }

  // Leaves the queries and the key in `inputs`, as plain attention takes them.
  Status into_latent() {
    const Latent& latent = step.latent;
    const int64_t heads = cache.heads, plain = latent.keys.call.k, rank = latent.keys.call.n, turning = size - rank;
    Rows given = inputs[0], kept = inputs[1], plains, absorbed = {};
    if (exists(latent.queries)) TRY(work.project(&latent.queries, 1, inputs[0], &(given = {}), {}));
    auto* own_heads = (int64_t*)work.arena.take(rows * heads * sizeof(int64_t));
    TRY(columns_of_heads(given, 0, plain, plains));
    for (int64_t i = 0; i < rows * heads; i++) own_heads[i] = i % heads;
    TRY(work.project(&latent.keys, 1, plains, &absorbed, {}, by_head = {own_heads, heads, 1}));

    inputs[0] = work.new_rows(rows, heads * size), inputs[1] = work.new_rows(rows, size);
    return work.for_each(rows * (heads + 1), size, [&](int64_t item, float* values, float* spare) {
      const int64_t row = item / (heads + 1), head = item % (heads + 1);
      const bool is_key = head == heads;
      const Rows to = is_key ? inputs[1] : inputs[0].from(head * size);
      is_key ? kept.read(row, rank, turning, spare) : given.read(row, head * (plain + turning) + plain, turning, spare);
      for (int64_t i = 0; i < turning; i++) values[latent.interleaved ? i / 2 + i % 2 * turning / 2 : i] = spare[i];
      to.write(row, 0, turning, values);
      is_key ? kept.read(row, 0, rank, values) : absorbed.read(row * heads + head, 0, rank, values);
      if (is_key) normalize(latent.norm, work.type, values, rank, spare);
      to.write(row, turning, rank, values);
    });
  }

  Status out_of_latent(Rows& mixed) {
    const int64_t rank = step.latent.values.call.k;
    Rows latents;
    TRY(columns_of_heads(mixed, size - rank, rank, latents));
    return work.project(&step.latent.values, 1, latents, &(mixed = {}), {&step.main.output, 1}, by_head);
  }
};

}  // namespace
}  // namespace qsdk
