"""The process that runs the backend. It answers each line of JSON on standard input with one of its own."""

import dataclasses
import faulthandler
import functools
import json
import os
import pkgutil
import sys
from pathlib import Path
from typing import Any

import torch

from qsdk._conformance.case import Case
from qsdk._conformance.checks import run_case
from qsdk._conformance.evidence import case_tensors, save_failure
from qsdk._conformance.operands import Operands
from qsdk._conformance.outcome import FAILED, PASSED, Result
from qsdk._conformance.real_model import Part, Subject
from qsdk._conformance.target import Target
from qsdk._errors import describe


def main() -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever a backend prints goes to the log, not into the replies
    faulthandler.enable()

    def reply(**message: Any) -> None:
        print(json.dumps(message), file=replies, flush=True)

    try:
        worker = _Worker(**json.loads(sys.stdin.readline()))
    except Exception as error:
        return reply(error=describe(error))
    target, parts = worker.target, map(dataclasses.asdict, worker.subject.parts if worker.subject else ())
    facts = {"emulated": target.emulated, "description": target.description, "package": target.package}
    facts["version"] = target.version
    reply(target={"device": str(target.device), **facts}, parts=list(parts))
    for line in sys.stdin:
        reply(**worker.answer(**json.loads(line)))
    return None


class _Worker:
    def __init__(self, name: str, emulate: bool, device: str | None, model: list[Any] | None) -> None:
        """`model` has the name of a function that loads one, and its arguments."""
        self.target = Target(name, emulate, device)
        self.subject = Subject(functools.partial(pkgutil.resolve_name(model[0]), *model[1:])) if model else None
        self._witness: Case | None = None  # a small case that has passed in this process

    def answer(self, case: dict[str, Any], timeout: float, save: str | None, died: str | None) -> dict[str, Any]:
        """With `died`, the case killed another worker with that message, and is only to be saved."""
        own = Part(**case) if "name" in case else Case(**{**case, "lead": tuple(case["lead"])})
        errors: list[Exception] = []
        calls: list[tuple[Case, Operands]] = []
        check = None
        if isinstance(own, Part) and (subject := self.subject):
            calls += [subject.call(own)] if own in subject.calls else []
            check = lambda _, target: subject.check(own, target, lambda *call: calls.append(call))  # noqa: E731
        if died:
            result, poisoned = Result(own.id, FAILED, died, required=own.required), False
        else:
            faulthandler.dump_traceback_later(timeout)  # shows where it hung, before the runner kills it
            result = run_case(own, self.target, check, errors.append)
            poisoned = result.status == FAILED and not self._healthy()
            faulthandler.cancel_dump_traceback_later()
        if save and result.status == FAILED:
            self._save(Path(save), own, result, getattr(errors[0], "tensors", {}) if errors else {}, calls)
        if isinstance(own, Case) and own.elements < 10**5 and result.status == PASSED and result.kernel != "core":
            self._witness = self._witness or own
        return {"result": vars(result), "poisoned": poisoned}

    def _save(
        self, path: Path, case: Case | Part, result: Result, tensors: dict[str, Any], calls: list[tuple[Case, Operands]]
    ) -> None:
        try:
            if isinstance(case, Case):
                case_id, operands = case.id, {} if "x" in tensors else case_tensors(case)
            else:
                case_id, operands = (calls[-1][0].id, calls[-1][1].saved()) if calls else (case.id, {})
            save_failure(path, case_id, result, self.target.options, operands | tensors)
            result.file = str(path)
        except (OSError, RuntimeError) as error:  # a full disk, or a device that is lost
            result.message += f"\nit could not be saved: {describe(error)}"

    def _healthy(self) -> bool:
        """After an illegal access many devices fail every later call, which would blame the innocent."""
        if self._witness:
            return run_case(self._witness, self.target).status == PASSED
        try:
            return torch.ones(2, device=self.target.device).sum().item() == 2
        except RuntimeError:
            return False
