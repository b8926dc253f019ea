"""The suite accuses every wrong backend, and no right one."""

import dataclasses
import fnmatch
import hashlib
import itertools
import re

import pytest
import torch

import wrong_methods
from qsdk._conformance.cases import all_cases, random_case
from qsdk._conformance.checks import run_case
from qsdk._conformance.pairs import pair_cases
from qsdk._conformance.target import Target
from qsdk._spec.steps import Norm
from qsdk.backend import ComposedDecoder
from qsdk_backends.cpu.backend import CpuBackend
from support import register
from wrong_backends import RIGHT, WRONG, Right

CASES = all_cases()
# A stride through the list meets each kind of case early, and the slow ones come last.
SPREAD = sorted(
    (CASES[i] for i in sorted(range(len(CASES)), key=lambda i: i % 23)),
    key=lambda case: (case.operator in ("compile", "export"), case.category in ("model", "size", "large", "steps")),
)


def results(backend, cases):
    register("candidate", backend)
    target = Target("candidate")
    return (run_case(case, target) for case in cases)


@pytest.mark.parametrize("name", WRONG)
@pytest.mark.slow
def test_a_wrong_backend_is_caught_and_no_cause_but_its_own_is_named(name, request):
    request.addfinalizer(lambda: torch.set_flush_denormal(False))
    cls, words, start, cause = WRONG[name]
    ended, messages = results(cls(), sorted(SPREAD, key=lambda case: start not in case.id)), []
    for result in (result for result in ended if result.status == "failed"):
        messages.append(result.message)
        if words in result.message or len(messages) == 30:
            break
    assert messages, "not caught"
    assert words in messages[-1], messages[0]
    messages += [result.message for result in itertools.islice(ended, 15)]
    named = {found for message in messages for found in re.findall("likely cause: (.*)", message)}
    assert [found for found in named if not cause or cause not in found] == []


@pytest.mark.parametrize("cls", RIGHT)
@pytest.mark.slow
@pytest.mark.rotating
def test_a_right_backend_is_not_accused_over_20_seeds(cls):
    kinds = ("dtype", "state") if cls is wrong_methods.Repacks else ("dtype", "numerics", "values", "model")
    fixed = [case for case in CASES if case.category in kinds]
    fixed += [case for case in CASES[::6] if case.category not in kinds and cls is wrong_methods.Whole]
    drawn = [random_case(seed, index) for seed in range(20) for index in range(25)]
    ended = list(results(cls(), fixed + drawn))
    assert [result for result in ended if result.status == "failed"] == []
    assert sum(result.status == "passed" for result in ended) > len(ended) / 2  # declining is no way to pass


def test_the_required_set_is_fixed_for_api_version_1():
    ids = sorted(case.id for case in CASES if case.required)
    assert (len(ids), hashlib.sha256("\n".join(ids).encode()).hexdigest()[:16]) == (1860, "14a19b8153088df8")


def test_seeds_change_only_the_random_cases():
    one, two = ({case.id for case in all_cases(seed=seed, random_count=10)} for seed in (1, 2))
    assert len(CASES) > 1000 and one & two == {case.id for case in CASES} and len(one - two) == 10


@pytest.mark.native
@pytest.mark.parametrize(
    ("slip", "variant"),
    [
        (lambda step: {"scale": step.scale * 1.002}, "attention/*/fp32*plain*"),
        (lambda step: {"softcap": step.softcap * 1.2}, "attention/*/fp16*softcap*"),
        (lambda step: {"sinks": None}, "attention/*/fp16*sinks*"),
        (lambda step: {"norm": dataclasses.replace(step.norm, epsilon=0.0)}, "feed_forward/*/fp16*"),
        (lambda step: {"routing": dataclasses.replace(step.routing, normalized=True)}, "feed_forward/*/bf16*shared*"),
    ],
)
def test_a_slip_in_a_fused_step_is_caught(slip, variant):
    class Slipping(CpuBackend):
        def bind_decoder(self, decoder, *rest):
            steps = [s if isinstance(s, Norm) else dataclasses.replace(s, **slip(s)) for s in decoder.steps]
            return super().bind_decoder(dataclasses.replace(decoder, steps=tuple(steps)), *rest)

    register("slipping", Slipping())
    cases = [case for case in all_cases() if fnmatch.fnmatch(case.id, f"steps/{variant}")][:3]
    assert any("are wrong" in run_case(case, Target("slipping", False)).message for case in cases)


def with_steps(cls):
    return type("WithSteps", (Right,), {"bind_decoder": lambda self, *arguments: cls(*arguments)})()


PAIRS = set(pair_cases())
POST_NORMS = [case for case in CASES if "post-norm" in case.id and case.category == "steps" and case not in PAIRS]


def test_a_step_may_round_less_when_it_is_fused_with_the_next():
    class RoundsOnce(ComposedDecoder):
        def add_and_norm(self, x, update, post_norm, norm):
            summed, _ = super().add_and_norm(x.float(), None if update is None else update.float(), post_norm, norm)
            return super().add_and_norm(summed.to(x.dtype), None, None, norm)

    long = [dataclasses.replace(case, lead=(4, 150)) for case in POST_NORMS if case.lead == (1, 1)]
    assert {result.status for result in results(with_steps(RoundsOnce), POST_NORMS + long)} == {"passed"}


def test_a_slip_in_a_norm_that_is_fused_with_a_sum_is_caught_in_every_dtype():
    class NormsBeforeAdding(ComposedDecoder):
        def add_and_norm(self, x, update, post_norm, norm):
            summed, normed = super().add_and_norm(x, update, post_norm, norm)
            if norm is None:
                return summed, normed
            mean_square = lambda t: t.float().square().mean(-1, keepdim=True) + norm.epsilon  # noqa: E731
            return summed, (normed * torch.sqrt(mean_square(summed) / mean_square(x))).to(x.dtype)

    assert all("a norm after it" in result.message for result in results(with_steps(NormsBeforeAdding), POST_NORMS))
