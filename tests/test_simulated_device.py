"""Runs tests/on_device in a process of its own, since a simulated device cannot be taken away again."""

import importlib.util
import json

import pytest

from support import ROOT, run_python, run_qsdk

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("qsdk_sim"), reason="plugins/qsdk-sim is not installed")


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
    assert {"dequantize", "gemv", "matmul_4bit", "backward"} <= passed_operators("--sample", 12)
    assert {"move", "second-device", "prepare"} <= passed_operators("-k", "lifecycle/*/int4/")


def test_on_the_device():
    done = run_python(
        "-m", "pytest", "-q", "-p", "no:cacheprovider", *(ROOT / "tests" / "on_device").glob("check_*.py")
    )
    assert " passed" in done.stdout
