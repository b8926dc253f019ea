"""What the search around a failure says is so, and its smallest case is a real failure."""

import functools

import pytest

import wrong_backends
import wrong_methods
from qsdk._conformance.case import Case
from qsdk._conformance.cases import all_cases
from qsdk._conformance.checks import parse_case, run_case
from qsdk._conformance.outcome import Result
from qsdk._conformance.shrinking import shrink
from qsdk._conformance.target import Target
from support import register


@pytest.mark.parametrize(
    ("cls", "failing", "findings", "smallest"),
    [
        (
            wrong_methods.EachHalfOfALongSumAddsTheBias,
            "size/matmul_4bit/nf4/m17-n40-k4200/fp16-random-fenced-bias",
            ["passes with no bias", "passes at K = 2047, fails from 2048"],
            "m1-n1-k2048/fp16-exact-bias",
        ),
        (
            wrong_methods.RowsPast1024StayZero,
            "size/matmul_4bit/int4/m3x700-n8-k32/bf16-exact",
            ["passes at M = 1024, fails from 1025"],
            "m1025-n1-k1/",
        ),
        (
            wrong_methods.TheExpertsIndexHas8Bits,
            "size/matmul_experts/int4/m9x2-n8-k32-e384/bf16-exact-far",
            ["passes at E = 256, fails from 257"],
            "m1x1-n1-k1-e257/",
        ),
        (
            wrong_backends.DropsTheTailOfK,
            "shape/gemv/nf4/m3-n72-k160/bf16-exact",
            ["passes where K is a multiple of 64"],
            "m1-n1-k1/",
        ),
        (
            wrong_backends.WrongOnlyAt13RowsOfBfloat16,
            "shape/matmul_4bit/nf4/m13-n72-k160/bf16-exact",
            ["passes in fp16 and fp32", "fails at M = 13, passes at 12, 14, 15, 26"],
            "m13-n1-k1/",
        ),
        (
            wrong_backends.SignedBytes,
            "dtype/dequantize/int8/n72-k288/fp16-exact",
            ["passes with nf4 and int4 weights"],
            "/n1-k1/",
        ),
    ],
)
def test_a_failure_is_shrunk_and_only_what_matters_is_named(cls, failing, findings, smallest):
    register("candidate", cls())
    run, case = functools.partial(run_case, target=Target("candidate")), Case.parse(failing)
    shrunk = shrink(case, run(case), run)
    assert shrunk.findings == findings and smallest in shrunk.case.id
    assert run(parse_case(shrunk.case.id)).message == shrunk.result.message != ""
    assert run_case(shrunk.case, Target("reference")).status == "passed"


def test_a_lattice_is_shrunk_only_to_sizes_that_it_can_have():
    tried = []

    def run(case):
        tried.append(case)
        return Result(case.id, "failed" if case.weight == "iq2_xs" and case.k % 256 == 0 else "passed", "wrong")

    shrunk = shrink(case := Case("format", "gemv", "iq2_xs", k=768), run(case), run)
    assert shrunk.case.k == 256 and not any(" K " in finding for finding in shrunk.findings)
    assert all(case.k % 256 == 0 for case in tried if case.weight == "iq2_xs")


def test_a_step_is_shrunk_to_the_parts_that_matter():
    register("candidate", wrong_backends.WRONG["HoldsEightHeadsForAKeyHead"][0]())
    case = Case.parse("steps/attend/int4/m3x1-n40-k32/fp32-random-heads12+keys1+sinks+softcap+uneven")
    run = functools.partial(run_case, target=Target("candidate"))
    shrunk = shrink(case, run(case), run)
    assert shrunk.findings == ["passes at heads = 8, fails from 9"] and shrunk.case.routing == "heads9+keys1"


def test_a_failure_that_does_not_come_again_is_said_to_depend_on_earlier_calls():
    case = Case("shape", "gemv")
    shrunk = shrink(case, Result(case.id, "failed", "wrong"), lambda case: Result(case.id, "passed"))
    assert shrunk.case == case and "earlier calls" in shrunk.findings[0]


def test_an_id_gives_its_case_back():
    assert [case for case in all_cases(True, 0, 300) if parse_case(case.id, limited=False) != case] == []


@pytest.mark.parametrize(
    "text",
    [
        "shape/gemv/nf5/m3-n72-k160/bf16-exact",
        "shape/gemm/nf4/m3-n72-k160/bf16-exact",
        "shape/gemv/nf4/m3-n0-k160/bf16-exact",
        "shape/gemv/nf4/m03-n72-k160/bf16-exact",
        "shape/matmul_4bit/int8/m3-n72-k160/bf16-exact",
        "state/gemv/nf4/m3-n72-k160/bf16-exact",
        "steps/attention/int4/m3-n72-k160/bf16-random-plain",
        "shape/gemv/nf4/m3-n999999999-k999999999/bf16-exact",
    ],
)
def test_an_id_that_cannot_be_run_is_refused(text):
    with pytest.raises(ValueError, match=r"there is no case|too large"):
        parse_case(text)
