"""What particular architectures do with their layers, and a sample of the sweep over all of them."""

import random

import pytest
import torch

import qsdk
import writers
from qsdk._models.packed import packed_layers
from support import SEED, relative_error, tiny_llama

transformers = pytest.importorskip("transformers")
sweep, tiny_models = pytest.importorskip("sweep"), pytest.importorskip("tiny_models")
IDS = torch.arange(4, 12)[None]
# Each of these has once gone wrong.
KNOWN = [
    "bert",
    "diffusion_gemma",
    "embedding_gemma2_text",
    "falcon",
    "gemma3n_text",
    "jev",
    "llama4_text",
    "olmo",
    "rwkv",
    "swinv2",
    "t5",
]
# Only the whole sweep has these. The first take minutes or gigabytes, and rounding alone changes the last four.
SWEPT_ONLY = {
    "align", "chmv2", "cohere_asr_v2", "efficientnet", "sam", "sam3", "sam3_lite_text", "sam3_tracker_video", "sam_hq",
    "videoprism", "vits", "dory", "grounding-dino", "mm-grounding-dino", "superglue",
}  # fmt: skip
SAMPLE = random.Random(SEED).sample(sorted(tiny_models.architectures().keys() - SWEPT_ONLY - set(KNOWN)), 16)


def tiny(kind):
    return next(tiny_models.tiny_models(kind))


@pytest.mark.slow
@pytest.mark.parametrize("kind", [*KNOWN, *SAMPLE])
def test_a_quantized_model_does_as_its_dense_twin(kind):
    if not (result := sweep.check(kind))["built"] and kind not in KNOWN:
        pytest.skip("no tiny model of this type could be built")
    assert set(result["verdicts"].values()) == {sweep.SAME}


def test_the_sweep_sees_a_layer_that_is_slightly_off(monkeypatch):
    forward = qsdk.nn.QuantizedLinear.forward
    monkeypatch.setattr(qsdk.nn.QuantizedLinear, "forward", lambda layer, x: 1.02 * forward(layer, x))
    names = {name.partition(",")[0] for name in sweep.faults(sweep.check("llama"))}
    loads = {"load_pretrained", "from_pretrained", "quantize on load", "convert"}
    assert names == {"forward", "generate", "backward", *loads}


@pytest.mark.parametrize(("kind", "least"), [("falcon", 0.7), ("gemma3_text", 0.95), ("llama4_text", 0.95)])
def test_subclasses_and_look_alikes_are_packed(kind, least):
    report = qsdk.quantize_model(model := tiny(kind), embeddings=True, skip=[]).quantization_report
    dense = sum(p.numel() for p in model.parameters() if p.is_floating_point())
    assert dense < (1 - least) * model.num_parameters(), report


def test_a_large_share_that_must_stay_dense_is_pointed_out():
    with pytest.warns(UserWarning, match=r"\d+% of the model's bytes must stay dense"):
        qsdk.quantize_model(tiny("jetmoe"))


def test_a_skip_list_that_lets_the_head_go_says_so():
    with pytest.warns(UserWarning, match=r"lm_head \(the output head\) is quantized"):
        assert qsdk.quantize_model(tiny_llama(), skip=["up_proj"]).lm_head.qweight


@pytest.mark.parametrize("reloaded", [False, True])
def test_t5_keeps_its_wide_layers_in_float32(reloaded, tmp_path):
    for name, parameter in (dense := tiny("t5")).named_parameters():
        parameter.data *= 400 if "DenseReluDense" in name else 1
    dense.save_pretrained(tmp_path / "dense")
    expected = type(dense).from_pretrained(tmp_path / "dense", dtype=torch.float16)(IDS, decoder_input_ids=IDS).logits
    model = qsdk.load_pretrained(tmp_path / "dense", torch.float16, quantize="int8")
    if reloaded:
        model.save_pretrained(tmp_path / "packed")
        model = type(dense).from_pretrained(tmp_path / "packed")
    assert relative_error(model(IDS, decoder_input_ids=IDS).logits, expected) < 0.03


@pytest.mark.parametrize("kind", ["mamba", "mamba2", "falcon_mamba"])
def test_a_model_that_rescales_a_weight_as_it_loads_gives_the_dense_logits(kind, tmp_path):
    (dense := tiny(kind)).config.rescale_prenorm_residual = True
    dense.save_pretrained(tmp_path)
    expected = type(dense).from_pretrained(tmp_path)(IDS).logits
    assert relative_error(qsdk.load_pretrained(tmp_path, quantize="int8")(IDS).logits, expected) < 0.03


def test_experts_of_one_linear_each_load_into_a_model_whose_files_have_stacks(tmp_path):
    model, layers = tiny("qwen3_vl_moe"), {}
    for name, experts in model.named_modules():
        for index in range(len(experts.down_proj)) if name.endswith(".experts") else ():
            matrices = *experts.gate_up_proj.data[index].chunk(2), experts.down_proj.data[index]
            for leaf, matrix in zip(("gate_proj", "up_proj", "down_proj"), matrices, strict=True):
                layers[f"{name}.{index}.{leaf}"] = written = writers.compressed_tensors(*matrix.shape)
                matrix.copy_(written[2])
    dense = {name: tensor for name, tensor in model.state_dict().items() if ".experts." not in name}
    writers.save(tmp_path, layers, {**model.config.to_dict(), "architectures": [type(model).__name__]}, dense)
    loaded = qsdk.load_pretrained(tmp_path)
    assert relative_error(loaded(IDS).logits, model(IDS).logits) < 1e-5 and packed_layers(loaded)


def test_a_quantized_part_that_the_class_ignores_is_ignored(tmp_path):
    model, used = tiny("qwen3_next"), writers.gptq(320, 64)
    model.lm_head.weight.data = used[2]
    dense = {name: tensor for name, tensor in model.state_dict().items() if name != "lm_head.weight"}
    writers.save(tmp_path, {"lm_head": used, "mtp.fc": writers.gptq(64, 128)}, model.config.to_dict(), dense)
    assert relative_error(qsdk.load_pretrained(tmp_path)(IDS).logits, model(IDS).logits) < 1e-5
