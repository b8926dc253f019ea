// After advance: leaves the rows that a slot keeps. A thread has one column of one span. It goes upwards, so a span's
// slot may be its source.

fn run(group: u32, thread: u32) {
    let strips = (a.width + THREADS - 1) / THREADS;
    let span = spans[group / strips];
    let column = group % strips * THREADS + thread;
    if (span.count == 0 || column >= a.width) { return; }
    for (var token = 0; token < span.count; token++) {
        let slot = snapshots[span.start + token];
        for (var row = 0; row < BEFORE && slot >= 0; row++) {
            recent[place_in(slot, row, column)] = history(span, span.replayed + token + 1 + row, column);
        }
    }
    let settled = span.replayed + span.count - span.pending;
    for (var row = 0; row < BEFORE + span.pending; row++) {
        recent[place_in(span.destination, row, column)] = history(span, settled + row, column);
    }
}
