// What both kernels of the delta rule read. A span's history is the rows that its source slot keeps, and then its own.

struct Span { start: i32, count: i32, source: i32, destination: i32, replayed: i32, pending: i32 }

var<storage> inputs: array<f32>;  // [tokens, width]: the channels, then each head's strength, then its time step
var<storage> spans: array<Span>;
var<storage> snapshots: array<i32>;
var<storage, read_write> recent: array<f32>;  // [slots, KEPT_ROWS, width]

const BEFORE = i32(TAPS) - 1;  // rows that only the convolution needs

fn place_in(slot: i32, row: i32, column: u32) -> u32 {
    return (u32(slot) * KEPT_ROWS + u32(row)) * a.width + column;
}

fn history(span: Span, row: i32, column: u32) -> f32 {
    let kept = BEFORE + span.replayed;
    if (row >= kept) { return inputs[u32(span.start + row - kept) * a.width + column]; }
    if (span.source < 0) { return 0; }
    return recent[place_in(span.source, row, column)];
}
