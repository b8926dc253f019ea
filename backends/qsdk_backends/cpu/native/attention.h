// Attention over a cache. Each key and value is read once for all the query heads that share it.
#pragma once
#include <utility>

#include "rows.h"

namespace qsdk {
namespace {

// The even or the odd lanes of a, and then of b.
template <int ODD, size_t... I>
INLINE Floats every_other(Floats a, Floats b, std::index_sequence<I...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, (2 * I + ODD)...);
#else
  return __builtin_shuffle(a, b, Ints{int(2 * I + ODD)...});
#endif
}

// Lane i is the total of `vectors[i]`, if COUNT is LANES.
template <int COUNT>
INLINE Floats totals(const Floats* vectors) {
  if constexpr (COUNT == 1) {
    return *vectors;
  } else {
    const Floats a = totals<COUNT / 2>(vectors), b = totals<COUNT / 2>(vectors + COUNT / 2);
    return every_other<0>(a, b, std::make_index_sequence<LANES>()) +
           every_other<1>(a, b, std::make_index_sequence<LANES>());
  }
}

class Attention {
 public:
  // `queries` are scaled floats, and `out` is in the pass's type. Both are [batch][token][head][size].
  Attention(const Pass& pass, const Step& step, const Past& past, const float* queries, void* out)
      : pass(pass),
        step(step),
        past(past),
        queries(queries),
        out(out),
        size(step.head_size),
        sharing(step.heads / step.key_heads),
        count(pass.tokens * sharing),
        before(past.length - pass.tokens) {}

  Status run() const {
    const int64_t work = 4 * pass.call.rows * step.heads * size * (past.length - first_key(0));
    return count <= FEW ? few(threads_for(pass.call, work)) : many(threads_for(pass.call, work));
  }

 private:
  static constexpr int FEW = 24;  // queries for each key
  const Pass& pass;
  const Step& step;
  const Past& past;
  const float* queries;
  void* out;
  const int64_t size, sharing, count, before;

  // A group is one sequence's key head, with the `count` queries that use it.
  int64_t place(int64_t group, int64_t query) const {
    const int64_t token = group / step.key_heads * pass.tokens + query / sharing;
    return (token * step.heads + head(group, query)) * size;
  }
  int64_t head(int64_t group, int64_t query) const { return group % step.key_heads * sharing + query % sharing; }
  int64_t start(int64_t group) const {
    return group / step.key_heads * past.batch_stride + group % step.key_heads * past.head_stride;
  }
  int64_t end_key(int64_t query) const { return before + query / sharing + 1; }
  int64_t first_key(int64_t query) const { return step.window ? max(0, end_key(query) - step.window) : 0; }
  const bool* visible(int64_t group) const {
    return pass.visible ? pass.visible + (group / step.key_heads + 1) * pass.visible_length - past.length : nullptr;
  }
  INLINE Floats capped(Floats scores) const {
    const float cap = step.softcap;
    return cap ? times_sigmoid(splat(2 * cap), scores * (2 / cap)) - cap : scores;
  }
  float sink(int64_t group, int64_t query) const {
    float value[LANES] = {-INFINITE};
    if (step.sinks) read_values(pass.call.type, step.sinks, head(group, query), 1, value);
    return value[0];
  }
  // The least that a running maximum can be. Subtracting minus infinity from itself would give NaN.
  static constexpr float LOWEST = -3e38f;

  // With few queries, lanes go along a head, and threads share out runs of keys. Each run leaves, for each query, its
  // weighted values, its largest score and the sum of its weights.
  static constexpr int RUN = 128;

  Status few(int64_t threads) const {
    const int64_t first = first_key(0), runs = ceil_div(past.length - first, RUN), groups = pass.batch * step.key_heads;
    const int64_t stride = size + 16;
    const Scratch parts(groups * runs * count * stride);
    if (!parts) return OUT_OF_MEMORY;
    const Status status = for_each_item(threads, groups * runs, FEW * RUN, [&](int64_t item, float* scores) {
      const int64_t from = first + item % runs * RUN;
      with_constant(pass.call.type, [&](Type type) INLINED {
        if (type == E8M0) return;
        float* part = parts.data() + item * count * stride;
        const int keys = min(RUN, past.length - from);
        score_run(type, item / runs, from, keys, scores);
        for (int query = 0; query < count; query++)
          weigh_run(item / runs, query, from, keys, scores + query * RUN, part + query * stride + size);
        mix_run(type, item / runs, from, keys, scores, part, stride);
      });
    });
    for (int64_t index = 0; !status && index < groups * count; index++) {
      const int64_t group = index / count, query = index % count;
      float* part = parts.data() + (group * runs * count + query) * stride;
      float most = fmaxf(sink(group, query), LOWEST);
      for (int64_t run = 0; run < runs; run++) most = fmaxf(most, part[run * count * stride + size]);
      float sum = step.sinks ? expf(sink(group, query) - most) : 0;
      for (int64_t run = 0; run < runs; run++) {
        const float *own = part + run * count * stride, share = own[size] == most ? 1 : expf(own[size] - most);
        sum += share * own[size + 1];
        for (int i = 0; i < size; i += LANES)
          store(part + i, multiply_add(load<Floats>(own + i), splat(share), run ? load<Floats>(part + i) : Floats{}));
      }
      for (int i = 0; i < size; i += LANES)
        store_as(pass.call.type, out, place(group, query) + i, load<Floats>(part + i) * (sum == 0 ? 0 : 1 / sum));
    }
    return status;
  }

  INLINE void score_run(Type type, int64_t group, int64_t from, int keys, float* scores) const {
    const int64_t bytes = size * size_of(type);
    for (int key = 0; key < keys; key += LANES) {
      const int64_t at = start(group) + (from + key) * size;
      const void* block = (const char*)past.keys + at * size_of(type);
      alignas(64) float copy[LANES * MAX_HEAD_SIZE];
      if (keys - key < LANES) block = memcpy(memset(copy, 0, LANES * bytes), block, (keys - key) * bytes);
      for (int query = 0; query < count; query++) {
        const float* q = queries + place(group, query);
        Floats sums[LANES] = {};
        for (int i = 0; i < size; i += LANES) {
          const Floats part = load<Floats>(q + i);
          UNROLLED_FOR (int k = 0; k < LANES; k++)
            sums[k] = multiply_add(load_as(type, block, k * size + i), part, sums[k]);
        }
        store(scores + query * RUN + key, capped(totals<LANES>(sums)));
        for (int64_t line = query * 64; line < LANES * bytes; line += count * 64) {
          prefetch(past.keys, at * size_of(type) + 2 * LANES * bytes + line);
          prefetch(past.values, at * size_of(type) + line);
        }
      }
    }
  }

  INLINE void weigh_run(int64_t group, int query, int64_t from, int keys, float* scores, float* summary) const {
    const int low = min(keys, max(0, first_key(query) - from)), high = min(keys, max(0, end_key(query) - from));
    for (int key = 0; key < low; key++) scores[key] = -INFINITE;
    for (int key = high; key < round_up(keys, LANES); key++) scores[key] = -INFINITE;
    if (const bool* shown = visible(group))
      for (int key = low; key < high; key++) scores[key] = shown[from + key] ? scores[key] : -INFINITE;
    Floats most = splat(LOWEST), sum = {};
    for (int key = 0; key < keys; key += LANES) most = larger(most, load<Floats>(scores + key));
    summary[0] = largest(most);
    for (int key = 0; key < keys; key += LANES) {
      const Floats weights = exponential(load<Floats>(scores + key) - summary[0]);
      store(scores + key, weights), sum += weights;
    }
    summary[1] = total(sum);
  }

  INLINE void mix_run(Type type, int64_t group, int64_t from, int keys, const float* weights, float* part,
                      int64_t stride) const {
    auto block = [&](int query, int i, auto rows, auto vectors) INLINED {
      constexpr int ROWS = decltype(rows)::value, VECTORS = decltype(vectors)::value;
      Floats sums[ROWS][VECTORS] = {};
      for (int key = 0; key < keys; key++)
        UNROLLED_FOR (int v = 0; v < VECTORS; v++) {
          const Floats value = load_as(type, past.values, start(group) + (from + key) * size + i + v * LANES);
          UNROLLED_FOR (int r = 0; r < ROWS; r++)
            sums[r][v] = multiply_add(value, splat(weights[(query + r) * RUN + key]), sums[r][v]);
        }
      UNROLLED_FOR (int r = 0; r < ROWS; r++)
        UNROLLED_FOR (int v = 0; v < VECTORS; v++) store(part + (query + r) * stride + i + v * LANES, sums[r][v]);
    };
    for_each_block<4>(count, [&](int query, auto rows) INLINED {
      int i = 0;
      for (; i + BLOCK_VECTORS * LANES <= size; i += BLOCK_VECTORS * LANES)
        block(query, i, rows, Constant<BLOCK_VECTORS>{});
      for (; i < size; i += LANES) block(query, i, rows, Constant<1>{});
    });
  }

  // With many, each lane is a query, so nothing is summed across lanes, and both products are `add_products`.
  static constexpr int WIDTH = BLOCK_VECTORS * LANES, KEYS = 8 * BLOCK_ROWS;

  // to[r][WIDTH] = to[r][WIDTH] * kept + Σ factors[r * row_stride + s * step_stride] * vectors[s][WIDTH]
  __attribute__((noinline)) static void add_products(int rows, int steps, const float* factors, int64_t row_stride,
                                                     int64_t step_stride, const float* vectors, const float* kept,
                                                     float* to) {
    for_each_block<BLOCK_ROWS>(rows, [&](int row, auto size) INLINED {
      constexpr int ROWS = decltype(size)::value;
      Floats sums[ROWS][BLOCK_VECTORS];
      UNROLLED_FOR (int r = 0; r < ROWS; r++)
        UNROLLED_FOR (int v = 0; v < BLOCK_VECTORS; v++)
          sums[r][v] =
              kept ? load<Floats>(to + (row + r) * WIDTH + v * LANES) * load<Floats>(kept + v * LANES) : Floats{};
      ROLLED_FOR (int s = 0; s < steps; s++)
        UNROLLED_FOR (int r = 0; r < ROWS; r++) {
          const Floats factor = splat(factors[(row + r) * row_stride + s * step_stride]);
          UNROLLED_FOR (int v = 0; v < BLOCK_VECTORS; v++)
            sums[r][v] = multiply_add(load<Floats>(vectors + s * WIDTH + v * LANES), factor, sums[r][v]);
        }
      UNROLLED_FOR (int r = 0; r < ROWS; r++)
        UNROLLED_FOR (int v = 0; v < BLOCK_VECTORS; v++) store(to + (row + r) * WIDTH + v * LANES, sums[r][v]);
    });
  }

  Status many(int64_t threads) const {
    const int64_t blocks = ceil_div(count, WIDTH), floats = (3 * size + KEYS) * WIDTH + KEYS * size;
    return for_each_item(threads, pass.batch * step.key_heads * blocks, floats, [&](int64_t item, float* scratch) {
      one_block(item / blocks, item % blocks * WIDTH, scratch);
    });
  }

  void one_block(int64_t group, int64_t first, float* scratch) const {
    float *q = scratch, *mixed = q + size * WIDTH, *rows = mixed + size * WIDTH, *scores = rows + size * WIDTH;
    const int used = min(WIDTH, count - first);
    alignas(64) float most[WIDTH], sum[WIDTH], kept[WIDTH];
    alignas(64) int32_t low[WIDTH], high[WIDTH];
    for (int lane = 0; lane < WIDTH; lane++) {
      const int64_t query = first + min(lane, used - 1);
      memcpy(rows + lane * size, queries + place(group, query), size * sizeof(float));
      low[lane] = first_key(query), high[lane] = end_key(query);
      most[lane] = fmaxf(sink(group, query), LOWEST), sum[lane] = most[lane] > LOWEST;
    }
    transpose(rows, size, q, WIDTH, WIDTH, size);
    memset(mixed, 0, size * WIDTH * sizeof(float));
    auto as_floats = [&](const void* cache, int64_t from, int keys) {
      if (pass.call.type == FLOAT32) return (const float*)cache + start(group) + from * size;
      read_values(pass.call.type, cache, start(group) + from * size, keys * size, scores + KEYS * WIDTH);
      return (const float*)scores + KEYS * WIDTH;
    };
    const bool* shown = visible(group);
    for (int32_t from = low[0]; from < high[WIDTH - 1]; from += KEYS) {
      const int keys = min(KEYS, high[WIDTH - 1] - from);
      add_products(keys, size, as_floats(past.keys, from, keys), size, 1, q, nullptr, scores);
      const bool plain = !shown && !step.softcap && from >= low[WIDTH - 1] && from + keys <= high[0];
      for (int i = 0; i < WIDTH; i += LANES) {
        Floats top = load<Floats>(most + i), added = {};
        for (int key = 0; key < keys; key++) {
          Floats score = load<Floats>(scores + key * WIDTH + i);
          if (!plain) {
            const Ints seen = (from + key >= load<Ints>(low + i)) & (from + key < load<Ints>(high + i));
            score = pick(shown && !shown[from + key] ? Ints{} : seen, capped(score), splat(-INFINITE));
            store(scores + key * WIDTH + i, score);
          }
          top = larger(top, score);
        }
        for (int key = 0; key < keys; key++) {
          const Floats weight = exponential(load<Floats>(scores + key * WIDTH + i) - top);
          store(scores + key * WIDTH + i, weight), added += weight;
        }
        const Floats share = exponential(load<Floats>(most + i) - top);
        store(kept + i, share), store(most + i, top), store(sum + i, load<Floats>(sum + i) * share + added);
      }
      add_products(size, keys, as_floats(past.values, from, keys), 1, size, scores, kept, mixed);
    }
    transpose(mixed, WIDTH, rows, size, size, WIDTH);
    for (int lane = 0; lane < used; lane++)
      for (int i = 0; i < size; i += LANES) {
        const Floats value = load<Floats>(rows + lane * size + i) * (sum[lane] == 0 ? 0 : 1 / sum[lane]);
        store_as(pass.call.type, out, place(group, first + lane) + i, value);
      }
  }
};

}  // namespace
}  // namespace qsdk
