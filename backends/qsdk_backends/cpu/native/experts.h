// A product with a stack of experts: each row of the result comes from one. Compiled for the baseline processor.
#pragma once
#include <stdlib.h>
#include <string.h>

#include "abi.h"

namespace qsdk {
namespace {

class Routed {
 public:
  // `call` describes the first expert, and all of the rows.
  Routed(const Call& call, const Stack& stack) : call(call), stack(stack), size(call.type == FLOAT32 ? 4 : 2) {}
  ~Routed() { free(order); }

  Status multiply() {
    for (int64_t row = 0; row < call.rows; row++)
      if (uint64_t(stack.chosen[row]) >= uint64_t(stack.experts)) return BAD_EXPERT;
    // Sorted, so that the time follows the rows and not the number of experts.
    if (!(order = (Route*)malloc(call.rows * (sizeof(Route) + sizeof(int64_t)) + sizeof(int64_t))))
      return OUT_OF_MEMORY;
    for (int64_t row = 0; row < call.rows; row++) order[row] = {stack.chosen[row], row};
    qsort(order, call.rows, sizeof(Route), [](const void* left, const void* right) {
      const Route a = *(const Route*)left, b = *(const Route*)right;
      return (a.expert != b.expert ? a.expert < b.expert : a.row < b.row) ? -1 : 1;
    });
    starts = (int64_t*)(order + call.rows);
    for (int64_t i = 0; i < call.rows; i++)
      if (i == 0 || order[i].expert != order[i - 1].expert) starts[busy++] = i;
    starts[busy] = call.rows;

    // Small experts with a few rows each go whole to a thread, which saves waking the others for every one.
    const bool small = call.n * call.k <= 1 << 22 && call.rows <= 4 * busy;
    shared_out = small && busy >= 4 * call.threads;
    run_on_threads(shared_out ? call.threads : 1, [](void* self, int64_t) { ((Routed*)self)->work(); }, this);
    return Status(failure);
  }

 private:
  struct Route {
    int64_t expert, row;
  };

  const Call& call;
  const Stack& stack;
  const int64_t size;  // of an element of x
  Route* order = nullptr;
  int64_t *starts = nullptr, busy = 0, next = 0;
  bool shared_out = false;
  int failure = OK;

  void work() {
    for (int64_t item; (item = __atomic_fetch_add(&next, 1, __ATOMIC_RELAXED)) < busy;)
      if (const Status status = one_expert(order + starts[item], starts[item + 1] - starts[item]))
        __atomic_store_n(&failure, status, __ATOMIC_RELAXED);
  }

  Status one_expert(const Route* routes, int64_t rows) const {
    const int64_t in = call.k * size, out = call.n * size;
    Call own = call;
    own.operation = PRODUCT, own.rows = rows, own.threads = shared_out ? 1 : call.threads;
    if (own.bias) own.bias = (const char*)call.bias + routes->expert * out;
    for (int part = 0; part < PARTS; part++)
      if (own.tensors[part]) own.tensors[part] = (const char*)call.tensors[part] + routes->expert * stack.strides[part];

    auto input = [&](int64_t i) { return (const char*)call.x + routes[i].row / stack.sharing * in; };
    if (rows == 1 || (stack.sharing == 1 && routes[rows - 1].row - routes->row == rows - 1)) {  // already side by side
      own.x = input(0), own.out = (char*)call.out + routes->row * out;
      return run_products(&own, 1);
    }
    char* gathered = (char*)malloc(rows * (in + out));
    if (!gathered) return OUT_OF_MEMORY;
    own.x = gathered, own.out = gathered + rows * in;
    for (int64_t i = 0; i < rows; i++) memcpy(gathered + i * in, input(i), in);
    const Status status = run_products(&own, 1);
    for (int64_t i = 0; i < rows; i++) memcpy((char*)call.out + routes[i].row * out, (char*)own.out + i * out, out);
    free(gathered);
    return status;
  }
};

}  // namespace
}  // namespace qsdk
