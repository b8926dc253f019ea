// Reads a buffer, and does next to nothing else. It measures the device's bandwidth.

var<storage> x: array<vec4u>;
var<storage, read_write> out: array<vec4u>;

fn run(group: u32, thread: u32) {
    var sum = vec4u();
    for (var i = 0u; i < READS; i++) { sum += x[(group * READS + i) * THREADS + thread]; }
    out[group * THREADS + thread] = sum;
}
