"""The mps backend, in its emulator."""

import json
import re
import shutil
import sys

import pytest
import torch

import qsdk
from qsdk._conformance.case import Case
from qsdk._conformance.checks import run_case
from qsdk._conformance.target import Target
from qsdk_backends.mps import probe, source
from qsdk_backends.mps.backend import MpsBackend
from qsdk_backends.mps.emulator import EmulatedBackend
from qsdk_backends.mps.emulator.binding import Library
from qsdk_backends.mps.emulator.compiler import Compiler
from support import composed_operators, run_qsdk, sample

pytestmark = [
    pytest.mark.slow,
    pytest.mark.compiler,
    pytest.mark.skipif(sys.platform != "linux", reason="the emulator is built for Linux"),
]

BARRIER = "threadgroup_barrier(mem_flags::mem_threadgroup);"
CASES = {
    "dequantize": Case("shape", "dequantize", n=70, k=100),
    "gemv": Case("shape", "gemv", n=70, k=100, lead=(2,)),
    "matmul": Case("shape", "matmul_4bit", n=70, k=100, lead=(31,)),
}


@pytest.fixture(autouse=True)
def private_cache(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache"))
    monkeypatch.delenv("QSDK_MPS_SANITIZE", raising=False)


@pytest.fixture
def plant(monkeypatch, tmp_path):
    """Changes one place in a copy of the kernels, which the backend then reads."""

    def change(file, right, wrong, occurrence=0):
        monkeypatch.setattr(source, "KERNELS", shutil.copytree(source.KERNELS, tmp_path / "kernels"))
        path = source.KERNELS / f"{file}.metal"
        text = path.read_text()
        place = list(re.finditer(re.escape(right), text))[occurrence]
        path.write_text(text[: place.start()] + wrong + text[place.end() :])

    return change


STEP_CASES = {
    "add_and_norm": Case("steps", "feed_forward", "int4", 0, 88, (1, 2), data="random", routing="post-norm"),
    "rotate_heads": Case(
        "steps", "attention", "int4", 5, 88, (2, 2), data="random", routing="uneven+head-norms+joined"
    ),
    "gate": Case("steps", "feed_forward", "int4", 0, 88, (1, 1), data="random", routing="wide+clamped"),
}


def run(case):
    return run_case(case, Target("mps", emulate=True))


def test_a_sample_of_the_suite_passes_under_the_sanitizers():
    options = ["--backend", "mps", "--emulate", *sample(100), "--json"]
    report = json.loads(run_qsdk("conformance", *options, QSDK_MPS_SANITIZE=1).stdout)
    assert "AddressSanitizer" in report["description"] and report["verification"] == "emulated"
    assert report["counts"]["failed"] == 0 and report["passed_by"]["own"] > 25
    assert all("vptq" in case["id"] for case in report["cases"] if case["status"] == "declined")
    assert composed_operators(report) <= {
        "embedding",
        "backward",
        "inference-mode",
        "matmul_experts",
        "experts_backward",
    }


@pytest.mark.parametrize("rows", [1, 2, 3, 4, 5, 7, 8, 9, 16, 17, 96, 97, 129])
def test_each_launch_shape_is_fused_exact_and_in_bounds(monkeypatch, rows):
    monkeypatch.setenv("QSDK_MPS_SANITIZE", "1")
    for n, k in ((65, 257), (31, 319)):
        result = run(Case("shape", "linear", "everything", n=n, k=k, lead=(rows,), layout="unaligned", bias=True))
        assert (result.status, result.kernel) == ("passed", "own"), result.message


@pytest.mark.parametrize("kernel", STEP_CASES)
def test_the_fused_steps_are_its_own_and_in_bounds(monkeypatch, kernel):
    monkeypatch.setenv("QSDK_MPS_SANITIZE", "1")
    result = run(STEP_CASES[kernel])
    assert (result.status, result.kernel) == ("passed", "own"), result.message


@pytest.mark.parametrize("kernel", CASES)
def test_the_cases_that_catch_planted_faults_pass_without_them(kernel):
    assert run(CASES[kernel]).status == "passed"


@pytest.mark.parametrize(
    ("kernel", "right", "wrong", "report"),
    [
        ("dequantize", "first_output + i < n", "first_output + i <= n", "heap-buffer-overflow"),
        ("gemv", "stored >= k", "stored > k", "heap-buffer-overflow"),
        ("gemv", "partial[SIMD_GROUPS * ROWS * STRIP]", "partial[SIMD_GROUPS * ROWS * STRIP - 1u]", "global-buffer"),
        ("matmul", "min(row, rows - 1u)", "row", "heap-buffer-overflow"),  # a read that changes no result
        ("matmul", "index % 8u * 4u", "index % 8u << (32u + lane)", "shift exponent"),
    ],
)
def test_the_sanitizers_catch_a_planted_fault(plant, monkeypatch, kernel, right, wrong, report):
    monkeypatch.setenv("QSDK_MPS_SANITIZE", "1")
    plant(kernel, right, wrong)
    result = run(CASES[kernel])
    assert result.status == "failed" and report in result.message


def test_an_overrun_is_caught_without_the_sanitizers(plant):
    plant("matmul", "min(row, rows - 1u)", "row")
    assert "Segmentation fault" in run(CASES["matmul"]).message


@pytest.mark.parametrize(
    ("file", "occurrence"),
    [(file.stem, i) for file in sorted(source.KERNELS.iterdir()) for i in range(file.read_text().count(BARRIER))],
)
def test_every_barrier_is_missed_when_it_is_removed(plant, file, occurrence):
    plant(file, BARRIER, "", occurrence)
    assert "are wrong" in run((CASES | STEP_CASES).get(file, CASES["gemv"])).message


@pytest.mark.parametrize(
    ("kernel", "right", "wrong", "report"),
    [
        ("gemv", BARRIER, f"if (lane < 8u) {BARRIER}", "only some lanes"),
        ("gemv", BARRIER, f"if (simd_index != 0u) {BARRIER}", "only some SIMD groups"),
        ("matmul", "left + a * 8u, PITCH", "left + a * 8u + lane / 31u, PITCH", "matrix operations differ"),
        ("matmul", "decoded[BLOCK * PITCH]", "decoded[4u * BLOCK * PITCH]", "more than 32 KB"),
        ("gemv", "float total = 0.0f", "Real total = Real(0.0f)", "SyntaxError"),
        ("gemv", "float total = 0.0f", "double total = 0.0f", "poisoned"),
    ],
)
def test_the_emulator_holds_a_kernel_to_metals_rules(plant, kernel, right, wrong, report):
    plant(kernel, right, wrong)
    assert report in run(CASES[kernel]).message


FAR_ROWS = "moved.m += FAR; position.%s += FAR / ROWS; x -= FAR * sizes.k; out -= FAR * sizes.n;"
FAR_OUTPUTS = """moved.n += FAR; position.z += FAR / TILE; out -= FAR * sizes.k;
    codes -= FAR * ((sizes.k + 31) / 32); scales -= FAR * ((sizes.k + 31) / 32);"""


@pytest.mark.parametrize(
    ("kernel", "move"), [("dequantize", FAR_OUTPUTS), ("gemv", FAR_ROWS % "y"), ("matmul", FAR_ROWS % "z")], ids=CASES
)
@pytest.mark.parametrize("narrowed", [False, True])
def test_offsets_have_64_bits(plant, kernel, move, narrowed):
    """The launch is made the far end of one with 2**30 more rows or outputs, which no memory here would hold."""
    start = "threadgroup float levels[LEVELS];"
    prologue = f"const long FAR = 1L << 30; Sizes moved = sizes; {move}\n#define sizes moved"
    plant(kernel, start, f"{prologue}\n  {start}" + "\n#define ulong uint" * narrowed)
    result = run(CASES[kernel])
    assert "Segmentation fault" in result.message if narrowed else result.status == "passed"


CONVERT = """#include <metal_stdlib>
using namespace metal;
kernel void convert(device const %s* from [[buffer(0)]], device %s* to [[buffer(1)]], constant long& n [[buffer(2)]],
    uint index [[thread_index_in_threadgroup]]) {
  for (long i = index; i < n; i += 32) to[i] = %s(from[i]);
}"""


def converter(given, wanted):
    return Library(CONVERT % (given, wanted, wanted), Compiler(sanitize=False)).convert


@pytest.mark.parametrize(("name", "dtype"), [("half", torch.float16), ("bfloat", torch.bfloat16)])
def test_the_emulator_converts_every_16_bit_value_and_tie_as_torch_does(name, dtype):
    values = torch.arange(-(2**15), 2**15).short().view(dtype)
    ties = (values[1:].float() / 2 + values[:-1].float() / 2).view(torch.int32)
    floats = torch.cat([values.float(), torch.tensor([65519.9, 65520, 1e30])])
    floats = torch.cat([floats, *((ties + step).view(torch.float32) for step in (-1, 0, 1))])
    for names, given, wanted in (
        ((name, "float"), values, values.float()),
        (("float", name), floats, floats.to(dtype)),
    ):
        got = torch.zeros_like(wanted)
        converter(*names)(given, got, len(given), threads=32, group_size=32)
        torch.testing.assert_close(got, wanted, rtol=0, atol=0, equal_nan=True)


def test_the_emulator_refuses_a_launch_that_metal_would_refuse_or_get_wrong():
    convert, a, b = converter("half", "float"), torch.ones(8).half(), torch.zeros(8)
    for arguments, options, complaint in (
        ((None, b, 8), {}, "unsupported argument"),
        ((a, b), {}, "3 buffers"),
        ((a[::2], b, 4), {}, "contiguous"),
        ((a.to("meta"), b, 8), {}, "on the device"),
        ((a, [0.0] * 8, 8), {}, "only a tensor"),
        ((a, b, 0.0), {}, "the kernel failed"),  # a float is 4 bytes, where the kernel reads 8
        ((a, b, 8), {"threads": (32, 1)}, "one rank"),
        ((a, b, 8), {"threads": 1}, "whole threadgroups"),  # a count of threadgroups, where torch takes threads
        ((a, b, 8), {"threads": 2048, "group_size": 2048}, "exceeds"),
    ):
        with pytest.raises((RuntimeError, ValueError), match=complaint):
            convert(*arguments, **{"threads": 32, "group_size": 32, **options})


def test_the_emulator_is_never_chosen_by_itself():
    (status,) = (status for status in qsdk.list_backends() if status.name == "mps")
    assert not status.available
    with pytest.raises(qsdk.QsdkError, match="it needs macOS"):
        qsdk.set_backend("mps")


@pytest.mark.parametrize(
    ("absent", "reason"),
    [
        ("is_built", "built without MPS"),
        ("is_available", "no Metal device"),
        ("is_macos_or_newer", "macOS 14"),
        (None, "allocates no memory"),  # this torch has no mps allocator
    ],
)
def test_the_probe_says_what_a_mac_lacks(monkeypatch, absent, reason):
    monkeypatch.setattr(sys, "platform", "darwin")
    for name in ("is_built", "is_available", "is_macos_or_newer"):
        monkeypatch.setattr(torch.backends.mps, name, lambda *_, name=name: name != absent)
    assert reason in probe.probe()


def test_the_probes_self_test_passes_whatever_torchs_defaults():
    with torch.device("meta"), torch.autocast("cpu"):
        assert probe.self_test(EmulatedBackend(), "cpu") is None


@pytest.mark.parametrize(
    ("file", "right", "wrong", "reason"),
    [
        ("dequantize", "Real(decoded", "Real(1.0f + decoded", "dequantize kernel gives a wrong result"),
        ("gemv", "ushort(TEAM)", "ushort(1)", "gemv kernel gives a wrong result"),
        ("matmul", "simdgroup_store", "simdgroup_save", "matmul kernel does not run here"),
    ],
)
def test_the_probe_turns_away_kernels_that_fail(plant, file, right, wrong, reason):
    plant(file, right, wrong)
    assert reason in probe.self_test(EmulatedBackend(), "cpu")


def test_a_gpu_with_wider_simd_groups_is_turned_away():
    def compile_shader(text):
        library = Library(text, Compiler(sanitize=False))
        library.dequantize.thread_execution_width = 64
        return library

    assert "SIMD groups of 32" in probe.self_test(MpsBackend(compile_shader), "cpu")
