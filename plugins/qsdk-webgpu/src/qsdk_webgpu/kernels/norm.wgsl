// out = factor * (out + norm(x)), where the old out and the norm are optional. A workgroup has one head of one token.
// In x, tokens, heads and columns may lie apart, and `picked` may say which tokens to take. In out, heads may.

var<storage> x: array<f32>;
var<storage> weight: array<f32>;
var<storage> picked: array<u32>;
var<storage, read_write> out: array<f32>;
var<workgroup> squares: array<f32, THREADS>;

fn run(group: u32, thread: u32) {
    let token = select(group / a.heads, picked[group / a.heads], HAS_PICKED);
    let start = a.start + token * a.token_stride + group % a.heads * a.head_stride;
    let place = a.out_start + group * a.out_stride;
    var sum = 0.0;
    if (HAS_WEIGHT) {
        for (var i = thread; i < a.size; i += THREADS) { sum += x[start + i * a.step] * x[start + i * a.step]; }
        squares[thread] = sum;
        workgroupBarrier();
        sum = 0;
        for (var other = 0u; other < THREADS; other++) { sum += squares[other]; }
    }
    for (var i = thread; i < a.size; i += THREADS) {
        var value = x[start + i * a.step];
        if (HAS_WEIGHT) { value = value / sqrt(sum / f32(a.size) + a.epsilon) * (weight[i] + a.offset); }
        if (ADDS) { value += out[place + i]; }
        out[place + i] = a.factor * value;
    }
}
