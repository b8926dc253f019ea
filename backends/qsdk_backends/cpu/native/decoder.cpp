// The part that runs a decoder, from token ids to logits, and the operators of its cache.
#include "attention.h"
#include "dense.h"

#define TRY(call) \
  if (const Status status = (call)) return status

namespace qsdk {
namespace {

// Memory that the steps of one pass take turns with, so that its pages are touched only once.
class Arena {
 public:
  ~Arena() {
    for (Slot& slot : slots) free(slot.memory);
  }
  void reset() { used = 0; }
  bool failed = false;

  char* take(int64_t bytes) {
    Slot& slot = slots[used++];
    if (slot.bytes < bytes) free(slot.memory), slot = {malloc(bytes + 64), bytes};
    failed |= !slot.memory;
    return (char*)round_up((intptr_t)slot.memory, 64);
  }

 private:
  struct Slot {
    void* memory;
    int64_t bytes;
  } slots[20] = {};
  int used = 0;
};

// Each token's experts, if a product is with a stack. `sharing` rows of the result take each row of the input.
struct Choice {
  const int64_t* experts = nullptr;
  int64_t top = 1, sharing = 1;
};

// Rows of the pass's type, which may lie side by side with others.
struct Rows {
  char* data;
  int64_t stride;
};

class Runner {
 public:
  explicit Runner(const Pass& pass)
      : pass(pass), batch(pass.batch), type(pass.call.type), bytes(size_of(type)), width(pass.call.k) {}

  Status decode() {
    const Decoder& decoder = *pass.decoder;
    const Step *end = decoder.steps + decoder.step_count, *attended = end;
    while (attended > decoder.steps && !attended[-1].cache.heads) attended--;
    char* all = lasting.take(pass.call.rows * width * bytes);
    x = all, rows = pass.call.rows;
    TRY(find_angles(decoder));
    TRY(embed(decoder));
    TRY(run_steps(decoder.steps, attended, all, pass.call.rows));
    if (!batch.wanted_count) return OK;
    for (int64_t i = 0; i < batch.wanted_count; i++)  // nothing from here on looks at other tokens
      memmove(all + i * width * bytes, all + batch.wanted[i] * width * bytes, width * bytes);
    TRY(run_steps(attended, end, all, batch.wanted_count));
    x = all, rows = batch.wanted_count;
    return write_logits(decoder);
  }

  Status write_alone() const {
    const Cache& cache = *pass.cache;
    return for_each(pass.call.rows * cache.key_heads, 2 * room(cache.size), [&](int64_t item, float* key, float* spare) {
      float* value = key + room(cache.size);
      read_values(type, pass.call.x, item * cache.size, cache.size, key);
      read_values(type, pass.values, item * cache.size, cache.size, value);
      write_cache(cache, batch, item / cache.key_heads, item % cache.key_heads, key, value, spare);
    });
  }

  Status attend_alone() {
    const int64_t count = pass.call.rows * pass.cache->heads * pass.cache->size;
    auto* queries = (float*)arena.take(room(count) * sizeof(float));
    if (arena.failed) return OUT_OF_MEMORY;
    read_values(type, pass.call.x, 0, count, queries);
    for (int64_t i = 0; i < count; i++) queries[i] *= float(pass.cache->scale);
    return Attention(pass, *pass.cache, queries, pass.call.out).run();
  }

 private:
  const Pass& pass;
  const Batch& batch;
  const Type type;
  const int64_t bytes, width;
  Arena arena, lasting;
  char* x = nullptr;  // the rows that the step adds to
  int64_t rows = 0;
  float* angles = nullptr;  // [token][rope][the cosines, and then the sines]
  int64_t pairs = 0;        // the most that a rope turns
  Due next = {};            // the inputs of the step after this one

  // Calls body(index, a, b), with room for `length` floats in each of a and b.
  template <class Body>
  Status for_each(int64_t count, int64_t length, const Body& body) const {
    if (arena.failed || lasting.failed) return OUT_OF_MEMORY;
    return for_each_item(threads_for(pass.call, 8 * count * length), count, 2 * room(length),
                         [&](int64_t index, float* scratch) { body(index, scratch, scratch + room(length)); });
  }

  float* cosines(int64_t row, int64_t rope) const {
    return angles + (row * pass.decoder->rope_count + rope) * 2 * pairs;
  }

  Status find_angles(const Decoder& decoder) {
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

  Status embed(const Decoder& decoder) {
    Call call = decoder.embedding.call;
    auto* indices = (int64_t*)arena.take(rows * sizeof(int64_t));
    if (arena.failed) return OUT_OF_MEMORY;
    for (int64_t row = 0; row < rows; row++)
      if (uint64_t(indices[row] = batch.tokens[row]) >= uint64_t(call.n)) return BAD_ROW;
    call.x = indices, call.out = x, call.rows = rows, call.threads = pass.call.threads;
    const void* dense = decoder.embedding.dense;
    if (!dense) TRY(run_products(&call, 1));
    return for_each(rows, width, [&](int64_t row, float* values, float*) {
      read_values(type, dense ? dense : x, (dense ? indices[row] : row) * width, width, values);
      for (int64_t i = 0; i < width; i++) values[i] *= float(decoder.embedding_scale);
      write_values(type, x, row * width, width, values);
    });
  }

  Status run_steps(const Step* step, const Step* end, char* all, int64_t count) {
    const Decoder& decoder = *pass.decoder;
    for (; step < end; step++) {
      const bool leads_to_head = step + 1 == decoder.steps + decoder.step_count || !step[1].main.output.call.n;
      next = leads_to_head ? Due{&decoder.head, 1} : Due{step[1].main.inputs, 3};
      const int64_t batches = step->cache.heads ? 1 : ceil_div(count, step->top ? 4 * BATCH_ROWS : BATCH_ROWS);
      for (int64_t first = 0, size = ceil_div(count, batches); first < count; first += size) {
        x = all + first * width * bytes, rows = min(size, count - first);
        arena.reset();
        TRY(step->cache.heads          ? attend(*step)
            : step->main.output.call.n ? feed_forward(*step)
                                       : normalized(step->norm, x));
      }
    }
    return OK;
  }

  Status write_logits(const Decoder& decoder) {
    constexpr int64_t PIECE = 4096;
    const int64_t count = rows * (decoder.head.call.n ? decoder.head.call.n : width);
    Rows logits = {x, width};
    arena.reset();
    char* direct = type == FLOAT32 && !decoder.softcap ? (char*)pass.call.out : nullptr;
    if (decoder.head.call.n) TRY(project(&decoder.head, 1, nullptr, x, &logits, {}, {}, direct));
    if (logits.data == direct) return OK;
    return for_each(ceil_div(count, PIECE), PIECE, [&](int64_t piece, float* values, float*) {
      const int64_t length = min(PIECE, count - piece * PIECE);
      read_values(type, logits.data, piece * PIECE, length, values);
      for (int64_t i = 0; decoder.softcap && i < length; i += LANES)
        store(values + i, soft_capped(load<Floats>(values + i), decoder.softcap));
      write_values(FLOAT32, pass.call.out, piece * PIECE, length, values);
    });
  }

  Status normalized(const Norm& norm, char* to) const {
    return for_each(rows, width, [&](int64_t row, float* values, float* spare) {
      read_values(type, x, row * width, width, values);
      normalize(norm, type, values, width, spare);
      write_values(type, to, row * width, width, values);
    });
  }

  Status add(const Norm& norm, const char* update) const {
    return for_each(rows, width, [&](int64_t row, float* values, float* spare) {
      read_values(type, update, row * width, width, values);
      normalize(norm, type, values, width, spare);
      read_values(type, x, row * width, width, spare);
      for (int64_t i = 0; i < width; i += LANES) store(values + i, load<Floats>(values + i) + load<Floats>(spare + i));
      write_values(type, x, row * width, width, values);
    });
  }

  // The projections that `from` feeds, one or several, as `parts` results of the given widths.
  Status project(const Projection* projections, int parts, const int64_t* widths, const char* from, Rows* to, Due then,
                 Choice choice = {}, char* out = nullptr) {
    Call calls[3];
    int count = 0;
    bool packed = true;
    for (; count < parts && projections[count].call.n; count++) {
      Call& call = calls[count] = projections[count].call;
      call.x = from, call.rows = rows * choice.top;
      call.threads = pass.call.threads, call.invariant = pass.call.invariant;
      to[count] = {out ? out : arena.take(call.rows * call.n * bytes), call.n}, call.out = to[count].data;
      packed &= !projections[count].dense;
    }
    for (int part = 1; count == 1 && part < parts; part++)
      to[part] = {to[part - 1].data + widths[part - 1] * bytes, to[0].stride};
    if (arena.failed) return OUT_OF_MEMORY;
    expect(rows <= 16 ? then : Due{});
    if (packed && !choice.experts) return run_products(calls, count);
    for (int i = 0; i < count; i++) {
      Stack stack = projections[i].stack;
      stack.sharing = choice.sharing, stack.chosen = choice.experts;
      TRY(choice.experts         ? run_experts(calls[i], stack)
          : projections[i].dense ? dense_product(calls[i], projections[i].dense)
                                 : run_products(calls + i, 1));
    }
    return OK;
  }

  Status attend(const Step& step) {
    const Cache& cache = step.cache;
    const int64_t size = cache.size, widths[] = {cache.heads * size, cache.key_heads * size, cache.key_heads * size};
    char* inputs = arena.take(rows * max(width, widths[0]) * bytes);
    auto* queries = (float*)arena.take(rows * widths[0] * sizeof(float));
    Rows heads[3], update;
    TRY(normalized(step.norm, inputs));
    TRY(project(step.main.inputs, 3, widths, inputs, heads, {&step.main.output, 1}));
    const int64_t sharing = cache.heads / cache.key_heads;
    // A write touches many cold lines, so it counts as more work than its length.
    TRY(for_each(rows * cache.key_heads, 8 * room(size), [&](int64_t item, float* turned, float* spare) {
      const int64_t row = item % rows, key_head = item / rows;
      const float* cos = cosines(row, step.rope);
      float* value = turned + room(size);
      auto turn = [&](int part, int64_t head, const Norm& norm) {
        read_values(type, heads[part].data, row * heads[part].stride + head * size, size, turned);
        normalize(norm, type, turned, size, spare);
        rotate(turned, cos, cos + pairs, pass.decoder->ropes[step.rope].count);
      };
      for (int64_t head = key_head * sharing; head < (key_head + 1) * sharing; head++) {
        float* query = queries + row * widths[0] + head * size;
        turn(0, head, step.query_norm);
        for (int64_t i = 0; i < size; i++) query[i] = turned[i] * float(cache.scale);
      }
      turn(1, key_head, step.key_norm);
      read_values(type, heads[2].data, row * heads[2].stride + key_head * size, size, value);
      write_cache(cache, batch, row, key_head, turned, value, spare);
    }));
    TRY(Attention(pass, cache, queries, inputs).run());
    TRY(project(&step.main.output, 1, &width, inputs, &update, next));
    return add(step.post_norm, update.data);
  }

  Status gated(const Network& network, const char* from, Rows& to, const int64_t* chosen = nullptr, int64_t top = 1) {
    constexpr int64_t PIECE = 1024;
    const int64_t inner = network.output.call.k, widths[] = {inner, inner}, pieces = ceil_div(inner, PIECE);
    Rows halves[2];
    char* activated = arena.take(rows * top * inner * bytes);
    TRY(project(network.inputs, 2, widths, from, halves, {&network.output, 1}, {chosen, top, top}));
    TRY(for_each(rows * top * pieces, 3 * PIECE, [&](int64_t item, float* gates, float* ups) {
      const int64_t row = item / pieces, first = item % pieces * PIECE, count = min(PIECE, inner - first);
      if (network.gate.interleaved) {
        read_values(type, halves[0].data, 2 * (row * inner + first), 2 * count, gates + PIECE);
        for (int64_t i = 0; i < room(count); i++)
          gates[i] = i < count ? gates[PIECE + 2 * i] : 0, ups[i] = i < count ? gates[PIECE + 2 * i + 1] : 0;
      } else {
        read_values(type, halves[0].data, row * halves[0].stride + first, count, gates);
        read_values(type, halves[1].data, row * halves[1].stride + first, count, ups);
      }
      apply_gate(network.gate, gates, ups, count);
      write_values(type, activated, row * inner + first, count, gates);
    }));
    return project(&network.output, 1, &width, activated, &to, next, {chosen, top, 1});
  }

  // Each row's experts and their weights, and after those the weight of the shared network.
  Status route(const Step& step, const char* from, int64_t* chosen, float* weights) {
    const int64_t experts = step.router.call.n;
    Rows scored, opened = {};
    TRY(project(&step.router, 1, nullptr, from, &scored, {}));
    if (step.shared_gate.call.n) TRY(project(&step.shared_gate, 1, nullptr, from, &opened, {}));
    return for_each(rows, 8 * room(experts), [&](int64_t row, float* scores, float* spare) {
      float *own = weights + row * (step.top + 1), sum = 0;
      int64_t* picks = chosen + row * step.top;
      if (opened.data) read_values(type, opened.data, row, 1, scores);
      own[step.top] = opened.data ? 1 / (1 + expf(-*scores)) : 1;
      read_values(type, scored.data, row * experts, experts, scores);
      memset(spare, 0, experts * sizeof(float));  // marks those taken
      for (int64_t slot = 0; slot < step.top; slot++) {
        int64_t best = -1;
        for (int64_t e = 0; e < experts; e++) best = !spare[e] && (best < 0 || scores[e] > scores[best]) ? e : best;
        picks[slot] = best, spare[best] = 1;
      }
      for (int64_t e = 0; e < experts; e++) sum += spare[e] || !step.normalized ? expf(scores[e] - scores[*picks]) : 0;
      for (int64_t slot = 0; slot < step.top; slot++) own[slot] = expf(scores[picks[slot]] - scores[*picks]) / sum;
    });
  }

  Status feed_forward(const Step& step) {
    char* inputs = arena.take(rows * width * bytes);
    Rows update, shared = {};
    TRY(normalized(step.norm, inputs));
    if (!step.top) {
      TRY(gated(step.main, inputs, update));
      return add(step.post_norm, update.data);
    }
    auto* chosen = (int64_t*)arena.take(rows * step.top * sizeof(int64_t));
    auto* weights = (float*)arena.take(rows * (step.top + 1) * sizeof(float));
    TRY(route(step, inputs, chosen, weights));
    TRY(gated(step.main, inputs, update, chosen, step.top));
    if (step.shared.output.call.n) TRY(gated(step.shared, inputs, shared));
    TRY(for_each(rows, width, [&](int64_t row, float* sums, float* values) {
      memset(sums, 0, room(width) * sizeof(float));
      for (int64_t slot = 0; slot < step.top + !!shared.data; slot++) {
        if (slot < step.top) read_values(type, update.data, (row * step.top + slot) * width, width, values);
        else read_values(type, shared.data, row * width, width, values);
        const Floats weight = splat(weights[row * (step.top + 1) + slot]);
        for (int64_t i = 0; i < width; i += LANES)
          store(sums + i, multiply_add(load<Floats>(values + i), weight, load<Floats>(sums + i)));
      }
      write_values(type, inputs, row * width, width, sums);
    }));
    return add(step.post_norm, inputs);
  }
};

}  // namespace

Status QSDK_PART(const Pass& pass) {
  Runner runner(pass);
  if (pass.call.operation == DECODE) return runner.decode();
  return pass.call.operation == ATTEND ? runner.attend_alone() : runner.write_alone();
}

}  // namespace qsdk
