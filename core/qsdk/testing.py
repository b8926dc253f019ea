"""The conformance suite, for a backend's own pytest, and a simulated device for its emulator."""

import atexit
import functools
import os
from collections.abc import Callable
from pathlib import Path

from qsdk._conformance import outcome
from qsdk._conformance.case import Case
from qsdk._conformance.cases import all_cases
from qsdk._conformance.known_failures import apply_known_failures, read_known_failures
from qsdk._conformance.runner import Runner, Setup
from qsdk._conformance.simulation import simulate_device, why_no_simulation
from qsdk._errors import BackendError

__all__ = ["conformance_test", "simulate_device", "why_no_simulation"]


def conformance_test(
    backend: str, *, emulate: bool = False, full: bool = False, known_failures: str | os.PathLike[str] | None = None
) -> Callable[..., None]:
    """A test with one parameter set for each case: `test_conformance = conformance_test("acme")`."""
    import pytest

    known = read_known_failures(Path(known_failures)) if known_failures else {}

    @functools.cache
    def start() -> Runner | str:
        try:
            runner = Runner(Setup(backend, emulate, full=full))
        except BackendError as error:
            return str(error)  # kept, or every case would wait for another failed start
        atexit.register(runner.close)
        return runner

    @pytest.mark.parametrize("case", all_cases(full), ids=lambda case: case.id)
    def test(case: Case) -> None:
        runner = start()
        if isinstance(runner, str):
            pytest.fail(runner, pytrace=False)
        result = apply_known_failures(runner.run(case), known)
        if result.status == outcome.KNOWN_FAILURE:
            pytest.xfail(result.message)
        if result.status in (outcome.DECLINED, outcome.NOT_RUN):
            pytest.skip(f"{result.status}: {result.message}")
        if result.status != outcome.PASSED:
            pytest.fail(result.message, pytrace=False)

    return test
