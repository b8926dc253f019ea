"""A vendor's file of cases that are known to fail: on each line a case id, then the reason."""

from pathlib import Path

from qsdk._conformance.outcome import FAILED, KNOWN_FAILURE, PASSED, UNEXPECTED_PASS, Result
from qsdk._errors import InvalidValueError
from qsdk._files import read_text


def read_known_failures(path: Path) -> dict[str, str]:
    """Ids are exact, not patterns, so that an entry can never excuse a case added later."""
    known = {}
    for number, line in enumerate(read_text(path).splitlines(), 1):
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        case_id, *rest = line.split(maxsplit=1)
        reason = "".join(rest).lstrip("#:- \t").strip()
        if not reason:
            raise InvalidValueError(f"{path}, line {number}: give a reason after the case id {case_id}")
        known[case_id.rstrip(":")] = reason
    return known


def apply_known_failures(result: Result, known: dict[str, str]) -> Result:
    if reason := known.get(result.id):
        if result.status == FAILED:
            result.status, result.message = KNOWN_FAILURE, f"{reason}\n{result.message}"
        elif result.status == PASSED:
            result.status, result.message = UNEXPECTED_PASS, f"it passes, so take it off the known failures ({reason})"
    return result
