import json
import threading
import warnings

import pytest
import torch

import qsdk
from qsdk._dispatch import hardware
from qsdk._dispatch.registry import registry
from qsdk_backends.reference import ReferenceBackend
from support import ROOT, assert_product, install_plugin, register, run_python, run_qsdk

X = torch.ones(2, 64)


class Picky(ReferenceBackend):
    bits = (4,)
    features = ()

    def supports(self, call):
        return call.format.shape[0] % 8 == 0 or "N is no multiple of 8"


def weight(scheme="int4", n=8):
    return qsdk.quantize(torch.randn(n, 64), scheme)


@pytest.mark.native
def test_the_native_backend_is_the_default():
    assert qsdk.get_backend() == "cpu"
    assert (qsdk.explain(X, weight()).backend, qsdk.explain(X, weight()).kernel) == ("cpu", "gemv")
    assert qsdk.explain(torch.ones(99, 64), weight()).kernel == "matmul"


@pytest.mark.native
def test_set_backend_is_for_all_threads_and_use_backend_for_one_block():
    def seen_by_a_thread():
        seen = []
        thread = threading.Thread(target=lambda: seen.append(qsdk.get_backend()))
        thread.start()
        thread.join()
        return seen[0]

    with pytest.raises(KeyError), qsdk.use_backend("reference"):
        assert (qsdk.get_backend(), seen_by_a_thread()) == ("reference", "cpu")
        raise KeyError
    assert qsdk.get_backend() == "cpu"
    qsdk.set_backend("reference")
    assert seen_by_a_thread() == qsdk.explain(X, weight()).backend == "reference"
    qsdk.set_backend(None)
    assert qsdk.get_backend() == "cpu"


def test_the_environment_selects_too(monkeypatch):
    monkeypatch.setenv("QSDK_BACKEND", "refrence")
    with pytest.raises(ValueError, match="QSDK_BACKEND: unknown backend 'refrence': did you mean 'reference'"):
        qsdk.linear(X, weight())
    monkeypatch.setenv("QSDK_BACKEND", "reference")
    assert qsdk.get_backend() == "reference"


@pytest.mark.native
def test_an_unavailable_backend_raises_with_the_reason():
    register("acme", Picky(), probe=lambda: "no driver")
    with pytest.raises(qsdk.QsdkError, match="'acme' is not available: no driver"):
        qsdk.set_backend("acme")
    assert qsdk.get_backend() == "cpu"
    assert [(b.available, b.reason) for b in qsdk.list_backends() if b.name == "acme"] == [(False, "no driver")]


@pytest.mark.parametrize(
    ("scheme", "n", "reason"),
    [
        ("int8", 8, "it does not take 8-bit codes"),
        ("nf4", 8, "it does not take weights with table"),
        ("int4", 7, "N is no multiple of 8"),
    ],
)
@pytest.mark.native
def test_a_fallback_warns_once_and_strict_raises(scheme, n, reason):
    register("picky", Picky())
    qweight = weight(scheme, n)
    with qsdk.use_backend("picky"), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for x in (X, X[:1], X.half()):
            assert_product(qsdk.linear(x, qweight), x, qweight)
        explanation = qsdk.explain(X, qweight)
    assert [str(w.message) for w in caught] == [
        f"qsdk is falling back to the cpu backend, because picky declined: {reason}"
    ]
    assert (explanation.backend, explanation.declined) == ("cpu", {"picky": reason})
    with qsdk.use_backend("picky", strict=True), pytest.raises(qsdk.QsdkError, match=reason):
        qsdk.linear(X, qweight)


@pytest.mark.native
def test_a_plugin_never_displaces_a_built_in_backend_unasked():
    register("eager", Picky(), priority=1000)
    assert qsdk.explain(X, weight()).backend == "cpu"
    qsdk.set_backend("eager")
    assert (qsdk.explain(X, weight()).backend, qsdk.explain(X, weight()).kernel) == ("eager", "composed")


@pytest.mark.native
def test_other_devices_keep_their_own_backend():
    register("far", Picky(), device_type="xla")
    qsdk.set_backend("far")
    assert (qsdk.get_backend(), qsdk.explain(X, weight()).backend) == ("far", "cpu")
    with qsdk.use_backend("far", strict=True), pytest.raises(qsdk.QsdkError, match="serves xla tensors"):
        qsdk.linear(X, weight())


def test_a_few_rows_kernel_never_sees_more_rows_than_it_declared():
    seen = []

    class Narrow(ReferenceBackend):
        gemv_rows = 3

        def gemv(self, x, weight, bias):
            seen.append(tuple(x.shape))
            return x @ self.dequantize(weight, x.dtype).T

    register("narrow", Narrow())
    qweight, x = weight(), torch.randn(2, 4, 64)
    with qsdk.use_backend("narrow", strict=True):
        assert_product(qsdk.gemv(x, qweight), x, qweight)
    assert seen == [(3, 64), (3, 64), (2, 64)]


def test_backward_uses_the_backend_that_forward_did():
    calls = []

    class Counting(ReferenceBackend):
        def dequantize(self, weight, dtype):
            calls.append(dtype)
            return super().dequantize(weight, dtype)

    register("counting", Counting())
    with qsdk.use_backend("counting"):
        out = qsdk.linear(X.clone().requires_grad_(), weight())
    out.sum().backward()
    assert len(calls) == 2


def test_import_loads_nothing_heavy():
    heavy = "{'qsdk_backends', 'triton', 'transformers', 'accelerate', 'typer', 'torch._dynamo'}"
    assert run_python("-c", f"import sys, qsdk; print(sorted({heavy} & set(sys.modules)))").stdout == "[]\n"


@pytest.mark.slow
@pytest.mark.native
def test_broken_plugins_show_in_doctor_and_harm_nothing(tmp_path):
    def describing(name, version=1, load="None"):
        return f"""
            from qsdk.backend import BackendInfo, hookimpl
            @hookimpl
            def qsdk_backends():
                return [BackendInfo(name="{name}", device_type="cpu", api_version={version}, load=lambda: {load})]
        """

    plugins = {
        "crashing": ("raise OSError('libacme.so: [bold]missing')", "OSError: libacme.so: [bold]missing"),
        "exiting": ("raise SystemExit(3)", "SystemExit"),
        "misspelt": (describing("x").replace("def qsdk_backends", "def qsdk_backend"), "unknown hook"),
        "future": (describing("future", version=2), "needs API version 2"),
        "usurper": (describing("cpu"), "already taken by the package qsdk"),
        "hollow": (describing("hollow", load="1 / 0"), "ZeroDivisionError"),
    }
    for name, (source, _) in plugins.items():
        install_plugin(tmp_path, name, source)
    rows = {row["package"]: row for row in json.loads(run_qsdk("doctor", "--json", path=tmp_path).stdout)["backends"]}
    for name, (_, words) in plugins.items():
        assert rows[f"qsdk-{name}"]["status"] == "broken" and words in rows[f"qsdk-{name}"]["details"]
    assert "[bold]missing" in run_qsdk("doctor", path=tmp_path).stdout

    program = "import torch, qsdk; print(qsdk.explain(torch.ones(8), qsdk.quantize(torch.ones(8, 8))))\n"
    program += "qsdk.set_backend('crashing')"
    done = run_python("-c", program, path=tmp_path, check=False)
    assert "served by cpu" in done.stdout and "libacme.so" in done.stderr


def test_hardware_is_seen_from_its_device_files(tmp_path):
    (tmp_path / "dev").mkdir()
    for name in ("davinci0", "nvidiactl"):
        (tmp_path / "dev" / name).touch()
    assert [found.backend for found in hardware.seen(tmp_path) if found.backend != "mps"] == ["npu"]


@pytest.mark.parametrize("name", ["npu", "ipex"])
def test_a_missing_plugin_raises_with_its_install_command(name):
    registry().entries = [entry for entry in registry().entries if entry.name != name]
    with pytest.raises(qsdk.QsdkError, match=f"not installed; .*`pip install ./plugins/qsdk-{name}`"):
        qsdk.set_backend(name)
    assert (ROOT / "plugins" / f"qsdk-{name}" / "pyproject.toml").exists()
