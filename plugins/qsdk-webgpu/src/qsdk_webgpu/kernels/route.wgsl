// Chooses each token's experts, and their weights. A thread has one token.

var<storage> scores: array<f32>;
var<storage> bias: array<f32>;
var<storage> gains: array<f32>;
var<storage, read_write> ranks: array<f32>;  // scratch, as large as the scores
var<storage, read_write> chosen: array<u32>;
var<storage, read_write> weights: array<f32>;

// The index of the highest of some ranks.
fn best_of(start: u32, count: u32) -> u32 {
    var best = start;
    for (var i = start + 1; i < start + count; i++) { best = select(best, i, ranks[i] > ranks[best]); }
    return best;
}

fn bar_worst_groups(start: u32) {
    let size = a.experts / GROUPS;
    var worths: array<f32, GROUPS>;
    for (var g = 0u; g < GROUPS; g++) {
        let best = best_of(start + g * size, size);
        let rank = ranks[best];
        ranks[best] = LOWEST;
        worths[g] = rank + select(0, ranks[best_of(start + g * size, size)], SIGMOID);
        ranks[best] = rank;
    }
    for (var g = 0u; g < GROUPS; g++) {
        var better = 0u;
        for (var h = 0u; h < GROUPS; h++) { better += u32(worths[h] > worths[g] || (worths[h] == worths[g] && h < g)); }
        for (var i = 0u; i < size && better >= a.top_groups; i++) { ranks[start + g * size + i] = LOWEST; }
    }
}

fn share(score: f32, highest: f32, total: f32) -> f32 {
    return select(exp(score - highest) / total, sigmoid(score), SIGMOID);
}

fn run(group: u32, thread: u32) {
    let token = group * THREADS + thread;
    if (token >= a.rows) { return; }
    let start = token * a.experts;
    var highest = LOWEST;
    var total = 0.0;
    for (var e = 0u; e < a.experts; e++) { highest = max(highest, scores[start + e]); }
    for (var e = 0u; e < a.experts; e++) { total += exp(scores[start + e] - highest); }
    for (var e = 0u; e < a.experts; e++) {
        let rank = share(scores[start + e], highest, total) + select(0, bias[e], HAS_BIAS);
        ranks[start + e] = select(scores[start + e], rank, SIGMOID || HAS_BIAS);  // a softmax's shares may all be zero
    }
    if (GROUPS > 1) { bar_worst_groups(start); }

    var sum = 1e-20;
    for (var place = token * a.top; place < (token + 1) * a.top; place++) {
        let best = best_of(start, a.experts);
        ranks[best] = LOWEST;
        chosen[place] = best - start;
        weights[place] = share(scores[best], highest, total);
        sum += weights[place];
    }
    for (var place = token * a.top; place < (token + 1) * a.top; place++) {
        weights[place] *= select(1, gains[chosen[place]], HAS_GAINS) / select(1, sum, NORMALIZED);
    }
}
