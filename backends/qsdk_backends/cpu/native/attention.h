// Attention over a cache of blocks. Each key and value is read once for all the query heads that share it.
//
// Keys are taken in runs whose edges depend only on their positions. A run gives each query a summary, and summaries
// are merged in order. A key that a query does not see adds exactly nothing. So a query's result is the same to the
// bit whatever other queries there are, and whichever thread took each run.
#pragma once
#include "cache.h"

namespace qsdk {
namespace {

constexpr int RUN = 256;  // keys
// The least that a running maximum can be. Subtracting minus infinity from itself would give NaN.
constexpr float LOWEST = -3e38f;

constexpr int vectors_for(int rows) { return REGISTERS == 32 || rows <= 2 ? 4 : 2; }

// scores[r][key % RUN] = queries[r] · keys[key], for at least the keys from `low` to `high`.
template <Type TYPE, int ROWS>
__attribute__((noinline)) void score_keys(const Records& records, int size, const float* queries, int low, int high,
                                          bool cold, float* scores) {
  constexpr int VECTORS = vectors_for(ROWS), KEYS = VECTORS * LANES, BYTES = cached_size(TYPE);
  const int64_t stride = records.columns;
  for (int first = low / KEYS * KEYS; first < high; first += KEYS) {
    const char* keys[VECTORS];
    UNROLLED_FOR (int v = 0; v < VECTORS; v++) {
      const int key = first + v * LANES;
      keys[v] = records.of(min(max(key, low), high - 1)) + key % BLOCK * BYTES;
    }
    Floats sums[ROWS][VECTORS] = {};
    auto add_column = [&](int64_t i) INLINED {
      Floats columns[VECTORS];
      UNROLLED_FOR (int v = 0; v < VECTORS; v++) columns[v] = load_cached(TYPE, keys[v], i * BLOCK);
      UNROLLED_FOR (int r = 0; r < ROWS; r++) {
        const Floats query = splat(queries[r * stride + i]);
        UNROLLED_FOR (int v = 0; v < VECTORS; v++) sums[r][v] = multiply_add(columns[v], query, sums[r][v]);
      }
    };
    if (cold)
      ROLLED_FOR (int64_t i = 0; i < size; i++) {  // the values of these keys are wanted next
        UNROLLED_FOR (int v = 0; v < VECTORS; v += BLOCK / LANES) prefetch(keys[v], records.values + i * BLOCK * BYTES);
        add_column(i);
      }
    else ROLLED_FOR (int64_t i = 0; i < size; i++) add_column(i);
    UNROLLED_FOR (int v = 0; v < VECTORS; v++) {
      const int64_t scales = records.scales + (first + v * LANES) % BLOCK * (sizeof(float) - BYTES);
      UNROLLED_FOR (int r = 0; r < ROWS; r++)
        store(scores + r * RUN + first % RUN + v * LANES,
              TYPE == INT8 ? sums[r][v] * load<Floats>(keys[v] + scales) : sums[r][v]);
    }
  }
}

// to[r][column, and VECTORS vectors on] = Σ weights[r][key % RUN] * values[key]. Meanwhile it fetches the next run's
// keys, as far as `ahead`.
template <Type TYPE, int ROWS, int VECTORS>
__attribute__((noinline)) void mix_values(const Records& records, int64_t column, const float* weights, int low,
                                          int high, int ahead, float* to, int64_t stride) {
  constexpr int BYTES = cached_size(TYPE);
  const int64_t row_bytes = records.columns * BYTES;
  Floats sums[ROWS][VECTORS] = {};
  for (int key = low; key < high;) {
    const char* record = records.of(key);
    const int64_t within = key % BLOCK * row_bytes + column * BYTES;
    const char* values = record + records.values + within;
    const int64_t next = (key + RUN < ahead ? records.of(key + RUN) + within : values) - values;
    const float *weight = weights + key % RUN, *scale = (const float*)(record + records.scales) + BLOCK + key % BLOCK;
    ROLLED_FOR (const int end = min(high, key / BLOCK * BLOCK + BLOCK); key < end; key++) {
      UNROLLED_FOR (int line = 0; line < VECTORS * LANES * BYTES; line += 64) prefetch_far(values, next + line);
      Floats columns[VECTORS];
      UNROLLED_FOR (int v = 0; v < VECTORS; v++) columns[v] = load_cached(TYPE, values, v * LANES);
      UNROLLED_FOR (int v = 0; TYPE == INT8 && v < VECTORS; v++) columns[v] *= *scale;
      UNROLLED_FOR (int r = 0; r < ROWS; r++) {
        const Floats own = splat(weight[r * RUN]);
        UNROLLED_FOR (int v = 0; v < VECTORS; v++) sums[r][v] = multiply_add(columns[v], own, sums[r][v]);
      }
      values += row_bytes, weight++, scale++;
    }
  }
  UNROLLED_FOR (int r = 0; r < ROWS; r++)
    UNROLLED_FOR (int v = 0; v < VECTORS; v++) store(to + r * stride + column + v * LANES, sums[r][v]);
}

class Attention {
 public:
  // `queries` are scaled floats, and `out` is in the pass's type. Both are [token][head][size].
  Attention(const Pass& pass, const Cache& cache, const float* queries, void* out)
      : call(pass.call),
        batch(pass.batch),
        cache(cache),
        queries(queries),
        out(out),
        size(cache.size),
        columns(room(size)),
        stride(columns + 16),
        sharing(cache.heads / cache.key_heads) {}

  Status run() const {
    const int64_t most = (call.rows * sharing / QUERIES + batch.sequence_count) * cache.key_heads;
    const Scratch memory(most * sizeof(Group) / sizeof(float));
    if (!memory) return OUT_OF_MEMORY;
    Group* groups = (Group*)memory.data();
    int64_t count = 0, work = 0, runs = 0, widest = 0;
    for (int head = 0; head < cache.key_heads; head++)  // first, so that each thread's share has every sequence
      for (int sequence = 0; sequence < batch.sequence_count; sequence++) {
        const int64_t all = (batch.starts[sequence + 1] - batch.starts[sequence]) * sharing;
        for (int64_t first = 0; first < all; first += QUERIES) {
          const Group& group = groups[count++] = {sequence, head, int(first), int(min(QUERIES, all - first))};
          work += 4 * group.count * size * (end_key(group, group.count - 1) - first_key(group, 0));
          runs = max(runs, end_run(group) - first_run(group)), widest = max(widest, group.count);
        }
      }
    const int64_t threads = threads_for(call, work);
    const bool too_few = count < 4 * threads && threads > 1 && runs > 1;
    if (too_few && count * runs * widest * stride < MOST_KEPT) return by_runs(threads, groups, count, runs, widest);
    return for_each_item(threads, count, scratch_floats(widest), [&](int64_t item, float* scratch) {
      const Group& group = groups[item];
      float *merged = scratch + BLOCK_ROWS * RUN + widest * columns, *summaries = merged + widest * stride;
      gather_queries(group, scratch), begin(group, merged);
      for (int64_t run = first_run(group); run < end_run(group); run++)
        summarize(group, run, scratch, summaries), merge(group, summaries, merged);
      finish(group, merged);
    });
  }

 private:
  static constexpr int QUERIES = 16 * BLOCK_ROWS;
  static constexpr int64_t MOST_KEPT = 1 << 24;  // floats of summaries that wait to be merged

  // Some of the queries of one sequence that share a key head.
  struct Group {
    int sequence, head, first, count;
  };

  const Call& call;
  const Batch& batch;
  const Cache& cache;
  const float* queries;
  void* out;
  // A summary has a query's weighted values, its largest score at `columns`, and then the sum of its weights.
  const int64_t size, columns, stride;
  const uint32_t sharing;

  int64_t scratch_floats(int64_t count) const { return BLOCK_ROWS * RUN + count * (columns + 2 * stride); }
  int64_t row(const Group& group, int query) const {
    return batch.starts[group.sequence] + (group.first + query) / sharing;
  }
  int64_t head(const Group& group, int query) const { return group.head * sharing + (group.first + query) % sharing; }
  int64_t place(const Group& group, int query) const {
    return (row(group, query) * cache.heads + head(group, query)) * size;
  }
  int64_t end_key(const Group& group, int query) const { return batch.positions[row(group, query)] + 1; }
  int64_t first_key(const Group& group, int query) const {
    return cache.window ? max(0, end_key(group, query) - cache.window) : 0;
  }
  int64_t first_run(const Group& group) const { return first_key(group, 0) / RUN; }
  int64_t end_run(const Group& group) const { return ceil_div(end_key(group, group.count - 1), RUN); }

  // With too few groups to go round, threads share out the runs.
  Status by_runs(int64_t threads, const Group* groups, int64_t count, int64_t runs, int64_t widest) const {
    const Scratch kept((count * runs + 1) * widest * stride);
    if (!kept) return OUT_OF_MEMORY;
    auto summaries = [&](int64_t item) { return kept.data() + item * widest * stride; };
    const Status status = for_each_item(threads, count * runs, scratch_floats(widest), [&](int64_t item, float* scratch) {
      const Group& group = groups[item / runs];
      if (const int64_t run = first_run(group) + item % runs; run < end_run(group))
        gather_queries(group, scratch), summarize(group, run, scratch, summaries(item));
    });
    float* merged = summaries(count * runs);
    for (const Group* group = groups; !status && group < groups + count; group++) {
      begin(*group, merged);
      for (int64_t run = 0; run < end_run(*group) - first_run(*group); run++)
        merge(*group, summaries((group - groups) * runs + run), merged);
      finish(*group, merged);
    }
    return status;
  }

  // The scratch starts with room for scores.
  void gather_queries(const Group& group, float* scratch) const {
    for (int query = 0; query < group.count; query++)
      memcpy(scratch + BLOCK_ROWS * RUN + query * columns, queries + place(group, query), size * sizeof(float));
  }

  void summarize(const Group& group, int64_t run, float* scratch, float* summaries) const {
    switch (cache.type) {
      case FLOAT32: return summarize_as<FLOAT32>(group, run, scratch, summaries);
      case BFLOAT16: return summarize_as<BFLOAT16>(group, run, scratch, summaries);
      case FLOAT16: return summarize_as<FLOAT16>(group, run, scratch, summaries);
      default: return summarize_as<INT8>(group, run, scratch, summaries);
    }
  }

  template <Type TYPE>
  void summarize_as(const Group& group, int64_t run, float* scores, float* summaries) const {
    const Records records(cache, batch, group.sequence, group.head);
    auto within = [&](int64_t key) { return int(min(max(key, run * RUN), run * RUN + RUN)); };
    for_each_block<BLOCK_ROWS>(group.count, [&](int query, auto rows) INLINED {
      constexpr int ROWS = decltype(rows)::value, VECTORS = vectors_for(ROWS);
      const int low = within(first_key(group, query)), high = within(end_key(group, query + ROWS - 1));
      const int ahead = query ? 0 : end_key(group, group.count - 1);
      float* own = summaries + query * stride;
      score_keys<TYPE, ROWS>(records, size, scores + BLOCK_ROWS * RUN + query * columns, low < high ? low : 0,
                             low < high ? high : 0, !query, scores);
      for (int r = 0; r < ROWS; r++)
        weigh(low, high, first_key(group, query + r), end_key(group, query + r), scores + r * RUN,
              own + r * stride + columns);
      int64_t i = 0;
      for (; i + VECTORS * LANES <= columns; i += VECTORS * LANES)
        mix_values<TYPE, ROWS, VECTORS>(records, i, scores, low, high, ahead, own, stride);
      for (; i < size; i += LANES) mix_values<TYPE, ROWS, 1>(records, i, scores, low, high, ahead, own, stride);
    });
  }

  // Turns the scores of the keys from `low` to `high` into weights. The query sees those from `first` to `end`.
  __attribute__((noinline)) void weigh(int low, int high, int first, int end, float* scores, float* summary) const {
    const int start = low / LANES * LANES, stop = low < high ? high : start;
    const float cap = cache.softcap;
    Ints lanes;
    UNROLLED_FOR (int lane = 0; lane < LANES; lane++) lanes[lane] = lane;
    Floats most = splat(LOWEST), sum = {};
    scores -= low / RUN * RUN;
    for (int key = start; key < stop; key += LANES) {
      Floats score = load<Floats>(scores + key);
      if (cap || key < first || key + LANES > end) {
        const Ints seen = (key + lanes >= first) & (key + lanes < end);
        store(scores + key, score = pick(seen, cap ? soft_capped(score, cap) : score, splat(-INFINITE)));
      }
      most = larger(most, score);
    }
    const float top = largest(most);
    for (int key = start; key < stop; key += LANES) {
      const Floats weights = exponential(load<Floats>(scores + key) - top);
      store(scores + key, weights), sum += weights;
    }
    summary[0] = top, summary[1] = total(sum);
  }

  void begin(const Group& group, float* merged) const {
    for (int query = 0; query < group.count; query++, merged += stride) {
      float sink[LANES] = {LOWEST};
      if (cache.sinks) read_values(call.type, cache.sinks, head(group, query), 1, sink);
      memset(merged, 0, columns * sizeof(float));
      merged[columns] = *sink < LOWEST ? LOWEST : *sink, merged[columns + 1] = !(*sink <= LOWEST);
    }
  }

  void merge(const Group& group, const float* summary, float* merged) const {
    for (int query = 0; query < group.count; query++, summary += stride, merged += stride) {
      const float most = merged[columns] < summary[columns] ? summary[columns] : merged[columns];
      const Floats shares = exponential(Floats{merged[columns] - most, summary[columns] - most});
      for (int64_t i = 0; i < size; i += LANES)
        store(merged + i,
              multiply_add(load<Floats>(summary + i), splat(shares[1]), load<Floats>(merged + i) * shares[0]));
      merged[columns] = most, merged[columns + 1] = merged[columns + 1] * shares[0] + summary[columns + 1] * shares[1];
    }
  }

  void finish(const Group& group, float* merged) const {
    for (int query = 0; query < group.count; query++, merged += stride) {
      const float share = 1 / merged[columns + 1];
      for (int64_t i = 0; i < size; i += LANES) store(merged + i, load<Floats>(merged + i) * share);
      write_values(call.type, out, place(group, query), size, merged);
    }
  }
};

}  // namespace
}  // namespace qsdk
