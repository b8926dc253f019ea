// Products with stacks of experts: each row of a result comes from one. Compiled for the baseline processor.
//
// They are one job, whose items are slices of the experts' outputs. So no thread waits between two experts.
#pragma once
#include <stdlib.h>
#include <string.h>

#include "abi.h"

namespace qsdk {
namespace {

class Routed {
 public:
  // Each call describes the first expert of its stack, and all of the rows.
  Routed(const Call* calls, const Stack* stacks, int count, Kernels* multiply)
      : calls(calls), stacks(stacks), count(count), multiply(multiply), size(calls->type == FLOAT32 ? 4 : 2) {}
  ~Routed() { free(routes), free(items); }

  Status run() {
    const int64_t rows = calls->rows;
    for (int64_t row = 0; row < rows; row++)
      if (uint64_t(stacks->chosen[row]) >= uint64_t(stacks->experts)) return BAD_EXPERT;
    routes = (Route*)malloc(rows * sizeof(Route));
    items = (Item*)malloc((rows + ITEMS_PER_THREAD * calls->threads) * sizeof(Item));
    if (!routes || !items) return OUT_OF_MEMORY;
    // Sorted, so that the time follows the rows and not the number of experts.
    for (int64_t row = 0; row < rows; row++) routes[row] = {stacks->chosen[row], row};
    qsort(routes, rows, sizeof(Route), [](const void* left, const void* right) {
      const Route a = *(const Route*)left, b = *(const Route*)right;
      return (a.expert != b.expert ? a.expert < b.expert : a.row < b.row) ? -1 : 1;
    });
    cut();
    run_on_threads(item_count > 1 && !whole_team ? calls->threads : 1, [](void* self, int64_t) { ((Routed*)self)->work(); }, this);
    return Status(failure);
  }

 private:
  static constexpr int64_t ITEMS_PER_THREAD = 4;
  static constexpr int64_t READING = 4;  // an expert's weights take as long as this many rows

  struct Route {
    int64_t expert, row;
  };
  struct Item {
    const Route* routes;
    int64_t rows, first_tile, end_tile;
  };

  const Call* const calls;
  const Stack* const stacks;
  const int count;
  Kernels* const multiply;
  const int64_t size;  // of an element of x
  Route* routes = nullptr;
  Item* items = nullptr;
  int64_t item_count = 0, next = 0;
  bool whole_team = false;  // the experts cannot be sliced, so each in turn gets every thread
  int failure = OK;

  int64_t tiles() const { return (calls->n + TILE - 1) / TILE; }

  void cut() {
    const int64_t rows = calls->rows, wanted = calls->threads > 1 ? ITEMS_PER_THREAD * calls->threads : 1;
    for (int i = 0; i < count; i++) whole_team |= calls[i].codebooks || calls[i].n != calls->n;
    int64_t work = rows;
    for (int64_t i = 0; i < rows; i++) work += READING * (!i || routes[i].expert != routes[i - 1].expert);
    for (int64_t first = 0, end = 0; first < rows; first = end) {
      while (end < rows && routes[end].expert == routes[first].expert) end++;
      int64_t slices = whole_team ? 1 : (wanted * (end - first + READING) + work - 1) / work;
      if (slices > tiles()) slices = tiles();
      for (int64_t slice = 0; slice < slices; slice++)
        items[item_count++] = {routes + first, end - first, tiles() * slice / slices, tiles() * (slice + 1) / slices};
    }
  }

  void work() {
    for (int64_t item; (item = __atomic_fetch_add(&next, 1, __ATOMIC_RELAXED)) < item_count;)
      if (const Status status = one_item(items[item])) __atomic_store_n(&failure, status, __ATOMIC_RELAXED);
  }

  // Of one stack, with no buffers yet.
  Call slice_of(int which, const Item& item) const {
    Call own = calls[which];
    const int64_t first = item.first_tile * TILE, expert = item.routes->expert;
    const bool is_dense = !own.present;
    if (own.bias) own.bias = (const char*)own.bias + (expert * own.n + first) * size;
    for (int part = 0; part < PARTS; part++) {
      const int64_t stride = stacks[which].strides[part];
      const int64_t skipped = is_dense ? stride / own.n * first : part < TABLE ? stride / tiles() * item.first_tile : 0;
      if (own.tensors[part]) own.tensors[part] = (const char*)own.tensors[part] + expert * stride + skipped;
    }
    own.n = (item.end_tile < tiles() ? item.end_tile * TILE : own.n) - first;
    own.operation = PRODUCT, own.rows = item.rows, own.threads = whole_team ? own.threads : 1;
    return own;
  }

  Status one_item(const Item& item) const {
    const int64_t in = calls->k * size, rows = item.rows;
    auto input = [&](int64_t i) { return (const char*)calls->x + item.routes[i].row / stacks->sharing * in; };
    auto output = [&](int which, int64_t i) {
      return (char*)calls[which].out + (item.routes[i].row * calls[which].n + item.first_tile * TILE) * size;
    };
    Call own[MOST_INPUTS];
    int64_t width = calls->k;
    for (int which = 0; which < count; which++) {
      own[which] = slice_of(which, item);
      own[which].x = input(0), own[which].out = output(which, 0), width += own[which].n;
    }
    if (rows == 1) return multiply(own, count);

    char* gathered = (char*)malloc(rows * width * size);
    if (!gathered) return OUT_OF_MEMORY;
    for (int64_t i = 0; i < rows; i++) memcpy(gathered + i * in, input(i), in);
    char* results = gathered + rows * in;
    for (int which = 0; which < count; results += rows * own[which++].n * size)
      own[which].x = gathered, own[which].out = results;
    const Status status = multiply(own, count);
    for (int which = 0; which < count; which++)
      for (int64_t i = 0, out = own[which].n * size; i < rows; i++)
        memcpy(output(which, i), (char*)own[which].out + i * out, out);
    free(gathered);
    return status;
  }
};

}  // namespace
}  // namespace qsdk
