"""Files that llama.cpp's converter wrote. make_gguf.py says how."""

import pytest
import torch
from safetensors.torch import load_file

import qsdk
from qsdk._checkpoints.readers.gguf.architectures import ARCHITECTURES
from qsdk._checkpoints.reading import open_checkpoint
from samples import error
from support import ROOT
from writers import rewrite_gguf

gguf = pytest.importorskip("gguf")
FILES = {file.stem: file for file in sorted((ROOT / "tests" / "data" / "gguf").glob("*.gguf"))}


def assert_logits(file, name):
    model, expected = qsdk.load_pretrained(file, torch.float32, attn_implementation="eager"), FILES[name]
    expected = load_file(expected.with_suffix(".safetensors"))
    assert error(model(expected["input_ids"]).logits, expected["logits"]) < 1e-5
    return model


@pytest.mark.filterwarnings("error:.*decoded to dense")
@pytest.mark.parametrize("name", FILES)
def test_an_architecture_gives_the_logits_of_the_model_that_was_converted(name):
    assert_logits(FILES[name], name)


def test_every_architecture_has_a_file():
    found = {open_checkpoint(file).config["model_type"] for file in FILES.values()}
    assert {each.model_type for each in ARCHITECTURES} - found == {"qwen2"}  # which test_readers.py writes


def test_unquantized_experts_can_be_quantized_as_they_load():
    model = qsdk.load_pretrained(FILES["gpt-oss-dense"], torch.float32, quantize="int8")
    expected = load_file(FILES["gpt-oss-dense"].with_suffix(".safetensors"))
    assert model.model.layers[0].mlp.experts.gate_up_proj.qweight.shape == (3, 64, 32)
    assert error(model(expected["input_ids"]).logits, expected["logits"]) < 0.1


def test_experts_of_which_only_some_stacks_are_quantized_are_decoded(tmp_path):
    stack = next(t for t in gguf.GGUFReader(FILES["mixtral"]).tensors if "up_exps" in t.name)
    file = rewrite_gguf(
        FILES["mixtral"], tmp_path, tensors={stack.name: gguf.dequantize(stack.data, stack.tensor_type)}
    )
    with pytest.warns(UserWarning, match="differ in their format"):
        assert_logits(file, "mixtral")


def test_blocks_that_only_predict_further_tokens_are_left_out(tmp_path):
    keys = {"block_count": 3, "nextn_predict_layers": 1, "attention.recurrent_layers": [True, False, False]}
    extra = {"blk.2.nextn.enorm.weight": torch.ones(32).numpy()}
    assert_logits(rewrite_gguf(FILES["qwen35"], tmp_path, keys, extra), "qwen35")


def test_gpt_oss_goes_on_from_its_thought_to_its_answer(tmp_path):
    keys = {"tokenizer.ggml.tokens": ["a", "<|end|>", "<|return|>", "<|call|>"], "tokenizer.ggml.eos_token_id": 2}
    assert open_checkpoint(rewrite_gguf(FILES["gpt-oss"], tmp_path, keys)).config["eos_token_id"] == [2, 3]


@pytest.mark.parametrize(
    ("name", "keys", "tensors", "words"),
    [
        ("mixtral", {"expert_used_count": 4}, {}, "expert_used_count is '4'"),
        ("mixtral", {"expert_used_count": None}, {}, "lacks llama.expert_used_count"),
        ("mixtral", {"expert_count": 4}, {}, r"ffn_gate_exps.weight makes a stack of shape \[3"),
        ("mixtral", {}, {"blk.0.ffn_up_exps.weight": None}, "blk.0.ffn_.*_exps|experts"),
        ("qwen2moe", {"expert_gating_func": 2}, {}, "expert_gating_func is '2'"),
        ("phi3", {}, {"rope_factors_long.weight": None}, "rope_factors_long.weight is missing"),
        ("gemma3", {"attention.sliding_window_pattern": [True]}, {}, "sliding_window_pattern.*6 integers"),
        ("qwen35", {"ssm.group_count": 4}, {}, "time_step_rank.*multiple of the 4"),
        ("qwen35", {"ssm.inner_size": 384}, {}, "rows, but the header"),
        ("qwen35", {}, {"blk.0.ssm_a": torch.ones(6).numpy()}, "ssm_a holds a value"),
        ("olmo2", {}, {"blk.0.novel.weight": torch.ones(6).numpy()}, "novel.weight has no place"),
        ("olmo2", {"general.architecture": "rwkv7"}, {}, "general.architecture is 'rwkv7'"),
    ],
)
def test_a_file_that_contradicts_itself_is_named(name, keys, tensors, words, tmp_path):
    with pytest.raises(qsdk.QsdkError, match=words):
        qsdk.load_pretrained(rewrite_gguf(FILES[name], tmp_path, keys, tensors))
