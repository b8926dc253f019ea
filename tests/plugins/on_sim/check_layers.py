import pickle

import pytest
import torch
from torch import nn

import qsdk
from qsdk.backend import QuantizedWeight
from support import assert_layer, assert_product, make_layer, tiny_llama


def test_the_device_is_as_strict_as_a_real_one():
    for other in ("cpu", "sim:1"):
        with pytest.raises(RuntimeError, match="expected all tensors on one device"):
            torch.ones(2, device="sim") + torch.ones(2, device=other)
    assert torch.ones(2, device="sim").unsqueeze_(0).shape == (1, 2)


def test_mixed_devices_are_named_before_any_kernel_runs():
    layer = make_layer().to("sim")
    for device in ("cpu", "sim:1"):
        with pytest.raises(qsdk.QsdkError, match=f"x is on device {device} but the weight is on sim:0"):
            layer(torch.ones(256, device=device))
    weight = layer.qweight
    with pytest.raises(qsdk.QsdkError, match="scales tensor is on cpu but its codes tensor is on sim:0"):
        QuantizedWeight(weight.format, {**weight.tensors, "scales": weight.tensors["scales"].cpu()}, weight.dtype)


@pytest.mark.parametrize("prepared", [False, True])
@pytest.mark.parametrize("how", ["cpu", "disk", "map"])
def test_an_offloaded_layer_gives_the_same_result_and_holds_nothing(how, prepared, tmp_path):
    accelerate = pytest.importorskip("accelerate")
    model, x = nn.Sequential(make_layer(256, 64), make_layer(64, 8, "int4", symmetric=False)), torch.randn(2, 256)
    expected = model(x)
    if prepared:
        qsdk.prepare(model.to("sim"))
    if how == "cpu":
        accelerate.cpu_offload(model, torch.device("sim:0"))
    elif how == "disk":
        accelerate.disk_offload(model, tmp_path, torch.device("sim:0"))
    else:
        accelerate.dispatch_model(model, {"0": "sim:0", "1": "cpu"})
    for _ in range(2):
        torch.testing.assert_close(model(x.to("sim")).cpu(), expected)
        assert model[1].codes.is_meta


def test_each_device_gets_its_own_backend():
    layer = make_layer()
    assert qsdk.explain(torch.ones(256), layer.qweight).backend == "cpu"
    assert qsdk.explain(torch.ones(256, device="sim"), layer.to("sim").qweight).backend == "sim"


def test_what_the_backend_declines_runs_on_the_device_through_the_reference():
    layer = make_layer(scheme="int3").to("sim")
    with pytest.warns(qsdk.FallbackWarning, match="sim declined: it does not take 3-bit codes"):
        assert_layer(layer, torch.randn(2, 256).to("sim"))


def test_a_vendors_layout_never_leaves_its_backend():
    layer, x = make_layer(), torch.randn(2, 256)
    plain, state = layer.qweight.to("sim"), layer.state_dict()
    qsdk.prepare(layer.to("sim"))
    assert layer.qweight.tensors["codes"].shape == (64, 32)
    assert all(torch.equal(tensor.cpu(), state[name]) for name, tensor in layer.state_dict().items())
    with qsdk.use_backend("reference", strict=True):
        assert_product(layer(x.to("sim")), x, plain, layer.bias)
    for weight in (layer.qweight.to("cpu"), pickle.loads(pickle.dumps(layer)).qweight, layer.cpu().qweight):
        assert weight.format == plain.format


def test_a_model_quantizes_and_generates_on_the_device():
    model, ids = tiny_llama(tied=True), torch.arange(5)[None]
    qsdk.quantize_model(model.to("sim"), embeddings=True)
    got = qsdk.prepare(model).generate(ids.to("sim"), max_new_tokens=3, do_sample=False)
    assert torch.equal(got.cpu(), model.cpu().generate(ids, max_new_tokens=3, do_sample=False))


def test_a_compiled_or_exported_layer_still_moves():
    layer, x = make_layer().cpu(), torch.randn(2, 256)
    compiled = torch.compile(layer, backend=lambda graph, inputs: graph, fullgraph=True)
    expected, program = compiled(x), torch.export.export(layer, (x,))
    assert layer.to("sim").codes.device.type == "sim"
    torch.testing.assert_close(layer(x.to("sim")).cpu(), expected)
    layer.cpu()
    assert torch.equal(compiled(x), expected) and torch.equal(program.module()(x), expected)
