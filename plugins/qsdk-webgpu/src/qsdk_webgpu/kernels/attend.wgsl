// A workgroup has one head of one token, and takes the keys in runs, with a running softmax. In each run a thread first
// scores one key, and then adds up some columns of the values.

var<storage> queries: array<f32>;
var<storage> keys: array<u32>;
var<storage> values: array<u32>;
var<storage> places: array<vec2u>;  // each token's position and sequence
var<storage> table: array<u32>;
var<storage> sinks: array<f32>;
var<storage, read_write> out: array<f32>;
var<workgroup> scores: array<f32, THREADS>;
var<workgroup> weights: array<f32, THREADS>;
var<workgroup> heads: array<u32, THREADS>;  // where each key of the run is, and its value

fn element(word: u32, column: u32) -> f32 {
    let bits = word >> (column % PER_WORD * 32 / PER_WORD);
    if (KIND == FLOAT32) { return bitcast<f32>(bits); }
    if (KIND == BFLOAT16) { return bitcast<f32>(bits << 16); }
    if (KIND == FLOAT16) { return from_half(bits); }
    return f32(bitcast<i32>(bits << 24) >> 24);
}

fn scale_of(last_word: u32) -> f32 {
    return select(1, bitcast<f32>(last_word), KIND == BYTE);
}

fn run(group: u32, thread: u32) {
    let place = places[group / a.heads];
    let end = place.x + 1;
    let key_head = group % a.heads / (a.heads / a.key_heads);
    let scale = a.scale * select(1, 1 + a.gain * log(f32(1 + place.x / a.period)), a.gain != 0);
    var highest = select(LOWEST, sinks[group % a.heads], HAS_SINKS);
    var total = f32(HAS_SINKS);
    var sums: array<f32, COLUMNS>;

    for (var start = select(0, end - a.window, a.window != 0 && end > a.window); start < end; start += THREADS) {
        let count = min(THREADS, end - start);
        let position = min(start + thread, end - 1);  // past the end, the cache may hold NaN
        let slot = table[place.y * a.table_width + position / BLOCK] * BLOCK + position % BLOCK;
        let head = (slot * a.key_heads + key_head) * a.head_words;
        var score = 0.0;
        for (var i = 0u; i < a.size; i++) { score += queries[group * a.size + i] * element(keys[head + i / PER_WORD], i); }
        score = capped(score * scale_of(keys[head + a.head_words - 1]) * scale, a.cap);
        scores[thread] = score;
        heads[thread] = head;
        workgroupBarrier();

        let before = highest;
        for (var key = 0u; key < count; key++) { highest = max(highest, scores[key]); }
        weights[thread] = exp(score - highest);
        workgroupBarrier();

        var run_total = 0.0;
        var run_sums = array<f32, COLUMNS>();
        for (var key = 0u; key < count; key++) {
            run_total += weights[key];
            let weight = weights[key] * scale_of(values[heads[key] + a.head_words - 1]);
            for (var c = 0u; c < COLUMNS; c++) {
                let column = min(c * THREADS + thread, a.size - 1);
                run_sums[c] += weight * element(values[heads[key] + column / PER_WORD], column);
            }
        }
        let kept = exp(max(before - highest, -200));
        total = total * kept + run_total;
        for (var c = 0u; c < COLUMNS; c++) { sums[c] = sums[c] * kept + run_sums[c]; }
        workgroupBarrier();
    }
    for (var c = 0u; c * THREADS + thread < a.size; c++) { out[group * a.size + c * THREADS + thread] = sums[c] / total; }
}
