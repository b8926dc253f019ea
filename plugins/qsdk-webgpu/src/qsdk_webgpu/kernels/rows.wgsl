// out = scale * W[indices], for the indices that are among this launch's outputs. A thread has four columns.

var<storage> indices: array<u32>;
var<storage, read_write> out: array<f32>;

fn run(group: u32, thread: u32) {
    let fours = (a.k + 3) / 4;
    let index = (group * THREADS + thread) / fours;
    let column = (group * THREADS + thread) % fours * 4;
    if (index >= a.rows || indices[index] - a.first_output >= a.outputs) { return; }
    let row = row_of(indices[index] - a.first_output, a.expert);
    let weights = a.scale * weights_at(row, column, group_at(row, column));
    let columns = columns_at(row, column);
    for (var i = 0u; i < min(4, a.k - column); i++) { out[index * a.k + columns[i]] = weights[i]; }
}
