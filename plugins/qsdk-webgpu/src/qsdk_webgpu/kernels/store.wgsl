// Writes new keys, or new values, to their slots. A workgroup has one head of one token. cache.py has the layout.

var<storage> x: array<f32>;
var<storage> slots: array<i32>;
var<storage, read_write> cache: array<u32>;

fn stored(value: f32, scale: f32) -> u32 {
    if (KIND == FLOAT32) { return bitcast<u32>(value); }
    if (KIND == BFLOAT16) { return to_bfloat16(value); }
    if (KIND == FLOAT16) { return to_half(value); }
    return bitcast<u32>(i32(round(select(value / scale, 0, scale == 0)))) & 255;
}

fn run(group: u32, thread: u32) {
    let slot = slots[group / a.key_heads];
    if (slot < 0) { return; }  // padding
    let head = (u32(slot) * a.key_heads + group % a.key_heads) * a.head_words;
    var largest = 0u;  // as bits, among which a NaN is the largest
    for (var i = 0u; i < a.size && KIND == BYTE; i++) { largest = max(largest, bitcast<u32>(abs(x[group * a.size + i]))); }
    let scale = bitcast<f32>(largest) / 127;
    for (var first = thread * PER_WORD; first < a.size; first += THREADS * PER_WORD) {
        var word = 0u;
        for (var i = 0u; i < min(PER_WORD, a.size - first); i++) {
            word |= stored(x[group * a.size + first + i], scale) << (i * 32 / PER_WORD);
        }
        cache[head + first / PER_WORD] = word;
    }
    if (KIND == BYTE && thread == 0) { cache[head + a.head_words - 1] = bitcast<u32>(scale); }
}
