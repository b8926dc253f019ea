"""Holds qsdk-npu against the real torch-npu wheel, over a mock CANN. ci/npu_wheel_check sets it up and runs it."""

import ctypes
import json
import os
import subprocess
import sys

import pytest
import torch
import torch_npu
from qsdk_npu import stand_in
from qsdk_npu.backend import NpuBackend
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import qsdk
from qsdk._conformance.case import Case
from qsdk._conformance.checks import run_case
from qsdk._conformance.operands import make_operands
from qsdk._conformance.recipes import RECIPES
from qsdk._conformance.target import Target
from qsdk._dispatch.registry import registry
from qsdk._ops.operators import LINEAR, LINEAR_BACKWARD
from qsdk.backend import BackendInfo, QuantizedWeight, unpack_bits, untile

PRODUCT = torch.ops.npu.npu_weight_quant_batchmatmul.default
LAUNCHES = ctypes.c_int.in_dll(ctypes.CDLL("libascendcl.so"), "mock_launches")
BACKEND = NpuBackend("Ascend910B1")


def on(device, *arguments):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), arguments)


def replayed(*arguments):
    """The stand-in's result, once the wheel's shape function and its C++ have both taken the same call."""
    expected = stand_in.weight_quant_batchmatmul(*arguments)
    for device in ("meta", "npu"):
        got = PRODUCT(*on(device, *arguments))
        assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
    return expected


@pytest.fixture(scope="module")
def on_host():
    """The backend on CPU tensors, since the mock can run none of torch's own operators."""
    library = torch.library.Library("npu", "IMPL")
    library.impl(PRODUCT, replayed, "CPU")
    registry().add(BackendInfo(name="host", device_type="cpu", api_version=1, load=lambda: BACKEND), "qsdk-npu")
    yield Target("host")


def test_doctor_diagnoses_a_missing_cann():
    environment = {name: value for name, value in os.environ.items() if name != "LD_LIBRARY_PATH"}
    environment.pop("TORCH_DEVICE_BACKEND_AUTOLOAD", None)
    output = subprocess.check_output([sys.executable, "-m", "qsdk", "doctor", "--json"], env=environment)
    (row,) = (row for row in json.loads(output)["backends"] if row["name"] == "npu")
    assert row["status"] == "unavailable" and "cannot load CANN's libhccl.so" in row["details"]


def test_the_backend_starts():
    with qsdk.use_backend("npu"):
        backend = registry().find("npu").backend
    assert (backend.describe(), backend.emulated) == ("Ascend910B1", False)


def test_the_stand_in_has_the_wheels_schema():
    assert str(PRODUCT._schema) == f"npu::{stand_in.SCHEMA}"


def test_our_layout_is_what_the_wheels_packer_gives():
    weight = qsdk.quantize(torch.randn(128, 96), "int4")
    signed = unpack_bits(untile(weight.part("codes"), 128), 4, 96).T.contiguous() - 8
    assert torch.equal(BACKEND.prepare(weight)["codes0"], torch_npu.npu_convert_weight_to_int4pack(signed.npu()).cpu())


@pytest.mark.parametrize("weight", ["int4", "int4-asym", "int4-zero3", "int8", "int8-asym", "gptq", "gptq8"])
@pytest.mark.parametrize(("n", "k", "group"), [(1, 1, None), (72, 33, None), (64, 288, None), (130, 100, -1)])
@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_the_wheel_takes_our_calls(on_host, weight, n, k, group, dtype):
    before = LAUNCHES.value
    result = run_case(Case("format", "linear", weight, n, k, dtype=dtype, group=group, bias=True), on_host)
    assert (result.status, result.kernel) == ("passed", "own"), result.message
    assert LAUNCHES.value > before


@pytest.mark.parametrize("group", [16, 48, 128])
def test_the_wheel_refuses_the_groups_that_the_stand_in_does(group):
    scales = torch.ones(-(-128 // group), 64).half()
    call = (torch.ones(2, 128).half(), torch.ones(128, 8).int(), scales, None, None, None, None, group)
    with pytest.raises(RuntimeError, match="the group must be"):
        stand_in.weight_quant_batchmatmul(*call)
    with pytest.raises(RuntimeError, match="antiquant_group_size can be"):
        PRODUCT(*on("npu", *call))


@pytest.mark.parametrize("scheme", ["int4", "int8"])
def test_a_prepared_weight_is_one_launch_on_the_wheels_own_device(on_host, scheme):
    with qsdk.use_backend("host"):
        prepared = qsdk.prepare(qsdk.quantize(torch.randn(128, 256).half(), scheme, symmetric=False))
    weight, x = QuantizedWeight(prepared.format, *on("npu", prepared.tensors), torch.half), torch.ones(3, 256).half()
    before = LAUNCHES.value
    out = BACKEND.matmul(x.npu(), weight, torch.ones(128).half().npu())
    assert (out.shape, out.device.type, LAUNCHES.value) == ((3, 128), "npu", before + 1)


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.seen.add(op)
        return op(*args, **(kwargs or {}))


def runs_on_npu(op):
    """torch-npu sends any other operator to the host, with only a warning."""
    return any(map(op.has_kernel_for_dispatch_key, ("PrivateUse1", "CompositeExplicitAutograd")))


def test_every_operator_that_we_call_has_an_npu_kernel(on_host):
    recorder = Operators()
    for name in RECIPES:
        operands = make_operands(Case("format", "linear", name, bias=True))
        with qsdk.use_backend("host", strict=True):
            for weight in (operands.weight, *(qsdk.prepare(operands.weight, activations=a) for a in ("exact", "int8"))):
                for x in (operands.x, operands.x.float()):
                    with recorder:  # below the op, which would hide its kernels
                        out = LINEAR.run(LINEAR, x, weight, operands.bias.to(x.dtype))
                        LINEAR_BACKWARD.run(LINEAR_BACKWARD, out, weight)
    assert {PRODUCT, torch.ops.aten.index_select.default} < recorder.seen
    assert not runs_on_npu(torch.ops.aten.digamma.out)
    assert sorted(str(op) for op in recorder.seen if not runs_on_npu(op)) == []
