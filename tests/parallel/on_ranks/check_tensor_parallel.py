import copy
from functools import partial

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor import parallel as torch_styles
from torch.distributed.tensor.parallel import parallelize_module

import qsdk
import writers
from qsdk._checkpoints import stored
from qsdk.distributed import ColwiseParallel, RowwiseParallel
from qsdk.nn import QuantizedLinear
from qsdk.nn._packed import PackedModule
from support import DTYPES, assert_product, make_layer, relative_error, tiny_llama, tiny_moe

IDS = torch.arange(10).view(2, 5)
WIDE = {"hidden_size": 256, "intermediate_size": 512}
act_order = partial(writers.gptq, scattered=True)


def packed_bytes(model):
    return sum(module.qweight.nbytes for module in model.modules() if isinstance(module, PackedModule))


def assert_same_logits(sharded, whole):
    with torch.no_grad():
        assert relative_error(sharded(IDS).logits, whole(IDS).logits) < 1e-5


@pytest.fixture
def bytes_read(monkeypatch):
    sizes, read = [], stored.read_bytes
    monkeypatch.setattr(stored, "read_bytes", lambda *where: sizes.append(len(data := read(*where))) or data)
    return sizes


@pytest.mark.parametrize("writer", [writers.bitsandbytes, act_order, writers.awq], ids=["nf4", "act-order", "awq"])
def test_a_rank_reads_and_holds_its_share(writer, mesh, tmp_path, bytes_read):
    dense = writers.save_model(tmp_path, writer, {**WIDE, "vocab_size": 16})
    whole, read_for_all = qsdk.load_pretrained(tmp_path), sum(bytes_read)
    bytes_read.clear()
    model = qsdk.load_pretrained(tmp_path, tp_plan="auto")
    assert_same_logits(model, dense)
    assert packed_bytes(model) * mesh.size() / packed_bytes(whole) == pytest.approx(1.02, abs=0.04)
    common = sum(p.nbytes for name, p in dense.named_parameters() if "embed" in name or "norm" in name)
    # Act-order scatters a row-parallel piece over its whole layer, and such layers are three tenths of this model.
    scattered = 0.3 * (writer is act_order)
    share = (sum(bytes_read) - common) / (read_for_all - common)
    assert share == pytest.approx(scattered + (1 - scattered) / mesh.size(), abs=0.05)
    assert torch.equal(*(m.generate(IDS[:1], max_new_tokens=3, do_sample=False) for m in (model, whole)))


def saved(model, folder):
    """transformers writes on rank 0 alone, so the others take its folder."""
    model.save_pretrained(folder)
    torch.distributed.broadcast_object_list(first := [folder])
    return first[0]


@pytest.mark.parametrize("tied", [False, True])
def test_quantizing_on_load_gives_the_codes_of_one_process(tied, tmp_path):
    dense = saved(tiny_llama(tied, attention_bias=True, mlp_bias=True).apply(_with_bias), tmp_path / "dense")
    for options in ("nf4", qsdk.QuantizationConfig("int4", group_size=-1, symmetric=False, embeddings=True), None):
        whole = qsdk.load_pretrained(dense, quantize=options)
        assert_same_logits(qsdk.load_pretrained(dense, quantize=options, tp_plan="auto"), whole)
        assert_same_logits(qsdk.load_pretrained(saved(whole, tmp_path / "ours"), tp_plan="auto"), whole)


def _with_bias(module):
    if getattr(module, "bias", None) is not None:
        module.bias.data.normal_(0, 0.1)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("style", [ColwiseParallel, RowwiseParallel])
@pytest.mark.parametrize("writer", [writers.bitsandbytes, act_order, writers.awq], ids=["nf4", "act-order", "awq"])
def test_a_sharded_layer_keeps_the_contract(writer, style, dtype, mesh, tmp_path):
    weight = qsdk.read_checkpoint(writers.save(tmp_path, {"proj": writer(72, 320)}))["proj"]
    bias, x = torch.randn(72, dtype=dtype), torch.randn(2, 3, 320, dtype=dtype)
    whole = style(input_layouts=Replicate(), output_layouts=Replicate())
    layer = parallelize_module(QuantizedLinear.from_qweight(weight, bias), mesh, whole)
    assert_product(layer(x), x, weight, bias)


def test_partial_sums_past_float16_still_add_up(mesh):
    weight = qsdk.quantize(torch.tensor([64.0, -64.0]).repeat_interleave(128)[None], "int8")
    layer = parallelize_module(QuantizedLinear.from_qweight(weight), mesh, RowwiseParallel(input_layouts=Replicate()))
    assert layer(torch.full((1, 256), 100.0).half()).tolist() == [[0]]


def mlp():
    return torch.nn.Sequential(make_layer(96, 203), torch.nn.GELU(), make_layer(203, 40))


def test_uneven_shares_give_the_whole_layers_gradients(mesh):
    whole, x = mlp(), torch.randn(5, 96, requires_grad=True)
    model = parallelize_module(copy.deepcopy(whole), mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    ours, theirs = (torch.autograd.grad(m(x).square().sum(), (x, m[2].bias)) for m in (model, whole))
    assert all(relative_error(*pair) < 1e-5 for pair in zip(ours, theirs, strict=True))


def test_sequence_parallel_layouts_give_the_whole_result(mesh):
    whole, x = mlp(), torch.randn(2, 8, 96)
    plan = {
        "0": ColwiseParallel(input_layouts=Shard(1), use_local_output=False),
        "2": RowwiseParallel(output_layouts=Shard(1), use_local_output=False),
    }
    out = parallelize_module(copy.deepcopy(whole), mesh, plan)(x.chunk(mesh.size(), 1)[mesh.get_local_rank()])
    assert isinstance(out, DTensor) and relative_error(out.full_tensor(), whole(x)) < 1e-5


def test_a_sharded_model_compiles(mesh):
    whole, x = mlp(), torch.randn(5, 96)
    model = parallelize_module(copy.deepcopy(whole), mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    with torch.no_grad():
        assert relative_error(torch.compile(model, fullgraph=True, backend="aot_eager")(x), whole(x)) < 1e-5


def test_torchs_own_styles_are_refused(mesh):
    with pytest.raises(qsdk.QsdkError, match=r"qsdk\.distributed"):
        parallelize_module(make_layer(256, 256), mesh, torch_styles.ColwiseParallel())(torch.ones(1, 256))


@pytest.mark.parametrize("source", ["dense", "quantize", "ours", "apart", "mxfp4"])
def test_experts_are_shared_out(source, mesh, tmp_path):
    options = {"quantize": "nf4"} if source == "quantize" else {}
    if source == "apart":
        writers.save_experts_apart(tmp_path, tiny_moe("mixtral"), writers.awq)
    elif source == "mxfp4":
        writers.save_mxfp4(tmp_path, tiny_moe("gpt_oss"))
    else:
        model = tiny_moe("qwen3_moe")
        tmp_path = saved(qsdk.quantize_model(model, quiet=True) if source == "ours" else model, tmp_path)
    whole, model = (qsdk.load_pretrained(tmp_path, tp_plan=plan, **options) for plan in (None, "auto"))
    assert_same_logits(model, whole)
    held = [sum(p.nbytes for p in m.model.layers[0].mlp.experts.parameters()) for m in (model, whole)]
    assert held[0] * mesh.size() / held[1] == pytest.approx(1, abs=0.06)


def test_attention_sinks_follow_their_heads(tmp_path):
    model = tiny_moe("granitemoe_swa")
    for layer in model.model.layers:
        layer.self_attn.sinks.data.normal_()
    assert_same_logits(qsdk.load_pretrained(saved(model, tmp_path), tp_plan="auto"), model)


def test_experts_with_a_norm_of_their_own_stay_whole(tmp_path):
    model = tiny_moe("ergo", num_experts=4, moe_intermediate_size=32, mlp_layer_types=["sparse"] * 2)
    for parameter in model.model.layers[0].mlp.experts.post_expert_norm.parameters():
        parameter.data.normal_()
    with pytest.warns(UserWarning, match="every rank holds all"):
        assert_same_logits(qsdk.load_pretrained(saved(model, tmp_path), tp_plan="auto"), model)


def gradients(model):
    model(IDS, labels=IDS).loss.backward()
    return {name: parameter.grad for name, parameter in model.named_parameters() if parameter.grad is not None}


LATENT = {"n_routed_experts": 4, "moe_intermediate_size": 64, "n_group": 1, "topk_group": 1, "kv_lora_rank": 32}


@pytest.mark.parametrize("source", ["act-order", "qwen3_moe", "deepseek_v2"])
def test_lora_trains_saves_and_merges_as_in_one_process(source, tmp_path):
    import peft

    options = {"target_modules": r".*(attn|mlp)\.\w*proj\w*", "init_lora_weights": False}
    if source == "act-order":
        writers.save_model(tmp_path / "base", act_order)
        base = tmp_path / "base"
    else:
        model = tiny_moe(source, **(LATENT if source == "deepseek_v2" else {}))
        base = saved(qsdk.quantize_model(model, quiet=True), tmp_path / "base")
        options["target_parameters"] = ["experts.gate_up_proj", "experts.down_proj"]
    torch.manual_seed(torch.distributed.get_rank())
    model = peft.get_peft_model(qsdk.load_pretrained(base, tp_plan="auto"), peft.LoraConfig(**options))
    model.save_pretrained(tmp_path / "adapter")
    whole = peft.PeftModel.from_pretrained(qsdk.load_pretrained(base), tmp_path / "adapter", is_trainable=True)
    for name, parameter in (*model.named_parameters(), *whole.named_parameters()):
        parameter.requires_grad_(parameter.requires_grad or "norm" in name)
    ours, theirs = gradients(model), gradients(whole)
    assert ours.keys() == theirs.keys() and max(relative_error(ours[name], theirs[name]) for name in ours) < 1e-4
    assert_same_logits(model.merge_and_unload(), whole)


def test_a_plan_of_ones_own_on_part_of_a_mesh(mesh, tmp_path):
    dense = writers.save_model(tmp_path, writers.gptq)
    grid = init_device_mesh("cpu", (mesh.size() // 2, 2), mesh_dim_names=("dp", "tp"))
    plan = {"model.layers.*.mlp.down_proj": "rowwise_split_input"}
    model = qsdk.load_pretrained(tmp_path, tp_plan=plan, device_mesh=grid)
    assert model.model.layers[0].mlp.down_proj.qweight.shape == (64, 64)
    assert_same_logits(model, dense)


def test_what_cannot_be_done_is_named(tmp_path):
    writers.save_model(tmp_path / "odd", writers.gptq, {"hidden_size": 96, "num_attention_heads": 3})
    writers.save_model(tmp_path / "vptq", writers.vptq)
    writers.save_model(tmp_path / "good", writers.gptq)
    for folder, options, message in [
        ("odd", {}, "cannot share 3 attention heads.*use 1 or 3"),
        ("vptq", {}, "cannot shard model.layers.0"),
        ("good", {"tp_plan": {"model.nothing": "colwise"}}, "no such module"),
        ("good", {"tp_plan": {"model.norm": "colwise"}}, "takes a linear layer"),
        ("good", {"tp_plan": {"lm_head": "colwize"}}, "colwise"),
        ("good", {"tp_plan": {"lm_head": ColwiseParallel()}}, "names of styles"),
        ("good", {"device_mesh": [0, 1]}, "must be a DeviceMesh"),
        ("good", {"tp_plan": None, "device_mesh": [0, 1]}, "needs a tp_plan"),
        ("good", {"device_map": "cpu"}, "leave device_map unset"),
    ]:
        with pytest.raises(qsdk.QsdkError, match=message):
            qsdk.load_pretrained(tmp_path / folder, **{"tp_plan": "auto", **options})
    with pytest.raises(qsdk.QsdkError, match="only a piece"):
        qsdk.load_pretrained(tmp_path / "good", tp_plan="auto").save_pretrained(tmp_path / "out")
    assert not list((tmp_path / "out").glob("*"))
