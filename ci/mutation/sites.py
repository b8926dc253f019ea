from collections.abc import Callable
from typing import NamedTuple


class Site(NamedTuple):
    number: int
    file: str
    line: int
    change: str


class Switches(NamedTuple):
    turn_on: Callable[[int], None]
    take_reached: Callable[[], list[int]]  # the sites that have run since it was last called
