// out = capped(scale * (x @ W.T + bias)). A workgroup has one tile and ROWS rows. A thread has one output, and one of
// SLICES shares of K. With `chosen`, each row has an expert of its own, and a.top rows in turn have the same input.

var<storage> x: array<f32>;
var<storage> bias: array<f32>;
var<storage> chosen: array<u32>;
var<storage, read_write> out: array<f32>;
var<workgroup> partial: array<array<f32, ROWS>, THREADS>;

fn run(group: u32, thread: u32) {
    let tile_count = (a.outputs + 63) / 64;
    let output = group % tile_count * 64 + thread % 64;
    let first = group / tile_count * ROWS;
    let slice = select(0, thread / 64, SLICES > 1);
    let expert = select(a.expert, chosen[first], HAS_CHOSEN);
    let row = row_of(output, expert);

    var sums: array<f32, ROWS>;
    for (var start = slice * SPAN; start < a.k; start += SLICES * SPAN) {
        let factors = group_at(row, start);
        for (var column = start; column < min(start + SPAN, a.k); column += 4) {
            let weights = weights_at(row, column, factors);
            let columns = columns_at(row, column);
            for (var r = 0u; r < ROWS; r++) {
                let at = (a.first_input + min(first + r, a.rows - 1) / a.top) * a.k + columns;
                sums[r] += dot(weights, vec4(x[at.x], x[at.y], x[at.z], x[at.w]));
            }
        }
    }
    if (SLICES > 1) {
        partial[thread] = sums;
        workgroupBarrier();
    }
    if (thread >= 64 || output >= a.outputs) { return; }
    for (var r = 0u; r < min(ROWS, a.rows - first); r++) {
        var sum = sums[r];
        for (var other = 1u; other < SLICES; other++) { sum += partial[other * 64 + thread][r]; }
        if (HAS_BIAS) { sum += bias[select(0, expert, HAS_CHOSEN) * a.n + a.first_output + output]; }
        out[(first + r) * a.n + a.first_output + output] = capped(a.scale * sum, a.cap);
    }
}
