from collections.abc import Iterable, Sequence
from typing import TypeVar

T = TypeVar("T")


def track(items: Sequence[T], description: str | None) -> Iterable[T]:
    """A progress bar on standard error, if it has a description, and only at a terminal or in a notebook."""
    if description is None:
        return items
    from rich import progress
    from rich.console import Console

    console = Console(stderr=True)
    if not (console.is_terminal or console.is_jupyter):
        return items
    return progress.track(items, description, console=console, transient=True)
