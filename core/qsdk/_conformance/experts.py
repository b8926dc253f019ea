"""The cases of `matmul_experts`. Each expert is an ordinary case, and its rows are held to that case's bound."""

import dataclasses
import math

import torch

from qsdk import _ops
from qsdk._conformance.cases import Case
from qsdk._conformance.compare import expect_product
from qsdk._conformance.memory import Arena
from qsdk._conformance.operands import make_operands
from qsdk._conformance.outcome import Failure
from qsdk._conformance.target import Target
from qsdk._ops.operators import LINEAR, MATMUL_EXPERTS
from qsdk._spec.format import one_expert
from qsdk._spec.stacks import stack

EXPERTS = 9


def _routes(case: Case) -> torch.Tensor:
    """[tokens, top]"""
    slots = torch.arange(math.prod(case.lead)).view(case.lead)
    return {
        "spread": slots * 5 % EXPERTS,
        "one-expert": torch.full_like(slots, EXPERTS - 1),
        "idle-experts": 1 + slots % 3 * 2,  # none for the first, the last and some between
    }[case.routing]


def check_experts(case: Case, target: Target) -> None:
    backward = case.operator == "experts_backward"
    plain = dataclasses.replace(case, operator="backward" if backward else "linear")
    each = [make_operands(dataclasses.replace(plain, seed=index + 1)) for index in range(EXPERTS)]
    routes, inputs = _routes(case), each[0].x.view(*case.lead, each[0].x.shape[1])
    shared = case.lead[-1] == 2 and not backward  # then a token's experts share its input
    if shared:
        inputs = inputs[..., :1, :].expand_as(inputs)

    arena = Arena(target.device, case.layout)
    weight = arena.place_weight(stack((operands.weight for operands in each), EXPERTS))
    x = arena.place("x", inputs[..., 0, :] if shared else inputs, strided=True)
    chosen = arena.place("experts", routes.int() if shared else routes)
    biases = [operands.bias for operands in each if operands.bias is not None]
    bias = arena.place("the bias", torch.stack(biases)) if biases else None
    with target.guarded(arena):
        if backward:
            start = torch.ones(*case.lead, case.k, dtype=x.dtype, device=x.device, requires_grad=True)
            (got,) = torch.autograd.grad(_ops.matmul_experts(start, weight, chosen, bias), start, x)
        else:
            got = _ops.matmul_experts(x, weight, chosen, bias)
    if got.shape != (shape := (*case.lead, case.k if backward else case.n)):
        raise Failure(f"the result has shape {list(got.shape)}, not {list(shape)}")
    for index in routes.unique().tolist():
        own = routes == index
        if "matmul_experts" in target.calls:
            rounding = None if backward else target.rounding(MATMUL_EXPERTS, weight.format, inputs)
        else:
            rounding = None if backward else target.rounding(LINEAR, one_expert(weight.format), inputs[own])
        try:
            expect_product(got.cpu()[own], dataclasses.replace(each[index], x=inputs[own]), backward, rounding)
        except Failure as failure:
            raise Failure(f"in the rows of expert {index}: {failure}") from None
