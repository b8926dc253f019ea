"""The gguf package reads what was written, and llama.cpp's converter wrote the files that it is compared with."""

import json
import re

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import qsdk
from chatting import END, TEMPLATE, chat_model, chat_tokenizer, save_chat_model
from qsdk._checkpoints.readers.gguf.blocks import BLOCKS
from qsdk._integrations.transformers.tokenizer import load_tokenizer
from samples import error
from support import ROOT, tiny_llama
from writers import awq, bitsandbytes, fp8, gptq, mlx, rewrite_gguf, save_model, vptq

gguf, transformers = pytest.importorskip("gguf"), pytest.importorskip("transformers")
FILES = {file.stem: file for file in sorted((ROOT / "tests" / "data" / "gguf").glob("*.gguf"))}
IDS, DOWN = torch.arange(40).view(1, 40), "blk.0.ffn_down.weight"


def tensors_of(file):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}


def keys_of(file):
    return {name: field.contents() for name, field in gguf.GGUFReader(file).fields.items()}


def values_of(tensor):
    return torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))


def exported(source, folder, **options):
    return qsdk.export(source, folder / "out.gguf", **{"tokenizer": "none", **options})


@pytest.mark.parametrize("name", [name for name in FILES if not name.startswith("deepseek")])  # which is only read
def test_an_architecture_is_written_as_llama_cpps_converter_writes_it(name, tmp_path):
    file = exported(FILES[name], tmp_path, dtype=torch.float32)
    ours, theirs = tensors_of(file), tensors_of(FILES[name])
    assert sum(t.n_elements for t in ours.values()) == sum(t.n_elements for t in theirs.values())  # some are merged
    for key in ours.keys() & theirs.keys():
        assert torch.allclose(values_of(ours[key]), values_of(theirs[key]), 1e-6, 1e-7), key
    ours, theirs = keys_of(file), keys_of(FILES[name])
    # The converter's interval is a default, which its list of recurrent layers overrides.
    for key in (k for k in ours.keys() & theirs.keys() if not re.search("^(general|GGUF|tokenizer)|_interval$", k)):
        assert np.allclose(ours[key], theirs[key]) if key.split(".")[-1] != "type" else ours[key] == theirs[key], key
    expected = load_file(FILES[name].with_suffix(".safetensors"))
    model = qsdk.load_pretrained(file, torch.float32, attn_implementation="eager")
    assert error(model(expected["input_ids"]).logits, expected["logits"]) < 1e-5


@pytest.mark.parametrize("number", BLOCKS, ids=lambda number: BLOCKS[number].name)
def test_every_block_type_comes_back_with_its_values(number, tmp_path):
    kind, block = gguf.GGMLQuantizationType(number), BLOCKS[number]
    source = exported(tiny_llama(intermediate_size=256, num_hidden_layers=1), tmp_path)
    data = np.random.default_rng(0).integers(0, 256, (4000, block.type.size), np.uint8)
    with np.errstate(all="ignore"):
        data = data[np.abs(gguf.dequantize(data, kind)).max(1) < 1e4][: 64 * 256 // block.type.values].reshape(64, -1)
    (tmp_path / "in").mkdir()
    source = rewrite_gguf(source, tmp_path / "in", tensors={DOWN: data}, kind=kind)
    back = tensors_of(exported(source, tmp_path, overwrite=True))[DOWN]
    assert back.tensor_type == kind and torch.equal(values_of(back), torch.tensor(gguf.dequantize(data, kind)))


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    ("scheme", "options", "kind"),
    [
        ("int4", {}, "Q4_0"), ("int4", {"group_size": 64}, "Q4_0"), ("int4", {"symmetric": False}, "Q5_0"),
        ("int3", {}, "Q4_0"), ("int5", {}, "Q5_0"), ("int6", {}, "Q8_0"), ("int8", {}, "Q8_0"),
        ("iq4_nl", {}, "IQ4_NL"), ("mxfp4", {}, "MXFP4"),
    ],
)  # fmt: skip
def test_a_scheme_keeps_its_values_in_the_smallest_type_that_holds_them(scheme, options, kind, tmp_path):
    model = qsdk.quantize_model(tiny_llama(tied=True), scheme, **options)
    tensors = tensors_of(file := exported(model, tmp_path))
    assert tensors[DOWN].tensor_type.name == kind and "output.weight" not in tensors
    assert torch.equal(values_of(tensors[DOWN]), qsdk.dequantize(model.model.layers[0].mlp.down_proj.qweight))
    assert error(qsdk.load_pretrained(file, torch.float32)(IDS).logits, model(IDS).logits) < 1e-5


@pytest.mark.parametrize("writer", [gptq, awq, mlx])
def test_another_librarys_codes_are_repacked(writer, tmp_path):
    dense = save_model(tmp_path, writer)
    back = qsdk.load_pretrained(exported(tmp_path, tmp_path), torch.float32)
    assert error(back(IDS).logits, dense(IDS).logits) < 1e-5 and len(qsdk.explain(back).packed) == 7


def with_float32_scales(n, k):
    tensors, config, dense = mlx(n, k)
    return tensors | {name: tensors[name].float() * 1.0001 for name in ("scales", "biases")}, config, dense


@pytest.mark.parametrize(
    ("writer", "options", "words"),
    [
        (gptq, {"scattered": True}, "act-order"), (gptq, {"group": 16}, "16 columns"), (bitsandbytes, {}, "tables"),
        (fp8, {}, "8-bit floats"), (vptq, {}, "codebooks"), (with_float32_scales, {}, "float16"),
    ],
)  # fmt: skip
def test_what_has_no_exact_form_is_quantized_again_only_if_asked(writer, options, words, tmp_path):
    dense = save_model(tmp_path / "in", writer, **options)
    with pytest.raises(qsdk.QsdkError, match=f"_proj is .*no exact form in GGUF: .*{words}.*--quantize iq4_nl"):
        exported(tmp_path / "in", tmp_path)
    assert list(tmp_path.iterdir()) == [tmp_path / "in"]
    written = tensors_of(exported(tmp_path / "in", tmp_path, quantize="int8"))[DOWN]
    assert 0 < error(values_of(written), dense.model.layers[0].mlp.down_proj.weight) < 0.01


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "linear", "factor": 4.0},
        {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16},
        {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16, "attention_factor": 1.5},
        {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 16, "low_freq_factor": 1.0,
         "high_freq_factor": 4.0},
    ],
)  # fmt: skip
def test_a_rope_rule_carries_over(rope, tmp_path):
    sizes = {"max_position_embeddings": 64, "initializer_range": 0.2, "attention_bias": True}
    model = tiny_llama(rope_parameters={"rope_theta": 500.0, **rope}, **sizes)
    assert error(qsdk.load_pretrained(exported(model, tmp_path), torch.float32)(IDS).logits, model(IDS).logits) < 1e-5


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"hidden_act": "relu"}, "hidden_act='relu'"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "rope rule 'dynamic'"),
    ],
)
def test_a_setting_that_the_file_would_lose_is_refused(changes, words, tmp_path):
    with pytest.raises(qsdk.QsdkError, match=words):
        exported(tiny_llama(**changes), tmp_path)


@pytest.mark.parametrize(
    ("name", "key"), [("gpt-oss-dense", "yarn_truncate"), ("smollm3", "rope_pattern"), ("phi3", "sliding_window")]
)
def test_a_setting_that_llama_cpp_passes_over_is_refused_unless_asked(name, key, tmp_path):
    model = qsdk.load_pretrained(FILES[name], torch.float32)
    with pytest.raises(qsdk.QsdkError, match=f"it does not read .*{key}.*--allow-differences"):
        exported(model, tmp_path)
    assert not list(tmp_path.iterdir())
    assert any(key in each for each in keys_of(exported(model, tmp_path, allow_differences=True)))


def test_an_architecture_without_a_description_is_refused(tmp_path):
    with pytest.raises(qsdk.QsdkError, match="not of gpt2"):
        exported(transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1, n_embd=12, vocab_size=8)), tmp_path)


@pytest.mark.parametrize(("kind", "name"), [("bytes", "gpt2"), ("pieces", "llama")])
def test_the_tokenizer_template_stop_tokens_and_sampling_go_into_the_file(kind, name, tmp_path):
    tokenizer, text = save_chat_model(tmp_path, kind)[1], "the end's  12 naïve\n<|im_end|>"
    settings = {"eos_token_id": [END, 5], "temperature": 0.5, "top_k": 7}
    (tmp_path / "generation_config.json").write_text(json.dumps(settings))
    keys = keys_of(file := exported(tmp_path, tmp_path, tokenizer=None, allow_differences=kind == "pieces"))
    assert (keys["tokenizer.ggml.model"], keys["tokenizer.chat_template"]) == (name, TEMPLATE)
    assert len(keys["tokenizer.ggml.tokens"]) == 352 and load_tokenizer(file).encode(text) == tokenizer.encode(text)
    back = qsdk.load_pretrained(file).generation_config
    assert {name: getattr(back, name) for name in settings} == settings


def test_a_space_that_llama_cpp_adds_after_a_special_token_is_refused(tmp_path):
    with pytest.raises(qsdk.QsdkError, match=r"would split 'a <\|im_end\|>a' into other tokens"):
        exported(chat_model(tokenizer := chat_tokenizer("pieces")), tmp_path, tokenizer=tokenizer)


def test_a_tokenizer_that_llama_cpp_would_apply_otherwise_is_refused(tmp_path):
    tokenizers, tokenizer = pytest.importorskip("tokenizers"), chat_tokenizer()
    tokenizer.backend_tokenizer.normalizer = tokenizers.normalizers.Lowercase()
    with pytest.raises(qsdk.QsdkError, match="a rule that GGUF cannot state; --tokenizer none"):
        exported(chat_model(tokenizer), tmp_path, tokenizer=tokenizer)
    tokenizer.backend_tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(use_regex=False)
    with pytest.raises(qsdk.QsdkError, match="cannot name to llama"):
        exported(chat_model(tokenizer), tmp_path, tokenizer=tokenizer)


def test_a_gemma_2_with_no_cap_on_its_logits_is_refused_since_llama_cpp_always_has_one(tmp_path):
    model = qsdk.load_pretrained(FILES["gemma2"], final_logit_softcapping=None)
    with pytest.raises(qsdk.QsdkError, match="cannot have final_logit_softcapping=None"):
        exported(model, tmp_path)
