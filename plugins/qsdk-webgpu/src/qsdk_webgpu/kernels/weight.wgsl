// Decodes a grouped weight. weights.py has its layout.

var<storage> tiles: array<u32>;
var<storage> tables: array<u32>;

// One output: where its tile starts, its lane there, and where its expert's tables start.
struct Row { tile: u32, lane: u32, tables: u32 }
struct Group { scale: f32, zero: f32, offset: f32 }

const SPAN = max(RUN, 4u);  // columns that are decoded with one call of group_at

fn row_of(output: u32, expert: u32) -> Row {
    return Row((output / 64 * a.experts + expert) * a.tile_words, output % 64, expert * a.table_words);
}

// An entry of 8, 16 or 32 bits, in the low bits. The others may hold anything.
fn entry(row: Row, part: u32, index: u32, bits: u32) -> u32 {
    let place = (index * 64 + row.lane) * (bits / 8);
    return tiles[row.tile + part + place / 4] >> (place % 4 * 8);
}

// Likewise, up to 32 bits of a bit stream.
fn field(row: Row, part: u32, first: u32, bits: u32) -> u32 {
    let low = entry(row, part, first / 32, 32) >> (first % 32);
    if (32 % max(bits, 1) == 0 || first % 32 + bits <= 32) { return low; }
    return low | (entry(row, part, first / 32 + 1, 32) << (32 - first % 32));
}

fn real(row: Row, part: u32, index: u32) -> f32 {
    if (REAL == FLOAT32) { return bitcast<f32>(entry(row, part, index, 32)); }
    if (REAL == BFLOAT16) { return bitcast<f32>(entry(row, part, index, 16) << 16); }
    if (REAL == FLOAT16) { return from_half(entry(row, part, index, 16)); }
    return bitcast<f32>(max((entry(row, part, index, 8) & 255) << 23, 1u << 22));
}

// A scale or an offset.
fn factor(row: Row, part: u32, super_part: u32, column: u32) -> f32 {
    let group = column / a.group_size;
    if (!SUPER) { return real(row, part, group); }
    let wide = real(row, super_part, column / a.super_size);
    if (POINT != 0) { return wide * f32(2 * (field(row, part, 4 * group, 4) & 15) + 1); }
    let byte = entry(row, part, group, 8);
    return wide * select(f32(bitcast<i32>(byte << 24) >> 24), from_e4m3(byte), E4M3_SCALES);
}

fn group_at(row: Row, column: u32) -> Group {
    var group = Group(factor(row, a.scales, a.super_scales, column), a.zero_point, 0);
    if (ZEROS) { group.zero = f32(entry(row, a.zeros, column / a.group_size, 8) & 255); }
    if (OFFSETS) { group.offset = factor(row, a.offsets, a.super_offsets, column); }
    return group;
}

// From here on, each function gives four stored columns, from a multiple of four.
const FOUR = vec4u(0, 1, 2, 3);

fn codes_at(row: Row, column: u32) -> vec4u {
    if (POINT == 0) {
        return (vec4(field(row, 0, column * BITS, 4 * BITS)) >> (FOUR * BITS)) & vec4((1u << BITS) - 1);
    }
    let block = column / 256 * LATTICE_WORDS * 64;
    let index = field(row, block, column % 256 / max(POINT, 1) * INDEX_BITS, INDEX_BITS) & ((1u << INDEX_BITS) - 1);
    let codes = (vec4(tables[row.tables + a.points + index]) >> (4 * (column % max(POINT, 1) + FOUR))) & vec4(15);
    if (!SIGNED) { return codes; }
    let signs = entry(row, block, column % 256 / 32 + 8 * INDEX_BITS / max(POINT, 1), 32);
    return codes | (((vec4(signs) >> (4 * (column % 8 + FOUR) + column % 32 / 8)) & vec4(1)) << vec4(3));
}

fn looked_up(places: vec4u) -> vec4u {
    return vec4(tables[places.x], tables[places.y], tables[places.z], tables[places.w]);
}

fn levels_at(row: Row, column: u32) -> vec4f {
    let codes = codes_at(row, column);
    if (TABLE) { return bitcast<vec4f>(looked_up(row.tables + codes)); }
    if (FLOAT_CODES) { return vec4(from_e4m3(codes.x), from_e4m3(codes.y), from_e4m3(codes.z), from_e4m3(codes.w)); }
    return vec4f(codes);
}

// `group` is that of the first column. Past K they are zero.
fn weights_at(row: Row, column: u32, group: Group) -> vec4f {
    let levels = levels_at(row, column);
    var weights = group.scale * (levels - group.zero) + group.offset;
    if (RUN < 4) {
        for (var i = 1u; i < 4; i++) {
            let own = group_at(row, min(column + i, a.k - 1));
            weights[i] = own.scale * (levels[i] - own.zero) + own.offset;
        }
    }
    return select(vec4f(), weights, column + FOUR < vec4(a.k));
}

// Which columns of W they are. Past K, the last is repeated.
fn columns_at(row: Row, column: u32) -> vec4u {
    let stored = min(column + FOUR, vec4(a.k - 1));
    if (PERMUTED) { return looked_up(row.tables + a.permutation + stored); }
    return stored;
}
