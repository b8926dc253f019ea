"""Runs the checks in on_sim in a process of its own, since a simulated device cannot be taken away again."""

import importlib.util
import json
from pathlib import Path

import pytest

from support import assert_child_passes, run_python, run_qsdk, sample

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("qsdk_sim"), reason="plugins/qsdk-sim is not installed"),
]


@pytest.mark.native
def test_being_installed_and_listed_activates_nothing():
    program = """
import torch, qsdk
print([b.available for b in qsdk.list_backends() if b.name == "sim"], qsdk.get_backend(), hasattr(torch, "sim"))
"""
    assert run_python("-c", program).stdout == "[True] cpu False\n"


def passed_operators(*options):
    report = json.loads(run_qsdk("conformance", "--backend", "sim", *options, "--json").stdout)
    assert report["verification"] == "emulated" and report["device"] == "sim:0"
    return {case["id"].split("/")[1] for case in report["cases"] if case["status"] == "passed"}


def test_the_sim_backend_conforms():
    assert {"dequantize", "gemv", "matmul_4bit", "backward"} <= passed_operators(*sample(24))
    assert {"move", "second-device", "prepare"} <= passed_operators("-k", "lifecycle/*/int4/")


@pytest.mark.native
@pytest.mark.rotating
def test_layers_and_loading_work_on_the_device():
    assert_child_passes(sorted(Path(__file__).parent.glob("on_sim/check_*.py")))
