"""Runs one case against one backend, in this process."""

import dataclasses
import math
import time
import traceback
from collections.abc import Callable

import torch
from torch import Tensor

from qsdk import _ops
from qsdk._conformance.cases import Case
from qsdk._conformance.compare import expect_dense, expect_product
from qsdk._conformance.experts import check_experts
from qsdk._conformance.lifecycle import check_lifecycle
from qsdk._conformance.memory import Arena
from qsdk._conformance.operands import Operands, make_operands
from qsdk._conformance.outcome import DECLINED, FAILED, NOT_RUN, PASSED, Failure, NotRun, Result
from qsdk._conformance.steps import check_steps
from qsdk._conformance.target import Target
from qsdk._dispatch.choice import DeclinedError
from qsdk._dispatch.prepare import prepare_weight
from qsdk._errors import describe
from qsdk._ops import operators
from qsdk._spec.format import TILE, ceil_div
from qsdk._spec.weight import QuantizedWeight, resized


def run_case(case: Case, target: Target) -> Result:
    started = time.perf_counter()
    result = Result(case.id, PASSED, required=case.required)
    checks: dict[str, Callable[[Case, Target], str | None]] = {
        "lifecycle": check_lifecycle, "experts": check_experts, "steps": check_steps, "huge": _check_huge,
    }  # fmt: skip
    try:
        with target.selected():
            served_by = checks.get(case.category, _check_operator)(case, target)
        result.kernel = served_by or _served_by(case, target.calls)
    except DeclinedError as error:
        result.status, result.message = DECLINED, "; ".join(error.reasons.values())
        if case.required:
            result.status, result.message = FAILED, f"a required case was declined: {result.message}"
    except NotRun as reason:
        result.status, result.message = NOT_RUN, str(reason)
    except Failure as failure:
        result.status, result.message = FAILED, str(failure)
    except Exception as error:
        frames = "".join(traceback.format_tb(error.__traceback__)[-3:]).rstrip()
        lines = describe(error)[:2000].splitlines()[:8]  # torch's messages can run to pages
        result.status, result.message = FAILED, "raised " + "\n".join([*lines, frames])
    result.rounding = "; ".join(sorted(map(str, target.roundings)))
    result.seconds = round(time.perf_counter() - started, 4)
    return result


def _served_by(case: Case, calls: list[str]) -> str:
    if not calls:
        return "core"
    if case.category == "experts":
        return "own" if calls[-1] == "matmul_experts" else "composed"
    return "own" if calls[-1] != "dequantize" or case.operator in ("dequantize", "embedding") else "composed"


def _check_operator(case: Case, target: Target) -> None:
    """On the spec's layout, and again on the backend's own where it has one."""
    operands = make_operands(case)
    arena = Arena(target.device, case.layout)
    weight = arena.place_weight(operands.weight)
    _call_and_compare(case, target, operands, arena, weight)
    with target.guarded(arena):
        prepared = weight if case.operator == "embedding" else prepare_weight(weight)
    if prepared is not weight:
        try:
            before = {name: tensor.clone() for name, tensor in prepared.tensors.items()}
            _call_and_compare(case, target, operands, arena, prepared)
            if not all(torch.equal(before[name], tensor) for name, tensor in prepared.tensors.items()):
                raise Failure("the kernel changed the weight; inputs are never written to")
        except Failure as failure:
            raise Failure(f"after prepare: {failure}") from None


def _call_and_compare(case: Case, target: Target, operands: Operands, arena: Arena, weight: QuantizedWeight) -> None:
    if case.operator in ("dequantize", "embedding"):
        indices = (torch.arange(math.prod(case.lead)) * 37 - 1) % case.n
        with target.guarded(arena):
            if case.operator == "dequantize":
                return expect_dense(_fresh(_ops.dequantize(weight), arena), operands)
            rows = _ops.embedding(indices.view(case.lead).to(target.device), weight)
        return expect_dense(rows, operands, indices.numpy())

    x = arena.place("x", operands.x.view(*case.lead, operands.x.shape[1]), strided=True)
    bias = None if operands.bias is None else arena.place("the bias", operands.bias)
    if case.operator == "backward":
        start = torch.ones(*case.lead, case.k, dtype=x.dtype, device=x.device, requires_grad=True)
        with target.guarded(arena):
            (got,) = torch.autograd.grad(_ops.linear(start, weight, bias), start, x)
        return expect_product(got, operands, backward=True)
    with target.guarded(arena):
        got = getattr(_ops, case.operator)(x, weight, bias)
    if got.shape != (*case.lead, case.n):
        raise Failure(f"the result has shape {list(got.shape)}, not {[*case.lead, case.n]}")
    rounding = target.rounding(getattr(operators, case.operator.upper()), weight.format, x)
    return expect_product(_fresh(got, arena), operands, rounding=rounding)


def _fresh(result: Tensor, arena: Arena) -> Tensor:
    if arena.overlaps_input(result):
        raise Failure("the result shares memory with an input")
    return result


def _check_huge(case: Case, target: Target) -> None:
    """A weight too large for the oracle repeats a small one, with a period that no power of two shares."""
    period, rows = 7 * TILE, math.prod(case.lead)
    small = make_operands(dataclasses.replace(case, n=period, lead=(min(rows, 19),)))
    format = resized(small.weight.format, case.n)
    try:
        tiles = (torch.arange(ceil_div(case.n, TILE)) % 7).to(target.device)
        tensors = {name: tensor[tiles] for name, tensor in small.weight.to(target.device).tensors.items()}
        weight = prepare_weight(QuantizedWeight(format, tensors, small.weight.dtype))
        if case.operator == "dequantize":
            got = _ops.dequantize(weight)
            expect_dense(got[:period], small)
            periods = (period, case.k)
        else:
            x = small.x[torch.arange(rows) % len(small.x)]
            got = getattr(_ops, case.operator)(x.to(target.device), weight)
            rounding = target.rounding(getattr(operators, case.operator.upper()), weight.format, x)
            expect_product(got[: len(small.x), :period], small, rounding=rounding)
            periods = (len(small.x), period)
    except (MemoryError, torch.OutOfMemoryError) as error:
        raise NotRun(f"not enough memory: {error}") from None
    first = got[: periods[0], : periods[1]].repeat(1, ceil_div(got.shape[1], periods[1]))[:, : got.shape[1]]
    for start in range(0, len(got), periods[0]):
        block = got[start : start + periods[0]]
        if not torch.equal(block, first[: len(block)]):
            raise Failure(f"the result is wrong from row {start} on\nlikely cause: 32-bit index arithmetic")
