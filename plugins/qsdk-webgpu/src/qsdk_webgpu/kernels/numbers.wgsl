// What every kernel may use. WGSL lets a device flush subnormals and round as it likes, so bits are converted by hand.

const FLOAT32 = 0u;
const BFLOAT16 = 1u;
const FLOAT16 = 2u;
const BYTE = 3u;  // a scale in E8M0, or int8 in a cache
const LOWEST = -3e38;

fn from_half(bits: u32) -> f32 {
    let subnormal = f32(bits & 0x3ff) * select(0x1p-24, -0x1p-24, (bits & 0x8000) != 0);
    return select(unpack2x16float(bits).x, subnormal, (bits & 0x7c00) == 0);
}

fn from_e4m3(byte: u32) -> f32 {
    return 256 * from_half(((byte & 0x80) << 8) | ((byte & 0x7f) << 7));
}

// To the nearest, and ties to even.
fn to_half(value: f32) -> u32 {
    let size = bitcast<u32>(value) & 0x7fffffff;
    let sign = (bitcast<u32>(value) >> 16) & 0x8000;
    if (size > 0x7f800000) { return 0x7e00; }
    if (size < 0x38800000) { return sign | u32(round(abs(value) * 0x1p24)); }
    return sign | min((size - 0x38000000 + 0xfff + ((size >> 13) & 1)) >> 13, 0x7c00);
}

fn to_bfloat16(value: f32) -> u32 {
    let bits = bitcast<u32>(value);
    return select((bits + 0x7fff + ((bits >> 16) & 1)) >> 16, 0x7fc0, (bits & 0x7fffffff) > 0x7f800000);
}

// These two keep clear of infinity, which a device need not have.
fn sigmoid(value: f32) -> f32 {
    return 1 / (1 + exp(select(-value, 80, value < -80)));
}

fn capped(value: f32, cap: f32) -> f32 {
    if (cap == 0) { return value; }
    return cap * select(tanh(value / cap), sign(value), abs(value) > 15 * cap);
}
