"""What the core knows of an operator. `_ops/operators.py` has the records."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from qsdk._dispatch.interface import Backend, Call

Kernel = Callable[..., Tensor]


@dataclass(frozen=True, eq=False, kw_only=True)
class Operator:
    name: str
    operands: str  # in torch's schema language, with WEIGHT for the quantized weight
    # These four take the operands.
    check: Callable[..., None]
    shape: Callable[..., tuple[int, ...]]  # of the result
    oracle: Kernel  # the result, given the dense weight in place of the quantized one
    run: Kernel  # takes this record first, and hands the operands to the chosen kernel
    # Backend methods that serve it, best first: for up to the backend's `gemv_rows`, and for more.
    few_rows: tuple[str, ...] = ()
    many_rows: tuple[str, ...] = ()
    # If none does: a kernel made of the backend's others, or its reason for declining those.
    compose: Callable[[Operator, Backend, Call], Kernel | str] | None = None
    inner: Operator | None = None  # what it is built on
    transpose: str | None = None  # the operator that gives the gradient of its first operand
