// The spec's Gate, or with BARE only sigmoid(g) * up. A thread has one element.

var<storage> gates: array<f32>;
var<storage> ups: array<f32>;
var<storage, read_write> out: array<f32>;

fn run(group: u32, thread: u32) {
    let index = group * THREADS + thread;
    if (index >= a.rows * a.size) { return; }
    var g = gates[index / a.size * a.gate_stride + index % a.size * a.gate_step];
    var up = ups[a.up_start + index / a.size * a.up_stride + index % a.size * a.up_step];
    if (BARE) {
        out[index] = sigmoid(g) * up;
        return;
    }
    g = select(g, a.limit, g > a.limit);  // not min, which may drop a NaN
    up = select(up, sign(up) * a.limit, abs(up) > a.limit);
    out[index] = g * sigmoid(g * (a.slope + a.cubic * g * g)) * (up + a.offset);
}
