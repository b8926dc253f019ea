"""How a case can end."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

PASSED, FAILED, DECLINED, NOT_RUN = "passed", "failed", "declined", "not run"
KNOWN_FAILURE, UNEXPECTED_PASS = "known failure", "unexpected pass"
STATUSES = (PASSED, FAILED, KNOWN_FAILURE, UNEXPECTED_PASS, DECLINED, NOT_RUN)
PROBLEMS = (FAILED, UNEXPECTED_PASS)


class Failure(Exception):
    """The backend broke the contract. `tensors` are the operands and the results, by name, as far as they are known."""

    def __init__(self, message: str, tensors: Mapping[str, Tensor] | None = None) -> None:
        super().__init__(message)
        self.tensors = dict(tensors or {})

    def within(self, context: str) -> "Failure":
        return type(self)(f"{context}: {self}", self.tensors)


class NotRun(Exception):
    """The case needs something that this machine lacks."""


@dataclass
class Result:
    id: str
    status: str
    message: str = ""
    kernel: str = ""  # for a pass: "own", "composed", or "core" where no kernel was needed
    required: bool = False
    seconds: float = 0.0
    rounding: str = ""  # of the inputs, if the backend declared one
    findings: str = ""  # for a failure: what the cases around it showed
    file: str = ""  # where a failure was saved
