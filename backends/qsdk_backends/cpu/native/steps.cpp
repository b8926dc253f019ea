// The part that runs a list of fused steps.
#include "attention.h"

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
  } slots[16] = {};
  int used = 0;
};

// Rows of the pass's type, which may lie side by side with others.
struct Rows {
  char* data;
  int64_t stride;
};

class Runner {
 public:
  explicit Runner(const Pass& pass) : pass(pass), type(pass.call.type), bytes(size_of(type)), width(pass.call.k) {}

  Status run() {
    memcpy(pass.call.out, pass.call.x, pass.call.rows * width * bytes);
    const Past* past = pass.pasts();
    for (const Step* step = pass.steps; step < pass.steps + pass.count; step++) {
      const int64_t batches = step->heads ? 1 : ceil_div(pass.call.rows, step->top ? 4 * BATCH_ROWS : BATCH_ROWS);
      for (int64_t first = 0, size = ceil_div(pass.call.rows, batches); first < pass.call.rows; first += size) {
        x = (char*)pass.call.out + first * width * bytes, rows = min(size, pass.call.rows - first);
        arena.reset();
        next = step + 1 < pass.steps + pass.count ? Due{step[1].main.inputs, 3} : Due{};
        TRY(step->heads                ? attend(*step, *past++)
            : step->main.output.call.n ? feed_forward(*step)
                                       : normalized(step->norm, x));
      }
    }
    return OK;
  }

 private:
  const Pass& pass;
  const Type type;
  const int64_t bytes, width;
  Arena arena;
  char* x = nullptr;  // the rows that the step adds to
  int64_t rows = 0;
  Due next = {};  // the inputs of the step after this one

  // Calls body(index, a, b), with room for `length` floats in each of a and b.
  template <class Body>
  Status for_each(int64_t count, int64_t length, const Body& body) const {
    if (arena.failed) return OUT_OF_MEMORY;
    return for_each_item(threads_for(pass.call, 8 * count * length), count, 2 * room(length),
                         [&](int64_t index, float* scratch) { body(index, scratch, scratch + room(length)); });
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
                 const int64_t* chosen = nullptr, int64_t top = 1, int64_t sharing = 1) {
    Call calls[3];
    int count = 0;
    for (; count < parts && projections[count].call.n; count++) {
      Call& call = calls[count] = projections[count].call;
      call.x = from, call.rows = rows * top, call.threads = pass.call.threads;
      to[count] = {arena.take(call.rows * call.n * bytes), call.n}, call.out = to[count].data;
    }
    for (int part = 1; count == 1 && part < parts; part++)
      to[part] = {to[part - 1].data + widths[part - 1] * bytes, to[0].stride};
    if (arena.failed) return OUT_OF_MEMORY;
    expect(rows == 1 ? then : Due{});
    if (!chosen) return run_products(calls, count);
    for (int i = 0; i < count; i++) {
      Stack stack = projections[i].stack;
      stack.sharing = sharing, stack.chosen = chosen;
      TRY(run_experts(calls[i], stack));
    }
    return OK;
  }

  Status attend(const Step& step, const Past& past) {
    const int64_t size = step.head_size, widths[] = {step.heads * size, step.key_heads * size, step.key_heads * size};
    char* inputs = arena.take(rows * max(width, widths[0]) * bytes);
    auto* queries = (float*)arena.take(rows * widths[0] * sizeof(float));
    Rows heads[3], update;
    TRY(normalized(step.norm, inputs));
    TRY(project(step.main.inputs, 3, widths, inputs, heads, {&step.main.output, 1}));
    TRY(for_each(rows, widths[0] + 2 * widths[1], [&](int64_t row, float* spare, float* cos) {
      const int64_t sequence = row / pass.tokens, token = row % pass.tokens;
      const int64_t angles = sequence * past.angle_stride + token * past.rotated;
      float *sin = cos + size, *key = spare + size;
      read_values(type, past.cos, angles, past.rotated, cos), read_values(type, past.sin, angles, past.rotated, sin);
      auto turn = [&](int part, int64_t head, const Norm& norm, float* values) {
        read_values(type, heads[part].data, row * heads[part].stride + head * size, size, values);
        normalize(norm, type, values, size, spare);
        rotate(values, cos, sin, past.rotated / 2);
      };
      for (int64_t head = 0; head < step.heads; head++) {
        float* query = queries + row * widths[0] + head * size;
        turn(0, head, step.query_norm, query);
        for (int64_t i = 0; i < size; i += LANES) store(query + i, load<Floats>(query + i) * float(step.scale));
      }
      for (int64_t head = 0; head < step.key_heads; head++) {
        const int64_t at =
            sequence * past.batch_stride + head * past.head_stride + (past.length - pass.tokens + token) * size;
        turn(1, head, step.key_norm, key);
        write_values(type, past.keys, at, size, key);
        memcpy((char*)past.values + at * bytes, heads[2].data + (row * heads[2].stride + head * size) * bytes,
               size * bytes);
      }
    }));
    TRY(Attention(pass, step, past, queries, inputs).run());
    TRY(project(&step.main.output, 1, &width, inputs, &update, next));
    return add(step.post_norm, update.data);
  }

  Status gated(const Network& network, const char* from, Rows& to, const int64_t* chosen = nullptr, int64_t top = 1) {
    constexpr int64_t PIECE = 1024;
    const int64_t inner = network.output.call.k, widths[] = {inner, inner}, pieces = ceil_div(inner, PIECE);
    Rows halves[2];
    char* activated = arena.take(rows * top * inner * bytes);
    TRY(project(network.inputs, 2, widths, from, halves, {&network.output, 1}, chosen, top, top));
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
    return project(&network.output, 1, &width, activated, &to, next, chosen, top);
  }

  // A small dense product, rounded to the pass's type as a packed one's result is. `spare` has room for a row.
  void score(const Dense& dense, const float* values, float* spare, float* scores) const {
    if (dense.bias) read_values(type, dense.bias, 0, dense.n, scores);
    else memset(scores, 0, room(dense.n) * sizeof(float));
    for (int64_t output = 0; output < dense.n; output++) {
      read_values(type, dense.weight, output * width, width, spare);
      Floats sums = {};
      for (int64_t i = 0; i < width; i += LANES)
        sums = multiply_add(load<Floats>(spare + i), load<Floats>(values + i), sums);
      scores[output] += total(sums);
    }
    write_values(type, spare, 0, dense.n, scores), read_values(type, spare, 0, dense.n, scores);
  }

  // Each row's experts and their weights, and after those the weight of the shared network.
  Status route(const Step& step, const char* from, int64_t* chosen, float* weights) const {
    const int64_t experts = step.router.n, length = max(width, experts);
    return for_each(rows, 8 * room(length), [&](int64_t row, float* values, float* spare) {
      float *scores = values + room(length), *own = weights + row * (step.top + 1), sum = 0;
      int64_t* picks = chosen + row * step.top;
      read_values(type, from, row * width, width, values);
      own[step.top] = 1;
      if (step.shared_gate.n) score(step.shared_gate, values, spare, scores), own[step.top] /= 1 + expf(-scores[0]);
      score(step.router, values, spare, scores);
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

Status QSDK_PART(const Pass& pass) { return Runner(pass).run(); }

}  // namespace qsdk
