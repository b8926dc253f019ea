"""Saving, offloading, and the way back to a dense model."""

import copy
import gc
import os

import pytest
import torch
from torch import nn

import qsdk
from support import dequantized_twin, relative_error, run_python, tiny_llama, tiny_moe
from writers import awq, gptq, save_experts_apart, save_model

transformers = pytest.importorskip("transformers")
IDS = torch.arange(6).view(1, 6)


def gpt2():
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=200, n_embd=64, n_layer=1, n_head=4)).eval()


@pytest.mark.parametrize("make", [lambda: tiny_llama(tied=True), gpt2, lambda: tiny_moe("gpt_oss")])
def test_dequantize_gives_the_modules_and_the_files_of_the_dense_model(make, tmp_path):
    model = qsdk.quantize_model(copy.deepcopy(dense := make()), embeddings=True, skip=[])
    expected = model(IDS).logits
    assert model.dequantize() is model and relative_error(model(IDS).logits, expected) < 1e-5
    assert [type(module) for module in model.modules()] == [type(module) for module in dense.modules()]
    assert [(n, p.shape, p.requires_grad) for n, p in model.named_parameters()] == [
        (n, p.shape, True) for n, p in dense.named_parameters()
    ]
    model.save_pretrained(tmp_path / "ours")
    dense.save_pretrained(tmp_path / "theirs")
    assert (tmp_path / "ours" / "config.json").read_text() == (tmp_path / "theirs" / "config.json").read_text()


@pytest.mark.slow
def test_without_qsdk_a_dequantized_save_opens_and_a_packed_one_says_what_to_do(tmp_path):
    dense = save_experts_apart(tmp_path / "source", tiny_moe("mixtral"), awq)
    (model := qsdk.load_pretrained(tmp_path / "source")).save_pretrained(tmp_path / "packed")
    model.dequantize().save_pretrained(tmp_path / "dense")
    torch.save(dense(IDS).logits, tmp_path / "logits")
    script = """if True:
        import sys, torch, transformers
        load = transformers.AutoModelForCausalLM.from_pretrained
        torch.testing.assert_close(load("dense")(torch.arange(6)[None]).logits, torch.load("logits"))
        try:
            load("packed")
        except Exception as error:
            print(error, "qsdk" in sys.modules)"""
    done = run_python("-c", script, cwd=tmp_path, HF_HUB_DISABLE_PROGRESS_BARS=1)
    assert "install qsdk and import it" in done.stdout and done.stdout.endswith("False\n")
    assert (done.stdout + done.stderr).count("\n") < 4


def test_any_torch_model_can_be_dequantized():
    model, x = qsdk.quantize_model(nn.Sequential(nn.Linear(64, 8), nn.ReLU())), torch.randn(3, 64)
    expected = model(x)
    assert type(qsdk.dequantize_model(model, torch.bfloat16)[0]) is nn.Linear
    assert relative_error(model(x.bfloat16()), expected) < 0.02


@pytest.mark.parametrize("sizes", [("1GB", "30KB"), ("30KB", "1GB"), ("20KB", "60KB")])
def test_a_save_takes_the_place_of_an_earlier_one_and_of_nothing_else(sizes, tmp_path):
    (tmp_path / "notes.safetensors").write_text("mine")
    for size in sizes:
        (model := qsdk.quantize_model(tiny_llama())).save_pretrained(tmp_path, max_shard_size=size)
    for load in (qsdk.load_pretrained, transformers.AutoModelForCausalLM.from_pretrained):
        assert torch.equal(load(tmp_path)(IDS).logits, model(IDS).logits)
    assert (tmp_path / "notes.safetensors").read_text() == "mine"


def test_a_save_that_fails_leaves_the_earlier_one(tmp_path, monkeypatch):
    qsdk.quantize_model(tiny_llama()).save_pretrained(tmp_path)
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    monkeypatch.setattr(transformers.modeling_utils, "safe_save_file", lambda *_, **__: os.write(-1, b""))
    with pytest.raises(OSError, match="Bad file"):
        qsdk.quantize_model(tiny_llama(vocab_size=64)).save_pretrained(tmp_path)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o644), (0o077, 0o600)])
def test_saved_files_follow_the_umask(umask, mode, tmp_path):
    before = os.umask(umask)
    try:
        qsdk.quantize_model(tiny_llama()).save_pretrained(tmp_path / "out")
    finally:
        os.umask(before)
    assert {file.stat().st_mode & 0o777 for file in (tmp_path / "out").iterdir()} == {mode}


def test_a_part_that_was_quantized_or_a_config_that_was_reloaded_still_saves(tmp_path):
    qsdk.quantize_model((model := tiny_llama()).model.layers[1])
    model.save_pretrained(tmp_path)
    config = transformers.AutoConfig.from_pretrained(tmp_path)
    for load in (qsdk.load_pretrained, transformers.AutoModelForCausalLM.from_pretrained):
        assert torch.equal(load(tmp_path, config=config)(IDS).logits, model(IDS).logits)


ON_DISK = {
    "model.embed_tokens": "cpu",
    "model.rotary_emb": "cpu",
    "model.layers": "disk",
    "model.norm": "cpu",
    "lm_head": "cpu",
}


def test_two_models_may_share_an_offload_folder(tmp_path):
    dense = [save_model(tmp_path / name, gptq) for name in "ab"]
    models = [qsdk.load_pretrained(tmp_path / name, device_map=ON_DISK, offload_folder=tmp_path / "o") for name in "ab"]
    assert all(relative_error(a(IDS).logits, b(IDS).logits) < 1e-5 for a, b in zip(models, dense, strict=True))
    del models
    gc.collect()
    assert not any((tmp_path / "o").iterdir())


def test_a_part_of_an_offloaded_model_outlives_the_rest(tmp_path):
    dense = save_model(tmp_path, gptq)
    inner = qsdk.load_pretrained(tmp_path, device_map=ON_DISK).model
    gc.collect()
    assert relative_error(inner(IDS)[0], dense.model(IDS)[0]) < 1e-5


def test_accelerates_hook_stays_through_quantizing_and_back():
    from accelerate.hooks import ModelHook, add_hook_to_module

    class Doubling(ModelHook):
        def post_forward(self, module, output):
            return 2 * output

    add_hook_to_module((dense := tiny_llama()).model.layers[0].mlp.down_proj, Doubling())
    model = qsdk.quantize_model(copy.deepcopy(dense))
    expected = dequantized_twin(dense, model)(IDS).logits
    assert isinstance(model.model.layers[0].mlp.down_proj, qsdk.nn.QuantizedLinear)
    assert (
        max(relative_error(model(IDS).logits, expected), relative_error(model.dequantize()(IDS).logits, expected))
        < 1e-5
    )


def test_a_save_takes_the_place_of_another_librarys_settings(tmp_path):
    (tmp_path / "quantize_config.json").write_text('{"bits": 4}')
    (tmp_path / "tokenizer.json").write_text("{}")
    qsdk.quantize_model(tiny_llama()).save_pretrained(tmp_path)
    assert not (tmp_path / "quantize_config.json").exists() and (tmp_path / "tokenizer.json").exists()


def test_a_save_under_torch_distributed_takes_the_place_of_an_earlier_one(tmp_path):
    qsdk.quantize_model(tiny_llama()).save_pretrained(folder := tmp_path / "model")
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        (model := qsdk.quantize_model(tiny_llama())).save_pretrained(folder, max_shard_size="60KB")
    finally:
        torch.distributed.destroy_process_group()
    assert torch.equal(type(model).from_pretrained(folder)(IDS).logits, model(IDS).logits)
