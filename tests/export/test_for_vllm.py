"""What vLLM's loader asks of a folder, by the source of its release 0.36."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file

import qsdk
from samples import error
from support import tiny_llama, tiny_moe
from writers import compressed_fp4, save_model

tiny_models = pytest.importorskip("tiny_models").tiny_models
IDS, PACKED = torch.arange(4, 16).view(1, 12), "compressed-tensors"


def exported(source, folder, to=PACKED, **options):
    out = qsdk.export(source, folder / "out", to, tokenizer="none", **options)
    return load_file(out / "model.safetensors"), json.loads((out / "config.json").read_text()).get(
        "quantization_config"
    )


def unevenly_sized(model):
    for name, parameter in model.named_parameters():
        parameter.data *= {"q_proj": 30, "v_proj": 0.3, "up_proj": 5}.get(name.split(".")[-2], 1)
        if name.endswith("experts.gate_up_proj"):
            parameter.data[:, : parameter.shape[1] // 2] *= 9
    return model


@pytest.mark.parametrize("make", [tiny_llama, lambda: tiny_moe("mixtral"), lambda: tiny_moe("qwen3_moe")])
@pytest.mark.parametrize("way", ["on the way", "in memory", "calibrated"])
def test_layers_that_vllm_joins_share_their_nvfp4_scale_and_keep_their_values(make, way, tmp_path):
    unevenly_sized(make()).save_pretrained(dense := tmp_path / "in")
    options = {"quantize": "nvfp4", "calibration": IDS if way == "calibrated" else None}
    model = qsdk.load_pretrained(dense, **options)
    tensors, _ = exported(model, tmp_path) if way == "in memory" else exported(dense, tmp_path, **options)
    scales = {}
    for name in (name for name in tensors if name.endswith("global_scale")):
        joined = re.sub(r"[qkv]_proj", "qkv", re.sub(r"gate_proj|up_proj|w1|w3", "gate_up", name))
        scales.setdefault(joined, []).append(tensors[name].item())
    assert {len(each) for each in scales.values()} == {1, 2, 3} and all(len(set(each)) == 1 for each in scales.values())
    assert error(qsdk.load_pretrained(tmp_path / "out")(IDS).logits, model(IDS).logits) < 1e-5


def test_nvfp4_scales_that_cannot_become_one_are_refused(tmp_path):
    save_model(folder := tmp_path / "in", compressed_fp4)
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    tensors["model.layers.0.self_attn.k_proj.weight_global_scale"] *= 1.3
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(qsdk.QsdkError, match=r"under one NVFP4 scale.*--quantize nvfp4"):
        exported(folder, tmp_path)
    assert list(tmp_path.iterdir()) == [folder]


@pytest.mark.parametrize(
    "layers", [{"v_proj": "int8"}, {"k_proj": None}, {"up_proj": qsdk.QuantizationConfig("int4", group_size=16)}]
)
def test_layers_that_vllm_joins_may_not_differ_in_their_scheme(layers, tmp_path):
    with pytest.raises(qsdk.QsdkError, match=r"vLLM joins .* into one matrix"):
        exported(qsdk.quantize_model(tiny_llama(), "int4", layers=layers), tmp_path)


@pytest.mark.parametrize("head", ["int4", "int8"])
def test_a_packed_head_is_named_in_the_targets(head, tmp_path):
    model = qsdk.quantize_model(tiny_llama(), "int4", layers={"lm_head": head})
    groups = exported(model, tmp_path)[1]["config_groups"].values()
    assert [group["weights"]["num_bits"] for group in groups if "lm_head" in group["targets"]] == [int(head[-1])]
    assert error(type(model).from_pretrained(tmp_path / "out")(IDS).logits, model(IDS).logits) < 1e-5


def test_fp8_experts_have_dynamic_activations_and_no_other_layer_does(tmp_path):
    model = qsdk.quantize_model(tiny_moe("qwen3_moe"), "fp8")
    groups = exported(model, tmp_path)[1]["config_groups"].values()
    activations = {"experts" in group["targets"][0]: group.get("input_activations") for group in groups}
    assert activations[False] is None and (activations[True]["strategy"], activations[True]["dynamic"]) == (
        "token",
        True,
    )
    for load in (qsdk.load_pretrained, type(model).from_pretrained):
        assert error(load(tmp_path / "out")(IDS).logits, model(IDS).logits) < 1e-5


def test_a_vision_tower_is_not_rounded(tmp_path):
    (dense := next(tiny_models("gemma3"))).save_pretrained(tmp_path / "in")
    tensors, _ = exported(tmp_path / "in", tmp_path, quantize="int4")
    assert any(name.endswith("q_proj.weight_packed") for name in tensors)
    written = tensors["vision_tower.encoder.layers.0.mlp.fc1.weight"]
    assert torch.equal(written, dense.model.vision_tower.encoder.layers[0].mlp.fc1.weight)


def test_a_class_that_transformers_cannot_open_packed_is_pointed_out(tmp_path):
    (dense := next(tiny_models("t5"))).save_pretrained(tmp_path / "in")
    with pytest.warns(UserWarning, match="transformers cannot open a T5"):
        exported(tmp_path / "in", tmp_path, quantize="int8")
    with pytest.raises(AttributeError, match="weight"):
        type(dense).from_pretrained(tmp_path / "out")


def layer_names(tensors):
    return {re.sub(r"weight_(packed|scale|shape)$", "weight", name) for name in tensors}


@pytest.mark.parametrize("to", ["dense", PACKED])
@pytest.mark.parametrize("kind", ["gemma3", "phimoe", "llava", "gpt_neox"])
def test_tensors_have_the_names_that_save_pretrained_writes(kind, to, tmp_path):
    (dense := next(tiny_models(kind))).save_pretrained(tmp_path / "in")
    tensors, _ = exported(tmp_path / "in", tmp_path, to, quantize="int8")
    assert layer_names(tensors) == load_file(tmp_path / "in" / "model.safetensors").keys()
    back, account = type(dense).from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(account.values()) and error(back(IDS).logits, dense(IDS).logits) < 0.05


@pytest.mark.parametrize("way", ["directly", "loaded", "saved packed", "converted", "dequantized"])
def test_a_prefix_of_the_published_names_comes_back(way, tmp_path, qsdk_command):
    next(tiny_models("gemma3")).save_pretrained(source := tmp_path / "in")
    stored = load_file(source / "model.safetensors")
    published = {name.replace("vision_tower.", "vision_tower.vision_model."): t.clone() for name, t in stored.items()}
    save_file(published, source / "model.safetensors")
    if way == "converted":
        assert qsdk_command("convert", source, tmp_path / "packed")[0] == 0
        source = tmp_path / "packed"
    elif way != "directly":
        source = qsdk.load_pretrained(source, quantize="int8")
    if way == "saved packed":
        source.save_pretrained(source := tmp_path / "packed")
    if way == "dequantized":
        source.dequantize().save_pretrained(tmp_path / "out")
    else:
        exported(source, tmp_path, "dense")
    assert load_file(tmp_path / "out" / "model.safetensors").keys() == published.keys()
    assert "qsdk" not in (tmp_path / "out" / "config.json").read_text()
