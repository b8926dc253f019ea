"""How a case can end."""

from dataclasses import dataclass

PASSED, FAILED, DECLINED, NOT_RUN = "passed", "failed", "declined", "not run"
KNOWN_FAILURE, UNEXPECTED_PASS = "known failure", "unexpected pass"
STATUSES = (PASSED, FAILED, KNOWN_FAILURE, UNEXPECTED_PASS, DECLINED, NOT_RUN)
PROBLEMS = (FAILED, UNEXPECTED_PASS)


class Failure(Exception):
    """The backend broke the contract."""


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
