"""What is the same for every target: sources, quantizing on the way, and care for what is there."""

import copy
import re

import pytest
import torch

import qsdk
from chatting import TEMPLATE, save_chat_model
from qsdk._integrations.transformers.tokenizer import load_tokenizer
from samples import error
from support import tiny_llama, tiny_moe
from writers import gptq, save_model

pytest.importorskip("gguf")
IDS, PACKED = torch.arange(12).view(1, 12), "compressed-tensors"
targets = pytest.mark.parametrize("to", ["gguf", PACKED, "dense"])


def logits_of(path):
    return qsdk.load_pretrained(path, torch.float32)(IDS).logits


def place(folder, to):
    return folder / ("out.gguf" if to == "gguf" else "out")


@targets
def test_the_command_writes_a_whole_model_and_replaces_one_only_if_asked(to, qsdk_command, tmp_path):
    model, out = save_chat_model(tmp_path / "in")[0], place(tmp_path, to)
    assert qsdk_command("convert", tmp_path / "in", out, "--to", to)[0] == 0
    assert error(logits_of(out), model(IDS).logits) < 1e-5 and load_tokenizer(out).chat_template == TEMPLATE
    other = save_chat_model(tmp_path / "other", scheme="int4")[0]
    assert "--overwrite" in qsdk_command("convert", tmp_path / "other", out, "--to", to)[1]
    assert error(logits_of(out), model(IDS).logits) < 1e-5
    assert qsdk_command("convert", tmp_path / "other", out, "--to", to, "--overwrite")[0] == 0
    assert error(logits_of(out), other(IDS).logits) < 1e-5


@targets
def test_a_failure_half_way_leaves_what_was_there(to, tmp_path, monkeypatch):
    model = qsdk.quantize_model(tiny_llama(), "int4")
    out = qsdk.export(model, place(tmp_path, to), to, tokenizer="none")
    before = {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()}
    monkeypatch.setattr("qsdk._export.in_memory._weight", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        qsdk.export(model, out, to, tokenizer="none", overwrite=True)
    assert {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()} == before


@pytest.mark.parametrize(("to", "scheme"), [("gguf", "iq4_nl"), (PACKED, "int4")])
@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_quantizing_on_the_way_gives_the_codes_of_quantizing_in_memory(to, scheme, family, qsdk_command, tmp_path):
    (dense := tiny_llama() if family == "llama" else tiny_moe(family)).save_pretrained(tmp_path)
    options = ("--quantize", "--to", to, "--head", "dense", "--tokenizer", "none")
    assert qsdk_command("convert", tmp_path, out := place(tmp_path, to), *options)[0] == 0
    assert error(logits_of(out), qsdk.quantize_model(dense, scheme)(IDS).logits) < 1e-5


@pytest.mark.parametrize(("to", "scheme"), [("gguf", "iq4_nl"), (PACKED, "int4")])
@pytest.mark.parametrize("from_memory", [False, True])
def test_calibration_chooses_a_scheme_that_the_target_holds(to, scheme, from_memory, tmp_path):
    (dense := tiny_llama(initializer_range=0.1)).save_pretrained(tmp_path)
    source, batches = dense if from_memory else tmp_path, [{"input_ids": IDS}] * 2
    tuned = qsdk.export(source, place(tmp_path, to), to, calibration=batches, tokenizer="none")
    expected = qsdk.load_pretrained(tmp_path, quantize=scheme, calibration=batches)(IDS).logits
    assert error(logits_of(tuned), expected) < 1e-5 < error(qsdk.quantize_model(dense, scheme)(IDS).logits, expected)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (("--to", "gguf", "--quantize", "nf4"), "nf4, which has no exact form.*iq4_nl"),
        (("--to", PACKED, "--layer", "*.q_proj=fp4"), "fp4, which has no exact form.*int4"),
        (("--to", "gguf", "--bits", 3), "too few"),
        (("--to", PACKED), "no layer of this model is quantized; pass --quantize"),
        (("--to", "ggfu"), "did you mean 'gguf'"),
    ],
)
def test_options_that_the_target_cannot_meet_are_refused(options, words, qsdk_command, tmp_path):
    save_chat_model(tmp_path, scheme=None)
    status, text = qsdk_command("convert", tmp_path, tmp_path / "out", *options)
    assert status == 1 and re.search(words, text) and not (tmp_path / "out").exists()


@targets
@pytest.mark.parametrize("from_memory", [False, True])
@pytest.mark.parametrize(
    "options",
    [{"use_rslora": True}, {"alpha_pattern": {"q_proj": 3}}, {"use_dora": True, "modules_to_save": ["lm_head"]}],
)
def test_an_adapter_is_merged_without_loss_and_the_model_is_untouched(to, from_memory, options, tmp_path, recwarn):
    peft = pytest.importorskip("peft")
    save_model(tmp_path / "base", gptq)
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False, **options)
    model = peft.get_peft_model(qsdk.load_pretrained(tmp_path / "base"), config).eval()
    for parameter in (parameter for parameter in model.parameters() if parameter.requires_grad):
        parameter.data *= 1.5
    model.save_pretrained(tmp_path / "adapter")
    expected, state = model(IDS).logits, copy.deepcopy(model.state_dict())
    out = qsdk.export(model if from_memory else tmp_path / "adapter", place(tmp_path, to), to, tokenizer="none")
    assert any("written dense" in str(each.message) for each in recwarn) == (to != "dense")
    assert error(logits_of(out), expected) < 1e-5 < error(logits_of(tmp_path / "base"), expected)
    assert all(torch.equal(tensor, state[name]) for name, tensor in model.state_dict().items())


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_plain_lora_is_merged_without_loading_the_model(family, tmp_path, monkeypatch):
    peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=1, n_embd=64, n_head=2, vocab_size=50)
    (tiny_llama() if family == "llama" else transformers.GPT2LMHeadModel(config)).save_pretrained(tmp_path / "base")
    config = peft.LoraConfig(target_modules="all-linear", lora_alpha=3, init_lora_weights=False)
    model = peft.get_peft_model(qsdk.load_pretrained(tmp_path / "base"), config).eval()
    model.save_pretrained(tmp_path / "adapter")
    monkeypatch.setattr("qsdk._export.load_checkpoint", None)
    out = qsdk.export(tmp_path / "adapter", tmp_path / "out", "dense", tokenizer="none")
    assert error(logits_of(out), model(IDS).logits) < 1e-5


def test_what_is_no_model_is_refused(tmp_path):
    with pytest.raises(qsdk.QsdkError, match="not Linear"):
        qsdk.export(torch.nn.Linear(2, 2), tmp_path / "out.gguf")


CHANGES = {
    "model.layers.1 is missing": lambda model: model.model.layers.pop(1),
    "model.layers.2 was added": lambda model: model.model.layers.append(copy.deepcopy(model.model.layers[0])),
    "act_fn is a ReLU": lambda model: setattr(model.model.layers[0].mlp, "act_fn", torch.nn.ReLU()),
    "model.norm is a Identity": lambda model: setattr(model.model, "norm", torch.nn.Identity()),
    r"lm_head.weight is \[9, 64\]": lambda model: setattr(model, "lm_head", torch.nn.Linear(64, 9, bias=False)),
    r"up_proj.weight is \[32, 64\]": lambda model: setattr(
        model.model.layers[0].mlp, "up_proj", qsdk.nn.QuantizedLinear(64, 32, bias=False, scheme="int4")
    ),
    "value_head was added": lambda model: setattr(model, "value_head", torch.nn.Linear(64, 1)),
}


@targets
@pytest.mark.parametrize("words", CHANGES)
def test_a_model_that_no_longer_fits_its_config_is_refused(to, words, tmp_path):
    CHANGES[words](model := qsdk.quantize_model(tiny_llama(), "int4"))
    with pytest.raises(qsdk.QsdkError, match=f"not the one that its config describes.*{words}"):
        qsdk.export(model, place(tmp_path, to), to, tokenizer="none")
    assert not any(tmp_path.iterdir())


def test_a_pruned_model_whose_config_says_so_is_written(tmp_path):
    (model := qsdk.quantize_model(tiny_llama(), "int4")).model.layers.pop(1)
    model.config.num_hidden_layers = 1
    assert error(logits_of(qsdk.export(model, tmp_path / "out", "dense")), model(IDS).logits) < 1e-5


@pytest.mark.parametrize("to", ["qsdk", "gguf", PACKED, "dense"])
@pytest.mark.parametrize("name", ["model.embed_tokens.weight", "model.layers.0.mlp.experts.down_proj"])
def test_a_weight_that_is_too_large_for_float16_is_refused(to, name, tmp_path, qsdk_command):
    (model := tiny_moe("mixtral")).get_parameter(name).data.view(-1)[5] = 7e4
    model.save_pretrained(tmp_path / "in")
    options = ("--to", to, "--dtype", "fp16", "--tokenizer", "none", *["--quantize"] * (to == PACKED))
    status, text = qsdk_command("convert", tmp_path / "in", place(tmp_path, to), *options)
    assert status == 1 and "70000, which is too large for torch.float16" in text
    assert list(tmp_path.iterdir()) == [tmp_path / "in"]


def test_a_packed_weight_that_decodes_past_float16_is_refused(tmp_path):
    (model := tiny_llama()).model.layers[0].mlp.up_proj.weight.data[0, 0] = 1e5
    with pytest.raises(qsdk.QsdkError, match=r"up_proj\.weight holds .*too large"):
        qsdk.export(qsdk.quantize_model(model), tmp_path / "out", "dense", dtype="float16")


@pytest.mark.parametrize("calibration", [None, IDS], ids=["plain", "calibrated"])
@pytest.mark.parametrize(
    ("to", "asked", "used"),
    [
        ("gguf", {"scheme": "int2"}, {"scheme": "int4"}),
        ("gguf", {"scheme": "int6"}, {"scheme": "int8", "group_size": 32}),
        ("gguf", {"scheme": "int4", "group_size": 64}, {"scheme": "int4"}),
        ("gguf", {"scheme": "int4", "symmetric": False}, {"scheme": "int5"}),
        (PACKED, {"scheme": "int4", "embeddings": True}, {"scheme": "int4"}),
        (
            PACKED,
            {"scheme": "int4", "group_size": 64},
            {"scheme": "int4", "group_size": 64, "layers": {"down_proj": "int4"}},
        ),
    ],
)
def test_nothing_is_rounded_more_coarsely_than_the_file_stores_it(to, asked, used, calibration, tmp_path):
    tiny_llama(tied=True, initializer_range=0.1).save_pretrained(dense := tmp_path / "in")
    options = {"calibration": calibration, "tokenizer": "none"}
    out = qsdk.export(dense, place(tmp_path, to), to, quantize=qsdk.QuantizationConfig(**asked), **options)
    expected = qsdk.load_pretrained(dense, quantize=qsdk.QuantizationConfig(**used), calibration=calibration)
    assert error(logits_of(out), expected(IDS).logits) < 1e-5


def test_a_layer_that_gguf_stores_as_floats_is_not_rounded(tmp_path):
    out = qsdk.export(
        dense := tiny_llama(intermediate_size=80), tmp_path / "out.gguf", quantize="int4", tokenizer="none"
    )
    weight = qsdk.load_pretrained(out).model.layers[0].mlp.down_proj.weight
    assert torch.equal(weight, dense.model.layers[0].mlp.down_proj.weight)
