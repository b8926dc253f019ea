import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

T = TypeVar("T")
QUIET_SECONDS = 15


def track(items: Sequence[T], description: str | None, logged: bool = False) -> Iterable[T]:
    """A progress bar on standard error, if it has a description, at a terminal or in a notebook.

    Elsewhere there is nothing or, if `logged`, a line now and then.
    """
    if description is None:
        return items
    from rich import progress
    from rich.console import Console

    console = Console(stderr=True)
    if not (console.is_terminal or console.is_jupyter):
        return _logging(items, description) if logged else items
    return progress.track(items, description, console=console, transient=True)


def _logging(items: Sequence[T], description: str) -> Iterator[T]:
    """At each tenth of the way, and whenever it has been quiet for long."""
    last, tenth = 0.0, -1
    for done, item in enumerate(items):
        if 10 * done // len(items) > tenth or time.monotonic() > last + QUIET_SECONDS:
            last, tenth = time.monotonic(), 10 * done // len(items)
            print(f"{description}: {done} of {len(items)}", file=sys.stderr, flush=True)
        yield item
