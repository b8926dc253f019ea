"""The process that runs the backend. It answers each line of JSON on standard input with one of its own."""

import dataclasses
import faulthandler
import json
import os
import sys
from typing import Any

import torch

from qsdk._conformance.cases import Case
from qsdk._conformance.checks import run_case
from qsdk._conformance.outcome import FAILED, PASSED
from qsdk._conformance.target import Target
from qsdk._errors import describe


def main() -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever a backend prints goes to the log, not into the replies
    faulthandler.enable()

    def reply(**message: Any) -> None:
        print(json.dumps(message), file=replies, flush=True)

    try:
        target = Target(**json.loads(sys.stdin.readline()))
    except Exception as error:
        return reply(error=describe(error))
    reply(device=str(target.device), emulated=target.emulated, description=target.description, package=target.package)

    witness = None  # a small case that has passed in this process
    for line in sys.stdin:
        request = json.loads(line)
        case = Case(**{**request["case"], "lead": tuple(request["case"]["lead"])})
        faulthandler.dump_traceback_later(request["timeout"])  # shows where it hung, before the runner kills it
        result = run_case(case, target)
        poisoned = result.status == FAILED and not _healthy(target, witness)
        faulthandler.cancel_dump_traceback_later()
        if result.status == PASSED and result.kernel != "core" and not witness and case.n * case.k < 10**5:
            witness = case
        reply(result=dataclasses.asdict(result), poisoned=poisoned)
    return None


def _healthy(target: Target, witness: Case | None) -> bool:
    """After an illegal access many devices fail every later call, which would blame the innocent."""
    if witness:
        return run_case(witness, target).status == PASSED
    try:
        return torch.ones(2, device=target.device).sum().item() == 2
    except RuntimeError:
        return False
