"""plugins/qsdk-ipex. ci/ipex_check makes the environment that most of these need."""

import dataclasses
import json
from importlib import metadata

import pytest
import torch

import qsdk
from qsdk.backend import QuantizedWeight
from support import DTYPES, assert_product, composed_operators, run_python, run_qsdk, sample

qsdk_ipex = pytest.importorskip("qsdk_ipex", reason="plugins/qsdk-ipex is not installed")
with_ipex = pytest.mark.skipif(qsdk_ipex.probe() is not None, reason="it needs torch 2.8 and IPEX")


@pytest.mark.parametrize(
    ("torch_version", "ipex_version", "reason"),
    [
        ("2.13.0+cpu", "2.8.0", "IPEX ended at torch 2.8, and this is torch 2.13.0"),
        ("2.8.0", None, "is not installed; run `pip install intel-extension-for-pytorch==2.8.0`"),
        ("2.8.0", "2.7.0", "2.7.0 is not the CPU release"),
        ("2.8.0+xpu", "2.8.10+xpu", "is not the CPU release"),
    ],
)
def test_the_probe_gives_the_reason(torch_version, ipex_version, reason, monkeypatch):
    def version(name):
        if ipex_version is None:
            raise metadata.PackageNotFoundError(name)
        return ipex_version

    monkeypatch.setattr(torch, "__version__", torch_version)
    monkeypatch.setattr(metadata, "version", version)
    assert reason in qsdk_ipex.probe()


@pytest.mark.slow
@pytest.mark.native
def test_being_installed_and_listed_imports_no_ipex(tmp_path):
    (tmp_path / "intel_extension_for_pytorch.py").write_text("import os; os._exit(127)")
    program = "import qsdk; print('ipex' in [b.name for b in qsdk.list_backends()], qsdk.get_backend())"
    assert run_python("-c", program, path=tmp_path).stdout == "True cpu\n"


@with_ipex
@pytest.mark.slow
def test_it_conforms_and_composes_no_forward_product():
    report = json.loads(run_qsdk("conformance", "--backend", "ipex", *sample(6), "--json").stdout)
    assert report["passed_by"]["own"] > 450 and report["verification"] == "on hardware"
    assert composed_operators(report) <= {
        "embedding",
        "backward",
        "inference-mode",
        "matmul_experts",
        "experts_backward",
    }


@pytest.fixture
def launches(monkeypatch):
    """IPEX's own calls. A report cannot tell them from a kernel that decodes."""
    with qsdk.use_backend("ipex", strict=True):
        calls, kernel = [], torch.ops.torch_ipex.woq_linear
        monkeypatch.setattr(torch.ops.torch_ipex, "woq_linear", lambda *args: calls.append(args[2]) or kernel(*args))
        yield calls


@with_ipex
@pytest.mark.parametrize("scheme", ["nf4", "int4", "int8"])
def test_ipex_itself_does_the_product(scheme, launches):
    weight = qsdk.quantize(torch.randn(70, 100), scheme)
    for form in (weight, qsdk.prepare(weight)):
        for x in (torch.randn(16, 100, dtype=dtype) for dtype in DTYPES):
            assert_product(qsdk.linear(x, form), x, weight)
    assert launches == [scheme] * 6


@with_ipex
def test_another_table_under_the_name_nf4_is_not_taken_for_it(launches):
    fp4, x = qsdk.quantize(torch.randn(70, 100), "fp4"), torch.randn(2, 100)
    weight = QuantizedWeight(dataclasses.replace(fp4.format, scheme="nf4"), fp4.tensors, fp4.dtype)
    for form in (weight, qsdk.prepare(weight)):
        assert_product(qsdk.linear(x, form), x, fp4)
    assert not launches


@with_ipex
@pytest.mark.parametrize("options", [{"scheme": "fp4"}, {"scheme": "int4", "group_size": 48}])
def test_what_it_declines_goes_to_the_cpu_backend(options):
    qsdk.set_backend("ipex")
    weight, x = qsdk.prepare(qsdk.quantize(torch.randn(8, 96), **options)), torch.randn(2, 96)
    with pytest.warns(qsdk.FallbackWarning, match="to the cpu backend, because ipex declined: IPEX"):
        assert_product(qsdk.linear(x, weight), x, weight)
