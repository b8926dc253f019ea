"""A backend may round its inputs as far as it declares, and no further."""

import pytest
import torch

import qsdk
from qsdk._conformance.cases import all_cases
from qsdk._conformance.checks import run_case
from qsdk._conformance.target import Target
from qsdk.backend import Backend, InputRounding
from qsdk_backends.reference import ReferenceBackend
from support import assert_layer, make_layer, register

STEPS = 2000  # on each side of zero
CASES = [
    case
    for case in all_cases()
    if case.weight == "int4" and case.dtype != "fp32" and case.operator not in ("compile", "export", "offload")
    if case.category in ("dtype", "experts", "lifecycle")
]


class Rounding(Backend):
    """It rounds up to three rows, in runs of 32."""

    def __init__(self, declared):
        self.declared = declared

    def input_rounding(self, call):
        return self.declared if call.rows <= 3 else None

    def dequantize(self, weight, dtype):
        return ReferenceBackend().dequantize(weight, dtype)

    def matmul(self, x, weight, bias):
        inputs = x.double()
        if len(x) <= 3:
            runs = inputs.unflatten(1, (-1, 32))
            step = runs.abs().amax(2, keepdim=True).clamp(min=1e-30) / STEPS
            inputs = ((runs / step).round() * step).flatten(1)
        out = inputs @ self.dequantize(weight, torch.float32).double().T
        return (out if bias is None else out + bias).to(x.dtype)


HONEST = InputRounding(32, 0.5 / STEPS)


def results(declared):
    register("rounding", Rounding(declared))
    return [run_case(case, Target("rounding")) for case in CASES]


def test_a_declared_rounding_conforms_and_is_reported():
    ended = results(HONEST)
    assert [result for result in ended if result.status not in ("passed", "not run")] == []
    assert {result.rounding for result in ended} == {"", "to within 1/4,000 of the largest in each run of 32"}


@pytest.mark.parametrize("declared", [None, InputRounding(32, 0.02 / STEPS)])
def test_a_rounding_that_is_undeclared_or_understated_fails(declared):
    assert any("are wrong" in result.message for result in results(declared))


def test_explain_shows_it_for_the_calls_that_have_it():
    register("rounding", Rounding(HONEST))
    layer = make_layer(scheme="int4", dtype=torch.float16)
    with qsdk.use_backend("rounding"):
        few, many = (qsdk.explain(torch.ones(rows, 256).half(), layer.qweight) for rows in (3, 4))
        assert "rounds one row of inputs to within 1/4,000" in str(qsdk.explain(torch.nn.Sequential(layer)))
    assert (few.rounding, many.rounding) == (HONEST, None) and "rounds the inputs to within 1/4,000" in str(few)


@pytest.mark.parametrize(
    ("declared", "dtype", "activations"),
    [
        (HONEST, torch.float16, "exact"),
        (HONEST, torch.float32, "float"),
        (InputRounding(32, 1e-3), torch.float16, "float"),
    ],
)
def test_a_rounding_that_the_user_or_the_contract_refuses_is_never_run(declared, dtype, activations):
    register("rounding", Rounding(declared))
    layer, x = make_layer(scheme="int4", dtype=dtype), torch.randn(2, 256, dtype=dtype)
    with qsdk.use_backend("rounding", strict=True), torch.no_grad():
        layer(x)  # what this call binds must not outlive the permission
        explanation = qsdk.explain(x, qsdk.prepare(layer, activations=activations).qweight)
        assert (explanation.kernel, explanation.rounding) == ("matmul", None)  # padded to four rows
        assert_layer(layer, x)
