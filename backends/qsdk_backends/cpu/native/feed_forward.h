// A feed-forward step: one gated network, or a mixture of them.
#pragma once
#include "paging.h"
#include "workspace.h"

namespace qsdk {
namespace {

// The highest of those that are not taken, which it then is.
inline int64_t take_best(const float* ranks, float* taken, int64_t count) {
  int64_t best = 0;
  while (best < count - 1 && taken[best]) best++;
  for (int64_t i = best + 1; i < count; i++)
    if (ranks[i] > ranks[best] && !taken[i]) best = i;
  taken[best] = 1;
  return best;
}

class FeedForwardStep {
 public:
  FeedForwardStep(Workspace& work, const Step& step)
      : work(work), step(step), routing(step.routing), rows(work.rows), width(work.width), top(routing.top) {}

  Status run() {
    Rows normed, update = {};
    TRY(work.normed(step.norm, normed));
    TRY(top ? mix(normed, update) : gated(step.main, normed, update, work.next));
    return work.add(step.post_norm, update);
  }

 private:
  Workspace& work;
  const Step& step;
  const Routing& routing;
  const int64_t rows, width, top;

  Status gated(const Network& network, Rows from, Rows& to, Due then, const int64_t* chosen = nullptr) {
    constexpr int64_t PIECE = 1024;
    const int64_t inner = network.output.call.k, pieces = ceil_div(inner, PIECE), each = chosen ? top : 1;
    const Rows activated = work.new_rows(rows * each, inner);
    Rows halves[2] = {};
    TRY(work.project(network.inputs, input_count(network), from, halves, {&network.output, 1}, {chosen, each, each}));
    if (step.layer_input >= 0) halves[1] = work.layer_inputs.from(step.layer_input * inner);
    else if (!halves[1].data) halves[1] = halves[0].from(inner);
    TRY(work.for_each(rows * each * pieces, 3 * PIECE, [&](int64_t item, float* gates, float* ups) {
      const int64_t row = item / pieces, first = item % pieces * PIECE, count = min(PIECE, inner - first);
      if (network.gate.interleaved) {
        halves[0].read(row, 2 * first, 2 * count, gates + PIECE);
        for (int64_t i = 0; i < room(count); i++)
          gates[i] = i < count ? gates[PIECE + 2 * i] : 0, ups[i] = i < count ? gates[PIECE + 2 * i + 1] : 0;
      } else {
        halves[0].read(row, first, count, gates);
        halves[1].read(row, first, count, ups);
      }
      apply_gate(network.gate, gates, ups, count);
      activated.write(row, first, count, gates);
    }));
    return work.project(&network.output, 1, activated, &to, then, {chosen, each, 1});
  }

  Status mix(Rows normed, Rows& to) {
    auto* chosen = (int64_t*)work.arena.take(rows * top * sizeof(int64_t));
    auto* weights = (float*)work.arena.take(rows * top * sizeof(float));
    const bool shares = exists(routing.shared.output);
    Rows for_router = normed, for_shared = normed, scores = {}, results = {}, shared = {}, opened = {};
    if (routing.router_norm.weight) TRY(work.normed(routing.router_norm, for_router));
    if (routing.shared_norm.weight) TRY(work.normed(routing.shared_norm, for_shared));
    TRY(work.project(&routing.router, 1, for_router, &scores, {}));
    TRY(work.for_each(rows, 8 * room(scores.stride), [&](int64_t row, float* values, float* spare) {
      scores.read(row, 0, scores.stride, values);
      route(values, scores.stride, spare, chosen + row * top, weights + row * top);
    }));
    if (is_paging()) page_in_experts(chosen, scores.stride);
    TRY(gated(step.main, normed, results, shares ? Due{routing.shared.inputs, MOST_INPUTS} : work.next, chosen));
    if (exists(routing.shared_gate)) TRY(work.project(&routing.shared_gate, 1, for_shared, &opened, {}));
    if (shares) TRY(gated(routing.shared, for_shared, shared, work.next));

    to = work.new_rows(rows, width);
    return work.for_each(rows, width, [&](int64_t row, float* sums, float* values) {
      auto add = [&](Rows from, int64_t at, float weight) {
        from.read(at, 0, width, values);
        for (int64_t i = 0; i < width; i += LANES)
          store(sums + i, multiply_add(load<Floats>(values + i), splat(weight), load<Floats>(sums + i)));
      };
      memset(sums, 0, room(width) * sizeof(float));
      for (int64_t slot = row * top; slot < (row + 1) * top; slot++) add(results, slot, weights[slot]);
      normalize(routing.post_norm, work.type, sums, width, values);
      if (opened.data) opened.read(row, 0, 1, values);
      if (shares) add(shared, row, opened.data ? 1 / (1 + expf(-*values)) : 1);
      to.write(row, 0, width, sums);
    });
  }

  // In the order in which they are used.
  void page_in_experts(const int64_t* chosen, int64_t experts) const {
    char* used = work.arena.take(experts);
    if (work.arena.failed) return;
    memset(used, 0, experts);
    for (int64_t slot = 0; slot < rows * top; slot++) used[chosen[slot]] = 1;
    for (int64_t e = 0; e < experts; e++)
      for (int i = 0; used[e] && i < input_count(step.main); i++) page_in(step.main.inputs[i], e);
    for (int64_t e = 0; e < experts; e++)
      if (used[e]) page_in(step.main.output, e);
  }

  // One token's experts and their weights. `shares` starts as its scores, and `spare` has room for four such rows.
  void route(float* shares, int64_t experts, float* spare, int64_t* chosen, float* weights) const {
    float *ranks = spare, *taken = spare + room(experts);
    into_shares(shares, experts);
    for (int64_t e = 0; e < experts; e++) ranks[e] = shares[e] + (routing.bias ? routing.bias[e] : 0), taken[e] = 0;
    if (routing.top_groups < routing.groups) bar_groups(ranks, taken, experts, taken + room(experts));
    float sum = 1e-20f;  // every sigmoid may be zero
    for (int64_t slot = 0; slot < top; slot++) sum += shares[chosen[slot] = take_best(ranks, taken, experts)];
    for (int64_t slot = 0; slot < top; slot++) {
      float gain[LANES] = {1};
      if (routing.gains) read_values(work.type, routing.gains, chosen[slot], 1, gain);
      weights[slot] = shares[chosen[slot]] / (routing.normalized ? sum : 1) * *gain;
    }
  }

  void into_shares(float* scores, int64_t experts) const {
    for (int64_t e = experts; e < room(experts); e++) scores[e] = -INFINITE;
    Floats most = splat(-INFINITE), sum = {};
    for (int64_t e = 0; e < experts; e += LANES) most = larger(most, load<Floats>(scores + e));
    const float best = largest(most);
    for (int64_t e = 0; e < experts; e += LANES) {
      const Floats score = load<Floats>(scores + e);
      const Floats share = routing.sigmoid ? times_sigmoid(splat(1), score) : exponential(score - best);
      store(scores + e, share), sum += share;
    }
    const float all = routing.sigmoid ? 1 : total(sum);
    for (int64_t e = 0; e < experts; e += LANES) store(scores + e, load<Floats>(scores + e) / all);
  }

  // Leaves the experts of all but the best groups as taken.
  void bar_groups(const float* ranks, float* taken, int64_t experts, float* spare) const {
    const int64_t size = experts / routing.groups;
    float *worths = spare, *kept = spare + routing.groups;
    for (int64_t group = 0; group < routing.groups; group++) {
      worths[group] = kept[group] = 0;
      for (int64_t i = 0; i <= routing.sigmoid; i++)
        worths[group] += ranks[group * size + take_best(ranks + group * size, taken + group * size, size)];
    }
    for (int64_t i = 0; i < routing.top_groups; i++) take_best(worths, kept, routing.groups);
    for (int64_t e = 0; e < experts; e++) taken[e] = !kept[e / size];
  }
};

}  // namespace
}  // namespace qsdk
