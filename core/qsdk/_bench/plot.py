"""Each library's speed: a layer's against its rows, and a model's against the number of requests."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from qsdk._bench.layers import MEMORY_READ, QSDK, Timing, label
from qsdk._bench.models import ModelTiming
from qsdk._files import staged


def plot(timings: Sequence[Timing], title: str, backend: str, path: Path) -> None:
    from matplotlib.figure import Figure

    shapes = list(dict.fromkeys((timing.n, timing.k) for timing in timings))
    libraries = list(dict.fromkeys(t.library for t in timings if t.microseconds and t.library != MEMORY_READ))
    columns = min(3, len(shapes))
    figure = Figure(figsize=(4 * columns + 2, 3.3 * -(-len(shapes) // columns) + 0.4), layout="constrained")
    for index, shape in enumerate(shapes):
        panel = figure.add_subplot(-(-len(shapes) // columns), columns, index + 1)
        times = {(t.library, t.rows): t.microseconds for t in timings if (t.n, t.k) == shape and t.microseconds}
        counts = sorted(rows for library, rows in times if library == QSDK)
        for colour, library in enumerate(libraries):
            points = [(rows, times[QSDK, rows] / times[library, rows]) for rows in counts if (library, rows) in times]
            width = 2.5 if library.startswith(QSDK) else 1.2
            if points:
                panel.plot(
                    *zip(*points, strict=True), ".-", color=f"C{colour}", linewidth=width, label=label(library, backend)
                )
        panel.set(xscale="log", title=f"{shape[0]} x {shape[1]}", xlabel="rows of x", ylim=(0, None))
        panel.set_xticks(counts, [str(rows) for rows in counts])
        panel.minorticks_off()
        panel.grid(alpha=0.3)
        if index % columns == 0:
            panel.set_ylabel("speed, with qsdk at 1")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right center")
    _save(figure, title, path)


def plot_requests(timings: Sequence[ModelTiming], title: str, backend: str, path: Path) -> None:
    from matplotlib.figure import Figure

    panel = (figure := Figure(figsize=(6.5, 4), layout="constrained")).add_subplot()
    for timing in (timing for timing in timings if timing.tokens_per_second_by_requests):
        counts, speeds = zip(*sorted(timing.tokens_per_second_by_requests.items()), strict=True)
        panel.plot(counts, speeds, ".-", label=label(timing.library, backend))
        panel.set_xticks(counts)
    panel.set(xlabel="requests at once", ylabel="tokens a second, of all answers", ylim=(0, None))
    panel.grid(alpha=0.3)
    panel.legend()
    _save(figure, title, path)


def _save(figure: Any, title: str, path: Path) -> None:
    figure.suptitle(title, parse_math=False)
    with staged(path.resolve()) as draft:
        figure.savefig(draft, format=path.suffix[1:].lower(), dpi=90)
