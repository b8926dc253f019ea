// The gated delta rule, a token at a time. A workgroup has one span and one head, and a thread one column of its matrix.

var<storage> parameters: array<f32>;  // the convolution, then the heads' log rates, then their time biases
var<storage, read_write> matrices: array<f32>;
var<storage, read_write> out: array<f32>;
var<workgroup> shared_vectors: array<vec2f, KEY_SIZE>;  // the token's query and key
var<private> state: array<f32, KEY_SIZE>;

fn convolved(span: Span, token: i32, channel: u32) -> f32 {
    var sum = 0.0;
    for (var tap = 0u; tap < TAPS; tap++) {
        sum += history(span, token + i32(tap), channel) * parameters[channel * TAPS + tap];
    }
    return sum * sigmoid(sum);
}

fn in_matrix(slot: i32, head: u32, row: u32, column: u32) -> u32 {
    return ((u32(slot) * a.heads + head) * KEY_SIZE + row) * a.value_size + column;
}

fn keep(slot: i32, head: u32, column: u32) {
    for (var i = 0u; i < KEY_SIZE && slot >= 0 && column < a.value_size; i++) {
        matrices[in_matrix(slot, head, i, column)] = state[i];
    }
}

fn run(group: u32, thread: u32) {
    let strips = (a.value_size + THREADS - 1) / THREADS;
    let span = spans[group / strips / a.heads];
    if (span.count == 0) { return; }  // padding
    let head = group / strips % a.heads;
    let column = group % strips * THREADS + thread;
    let read = min(column, a.value_size - 1);  // a thread with no column still helps with the query and the key
    let channels = a.width - 2 * a.heads;
    let first = head / (a.heads / a.key_heads) * KEY_SIZE;
    let keys = a.key_heads * KEY_SIZE;
    let total = span.replayed + span.count;
    for (var i = 0u; i < KEY_SIZE; i++) {
        state[i] = select(matrices[in_matrix(max(span.source, 0), head, i, read)], 0, span.source < 0);
    }

    for (var token = 0; token < total; token++) {
        if (token == total - span.pending) { keep(span.destination, head, column); }
        workgroupBarrier();
        for (var i = thread; i < KEY_SIZE; i += THREADS) {
            shared_vectors[i] = vec2(convolved(span, token, first + i), convolved(span, token, keys + first + i));
        }
        workgroupBarrier();
        let time = history(span, token + BEFORE, channels + a.heads + head) + parameters[channels * TAPS + a.heads + head];
        let decay = exp(-exp(parameters[channels * TAPS + head]) * (max(time, 0) + log(1 + exp(-abs(time)))));
        var squares = vec2(1e-6);
        var known = 0.0;
        for (var i = 0u; i < KEY_SIZE; i++) {
            squares += shared_vectors[i] * shared_vectors[i];
            state[i] *= decay;
            known += shared_vectors[i].y * state[i];
        }
        let lengths = sqrt(squares);
        let missing = convolved(span, token, 2 * keys + head * a.value_size + read) - known / lengths.y;
        let correction = sigmoid(history(span, token + BEFORE, channels + head)) * missing / lengths.y;
        var result = 0.0;
        for (var i = 0u; i < KEY_SIZE; i++) {
            state[i] += shared_vectors[i].y * correction;
            result += shared_vectors[i].x * state[i];
        }
        if (token >= span.replayed && column < a.value_size) {
            let row = u32(span.start + token - span.replayed);
            out[(row * a.heads + head) * a.value_size + column] = result / lengths.x / sqrt(f32(KEY_SIZE));
            keep(snapshots[row], head, column);
        }
    }
    if (span.pending == 0) { keep(span.destination, head, column); }
}
