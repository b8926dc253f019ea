"""Runs one case against one backend, in this process."""

import contextlib
import dataclasses
import re
import time
import traceback
from collections.abc import Callable
from typing import Any

import torch

from qsdk._conformance.case import MAX_ELEMENTS, Case
from qsdk._conformance.jobs import JOBS, Job, make_job
from qsdk._conformance.lifecycle import LIFECYCLE, check_lifecycle
from qsdk._conformance.operands import BAD_INDICES, Operands, make_operands
from qsdk._conformance.outcome import DECLINED, FAILED, NOT_RUN, PASSED, Failure, NotRun, Result
from qsdk._conformance.repeated import check_repeated
from qsdk._conformance.state import SCENES, because, check_state, same_bits
from qsdk._conformance.step_operands import is_possible
from qsdk._conformance.steps import STEP_OPERATORS, check_steps
from qsdk._conformance.target import Target
from qsdk._dispatch.choice import DeclinedError, kernel_for
from qsdk._errors import InvalidValueError, describe
from qsdk._ops.operators import DEQUANTIZE

Check = Callable[[Case, Target], str | None]  # it may say who served the case
SPECIAL: dict[str, Check] = {
    "lifecycle": check_lifecycle, "state": check_state, "steps": check_steps,
    "large": check_repeated, "huge": check_repeated,
}  # fmt: skip


def parse_case(text: str, limited: bool = True) -> Case:
    """Any case that can be run, listed or not. A shrunk one is not."""
    case = Case.parse(text)
    operators: Any = {"lifecycle": LIFECYCLE, "steps": STEP_OPERATORS}.get(case.category, JOBS)
    if case.category == "steps":
        whole = len(case.lead) == 2 and not re.search(r"\d{6}", case.routing) and is_possible(case)
    else:
        whole = case.n > 0 and len(case.lead) >= case.stacked and case.varied() == case
    has_scene = case.category != "state" or len(case.words.intersection(SCENES)) == 1
    if not (case.operator in operators and whole and has_scene):
        raise InvalidValueError(f"there is no case {text}; --list shows the ids")
    if (limited or case.category in SPECIAL.keys() - {"huge"}) and case.elements > MAX_ELEMENTS:
        raise InvalidValueError(f"{text} is too large: a case that is not listed may have {MAX_ELEMENTS:,} elements")
    return case


def run_case(
    case: Any, target: Target, check: Check | None = None, failed: Callable[[Exception], object] = id
) -> Result:
    """`case` may be a `real_model.Part`, with its own `check`. `failed` is given the exception of a failure."""
    started = time.perf_counter()
    result = Result(case.id, PASSED, required=case.required)
    try:
        with target.selected():
            served_by = (check or SPECIAL.get(case.category, check_operator))(case, target)
        result.kernel = served_by or _served_by(case, target.calls)
    except DeclinedError as error:
        result.status, result.message = DECLINED, "; ".join(error.reasons.values())
        if case.required:
            result.status, result.message = FAILED, f"a required case was declined: {result.message}"
    except NotRun as reason:
        result.status, result.message = NOT_RUN, str(reason)
    except Failure as failure:
        result.status, result.message = FAILED, str(failure)
        failed(failure)
    except Exception as error:
        frames = "".join(traceback.format_tb(error.__traceback__)[-3:]).rstrip()
        lines = describe(error)[:2000].splitlines()[:8]  # torch's messages can run to pages
        result.status, result.message = FAILED, "raised " + "\n".join([*lines, frames])
        failed(error)
    result.rounding = "; ".join(sorted(map(str, target.roundings)))
    result.seconds = round(time.perf_counter() - started, 4)
    return result


def _served_by(case: Case, calls: list[str]) -> str:
    if not calls:
        return "core"
    if "experts" in case.operator:
        return "own" if calls[-1] == "matmul_experts" else "composed"
    return "own" if calls[-1] != "dequantize" or case.operator == "dequantize" else "composed"


def check_operator(case: Case, target: Target, operands: Operands | None = None) -> None:
    """On the spec's layout, and again on the backend's own where it has one."""
    job = make_job(case, target, operands)
    uploaded = target.uploads and job.prepare()  # then its kernels see no other layout
    if case.words & BAD_INDICES.keys():
        return _check_bad_index(job)
    _call_and_bind(job)
    if target.prepares and not uploaded and job.prepare():
        with because("after prepare"):
            before = {name: tensor.clone() for name, tensor in job.weight.tensors.items()}
            _call_and_bind(job)
            if not all(same_bits(before[name], tensor) for name, tensor in job.weight.tensors.items()):
                raise Failure("the kernel changed the weight; inputs are never written to")
    return None


def _call_and_bind(job: Job) -> None:
    got = job.run_and_check()
    if bound := job.bind():
        with because("in the function that bind gave"):
            with job.target.guarded(job.arena, allocations=True):
                again = bound(job.placed["x"])
            if not (isinstance(again, torch.Tensor) and again.is_contiguous() and same_bits(got, again)):
                job.check(again)


def _check_bad_index(job: Job) -> None:
    case, weight = job.case, job.weight
    if not (case.stacked or weight.device.type == "cpu" or kernel_for(DEQUANTIZE, weight, weight.dtype, 0).embedding):
        raise NotRun("with no embedding of the backend's own, a bad index is the device's to report")
    with contextlib.suppress(IndexError):
        with job.target.guarded(job.arena):
            got = job.run()
        if not case.stacked:
            raise Failure(f"an index is outside the {case.n} rows of the weight, and no IndexError was raised")
        job.check(got)
    job.arena.verify()
    with because("after a call with a bad index"):
        good = make_operands(dataclasses.replace(case, routing=""))
        job.rewrite({"indices": good.tensors()["indices"]})
        job.run_and_check()
