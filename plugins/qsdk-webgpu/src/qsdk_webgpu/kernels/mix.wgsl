// The weighted sum of each token's experts. A thread has one element.

var<storage> x: array<f32>;  // [tokens, top, size]
var<storage> weights: array<f32>;
var<storage, read_write> out: array<f32>;

fn run(group: u32, thread: u32) {
    let index = group * THREADS + thread;
    if (index >= a.rows * a.size) { return; }
    var sum = 0.0;
    for (var place = index / a.size * a.top; place < (index / a.size + 1) * a.top; place++) {
        sum += weights[place] * x[place * a.size + index % a.size];
    }
    out[index] = sum;
}
