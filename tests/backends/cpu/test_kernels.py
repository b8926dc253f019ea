import dataclasses
import json
import platform
import shutil
import subprocess
import sys

import pytest
import torch

import qsdk
from qsdk._conformance.recipes import make_weight, recipe_format
from qsdk.backend import QuantizedWeight
from qsdk_backends.cpu import build
from qsdk_backends.cpu.backend import CpuBackend
from qsdk_backends.cpu.library import INSTALLED
from support import DTYPES, ISAS, ROOT, composed_operators, register, run_python, run_qsdk, sample

pytestmark = pytest.mark.native


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.slow
def test_each_instruction_set_of_this_processor_conforms(isa):
    one_in = 1 if isa == ISAS[0] else 8
    report = json.loads(run_qsdk("conformance", "--backend", "cpu", *sample(one_in), "--json", QSDK_CPU_ISA=isa).stdout)
    assert report["conforms"] == (one_in == 1) and report["counts"]["passed"] > 800
    assert report["description"].startswith(f"{isa},")
    assert report["counts"]["declined"] == 0 and composed_operators(report) <= {"experts_backward"}


@pytest.mark.skipif("avx2" not in ISAS or build.X86.keys() <= set(ISAS), reason="there is nothing to emulate")
@pytest.mark.slow
@pytest.mark.compiler
def test_the_x86_paths_that_this_processor_lacks_conform_in_emulation():
    out = run_python(ROOT / "ci" / "cpu_builds.py", "emulated", "--quick", *sample(20)).stdout
    assert out.count("on cpu, emulated: a") == out.count("no unexpected failure") == len(build.X86.keys() - ISAS)


@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize("isa", ISAS)
def test_every_16_bit_value_is_read_and_rounded_as_torch_does(isa, dtype, monkeypatch):
    monkeypatch.setenv("QSDK_CPU_ISA", isa)
    register("forced", CpuBackend())
    values = torch.arange(-(2**15), 2**15).short().view(dtype)
    if isa in ("avx512_bf16", "amx") and dtype == torch.bfloat16:  # it flushes subnormals, as the contract allows
        values = values[~(values.abs() < 2**-124)]
    with qsdk.use_backend("forced", strict=True):
        for factor in (1.0, 0.75, 1.5):
            got = qsdk.linear(values[:, None], qsdk.quantize(torch.tensor([[factor]])))[:, 0]
            torch.testing.assert_close(got, (values.float() * factor).to(dtype), rtol=0, atol=0, equal_nan=True)


def test_an_instruction_set_that_cannot_run_is_refused(monkeypatch):
    monkeypatch.setenv("QSDK_CPU_ISA", "sve9")
    with pytest.raises(ValueError, match=r"QSDK_CPU_ISA=sve9 cannot run here; choose from .*portable"):
        CpuBackend()


@pytest.mark.skipif(platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"), reason="it needs qemu-x86_64")
@pytest.mark.parametrize(("processor", "expected"), [("Nehalem", "portable"), ("Haswell", "avx2")])
def test_an_older_processor_gets_code_that_it_can_run(processor, expected):
    program = (
        f"import ctypes; f = ctypes.CDLL({str(INSTALLED)!r}).qsdk_isa_name; f.restype = ctypes.c_char_p; print(f(0))"
    )
    out = subprocess.run(
        ["qemu-x86_64", "-cpu", processor, sys.executable, "-c", program], capture_output=True, text=True
    )
    assert out.stdout == f"b'{expected}'\n"


def test_a_bad_permutation_is_an_error_not_a_stray_read():
    plain = qsdk.quantize(torch.ones(4, 8))
    tensors = {**plain.tensors, "permutation": torch.arange(1, 9).int()}
    weight = QuantizedWeight(dataclasses.replace(plain.format, permuted=True), tensors, plain.dtype)
    with pytest.raises(ValueError, match="outside the weight"):
        qsdk.linear(torch.ones(8), weight)


@pytest.mark.slow
def test_without_the_library_the_reference_serves_and_says_why(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(build.BuildError) as failure:
        build.build(tmp_path / build.LIBRARY_NAME)
    (tmp_path / build.FAILURE_NAME).write_text(str(failure.value))
    program = "import torch, qsdk; w = qsdk.quantize(torch.ones(1, 8))\n"
    program += "print(qsdk.linear(torch.ones(8), w).item(), qsdk.get_backend())"
    done = run_python("-c", program, QSDK_CPU_LIBRARY=tmp_path / build.LIBRARY_NAME)
    assert done.stdout == "8.0 reference\n"
    assert "no-such-compiler could not be run" in done.stderr and "reinstall qsdk" in done.stderr


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("recipe", ["int2", "q3_k", "q4_k", "q5_0", "q5_k", "int6", "q6_k", "int7", "int8"])
def test_the_largest_codes_by_the_largest_int8_inputs_do_not_overflow(recipe, isa, monkeypatch):
    monkeypatch.setenv("QSDK_CPU_ISA", isa)
    weight = make_weight(recipe, recipe_format(recipe, 64, 256), "random", 0)
    weight.part("codes")[..., :32], weight.part("codes")[..., 32:] = 0, -1
    x = torch.tensor([[1.0], [-1.0], [1.0]]).expand(3, 256).contiguous()
    expected = x.double() @ qsdk.dequantize(weight, torch.float32).double().T
    for rows in (1, 3):
        got = CpuBackend().matmul(x[:rows], qsdk.prepare(weight, activations="int8"), None)
        torch.testing.assert_close(got.double(), expected[:rows], rtol=0, atol=1e-5 * expected.abs().max().item())
