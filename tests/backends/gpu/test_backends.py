"""cuda, rocm and xpu with no GPU. ci/gpu_compile.py has the compile checks."""

import importlib.util
import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

import qsdk
from qsdk_backends import cuda, rocm
from support import SEED, assert_child_passes, composed_operators, run_python, run_qsdk

pytestmark = pytest.mark.slow
HERE = Path(__file__).parent / "on_triton"
TRITON = importlib.util.find_spec("triton")
needs_triton = pytest.mark.skipif(not TRITON, reason="triton is not installed")
no_gpu = pytest.mark.skipif(torch.cuda.is_available() or torch.xpu.is_available(), reason="there is a GPU")


@no_gpu
@pytest.mark.parametrize("name", ["cuda", "rocm", "xpu"])
@pytest.mark.native
def test_with_no_gpu_asking_for_one_says_why(name):
    with pytest.raises(qsdk.QsdkError, match=r"not available: torch .*(built without|finds no)"):
        qsdk.set_backend(name)
    assert qsdk.get_backend() == "cpu"


def test_rocm_is_told_from_cuda(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr("qsdk_backends._triton.why_no_launch", lambda package: None)
    assert "rocm backend" in cuda.probe() and rocm.probe() is None
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    assert "without ROCm" in rocm.probe() and cuda.probe() is None


@pytest.mark.native
def test_without_triton_the_rest_is_unharmed():
    program = """
import sys, torch
sys.modules["triton"] = None
torch.version.cuda, torch.version.hip, torch.cuda.is_available = "13.0", None, lambda: True
import qsdk
print([b.reason for b in qsdk.list_backends() if b.name == "cuda"])
print(qsdk.explain(torch.ones(32), qsdk.quantize(torch.ones(8, 32))).backend)
"""
    reason, served = run_python("-c", program).stdout.splitlines()
    assert "Triton is not installed" in reason and served == "cpu"


def is_beyond_the_kernels(case_id):
    """They take heads up to 512. A latent one has its rotary part too."""
    limits = {"size": 512, "latent": 511}
    return any(int(number) > limits[word] for word, number in re.findall(r"(size|latent)(\d+)", case_id))


@needs_triton
@pytest.mark.parametrize(("name", "offset"), [("cuda", 0), ("rocm", 1), ("xpu", 2)])
def test_a_sample_of_the_suite_passes_in_emulation(name, offset):
    done = run_qsdk("conformance", "--backend", name, "--emulate", "--sample", 80, "--seed", SEED + offset, "--json")
    report = json.loads(done.stdout)
    assert report["verification"] == "emulated" and report["counts"]["passed"] > 50
    assert report["counts"]["declined"] == 0
    report["cases"] = [case for case in report["cases"] if not is_beyond_the_kernels(case["id"])]
    assert composed_operators(report) <= {"embedding", "matmul_experts", "experts_backward"}


@needs_triton
def test_the_kernels_work_in_the_interpreter():
    assert_child_passes([HERE / "check_interpreter.py"])


@needs_triton
@no_gpu
@pytest.mark.skipif(not shutil.which("gcc"), reason="gcc is not installed")
def test_the_real_launcher_gets_the_right_arguments(tmp_path):
    sources = (Path(TRITON.origin).parent / "backends" / "nvidia").glob("driver.*")
    names = {name for source in sources for name in re.findall(r"\bcu[A-Z]\w+", source.read_text())}
    stubs = (f"__attribute__((weak)) int {name}() {{ return 0; }}" for name in names | {f"{n}_v2" for n in names})
    (tmp_path / "rest.c").write_text("\n".join(stubs))
    subprocess.check_call(["gcc", "-shared", "-fPIC", HERE / "driver.c", "rest.c", "-o", "libcuda.so.1"], cwd=tmp_path)
    (tmp_path / "libcuda.so").symlink_to("libcuda.so.1")
    places = dict.fromkeys(("LD_LIBRARY_PATH", "TRITON_LIBCUDA_PATH", "TRITON_CACHE_DIR"), tmp_path)
    assert_child_passes([HERE / "check_launcher.py"], path=Path(TRITON.origin).parents[1], **places)
