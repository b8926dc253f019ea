"""A saved adapter opens on the base that it was trained on."""

import json

import pytest
import torch

import qsdk
from support import relative_error, save_with_letters, tiny_llama, tiny_moe
from writers import gptq, save_model

peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")
IDS = torch.arange(16).view(2, 8)


def lora(**options):
    return peft.LoraConfig(**{"target_modules": ["q_proj", "v_proj"], "init_lora_weights": False, **options})


def assert_reloads(model, folder, **options):
    assert relative_error(qsdk.load_pretrained(folder, **options)(IDS).logits, model.eval()(IDS).logits) < 1e-5


def saved(base, folder, **options):
    (model := peft.get_peft_model(base, lora(**options)).eval()).save_pretrained(folder)
    return model


@pytest.fixture
def base(tmp_path):
    return save_with_letters(tiny_llama(tied=True, initializer_range=0.1), tmp_path / "base")


def twice(base):
    model = qsdk.load_pretrained(base)
    qsdk.quantize_model(model.model.layers[0], "int3", group_size=16)
    return qsdk.quantize_model(model, "int4", symmetric=False)


def by_hand(base):
    model = qsdk.load_pretrained(base, quantize="nf4")
    model.model.layers[0].mlp.up_proj.qweight = qsdk.quantize(torch.randn(160, 64), "int5")
    return model


WAYS = {
    "on load": lambda base: qsdk.load_pretrained(base, quantize="nf4"),
    "tied": lambda base: qsdk.load_pretrained(base, quantize=qsdk.QuantizationConfig("int4", embeddings=True)),
    "head alone": lambda base: qsdk.load_pretrained(base, quantize=qsdk.QuantizationConfig(skip=[])),
    "by transformers": lambda base: transformers.AutoModelForCausalLM.from_pretrained(
        base, quantization_config=qsdk.QuantizationConfig("fp4")
    ),
    "from 16 bits": lambda base: qsdk.load_pretrained(base, torch.bfloat16, quantize="nf4").float(),
    "twice": twice,
    "and back": lambda base: qsdk.load_pretrained(base, quantize="int3").dequantize(),
    "calibrated": lambda base: qsdk.load_pretrained(base, calibration=IDS),
    "budget": lambda base: qsdk.quantize_model(qsdk.load_pretrained(base), embeddings=True, bits=5, calibration=IDS),
    "by hand": by_hand,
}


@pytest.mark.parametrize("way", WAYS)
def test_an_adapter_opens_on_its_base_as_that_was_quantized(way, base, tmp_path):
    model = saved(WAYS[way](base), tmp_path / "adapter")
    dense = peft.PeftModel.from_pretrained(qsdk.load_pretrained(base), tmp_path / "adapter")
    again = qsdk.load_pretrained(tmp_path / "adapter")
    bound = 0.02 if way == "from 16 bits" else 1e-5  # its dense tensors were rounded too
    assert (
        relative_error(again(IDS).logits, model(IDS).logits)
        < bound
        < relative_error(dense(IDS).logits, model(IDS).logits)
    )
    assert (tmp_path / "adapter" / "qsdk_base.safetensors").exists() == (way in ("calibrated", "budget", "by hand"))
    again.save_pretrained(tmp_path / "resaved")  # transformers' own way to save an adapter
    assert_reloads(again, tmp_path / "resaved")


@pytest.mark.parametrize(
    "options", [{"init_lora_weights": "pissa"}, {"modules_to_save": ["lm_head"]}, {"use_dora": True}]
)
def test_each_kind_of_lora_opens_on_its_base(options, tmp_path):
    tiny_llama().save_pretrained(tmp_path / "base")
    model = qsdk.load_pretrained(tmp_path / "base", quantize=qsdk.QuantizationConfig(skip=[]))
    assert_reloads(saved(model, tmp_path / "adapter", **options), tmp_path / "adapter")


def test_an_adapter_that_is_still_all_zeros_is_no_unfinished_download(base, tmp_path):
    config = peft.OFTConfig(target_modules=["q_proj", "v_proj"], oft_block_size=32)
    (model := peft.get_peft_model(qsdk.load_pretrained(base, quantize="nf4"), config)).save_pretrained(tmp_path)
    assert (tmp_path / "adapter_model.safetensors").read_bytes().endswith(bytes(10_000))
    assert_reloads(model, tmp_path)


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
@pytest.mark.parametrize("calibration", [None, IDS], ids=["plain", "calibrated"])
def test_experts_under_an_adapter_are_quantized_again(family, calibration, tmp_path):
    tiny_moe(family).save_pretrained(tmp_path / "base")
    model = qsdk.load_pretrained(tmp_path / "base", quantize="int4", calibration=calibration)
    assert_reloads(saved(model, tmp_path / "adapter"), tmp_path / "adapter")


def test_a_base_that_was_quantized_after_its_adapter_was_added_is_recorded(base, tmp_path):
    model = qsdk.quantize_model(peft.get_peft_model(qsdk.load_pretrained(base), lora()))
    model.save_pretrained(tmp_path / "adapter")
    assert_reloads(model, tmp_path / "adapter")


def test_a_quantized_checkpoint_needs_a_record_only_for_what_was_quantized_further(tmp_path):
    save_model(tmp_path / "base", gptq)
    further = qsdk.quantize_model(qsdk.load_pretrained(tmp_path / "base"), "int3", embeddings=True)
    assert_reloads(saved(further, tmp_path / "adapter"), tmp_path / "adapter")
    assert_reloads(saved(qsdk.load_pretrained(tmp_path / "base"), tmp_path / "adapter"), tmp_path / "adapter")
    assert not list((tmp_path / "adapter").glob("qsdk_base*"))


def test_the_variant_that_an_adapter_was_trained_on_is_the_one_loaded(base, tmp_path):
    tiny_llama(tied=True, initializer_range=0.1).save_pretrained(base, variant="ema")
    assert_reloads(saved(qsdk.load_pretrained(base, variant="ema"), tmp_path / "adapter"), tmp_path / "adapter")


def test_a_trainers_checkpoint_opens_on_its_base(base, tmp_path):
    model = peft.get_peft_model(qsdk.load_pretrained(base, quantize="nf4"), lora())
    settings = transformers.TrainingArguments(tmp_path / "run", max_steps=1, save_steps=1, report_to=[], use_cpu=True)
    transformers.Trainer(model, settings, train_dataset=[{"input_ids": row, "labels": row} for row in IDS]).train()
    assert_reloads(model, tmp_path / "run" / "checkpoint-1")


def test_a_scheme_that_is_asked_for_wins_over_the_record(base, tmp_path):
    saved(qsdk.load_pretrained(base, quantize="nf4"), tmp_path / "adapter")
    model = qsdk.load_pretrained(tmp_path / "adapter", quantize="int8")
    assert model.model.layers[0].mlp.up_proj.qweight.format.scheme == "int8"


@pytest.mark.parametrize("to", ["qsdk", "dense"])
def test_the_commands_keep_an_adapters_base(to, base, tmp_path, qsdk_command):
    model = saved(qsdk.load_pretrained(base, quantize="int3"), tmp_path / "adapter")
    assert qsdk_command("convert", tmp_path / "adapter", tmp_path / "out", "--to", to)[0] == 0
    assert_reloads(model, tmp_path / "out")
    answers = {qsdk_command("generate", tmp_path / name, "--prompt", "abc") for name in ("adapter", "out")}
    assert to == "dense" or len(answers) == 1


def test_a_record_whose_weights_are_gone_or_that_is_damaged_is_refused(base, tmp_path):
    saved(qsdk.load_pretrained(base, calibration=IDS), adapter := tmp_path / "adapter")
    (adapter / "qsdk_base.safetensors").unlink()
    with pytest.raises(qsdk.QsdkError, match=r"cannot be made again, and .*qsdk_base\.safetensors lacks it"):
        qsdk.load_pretrained(adapter)
    group = {"scheme": "nf4", "symmetric": True, "dtype": "float32", "layers": ["nowhere"]}
    (adapter / "qsdk_base.json").write_text(json.dumps({"format_version": 1, "groups": [group]}))
    with pytest.raises(qsdk.QsdkError, match="names nowhere"):
        qsdk.load_pretrained(adapter)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("quantize", [None, qsdk.QuantizationConfig(embeddings=True, skip=[])], ids=["dense", "packed"])
@pytest.mark.parametrize("trained", [["embed_tokens", "lm_head"], None])
def test_an_adapter_with_new_tokens_resizes_its_base(tied, quantize, trained, tmp_path):
    tiny_llama(tied).save_pretrained(tmp_path / "base")
    (base := qsdk.load_pretrained(tmp_path / "base", quantize=quantize)).resize_token_embeddings(203)
    model = saved(base, tmp_path / "adapter", modules_to_save=trained)
    again, ids = qsdk.load_pretrained(tmp_path / "adapter"), torch.tensor([[1, 200, 202]])
    assert relative_error(again(ids).logits, model(ids).logits) < 1e-5 and again.config.vocab_size == 203
    back = qsdk.load_pretrained(qsdk.export(tmp_path / "adapter", tmp_path / "out", "dense"))
    assert relative_error(back(ids).logits, model(ids).logits) < 1e-5
