"""What can be said of the Metal source without Apple's compiler."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from qsdk._conformance.recipes import recipe_format
from qsdk_backends.mps.source import KERNELS, STEP_THREADS, kernel_source, step_source

needs_clang = pytest.mark.skipif(not shutil.which("clang++"), reason="there is no clang++")
SHIM = Path(__file__).with_name("metal_as_opencl")
ROWS = {"dequantize": 0, "gemv": 3, "matmul": 32}


def type_errors(source):
    options = ["-cl-std=clc++2021", "-cl-no-stdinc", "-target", "spir64", "-I", SHIM]
    options += ["-fsyntax-only", "-Wall", "-Werror", "-Wno-unknown-attributes"]
    options += ["-Xclang", "-cl-ext=-cl_khr_fp64,-__opencl_c_fp64"]
    done = subprocess.run(["clang++", "-x", "clcpp", *options, "-"], input=source, capture_output=True, text=True)
    assert bool(done.returncode) == bool(done.stderr)
    return done.stderr


@needs_clang
@pytest.mark.parametrize("kernel", ROWS)
@pytest.mark.parametrize(
    ("recipe", "k", "dtype"),
    [("everything", 300, torch.bfloat16), ("mxfp4", 256, torch.float16), ("int3", 256, torch.float32),
     ("fp8", 256, torch.float16), ("nvfp4", 256, torch.float16), ("iq3_s", 256, torch.float16)],
)  # fmt: skip
def test_clang_accepts_the_address_spaces_and_vector_types(kernel, recipe, k, dtype):
    assert type_errors(kernel_source(kernel, recipe_format(recipe, 64, k), dtype, ROWS[kernel])) == ""


@needs_clang
@pytest.mark.parametrize("kernel", STEP_THREADS)
def test_clang_accepts_the_fused_steps(kernel):
    assert type_errors(step_source(kernel, torch.float16)) == ""


@needs_clang
@pytest.mark.parametrize(
    ("right", "wrong", "complaint"),
    [
        ("write_four(threadgroup float* to", "write_four(device float* to", "write_four"),
        ("threadgroup const float* levels = ", "thread const float* levels = ", "__local"),
        ("uint4(group.scale)", "group.scale", "float4"),
        ("float total = 0.0f", "double total = 0.0f", "double"),
    ],
)
def test_clang_refuses_what_metal_would(right, wrong, complaint):
    source = kernel_source("gemv", recipe_format("mxfp4", 64, 256), torch.float16, 1)
    assert type_errors(source) == ""
    assert complaint in type_errors(source.replace(right, wrong))


@pytest.mark.parametrize("file", sorted(KERNELS.iterdir()), ids=lambda file: file.name)
def test_every_pointer_and_reference_names_its_address_space(file):
    code = re.sub("//.*", "", file.read_text(encoding="ascii"))
    spaces = re.findall(r"(?:(\w+) )?\b\w+[*&] \w", code.replace("const ", ""))
    assert spaces and set(spaces) <= {"device", "constant", "threadgroup", "thread"}


def test_layers_of_every_shape_share_a_kernel():
    formats = [recipe_format("int4", n, k, group) for n, k in ((64, 256), (4096, 14336)) for group in (64, -1)]
    assert len({kernel_source("gemv", format, torch.float16, 1) for format in formats}) == 2
