// out += grad @ W. A thread has four columns of one row.

var<storage> grad: array<f32>;
var<storage, read_write> out: array<f32>;

fn run(group: u32, thread: u32) {
    let fours = (a.k + 3) / 4;
    let index = (group * THREADS + thread) / fours;
    let column = (group * THREADS + thread) % fours * 4;
    if (index >= a.rows) { return; }
    var sums = vec4f();
    for (var output = 0u; output < a.outputs; output++) {
        let row = row_of(output, a.expert);
        sums += grad[index * a.n + a.first_output + output] * weights_at(row, column, group_at(row, column));
    }
    let columns = columns_at(row_of(0, a.expert), column);
    for (var i = 0u; i < min(4, a.k - column); i++) { out[index * a.k + columns[i]] += sums[i]; }
}
