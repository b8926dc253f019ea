"""plugins/qsdk-npu. What needs its emulated device runs in other processes, since that cannot be taken away again."""

import json
import sys
import types
from importlib import metadata
from pathlib import Path

import pytest
import torch

import qsdk
from qsdk._conformance.recipes import recipe_format
from qsdk.backend import Call
from samples import INDEX
from support import assert_child_passes, run_qsdk, sample

pytest.importorskip("qsdk_npu", reason="plugins/qsdk-npu is not installed")

from qsdk_npu import runtime
from qsdk_npu.backend import NpuBackend
from qsdk_npu.stand_in import weight_quant_batchmatmul

TORCH = torch.__version__.partition("+")[0]


@pytest.mark.slow
def test_the_emulator_conforms_and_fuses_integers():
    report = json.loads(run_qsdk("conformance", "--backend", "npu", "--emulate", *sample(24), "--json").stdout)
    assert report["verification"] == "emulated" and report["counts"]["declined"] == 0
    products = [c for c in report["cases"] if c["required"] and c["kernel"] != "core" and "dequantize" not in c["id"]]
    for case in products:
        decoded = "fp16-huge-weights" in case["id"] or ("fp16-tiny" in case["id"] and "/nf4/" not in case["id"])
        assert case["kernel"] == ("composed" if decoded else "own"), case["id"]
    assert len(products) > 40


@pytest.mark.slow
@pytest.mark.rotating
def test_kernels_and_models_work_on_the_emulated_device():
    files = sorted(Path(__file__).parent.glob("on_npu/check_*.py"))
    without_samples = ["test_other_libraries_files_give_the_right_logits"] * (not INDEX)
    assert_child_passes(files, may_skip=without_samples, QSDK_NPU_EMULATE=1)


def test_with_no_npu_it_raises_with_the_reason_and_emulates_nothing():
    with pytest.raises(qsdk.QsdkError, match=f"torch-npu is not installed.*pip install 'torch-npu=={TORCH}"):
        qsdk.set_backend("npu")
    assert not hasattr(torch, "npu")


def test_the_probe_wants_this_torchs_release_and_a_device(monkeypatch):
    present = []
    monkeypatch.setitem(sys.modules, "torch_npu", types.SimpleNamespace(npu=types.SimpleNamespace()))
    sys.modules["torch_npu"].npu.is_available = lambda: bool(present)
    monkeypatch.setattr(metadata, "version", lambda _: f"{TORCH}.post2")
    assert "sees no NPU" in runtime.why_unavailable()
    present.append("npu:0")
    assert runtime.why_unavailable() is None
    monkeypatch.setattr(metadata, "version", lambda _: "2.7.1.post4")
    assert f"built for torch 2.7.1, and this is torch {TORCH}" in runtime.why_unavailable()


@pytest.mark.slow
def test_doctor_survives_a_torch_npu_that_breaks_the_import_of_torch(tmp_path):
    (tmp_path / "torch_npu.py").write_text("raise ImportError('libtorch_npu.so: undefined symbol')")
    (info := tmp_path / "torch_npu-2.7.1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: torch-npu\nVersion: 2.7.1\n")
    (info / "entry_points.txt").write_text("[torch.backends]\ntorch_npu = torch_npu:_autoload\n")
    done = run_qsdk("doctor", "--json", path=tmp_path)
    (row,) = (row for row in json.loads(done.stdout)["backends"] if row["name"] == "npu")
    assert "built for torch 2.7.1" in row["details"] and "undefined symbol" in done.stderr


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({}, None),
        ({"group": -1, "k": 100}, None),
        ({"k": 65535, "n": 200_000}, None),
        ({"chip": "Ascend910_9391"}, None),
        ({"chip": "Ascend310P3", "weight": "int8", "kernel": "prepare"}, None),
        ({"weight": "nf4"}, None),
        ({"weight": "mxfp4"}, "no lookup table"),
        ({"weight": "nf4", "chip": "Ascend310P3"}, "no lookup table"),
        ({"weight": "int3"}, "not 3-bit"),
        ({"weight": "q4_k"}, "offsets, super_scales"),
        ({"group": 48}, "multiple of 32"),
        ({"k": 65536}, "K up to 65535"),
        ({"rows": 2**31}, "rows"),
        ({"dtype": torch.float32}, "not torch.float32"),
        ({"dtype": torch.float16}, "qsdk.prepare"),
        ({"weight": "gptq"}, "scales that fit torch.bfloat16"),
        ({"chip": "Ascend310P3"}, "4-bit codes need an Atlas A2"),
        ({"chip": "Ascend310P3", "weight": "int8"}, "bfloat16 needs an Atlas A2"),
        ({"chip": "Ascend910B"}, "no weight-quantized product"),
    ],
)
def test_each_limit_is_a_reason(changes, reason):
    def ask(chip="Ascend910B3", kernel="matmul", weight="int4", n=64, k=256, group=None, dtype=torch.bfloat16, rows=1):
        call = Call(kernel, recipe_format(weight, n, k, group), dtype, rows, torch.device("cpu"))
        return NpuBackend(chip).supports(call)

    assert reason in ask(**changes) if reason else ask(**changes) is True


def test_the_stand_in_follows_the_documented_formula():
    word, half = torch.tensor([[0xFEDCBA98 - 2**32]]).int(), torch.tensor([0.5]).half()  # -8 to -1
    along_n = weight_quant_batchmatmul(torch.ones(1, 1).half(), word, half, torch.tensor([10.0]).half())
    assert along_n.tolist() == [[1, 1.5, 2, 2.5, 3, 3.5, 4, 4.5]]
    along_k = weight_quant_batchmatmul(torch.eye(16).half(), word.repeat(2, 2).t(), half)
    assert along_k[:, 0].tolist() == [-4, -3.5, -3, -2.5, -2, -1.5, -1, -0.5] * 2


@pytest.mark.parametrize(
    ("rows", "dtype", "group", "fraction"),
    [
        (8, torch.int32, 64, 1 / 3360),
        (9, torch.int32, 64, 0),
        (1, torch.int32, 32, 0),
        (64, torch.int8, 0, 1 / 64500),
        (65, torch.int8, 0, 0),
    ],
)
def test_the_stand_in_rounds_few_rows_as_the_device_does(rows, dtype, group, fraction):
    x, codes = torch.rand(rows, 128).half() / 64, torch.eye(128, dtype=torch.int8)
    x[:, ::32] = 1
    if dtype == torch.int32:
        codes = (codes[:, 0::2] + 16 * codes[:, 1::2]).view(dtype)
    scale = torch.ones(128 // (group or 128), 128).half()
    moved = (weight_quant_batchmatmul(x, codes, scale, antiquant_group_size=group) - x)[x < 1].abs().max()
    assert 0.9 * fraction <= moved <= fraction + 2**-18 * bool(fraction)  # and the result's own rounding


def ones(*shape, dtype=torch.bfloat16):
    return torch.ones(shape, dtype=dtype)


@pytest.mark.parametrize(
    ("changes", "rule"),
    [
        ({"x": ones(2, 64).float()}, "float16 or bfloat16"),
        ({"x": ones(0, 64)}, "empty"),
        ({"x": ones(2, 128)[:, ::2]}, "contiguous or transposed"),
        ({"x": ones(2, 32)}, "same K"),
        ({"x": ones(2, 64).to("meta")}, "one device"),
        ({"weight": ones(64, 16, dtype=torch.uint8)}, "int8, or int4"),
        ({"weight": ones(64, 8192, dtype=torch.int32)}, "at most 65535"),
        ({"weight": ones(2, 64, 2).int()[1]}, "must start its storage"),
        ({"antiquant_group_size": 64}, "below K"),
        ({"antiquant_scale": ones(16, 2)}, "scale's shape"),
        ({"antiquant_scale": ones(2, 16).half()}, "x's dtype"),
        ({"antiquant_offset": ones(1, 16)}, "like the scale"),
        ({"bias": ones(16)}, "must be torch.float32"),
    ],
)
def test_the_stand_in_refuses_what_the_vendor_does(changes, rule):
    good = {"x": ones(2, 64), "weight": ones(64, 2).int(), "antiquant_scale": ones(2, 16), "antiquant_group_size": 32}
    assert weight_quant_batchmatmul(**good).shape == (2, 16)
    with pytest.raises(RuntimeError, match=rule):
        weight_quant_batchmatmul(**good | changes)
