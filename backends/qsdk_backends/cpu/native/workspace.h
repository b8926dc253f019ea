// What the steps of one pass have in common: its rows, its memory, and the ways to project and norm those rows.
#pragma once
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
  } slots[32] = {};
  int used = 0;
};

// Each token's experts, if a product is with a stack. `sharing` rows of the result take each row of the input.
struct Choice {
  const int64_t* experts = nullptr;
  int64_t top = 1, sharing = 1;
};

// Rows that may lie side by side with others.
struct Rows {
  char* data;
  int64_t stride;
  Type type;

  void read(int64_t row, int64_t first, int64_t count, float* to) const {
    read_values(type, data, row * stride + first, count, to);
  }
  void write(int64_t row, int64_t first, int64_t count, const float* from) const {
    write_values(type, data, row * stride + first, count, from);
  }
  Rows from(int64_t column) const { return {data + column * size_of(type), stride, type}; }
  Rows below(int64_t row) const { return from(row * stride); }
};

inline bool exists(const Projection& projection) { return projection.call.n; }

inline int input_count(const Network& network) {
  int count = 0;
  while (count < MOST_INPUTS && exists(network.inputs[count])) count++;
  return count;
}

struct Workspace {
  Pass pass;  // after the last step that keeps anything, it has only the wanted tokens
  const Type type;
  const int64_t width;
  Arena arena, lasting;  // for one step, and for the pass
  Rows x = {};           // those that the step adds to
  int64_t rows = 0;
  Rows layer_inputs = {};   // of those rows
  float* angles = nullptr;  // [token][rope][the cosines, and then the sines]
  int64_t pairs = 0;        // the most that a rope turns
  Due next = {};            // the inputs of the step after this one

  explicit Workspace(const Pass& pass) : pass(pass), type(pass.call.type), width(pass.call.k) {}

  Rows new_rows(int64_t count, int64_t length) { return {arena.take(count * length * size_of(type)), length, type}; }

  float* cosines(int64_t row, int64_t rope) const {
    return angles + (row * pass.decoder->rope_count + rope) * 2 * pairs;
  }

  // Calls body(index, a, b), with room for `length` floats in each of a and b.
  template <class Body>
  Status for_each(int64_t count, int64_t length, const Body& body) const {
    if (arena.failed || lasting.failed) return OUT_OF_MEMORY;
    return for_each_item(threads_for(pass.call, 8 * count * length), count, 2 * room(length),
                         [&](int64_t index, float* scratch) { body(index, scratch, scratch + room(length)); });
  }

  // to = norm(scale * from)
  Status scale_and_norm(Rows from, int64_t count, float scale, const Norm& norm, Rows to) const {
    return for_each(count, to.stride, [&](int64_t row, float* values, float* spare) {
      from.read(row, 0, to.stride, values);
      for (int64_t i = 0; scale != 1 && i < to.stride; i += LANES) store(values + i, load<Floats>(values + i) * scale);
      normalize(norm, type, values, to.stride, spare);
      to.write(row, 0, to.stride, values);
    });
  }

  // x after a norm, which may be absent.
  Status normed(const Norm& norm, Rows& to) {
    to = norm.weight ? new_rows(rows, width) : x;
    return norm.weight ? scale_and_norm(x, rows, 1, norm, to) : OK;
  }

  Status add(const Norm& norm, Rows update) const {
    return for_each(rows, width, [&](int64_t row, float* values, float* spare) {
      update.read(row, 0, width, values);
      normalize(norm, type, values, width, spare);
      x.read(row, 0, width, spare);
      for (int64_t i = 0; i < width; i += LANES) store(values + i, load<Floats>(values + i) + load<Floats>(spare + i));
      x.write(row, 0, width, values);
    });
  }

  // Projections of one input. Those results that have no memory yet get some.
  Status project(const Projection* projections, int count, Rows from, Rows* to, Due then, Choice choice = {}) {
    Call calls[MOST_INPUTS];
    Stack stacks[MOST_INPUTS];
    for (int i = 0; i < count; i++) {
      Call& call = calls[i] = projections[i].call;
      const Type result = projections[i].dense ? call.scale_type : type;
      call.x = from.data, call.rows = rows * choice.top;
      call.threads = pass.call.threads, call.invariant = pass.call.invariant;
      to[i] = {to[i].data ? to[i].data : arena.take(call.rows * call.n * size_of(result)), call.n, result};
      call.out = to[i].data;
      if (choice.experts) stacks[i] = projections[i].stack, stacks[i].sharing = choice.sharing, stacks[i].chosen = choice.experts;
    }
    if (arena.failed) return OUT_OF_MEMORY;
    expect(rows <= 16 ? then : Due{});
    for (int first = 0, end = 0; first < count; first = end) {
      while (end < count && projections[end].dense == projections[first].dense) end++;
      Kernels* multiply = projections[first].dense ? dense_products : run_products;
      TRY(choice.experts ? run_experts(calls + first, stacks + first, end - first, multiply) : multiply(calls + first, end - first));
    }
    for (int i = 0; i < count; i++)
      if (projections[i].scale != 1 || projections[i].norm.weight)
        TRY(scale_and_norm(to[i], calls[i].rows, projections[i].scale, projections[i].norm, to[i]));
    return OK;
  }

  // The end of a step that adds to x.
  Status finish(const Step& step, Rows from) {
    Rows update = {};
    TRY(project(&step.main.output, 1, from, &update, next));
    return add(step.post_norm, update);
  }
};

}  // namespace
}  // namespace qsdk
