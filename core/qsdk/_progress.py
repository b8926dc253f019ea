from collections.abc import Iterable, Sequence
from typing import TypeVar

T = TypeVar("T")


def track(items: Sequence[T], description: str, quiet: bool = False) -> Iterable[T]:
    """A progress bar on standard error, shown only to a person: at a terminal or in a notebook."""
    from rich import progress
    from rich.console import Console

    console = Console(stderr=True)
    if quiet or not (console.is_terminal or console.is_jupyter):
        return items
    return progress.track(items, description, console=console, transient=True)
