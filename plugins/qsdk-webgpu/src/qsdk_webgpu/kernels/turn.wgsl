// The rotary embedding, in place. A workgroup has one head of one token. The host makes the cosines and sines, since
// those of WGSL may be off by 2^-11.

var<storage> angles: array<f32>;  // [tokens, 2, pairs]
var<storage, read_write> out: array<f32>;

fn run(group: u32, thread: u32) {
    for (var i = thread; i < a.pairs; i += THREADS) {
        let cosine = angles[group / a.heads * 2 * a.pairs + i];
        let sine = angles[(group / a.heads * 2 + 1) * a.pairs + i];
        let first = out[group * a.size + i];
        let second = out[group * a.size + a.pairs + i];
        out[group * a.size + i] = first * cosine - second * sine;
        out[group * a.size + a.pairs + i] = second * cosine + first * sine;
    }
}
