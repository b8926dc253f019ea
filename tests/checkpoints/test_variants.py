"""Whole models in the formats whose settings differ by layer, or that also quantize activations."""

import json

import pytest
import torch

import qsdk
import writers
from support import relative_error, tiny_llama, tiny_moe
from writers import save, save_experts_apart, save_model

IDS = torch.arange(12).view(2, 6)


def assert_loads(folder, dense):
    model = qsdk.load_pretrained(folder, torch.float32)
    assert relative_error(model(IDS).logits, dense(IDS).logits) < 1e-4
    return model


def assert_read(folder, layers):
    weights = qsdk.read_checkpoint(folder)
    assert all(torch.equal(qsdk.dequantize(weights[name], torch.float32), layers[name][2]) for name in layers)


def test_each_group_of_a_compressed_tensors_config_has_its_own_format(tmp_path):
    layers = {"a": writers.compressed_bytes(8, 64), "b": writers.compressed_fp4(8, 64)}
    layers |= {"c": writers.compressed_bytes(8, 64, "int"), "d": writers.compressed_tensors(8, 64)}
    groups = {name: group for _, config, _ in layers.values() for name, group in config["config_groups"].items()}
    layers["d"][1].update(format="mixed-precision", config_groups=groups)
    assert_read(save(tmp_path, layers), layers)


def test_modelopts_own_settings_file_is_enough_and_may_mix_formats(tmp_path):
    layers = {"a": writers.modelopt(8, 64, "FP8"), "b": writers.modelopt(8, 64, "NVFP4")}
    mixed = {"quant_algo": "MIXED_PRECISION", "quantized_layers": {name: layer[1] for name, layer in layers.items()}}
    (save(tmp_path, layers) / "config.json").write_text("{}")
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": mixed}))
    assert_read(tmp_path, layers)


def test_autorounds_exceptions_change_only_the_keys_that_they_list(tmp_path):
    layers = {"a.down_proj": writers.auto_round(32, 128, bits=8), "a.up_proj": writers.auto_round(32, 128, group=64)}
    layers["b"] = writers.auto_round(32, 128)
    layers["b"][1]["extra_config"] = {".*down_proj.*": {"bits": 8}, "a.up_proj": {"group_size": 64}}
    assert_read(save(tmp_path, layers), layers)


def test_an_mlx_model_may_have_a_tied_embedding_a_dense_layer_and_other_widths(tmp_path):
    dense, wider = tiny_llama(tied=True, intermediate_size=128, num_hidden_layers=1), "model.layers.0.mlp.down_proj"
    layers = {wider: writers.mlx(64, 128, 6, 64), "model.embed_tokens": writers.mlx(200, 64, 3)}
    layers["model.embed_tokens"][1][wider] = layers[wider][1]
    for name, layer in layers.items():
        dense.get_submodule(name).weight.data = layer[2]
    rest = {k: t for k, t in dense.state_dict().items() if k.removesuffix(".weight") not in (*layers, "lm_head")}
    model = assert_loads(save(tmp_path, layers, dense.config.to_dict(), rest), dense)
    assert model.lm_head.codes is model.model.embed_tokens.codes


def test_mlxs_stacks_of_experts_stay_packed(tmp_path):
    dense, layers = tiny_moe("qwen3_moe"), {}
    for number, block in enumerate(dense.model.layers):
        gate_up, down = (parameter.data for parameter in block.mlp.experts.parameters())
        for role, stack in zip(("gate", "up", "down"), (*gate_up.chunk(2, 1), down), strict=True):
            tensors, config, values = writers.mlx(stack.shape[0] * stack.shape[1], stack.shape[2])
            stack.copy_(values.view_as(stack))
            stacked = {name: tensor.view(*stack.shape[:2], -1) for name, tensor in tensors.items()}
            layers[f"model.layers.{number}.mlp.switch_mlp.{role}_proj"] = stacked, config, None
    rest = {name: tensor for name, tensor in dense.state_dict().items() if "experts" not in name}
    model = assert_loads(save(tmp_path, layers, dense.config.to_dict(), rest), dense)
    assert model.model.layers[0].mlp.experts.up_proj.qweight.format.scheme == "mlx4"


@pytest.mark.parametrize("writer", [writers.fp8, writers.modelopt])
def test_experts_with_a_scale_each_stay_packed(writer, tmp_path):
    model = assert_loads(tmp_path, save_experts_apart(tmp_path, tiny_moe("qwen3_moe"), writer))
    assert model.model.layers[0].mlp.experts.up_proj.qweight.format.experts


@pytest.mark.parametrize(
    ("writer", "parts"),
    [
        (writers.modelopt, ["activations", "the key-value cache"]),
        (writers.llm_int8, ["activations"]),
        (writers.compressed_bytes, ["activations"]),
        (writers.compressed_fp4, []),
    ],
)
def test_inspect_says_what_else_a_scheme_quantizes(writer, parts, tmp_path, qsdk_command):
    assert_loads(tmp_path, save_model(tmp_path, writer))
    status, text = qsdk_command("inspect", tmp_path)
    notes = [line for line in text.splitlines() if line.startswith("note")]
    assert status == 0 and notes == [f"note: its scheme also quantizes {part}; qsdk does not" for part in parts]
