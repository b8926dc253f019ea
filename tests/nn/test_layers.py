import copy
import gc
import io
import pickle
import weakref

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import qsdk
from qsdk.nn import QuantizedEmbedding, QuantizedLinear
from support import SCHEMES, assert_layer, assert_product, make_layer


def same_state(a, b):
    return a.keys() == b.keys() and all(torch.equal(a[key], b[key]) for key in a)


def test_a_compiled_or_exported_layer_still_casts():
    layer, x = QuantizedLinear.from_linear(nn.Linear(256, 64, bias=False)), torch.randn(2, 256)
    compiled = torch.compile(layer, backend=lambda graph, inputs: graph, fullgraph=True)
    assert_layer(layer, x, compiled)
    program, view = torch.export.export(layer, (x,)), layer.weight
    held = [weakref.ref(tensor) for tensor in layer.parameters()]  # torch cannot swap a tensor that has one of these
    layer.to("cpu").to(torch.bfloat16)
    assert_layer(layer, x.bfloat16(), compiled)
    assert_layer(layer, x.bfloat16())
    assert_layer(layer, x, program.module())
    assert all(reference() is now for reference, now in zip(held, layer.parameters(), strict=True))
    assert (view.dtype, layer.weight.dtype) == (torch.float32, torch.bfloat16)


@pytest.mark.parametrize("buffers", [False, True])
@pytest.mark.parametrize("how", ["cpu", "disk", "map"])
def test_an_offloaded_layer_gives_the_same_result_and_holds_nothing(how, buffers, tmp_path):
    accelerate = pytest.importorskip("accelerate")
    model, x = nn.Sequential(make_layer(256, 64), make_layer(64, 8, "int4", symmetric=False)), torch.randn(2, 256)
    expected = model(x)
    if how == "cpu":
        accelerate.cpu_offload(model, "cpu", offload_buffers=buffers)
    elif how == "disk":
        accelerate.disk_offload(model, tmp_path, "cpu", offload_buffers=buffers)
    else:
        accelerate.dispatch_model(model, {"0": "cpu", "1": "disk"}, offload_dir=tmp_path, offload_buffers=buffers)
    for _ in range(2):
        assert torch.equal(model(x), expected)
        assert all(parameter.is_meta for parameter in model[1].parameters())


def test_autocast_does_not_stick(backend):
    layer, x = make_layer(), torch.randn(2, 256)
    with torch.autocast("cpu", torch.bfloat16):
        out = layer(x)
    assert_product(out, x.bfloat16(), layer.qweight, layer.bias)
    assert_layer(layer, x)


def test_one_graph_serves_every_row_count():
    torch.compiler.reset()
    layer, graphs = make_layer(), []
    compiled = torch.compile(
        layer, fullgraph=True, dynamic=True, backend=lambda graph, _: graphs.append(graph) or graph
    )
    for rows in range(2, 34):
        assert_layer(layer, torch.randn(rows, 256), compiled)
    assert len(graphs) == 1


@pytest.mark.slow
@pytest.mark.compiler
def test_inductor_gives_the_same_result_and_gradient():
    torch.compiler.reset()
    layer, x = make_layer(), torch.randn(2, 5, 256, requires_grad=True)
    out = torch.compile(layer, fullgraph=True)(x)
    assert_product(out, x, layer.qweight, layer.bias)
    out.backward(torch.ones_like(out))
    torch.testing.assert_close(x.grad, torch.ones_like(out) @ qsdk.dequantize(layer.qweight))


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_saves_and_takes_any_row_count(strict):
    layer, file = make_layer(), io.BytesIO()
    shapes = ({0: torch.export.Dim("rows")},)
    torch.export.save(torch.export.export(layer, (torch.randn(3, 256),), dynamic_shapes=shapes, strict=strict), file)
    file.seek(0)
    assert_layer(layer, torch.randn(40, 256), torch.export.load(file).module())


def test_casts_leave_the_packed_data_alone():
    layer = make_layer()
    before = {name: tensor.clone() for name, tensor in layer.qweight.tensors.items()}
    casts = [(nn.Module.half, torch.float16), (nn.Module.bfloat16, torch.bfloat16), (nn.Module.float, torch.float32)]
    for cast, dtype in [*casts, (lambda module: module.type(torch.float16), torch.float16)]:
        cast(nn.Sequential(layer))
        assert layer.weight.dtype == layer.qweight.dtype == layer.bias.dtype == dtype
        assert same_state(layer.qweight.tensors, before)
        assert_layer(layer, torch.randn(2, 256).to(dtype))


STEPS = {
    "forward": lambda layer: (layer(torch.ones(1, 96, dtype=layer.weight.dtype)), layer)[1],
    "backward": lambda layer: (
        layer(torch.ones(96, dtype=layer.weight.dtype, requires_grad=True)).sum().backward(),
        layer,
    )[1],
    "inference": lambda layer: (torch.inference_mode()(layer)(torch.ones(96, dtype=layer.weight.dtype)), layer)[1],
    "reload": lambda layer: (layer.load_state_dict(copy.deepcopy(layer.state_dict())), layer)[1],
    "meta": lambda layer: (
        twin := copy.deepcopy(layer).to("meta"),
        twin.load_state_dict(layer.state_dict(), assign=True),
    )[0],
    "to_empty": lambda layer: (
        twin := copy.deepcopy(layer).to_empty(device="cpu"),
        twin.load_state_dict(layer.state_dict()),
    )[0],
    "deepcopy": copy.deepcopy,
    "pickle": lambda layer: pickle.loads(pickle.dumps(layer)),
    "half": nn.Module.half,
    "float": nn.Module.float,
    "eval": nn.Module.eval,
    "prepare": qsdk.prepare,
}


@given(steps=st.lists(st.sampled_from(sorted(STEPS)), max_size=8), scheme=st.sampled_from(SCHEMES))
def test_a_layer_survives_casts_copies_and_reloads_in_any_order(steps, scheme):
    layer = make_layer(96, 70, scheme)
    before = {name: tensor.clone() for name, tensor in layer.qweight.tensors.items()}
    for step in steps:
        layer = STEPS[step](layer)
    assert same_state(layer.qweight.tensors, before)
    assert_layer(layer, torch.randn(3, 96).to(layer.weight.dtype))


def test_a_copy_is_its_own_and_nothing_is_cached():
    layer, other, x = make_layer(), make_layer(), torch.randn(2, 256)
    state, expected = copy.deepcopy(layer.state_dict()), layer(x)
    twin = copy.deepcopy(layer)
    twin(x)
    twin.load_state_dict(other.state_dict())
    assert torch.equal(twin(x), other(x))
    assert torch.equal(layer(x), expected) and same_state(layer.state_dict(), state)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_layer_built_on_meta_can_be_filled_later(scheme):
    source = make_layer(scheme=scheme)
    with torch.device("meta"):
        skeletons = [QuantizedLinear(256, 64, scheme=scheme), QuantizedLinear.from_linear(nn.Linear(256, 64), scheme)]
    for layer in skeletons:
        assert all(parameter.is_meta for parameter in layer.parameters())
        layer.load_state_dict(source.state_dict(), assign=True)
        assert not any(parameter.is_meta for parameter in layer.parameters())
        assert torch.equal(layer(torch.ones(256)), source(torch.ones(256)))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_new_layer_is_zero(scheme):
    assert not QuantizedLinear(40, 3, scheme=scheme)(torch.ones(40)).any()


def test_a_layer_made_under_inference_mode_trains():
    with torch.inference_mode():
        layer = make_layer()
        layer(torch.ones(256))
    x = torch.randn(2, 256, requires_grad=True)
    layer.train()(x).sum().backward()
    torch.testing.assert_close(x.grad, torch.ones(2, 64) @ qsdk.dequantize(layer.qweight))


def test_only_packed_bytes_are_held():
    dense = nn.Linear(1024, 1024, bias=False)
    source = StorageWeakRef(dense.weight.untyped_storage())
    layer, saved = QuantizedLinear.from_linear(dense), []
    del dense
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.nbytes) or t, lambda t: t):
        out = layer(torch.randn(64, 1024, requires_grad=True))
    assert source.expired()
    assert sum(saved) == layer.qweight.nbytes < 1024 * 1024 * 4.51 / 8
    codes = StorageWeakRef(layer.codes.untyped_storage())
    del layer, out
    gc.collect()
    assert codes.expired()


def test_weight_reads_as_the_dense_matrix():
    layer = make_layer(dtype=torch.bfloat16)
    dense, view, x = qsdk.dequantize(layer.qweight), layer.weight, torch.randn(2, 256).bfloat16()
    assert isinstance(layer, nn.Linear) and isinstance(view, torch.Tensor)
    assert (view.shape, view.dtype, view.device, view.requires_grad) == (dense.shape, dense.dtype, dense.device, False)
    for mode in (torch.enable_grad, torch.inference_mode):
        with mode():
            for read in (
                lambda w: w + 0,
                lambda w: w.T[3].clone(),
                lambda w: w.data.float().mul_(2),
                lambda w: x @ w.T,
            ):
                assert torch.equal(read(layer.weight), read(dense))
    assert view.tolist() == dense.tolist() and torch.equal(copy.deepcopy(view), dense)
    assert torch.equal(nn.functional.linear(x, view, layer.bias), layer(x))
    cast = torch.compile(lambda x: layer(x.to(layer.weight.dtype)), fullgraph=True, backend="aot_eager")
    assert torch.equal(cast(x.float()), layer(x))


@pytest.mark.parametrize(
    "write",
    [
        lambda layer: layer.weight.add_(1),
        lambda layer: layer.weight.data.normal_(),
        lambda layer: layer.weight.detach().T[0].zero_(),
        lambda layer: layer.weight.__setitem__(0, 1),
        lambda layer: nn.init.kaiming_uniform_(layer.weight),
        lambda layer: torch.add(torch.ones(64, 256), 1, out=layer.weight),
        lambda layer: setattr(layer.weight, "data", torch.ones(64, 256)),
        lambda layer: setattr(layer, "weight", nn.Parameter(torch.ones(64, 256))),
    ],
)
def test_a_write_to_weight_raises(write):
    with pytest.raises(qsdk.QsdkError, match="read-only"):
        write(make_layer())


def test_qweight_can_be_replaced():
    layer, weight = make_layer(), qsdk.quantize(torch.randn(64, 256), "int8")
    layer.qweight = weight
    x = torch.randn(256)
    assert_product(layer(x), x, weight, layer.bias)
    assert "table" not in layer.state_dict()
    with pytest.raises(ValueError, match=r"shape \[2, 2\]"):
        layer.qweight = qsdk.quantize(torch.ones(2, 2))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_state_saves_through_formats_that_run_no_code(scheme):
    source, x, file = make_layer(scheme=scheme), torch.randn(2, 256), io.BytesIO()
    torch.save(source.state_dict(), file)
    file.seek(0)
    for state in (
        torch.load(file, weights_only=True),
        safetensors.torch.load(safetensors.torch.save(source.state_dict())),
    ):
        layer = make_layer(scheme=scheme)
        layer.load_state_dict(state)
        assert torch.equal(layer(x), source(x))


def test_new_codes_never_meet_old_scales():
    source, layer, x = make_layer(), make_layer(), torch.randn(256)
    state = source.state_dict()
    layer(x)
    assert "scales" in layer.load_state_dict({"codes": state.pop("codes")}, strict=False).missing_keys
    with pytest.raises(qsdk.QsdkError, match="given only codes"):
        layer(x)
    layer.load_state_dict(state, strict=False)
    assert torch.equal(layer(x), source(x))


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize(
    ("make_state", "words"),
    [
        (lambda: make_layer(scheme="fp4").state_dict(), "holds fp4.*the layer is nf4"),
        (lambda: make_layer(scheme="int4").state_dict(), "holds int4"),
        (lambda: make_layer(group_size=64).state_dict(), "groups of 64"),
        (lambda: make_layer(255, 63).state_dict(), r"\[63, 255\]"),
        (lambda: nn.Linear(256, 64).state_dict(), "dense weight"),
        (
            lambda: {k: v.half() if k == "scales" else v for k, v in make_layer().state_dict().items()},
            "scales has dtype",
        ),
        (lambda: {**(s := make_layer().state_dict()), "scales": s["scales"] | 0x7FC0}, "scales holds NaN"),
    ],
)
def test_another_state_is_refused_and_changes_nothing(make_state, words, strict):
    layer = make_layer()
    before = copy.deepcopy(layer.state_dict())
    with pytest.raises(qsdk.QsdkError, match=words):
        layer.load_state_dict(make_state(), strict=strict)
    assert same_state(layer.state_dict(), before)


@pytest.mark.native
def test_freed_storage_is_an_error_not_a_crash():
    layer = make_layer()
    layer.codes.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="no memory behind it"):
        layer(torch.ones(256))


def test_an_embedding_decodes_the_rows_asked_for_and_names_a_bad_index(backend):
    layer = QuantizedEmbedding.from_embedding(nn.Embedding(100, 40, padding_idx=0)).half()
    dense = qsdk.dequantize(layer.qweight)
    for ids in (torch.tensor([[99, 0, 64]]), torch.tensor(5), torch.zeros(2, 0, dtype=torch.int32)):
        assert torch.equal(layer(ids), dense[ids])
    assert dense.dtype == torch.float16 and not dense[0].any()
    ids = torch.tensor([3, 70])
    assert torch.equal(torch.compile(layer, fullgraph=True, backend="aot_eager")(ids), dense[ids])
    for outside in (100, -1):  # 100 lies in the last tile's padding
        with pytest.raises(IndexError, match=f"index {outside} is out of range"):
            layer(torch.tensor([outside]))
    with pytest.raises(TypeError, match="int64 or int32"):
        layer(torch.ones(1))


@pytest.mark.parametrize(
    "change",
    [
        lambda layer, other: layer.load_state_dict(other.state_dict()),
        lambda layer, other: layer.load_state_dict(other.state_dict(), assign=True),
        lambda layer, other: setattr(layer.scales, "data", other.scales.data),
        lambda layer, other: setattr(layer, "qweight", qsdk.quantize(torch.randn(64, 256), "int8")),
        lambda layer, other: setattr(layer, "bias", None),
        lambda layer, other: layer.bias.data.mul_(2),
        lambda layer, other: layer.half().bfloat16(),
    ],
)
@torch.no_grad()
@pytest.mark.native
def test_a_repeated_call_sees_every_change(change):
    layer, x = make_layer(dtype=torch.float16), torch.randn(1, 2, 256).half()
    layer(x)
    assert layer._shortcut.run(x, layer._format, layer._parameters) is not None
    change(layer, make_layer(dtype=torch.float16))
    for same_shape in (x, x, x.transpose(1, 2).contiguous().transpose(1, 2)):
        assert_layer(layer, same_shape)


def test_a_repeated_call_sees_gradients_autocast_and_the_backend():
    layer, x = make_layer().requires_grad_(False), torch.randn(2, 256)
    layer(x)
    assert layer(x.clone().requires_grad_()).requires_grad
    layer(x)
    with torch.autocast("cpu", torch.bfloat16):
        assert layer(x).dtype == torch.bfloat16
    layer(x)
    with qsdk.use_backend("reference"):
        assert torch.equal(layer(x), qsdk.linear(x, layer.qweight, layer.bias))
    layer(x)
    layer.codes.data = layer.codes.data[:, :1]
    with pytest.raises(ValueError, match="codes has shape"):
        layer(x)


def test_a_batch_norm_before_a_transposed_input_gets_the_right_gradient():
    layer, norm, grad = make_layer(64, 64), torch.nn.BatchNorm2d(64), torch.randn(1, 16, 64)
    layer(norm(torch.randn(1, 64, 4, 4)).flatten(2).mT).backward(grad)
    torch.testing.assert_close(norm.bias.grad, (grad @ layer.weight).sum((0, 1)))
