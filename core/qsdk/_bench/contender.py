"""What the benchmark needs from each library."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

Run = Callable[[Tensor], Tensor]


class Unavailable(Exception):
    """The contender is not installed, or does not take this shape or device."""


@dataclass
class Contender:
    weight: Tensor | None  # its own dequantized weight, which its result is checked against
    nbytes: int  # what one product reads
    new_copy: Callable[[], Run]  # the product, on weights in memory of their own
    adapt: Callable[[Tensor], Tensor] = lambda x: x  # converts the input, outside the timing
