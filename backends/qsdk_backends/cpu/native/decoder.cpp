// The part that runs a decoder, from token ids to logits, and the operators of its cache and its state.
#include "attention_step.h"
#include "feed_forward.h"
#include "recurrence.h"

namespace qsdk {
namespace {

class Runner : Workspace {
 public:
  explicit Runner(const Pass& pass) : Workspace(pass), decoder(*pass.decoder), batch(this->pass.batch) {}

  Status decode() {
    const Step* cut = decoder.steps + decoder.remembering_steps;
    x = lasting_rows(width), rows = pass.call.rows;
    TRY(find_angles());
    TRY(embed(decoder.embedding, x));
    if (exists(decoder.layer_projection)) TRY(find_layer_inputs());
    TRY(run_steps(decoder.steps, cut));
    if (!batch.wanted_count) return OK;
    if (batch.wanted_count < rows) TRY(keep_only_wanted());
    TRY(run_steps(cut, decoder.steps + decoder.step_count));
    return write_logits();
  }

 private:
  const Decoder& decoder;
  Batch& batch;

  Rows lasting_rows(int64_t length) { return {lasting.take(pass.call.rows * length * size_of(type)), length, type}; }

  Status find_angles() {
    for (int64_t index = 0; index < decoder.rope_count; index++) pairs = max(pairs, decoder.ropes[index].count);
    angles = (float*)lasting.take((rows * decoder.rope_count * 2 * pairs + 1) * sizeof(float));
    return for_each(rows, 64 * pairs, [&](int64_t row, float*, float*) {
      for (int64_t index = 0; index < decoder.rope_count; index++) {
        const Rope& rope = decoder.ropes[index];
        const float* frequencies = batch.long_rope[row] ? rope.long_frequencies : rope.frequencies;
        float *cos = cosines(row, index), *sin = cos + pairs;
        for (int64_t i = 0; i < rope.count; i++) {
          const float angle = batch.positions[row] * frequencies[i];
          cos[i] = cosf(angle) * float(rope.scale), sin[i] = sinf(angle) * float(rope.scale);
        }
      }
    });
  }

  Status embed(const Embedding& embedding, Rows to) {
    Call call = embedding.table.call;
    auto* indices = (int64_t*)arena.take(rows * sizeof(int64_t));
    if (arena.failed || lasting.failed) return OUT_OF_MEMORY;
    for (int64_t row = 0; row < rows; row++)
      if (uint64_t(indices[row] = batch.tokens[row]) >= uint64_t(call.n)) return BAD_ROW;
    call.x = indices, call.out = to.data, call.rows = rows, call.threads = pass.call.threads;
    const bool dense = embedding.table.dense;
    if (!dense) TRY(run_products(&call, 1));
    return for_each(rows, call.k, [&](int64_t row, float* values, float*) {
      read_values(type, dense ? call.tensors[0] : to.data, (dense ? indices[row] : row) * call.k, call.k, values);
      for (int64_t i = 0; i < call.k; i++) values[i] *= float(embedding.scale);
      to.write(row, 0, call.k, values);
    });
  }

  Status find_layer_inputs() {
    const int64_t length = decoder.layer_projection.call.n, size = decoder.layer_input_size;
    Rows projected = {};
    TRY(embed(decoder.layer_embedding, layer_inputs = lasting_rows(length)));
    TRY(project(&decoder.layer_projection, 1, x, &projected, {decoder.steps->main.inputs, MOST_INPUTS}));
    return for_each(rows * length / size, size, [&](int64_t item, float* values, float* spare) {
      projected.read(0, item * size, size, values);
      normalize(decoder.layer_norm, type, values, size, spare);
      layer_inputs.read(0, item * size, size, spare);
      for (int64_t i = 0; i < size; i += LANES)
        store(values + i, (load<Floats>(values + i) + load<Floats>(spare + i)) * 0.70710678f);
      layer_inputs.write(0, item * size, size, values);
    });
  }

  // The steps that are left keep nothing, so no other token matters any more.
  Status keep_only_wanted() {
    auto* positions = (int32_t*)lasting.take((batch.wanted_count + batch.sequence_count + 1) * sizeof(int32_t));
    if (lasting.failed) return OUT_OF_MEMORY;
    int32_t* starts = positions + batch.wanted_count;
    memset(starts, 0, (batch.sequence_count + 1) * sizeof(int32_t));
    const Rows all_angles = {(char*)angles, decoder.rope_count * 2 * pairs, FLOAT32}, moved[] = {x, layer_inputs, all_angles};
    for (int64_t i = 0; i < batch.wanted_count; i++) {
      const int64_t row = batch.wanted[i];
      for (const Rows& each : moved)
        if (each.data) memmove(each.below(i).data, each.below(row).data, each.stride * size_of(each.type));
      positions[i] = batch.positions[row], starts[batch.sequences[row] + 1]++;
    }
    for (int64_t sequence = 0; sequence < batch.sequence_count; sequence++) starts[sequence + 1] += starts[sequence];
    batch.positions = positions, batch.starts = starts, pass.call.rows = rows = batch.wanted_count;
    return OK;
  }

  Status run_steps(const Step* step, const Step* end) {
    const Rows all = x, all_inputs = layer_inputs;
    const int64_t count = rows;
    for (; step < end; step++) {
      next = due_after(step);
      const int64_t most = step->kind != FEED_FORWARD ? count : step->routing.top ? 4 * BATCH_ROWS : BATCH_ROWS;
      for (int64_t first = 0, size = ceil_div(count, ceil_div(count, most)); first < count; first += size) {
        x = all.below(first), layer_inputs = all_inputs.below(first), rows = min(size, count - first);
        arena.reset();
        TRY(run_step(*step));
      }
    }
    x = all, layer_inputs = all_inputs, rows = count;
    return OK;
  }

  Due due_after(const Step* step) const {
    while (++step < decoder.steps + decoder.step_count)
      if (exists(step->main.output)) return {step->main.inputs, MOST_INPUTS};
    return {&decoder.head, 1};
  }

  Status run_step(const Step& step) {
    float factor[LANES];
    switch (step.kind) {
      case ATTENTION: return AttentionStep(*this, step).run();
      case DELTA_RULE: return delta_rule_step(*this, step);
      case FEED_FORWARD: return FeedForwardStep(*this, step).run();
      case NORM: return scale_and_norm(x, rows, 1, step.norm, x);
      default: return read_values(type, step.norm.weight, 0, 1, factor), scale_and_norm(x, rows, *factor, {}, x);
    }
  }

  Status write_logits() {
    constexpr int64_t PIECE = 4096;
    const int64_t count = rows * (exists(decoder.head) ? decoder.head.call.n : width);
    Rows logits = x;
    arena.reset();
    if (exists(decoder.head)) {
      logits.data = type == FLOAT32 ? (char*)pass.call.out : nullptr;
      TRY(project(&decoder.head, 1, x, &logits, {}));
    }
    if (logits.data == pass.call.out && !decoder.softcap) return OK;
    return for_each(ceil_div(count, PIECE), PIECE, [&](int64_t piece, float* values, float*) {
      const int64_t length = min(PIECE, count - piece * PIECE);
      logits.read(0, piece * PIECE, length, values);
      for (int64_t i = 0; decoder.softcap && i < length; i += LANES)
        store(values + i, soft_capped(load<Floats>(values + i), decoder.softcap));
      write_values(FLOAT32, pass.call.out, piece * PIECE, length, values);
    });
  }
};

Status write_alone(const Pass& pass) {
  const Cache& cache = *pass.cache;
  const Workspace work(pass);
  return work.for_each(pass.call.rows * cache.key_heads, 2 * room(cache.size), [&](int64_t item, float* key, float* spare) {
    float* value = key + room(cache.size);
    read_values(work.type, pass.call.x, item * cache.size, cache.size, key);
    read_values(work.type, pass.others[0], item * cache.size, cache.size, value);
    write_cache(cache, pass.batch, item / cache.key_heads, item % cache.key_heads, key, value, spare);
  });
}

Status attend_alone(const Pass& pass) {
  const int64_t count = pass.call.rows * pass.cache->heads * pass.cache->size;
  const Scratch queries(room(count));
  if (!queries) return OUT_OF_MEMORY;
  read_values(pass.call.type, pass.call.x, 0, count, queries.data());
  for (int64_t i = 0; i < count; i++) queries.data()[i] *= float(pass.cache->scale);
  return Attention(pass, *pass.cache, queries.data(), pass.call.out).run();
}

Status advance_alone(const Pass& pass) {
  const State& state = *pass.state;
  const int64_t values = state.heads * state.size;
  const Type type = pass.call.type;
  const Rows inputs[] = {{(char*)pass.call.x, 2 * state.key_heads * state.key_size + values, type},
                         {(char*)pass.others[0], state.heads, type},
                         {(char*)pass.others[1], state.heads, type}};
  return Recurrence(pass, state, inputs, {(char*)pass.call.out, values, type}).run();
}

}  // namespace

Status QSDK_PART(const Pass& pass) {
  switch (pass.call.operation) {
    case DECODE: return Runner(pass).decode();
    case ATTEND: return attend_alone(pass);
    case ADVANCE: return advance_alone(pass);
    default: return write_alone(pass);
  }
}

}  // namespace qsdk
