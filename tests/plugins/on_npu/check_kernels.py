import dataclasses

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import qsdk
from qsdk._conformance.case import Case
from qsdk._conformance.operands import make_operands
from qsdk._conformance.recipes import RECIPES
from qsdk._dispatch.registry import registry
from qsdk._ops.operators import LINEAR
from qsdk.backend import QuantizedWeight
from support import assert_layer, assert_product, make_layer, relative_error


def with_scales(scale_type, first):
    """An int4 weight whose scales are 1, but for one."""
    weight = qsdk.quantize(torch.randn(64, 64), "int4")
    scales = torch.ones(1, 2, 64, dtype=scale_type)
    scales[0, 0, 0] = first
    format = dataclasses.replace(weight.format, scale_type=str(scale_type).removeprefix("torch."))
    return QuantizedWeight(format, {**weight.tensors, "scales": scales}, torch.float16)


@pytest.mark.parametrize(
    ("scale_type", "first", "fused"),
    [
        (torch.bfloat16, 0.01, {torch.float16, torch.bfloat16}),
        (torch.bfloat16, 1e-7, {torch.bfloat16}),  # float16 would round it
        (torch.bfloat16, 2.0**14, {torch.bfloat16}),  # it fits float16, and 7 times it does not
        (torch.float16, 2.0**14, {torch.bfloat16}),
        (torch.float16, 1 + 2.0**-10, {torch.float16}),
        (torch.float32, 0.25, {torch.float16, torch.bfloat16}),
        (torch.float32, 0.1, set()),
    ],
)
def test_only_scales_that_fit_the_input_are_fused(scale_type, first, fused):
    weight = with_scales(scale_type, first)
    prepared = qsdk.prepare(weight.to("npu"))
    for dtype in (torch.float16, torch.bfloat16, torch.float32):
        x = (torch.randn(3, 64) / 256).to("npu", dtype)
        assert (qsdk.explain(x, prepared).kernel == "matmul") == (dtype in fused)
        for form in (prepared, weight.to("npu")):
            assert_product(qsdk.linear(x, form), x, weight)
    assert all(torch.equal(tensor, weight.tensors[name]) for name, tensor in prepared.to("cpu").tensors.items())


@pytest.mark.parametrize(("scheme", "group_size"), [("int4", 32), ("int8", -1)])
def test_a_head_wider_than_the_vendors_limit_is_split(scheme, group_size):
    layer = make_layer(40, 65_570, scheme, torch.bfloat16, group_size=group_size, symmetric=False)
    weight, x = layer.qweight, torch.randn(2, 40).bfloat16().to("npu")
    qsdk.prepare(layer.to("npu"))
    assert qsdk.explain(x, layer.qweight).kernel == "matmul"
    assert_product(layer(x), x, weight, layer.bias)
    assert not any(tensor.storage_offset() for tensor in layer.qweight.tensors.values())
    assert_product(qsdk.linear(x, weight.to("npu")), x, weight)  # as an offloaded layer runs
    assert all(torch.equal(tensor, weight.tensors[name]) for name, tensor in layer.cpu().qweight.tensors.items())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_table_is_decoded_a_slab_at_a_time(dtype, monkeypatch):
    monkeypatch.setattr(registry().find("npu").backend, "slab_elements", 64 * 96)
    layer = make_layer(96, 200, dtype=dtype)
    dense, x = qsdk.dequantize(layer.qweight), torch.randn(2, 96).to("npu", dtype)
    assert torch.equal(qsdk.dequantize(layer.to("npu").qweight).cpu(), dense)
    assert_layer(layer, x)
    with Recorder() as recorder:
        LINEAR.run(LINEAR, x, layer.qweight, None)
    assert max(tensor.numel() for tensor in recorder.values if tensor.is_floating_point()) == 64 * 96


@pytest.mark.parametrize(("scheme", "group_size"), [("int4", 128), ("int8", -1)])
def test_exact_activations_stay_fused_and_are_not_rounded(scheme, group_size):
    layer = make_layer(256, 64, scheme, torch.float16, group_size=group_size).to("npu")
    x = torch.randn(2, 256).half()
    x[:, ::128] = 4096  # beside it, the other inputs keep few bits
    weight = qsdk.quantize(qsdk.dequantize(layer.qweight).cpu() * (x[0] < 4096), scheme, group_size=group_size)
    rounding, exact = (qsdk.prepare(weight.to("npu"), activations=choice) for choice in ("float", "exact"))
    x = x.to("npu")
    assert qsdk.explain(x, rounding).rounding.run == weight.format.group_size
    assert (qsdk.explain(x, exact).kernel, qsdk.explain(x, exact).rounding) == ("matmul", None)
    assert_product(qsdk.linear(x, exact), x, weight)
    with pytest.raises(AssertionError):
        assert_product(qsdk.linear(x, rounding), x, weight)


@pytest.mark.parametrize("name", ["nf4", "bnb"])
@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_nf4_is_one_fused_product_while_int8_is_allowed(name, dtype):
    operands = make_operands(Case("format", "linear", name, 70, 200, dtype=dtype, data="random"))
    layer, x = qsdk.nn.QuantizedLinear.from_qweight(operands.weight).to("npu"), operands.x.to("npu")
    qsdk.prepare(layer, activations="int8")
    with Recorder() as recorder:
        got = LINEAR.run(LINEAR, x, layer.qweight, None)
    assert "npu_weight_quant_batchmatmul" in recorder.names and "index_select" not in recorder.names
    assert relative_error(got.cpu(), operands.x.float() @ qsdk.dequantize(operands.weight, torch.float32).T) < 0.012
    assert all(torch.equal(layer.state_dict()[part].cpu(), own) for part, own in operands.weight.tensors.items())
    assert_product(qsdk.prepare(layer, activations="float")(x), x, operands.weight)


def test_a_result_can_be_changed_in_place_under_autograd():
    layer = qsdk.prepare(make_layer(64, 10, "int4", torch.bfloat16).to("npu"))
    layer(torch.ones(1, 64, dtype=torch.bfloat16, device="npu")).mul_(2).sum().backward()
    assert layer.bias.grad.tolist() == [2] * 10


def test_a_cast_of_the_layer_reaches_the_values_of_its_bias():
    layer = make_layer().to("npu").half()
    assert layer.bias[:1].dtype == torch.float16


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.values, self.names = [], set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        self.values += tree_leaves(result)
        self.names.add(op.overloadpacket.__name__)
        return result


@pytest.mark.parametrize("name", RECIPES)
def test_nothing_goes_through_the_host_in_a_call(name):
    operands = make_operands(Case("format", "linear", name, bias=True))
    weight = operands.weight.to("npu")
    for form in (weight, qsdk.prepare(weight)):
        for dtype in (torch.bfloat16, torch.float16):
            x, bias = operands.x.to("npu", dtype), operands.bias.to("npu", dtype)
            with Recorder() as recorder:
                LINEAR.run(LINEAR, x, form, bias)  # below the op, which would hide its kernels
            # A number that was read back would have no device.
            assert {getattr(value, "device", None) for value in recorder.values} == {x.device}


@pytest.mark.parametrize("name", RECIPES)
def test_nothing_is_shifted(name):
    operands, backend = make_operands(Case("format", "linear", name)), registry().find("npu").backend
    weight, x = operands.weight.to("npu"), operands.x.to("npu")
    with Recorder() as recorder:
        backend.dequantize(weight, torch.float32)
        for form in (weight, qsdk.prepare(weight), qsdk.prepare(weight, activations="int8")):
            LINEAR.run(LINEAR, x, form, None)
            form.to("cpu")
    assert "mul" in recorder.names or "mul_" in recorder.names
    assert not [name for name in recorder.names if "shift" in name]
