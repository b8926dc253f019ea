"""Every pair of options meets in some case, and neighbouring cases have the same data."""

import dataclasses
import itertools

import pytest
import torch

import qsdk
from qsdk._conformance.case import Case
from qsdk._conformance.covering import covering
from qsdk._conformance.operands import make_operands
from qsdk._conformance.pairs import pair_cases
from qsdk._conformance.step_operands import is_possible, sizes_in
from qsdk._conformance.step_oracle import Run, choice
from qsdk._conformance.step_scenes import Problem
from qsdk._conformance.steps import step_tensors


def test_every_possible_pair_is_covered_in_few_rows():
    factors = {"a": range(7), "b": range(5), "c": range(3), "d": range(2), "e": range(2)}

    def cost(row):
        return None if (row["a"], row["b"]) == (1, 1) else 0.6 * (row["a"] > 4) + 0.6 * (row["b"] > 3) + 0.1

    rows = list(covering(factors, cost))
    for one, other in itertools.combinations(factors, 2):
        missing = set(itertools.product(factors[one], factors[other])) - {(row[one], row[other]) for row in rows}
        assert missing == ({(1, 1)} if (one, other) == ("a", "b") else set())
    assert len(rows) < 45


@pytest.mark.parametrize(
    "meets",
    [
        lambda c: c.operator == "attend" and c.lead[1] == 1 and sizes_in(c)["heads"] == 12 * sizes_in(c)["keys"] > 12,
        lambda c: c.operator == "attend" and "sinks" in c.words and c.n > 4000 and c.dtype == "fp32" and c.lead[1] == 1,
        lambda c: c.operator == "backward" and "int8" in c.words and c.weight == "nf4",
        lambda c: c.operator == "attention" and {"reused", "sinks"} <= c.words,
        lambda c: c.operator == "attention" and {"forked", "in-fp16"} <= c.words,
    ],
)  # fmt: skip
def test_options_that_were_once_only_tried_apart_meet(meets):
    assert any(map(meets, pair_cases()))


def test_a_model_could_have_each_step():
    assert [case.id for case in pair_cases() if case.category == "steps" and not is_possible(case)] == []


def test_no_allowed_rounding_sends_a_token_to_another_expert():
    unclear = []
    for case in (case for case in pair_cases() if case.operator == "feed_forward" and "experts" in case.routing):
        problem, copies = Problem.of(case), 65
        step, x, run = problem.decoder.steps[0], problem.x.double().repeat(copies, 1, 1), Run(problem.x.dtype, copies)
        chosen = choice(run.scores(x, run.norm(x, step.norm), step.routing), step.routing)[0].unflatten(0, (copies, -1))
        unclear += [case.id] * bool((chosen != chosen[0]).any())
    assert unclear == []


def test_a_smaller_case_with_other_options_has_a_corner_of_the_same_data():
    case = Case("shape", "linear", "int4-asym", n=130, k=320, lead=(9,), dtype="fp32", data="random", bias=True)
    large, small = make_operands(case), make_operands(dataclasses.replace(case, n=7, k=64, lead=(2,), bias=False))
    assert torch.equal(small.x, large.x[:2, :64]) and len(large.x.unique()) > 2800
    assert torch.equal(qsdk.dequantize(small.weight), qsdk.dequantize(large.weight)[:7, :64])


def test_leaving_a_part_out_of_a_step_changes_no_other_tensor():
    case = Case(
        "steps", "feed_forward", "int4", 0, 32, (2, 5), "fp32", data="random", routing="experts+shared", bias=True
    )
    whole, fewer = step_tensors(case), step_tensors(dataclasses.replace(case, routing="experts", bias=False))
    assert len(fewer) > 8 and all(torch.equal(tensor, whole[name]) for name, tensor in fewer.items())
