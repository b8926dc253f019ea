import copy
import json
import pickle

import pytest
import torch
from safetensors.torch import load_file, save_file

import qsdk
import writers
from qsdk.nn._experts import QuantizedStack
from support import dequantized_twin, relative_error, run_qsdk, tiny_moe

FAMILIES = ["mixtral", "qwen3_moe", "gpt_oss"]
IDS = torch.arange(7)[None]


def assert_packed_and_right(model, twin):
    stacks = sum(m.qweight.shape.numel() for m in model.modules() if isinstance(m, QuantizedStack))
    assert stacks == sum(p.numel() for p in twin.parameters() if p.dim() == 3)
    assert not any(p.dim() == 3 and p.is_floating_point() for p in model.parameters())
    with torch.no_grad():
        assert relative_error(model(IDS).logits, twin(IDS).logits) < 1e-5


@pytest.mark.parametrize("family", FAMILIES)
def test_fused_experts_quantize_save_and_load(family, tmp_path):
    import transformers

    dense = tiny_moe(family)
    dense.save_pretrained(tmp_path / "dense")
    model = qsdk.quantize_model(copy.deepcopy(dense), quiet=True)
    twin = dequantized_twin(dense, model)
    assert "model.layers.1.mlp.experts.down_proj" in model.quantization_report.quantized
    model.save_pretrained(tmp_path / "saved")
    places = {"model.layers": "disk"} | dict.fromkeys(
        ("model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"), "cpu"
    )
    for loaded in (
        model,
        copy.deepcopy(model),
        pickle.loads(pickle.dumps(model)),
        qsdk.load_pretrained(tmp_path / "dense", quantize="nf4"),
        qsdk.load_pretrained(tmp_path / "saved"),
        qsdk.load_pretrained(tmp_path / "saved", device_map=places),
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved"),
    ):
        assert_packed_and_right(loaded, twin)
    assert torch.equal(*(m.generate(IDS, max_new_tokens=3, do_sample=False) for m in (model, twin)))
    assert load_file(tmp_path / "saved" / "model.safetensors")["model.layers.0.mlp.experts.down_proj"].dim() == 1


def test_experts_compile_cast_and_can_be_skipped():
    model = qsdk.quantize_model(tiny_moe("gpt_oss"), skip=["layers.0.mlp.experts", "lm_head"], quiet=True)
    assert isinstance(model.model.layers[0].mlp.experts.down_proj, torch.nn.Parameter)
    experts = model.model.layers[1].mlp.experts.bfloat16()
    inputs = torch.randn(3, 64).bfloat16(), torch.randint(0, 4, (3, 2)), torch.rand(3, 2).bfloat16()
    assert torch.equal(torch.compile(experts, fullgraph=True, backend="aot_eager")(*inputs), experts(*inputs))
    assert torch.equal(pickle.loads(pickle.dumps(experts))(*inputs), experts(*inputs))


def alternating(**options):
    """Experts of one GPTQ file may differ in having an order, or zero points that are not the middle."""
    turns = iter(range(1000))
    return lambda n, k: writers.gptq(n, k, **dict.fromkeys(options, next(turns) % 4 == 1))


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
@pytest.mark.parametrize(
    "writer", [writers.awq, writers.bitsandbytes, writers.vptq, alternating(scattered=1, symmetric=1)]
)
def test_experts_stored_apart_stay_packed(family, writer, tmp_path):
    twin = writers.save_experts_apart(tmp_path / "theirs", tiny_moe(family), writer)
    model = qsdk.load_pretrained(tmp_path / "theirs")
    assert_packed_and_right(model, twin)
    model.save_pretrained(tmp_path / "ours")
    assert_packed_and_right(qsdk.load_pretrained(tmp_path / "ours"), twin)


def test_experts_of_several_widths_are_decoded_with_a_warning(tmp_path):
    turns = iter(range(1000))

    def writer(n, k):
        tensors, config, dense = writers.gptq(n, k, bits=(4, 8)[next(turns) % 2])
        return tensors, config | {"dynamic": {".*": {}}}, dense

    twin = writers.save_experts_apart(tmp_path, tiny_moe("mixtral"), writer)
    with pytest.warns(UserWarning, match="decoded to dense"):
        assert relative_error(qsdk.load_pretrained(tmp_path)(IDS).logits, twin(IDS).logits) < 1e-5


@pytest.mark.parametrize(("damage", "message"), [("missing", "has 3 matrices for"), ("bias", "is a bias")])
def test_a_damaged_expert_is_named(damage, message, tmp_path):
    writers.save_experts_apart(tmp_path, tiny_moe("qwen3_moe"), writers.gptq)
    tensors = load_file(file := tmp_path / "model.safetensors")
    if damage == "bias":
        tensors["model.layers.0.mlp.experts.1.up_proj.bias"] = torch.ones(96)
    save_file({name: t for name, t in tensors.items() if damage == "bias" or "0.mlp.experts.2." not in name}, file)
    with pytest.raises(qsdk.QsdkError, match=message):
        qsdk.load_pretrained(tmp_path)


@pytest.mark.slow
@pytest.mark.native
def test_gpt_oss_mxfp4_files_read_as_transformers_decodes_them(tmp_path):
    twin = writers.save_mxfp4(tmp_path, tiny_moe("gpt_oss"))
    assert_packed_and_right(qsdk.load_pretrained(tmp_path), twin)
    assert qsdk.read_checkpoint(tmp_path)["model.layers.0.mlp.experts.gate_up_proj"].shape == (4, 192, 64)
    report = json.loads(run_qsdk("inspect", tmp_path, "--json").stdout)
    assert report["format"] == "mxfp4" and report["layers"][0]["one_row"]["kernel"] == "matmul_experts"
