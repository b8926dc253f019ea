"""What the benchmark needs from each library."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from qsdk._errors import describe

Run = Callable[[Tensor], Tensor]


class Unavailable(Exception):
    """The contender is not installed, or does not take this shape or device."""


def why_absent(error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError):
        return f"{error.name} is not installed"
    return str(error) if isinstance(error, Unavailable) else describe(error).splitlines()[0]


@dataclass
class Contender:
    weight: Tensor | None  # its own dequantized weight, which its result is checked against
    nbytes: int  # what one product reads
    new_copy: Callable[[], Run]  # the product, on weights in memory of their own
    adapt: Callable[[Tensor], Tensor] = lambda x: x  # converts the input, outside the timing
    sets_up: bool = False  # each copy sets itself up the first time that it sees an input
    seconds: float | None = None  # if its time is known, and not taken


def wait_until_idle(limit: float = 0.5) -> None:
    """Thread pools spin for a while after their last job, which would slow whichever library comes next."""
    deadline = time.perf_counter() + limit
    while time.perf_counter() < deadline:
        used = time.process_time()
        time.sleep(0.01)
        if time.process_time() - used < 0.002:
            return
