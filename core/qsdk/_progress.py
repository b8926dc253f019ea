import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from rich.console import Console

T = TypeVar("T")
QUIET_SECONDS = 15
_LEAST_FOR_A_FORECAST = 5  # seconds of work


def track(
    items: Sequence[T], description: str | None, logged: bool = False, then: float | None = None, done: int = 0
) -> Iterable[T]:
    """A progress bar on standard error, if it has a description, at a terminal or in a notebook.

    Elsewhere there is nothing or, if `logged`, a line now and then.
    then: to show the time left, the work that follows, as a multiple of all of this.
    done: how many of the first items were done before, and so say nothing of the pace.
    """
    if description is None:
        return items
    from rich.console import Console

    console, forecast = Console(stderr=True), _Forecast(len(items), then, done)
    if not (console.is_terminal or console.is_jupyter):
        return _logging(items, description, forecast) if logged else items
    return _with_bar(items, description, forecast, console)


class _Forecast:
    def __init__(self, count: int, then: float | None, done: int) -> None:
        self._count, self._then, self._done, self._start = count, then, done, time.monotonic()

    def at(self, index: int) -> str:
        if index <= self._done:
            self._start = time.monotonic()
        if self._then is None or (spent := time.monotonic() - self._start) < _LEAST_FOR_A_FORECAST:
            return ""
        minutes = spent / (index - self._done) * (self._count * (1 + self._then) - index) / 60
        if minutes < 1:
            return ", under a minute left"
        return f", about {minutes:.0f} min left" if minutes < 120 else f", about {minutes / 60:.1f} hours left"


def _with_bar(items: Sequence[T], description: str, forecast: _Forecast, console: "Console") -> Iterator[T]:
    from rich import progress

    columns = progress.TextColumn("{task.description}"), progress.BarColumn(), progress.TaskProgressColumn()
    with progress.Progress(*columns, console=console, transient=True) as bar:
        task = bar.add_task(description, total=len(items))
        for index, item in enumerate(items):
            bar.update(task, completed=index, description=description + forecast.at(index))
            yield item


def _logging(items: Sequence[T], description: str, forecast: _Forecast) -> Iterator[T]:
    """At each tenth of the way, and whenever it has been quiet for long."""
    last, tenth = 0.0, -1
    for index, item in enumerate(items):
        left = forecast.at(index)
        if 10 * index // len(items) > tenth or time.monotonic() > last + QUIET_SECONDS:
            last, tenth = time.monotonic(), 10 * index // len(items)
            print(f"{description}: {index} of {len(items)}{left}", file=sys.stderr, flush=True)
        yield item
