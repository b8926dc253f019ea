"""Folders as people really copy, download and train in them."""

import json
import os
import shutil
import threading

import pytest
import torch
from safetensors.torch import load_file, save_file

import qsdk
from qsdk._files import read_text
from support import relative_error, tiny_llama
from writers import compressed_tensors, gptq, save, save_gguf, save_model

IDS = torch.arange(6).view(1, 6)
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12345\n"


def assert_loads_as(dense, path, **options):
    assert relative_error(qsdk.load_pretrained(path, **options)(IDS).logits, dense(IDS).logits) < 1e-5


def edit_config(folder, change):
    change(values := json.loads((folder / "config.json").read_text()))
    (folder / "config.json").write_text(json.dumps(values))


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin", "m.gguf", "m.pt", "config.json"])
@pytest.mark.parametrize(("text", "cause"), [(POINTER, "git lfs pull"), ("\n<!DOCTYPE html>", "web page")])
def test_what_came_in_place_of_a_file_is_named(name, text, cause, tmp_path):
    save_model(tmp_path, gptq)
    if name != "config.json":
        (tmp_path / "model.safetensors").unlink()
    (tmp_path / name).write_text(text)
    with pytest.raises(qsdk.QsdkError, match=f"{name}.*{cause}"):
        qsdk.load_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda file: file.rename(f"{file}.crdownload"), "has not finished"),
        (lambda file: shutil.copy(file, f"{file}.aria2"), "has not finished"),
        (lambda file: (file.unlink(), file.symlink_to("../../blobs/0")), "cp -L"),
    ],
)
def test_an_unfinished_download_or_copy_is_named(spoil, cause, tmp_path):
    save_model(tmp_path, gptq)
    spoil(tmp_path / "model.safetensors")
    with pytest.raises(qsdk.QsdkError, match=cause):
        qsdk.load_pretrained(tmp_path)


def test_other_files_and_capital_letters_do_not_hide_the_weights(tmp_path):
    pytest.importorskip("gguf")
    save_gguf(tmp_path / "MODEL.GGUF", dense := tiny_llama())
    (tmp_path / "mmproj-f16.gguf").touch()
    assert_loads_as(dense, tmp_path)

    dense = save_model(run := tmp_path / "run", gptq)
    (run / "model.safetensors").rename(run / "gptq_model-4bit.safetensors")
    for name in ("optimizer.pt", "scheduler.pt", "training_args.bin", "._gptq_model-4bit.safetensors"):
        torch.save({}, run / name)
    assert_loads_as(dense, run)


def test_a_folder_of_the_hubs_cache_loads(tmp_path):
    (cached := tmp_path / "models--a--b" / "snapshots").mkdir(parents=True)
    dense, _ = save_model(cached / "new", gptq), save_model(cached / "earlier", gptq)
    (cached.parent / "refs").mkdir()
    (cached.parent / "refs" / "main").write_text("new")
    assert_loads_as(dense, cached.parent)


def test_options_and_the_config_choose_among_several_sets_of_weights(tmp_path):
    usual, variant, pickled, named = (tiny_llama() for _ in range(4))
    usual.save_pretrained(tmp_path)
    variant.save_pretrained(tmp_path, variant="ema", max_shard_size="100KB")
    torch.save(pickled.state_dict(), tmp_path / "pytorch_model.bin")
    save_file(named.state_dict(), tmp_path / "other.safetensors")
    assert_loads_as(usual, tmp_path)
    assert_loads_as(variant, tmp_path, variant="ema")
    assert_loads_as(pickled, tmp_path, use_safetensors=False)
    with pytest.raises(FileNotFoundError, match=r"model\.fp8\.safetensors"):
        qsdk.load_pretrained(tmp_path, variant="fp8")
    edit_config(tmp_path, lambda values: values.update(transformers_weights="other.safetensors"))
    assert_loads_as(named, tmp_path)


def test_shards_win_over_the_single_file_of_an_earlier_save(tmp_path):
    tiny_llama().save_pretrained(tmp_path)
    (later := tiny_llama()).save_pretrained(tmp_path, max_shard_size="100KB")
    with pytest.warns(UserWarning, match="both model.safetensors and shards"):
        assert_loads_as(later, tmp_path)


def test_a_rotated_gptq_model_is_refused(tmp_path):
    save_model(tmp_path, gptq)
    edit_config(tmp_path, lambda values: values["quantization_config"].update(rotation="hadamard"))
    with pytest.raises(qsdk.QsdkError, match="rotation is 'hadamard'"):
        qsdk.load_pretrained(tmp_path)


@pytest.mark.parametrize(("preset", "bits", "group"), [("W4A16", 4, 128), ("W8A16", 8, 128), ("W8A16", 8, -1)])
def test_a_preset_stands_for_its_scheme(preset, bits, group, tmp_path):
    tensors, settings, dense = compressed_tensors(8, 256, bits, group, symmetric=True)
    save(tmp_path, {"proj": (tensors, settings | {"config_groups": {preset: ["Linear"]}}, dense)})
    assert torch.equal(qsdk.dequantize(qsdk.read_checkpoint(tmp_path)["proj"], torch.float32), dense)


def test_words_with_spare_bits_are_named(tmp_path):
    tensors, *rest = compressed_tensors(8, 256, bits=3, symmetric=True)
    save(tmp_path, {"proj": (tensors | {"weight_packed": torch.zeros(8, 26, dtype=torch.int32)}, *rest)})
    with pytest.raises(qsdk.QsdkError, match=r"compressed-tensors 0\.17"):
        qsdk.read_checkpoint(tmp_path)


def test_a_settings_file_may_be_a_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_text, args=("é" * 100_000,)).start()
    assert read_text(pipe) == "é" * 100_000


def infinite_bias(folder):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    tensors["model.layers.0.mlp.up_proj.bias"][3] = torch.inf
    save_file(tensors, folder / "model.safetensors")


def hollow_end(folder):
    data = (folder / "model.safetensors").read_bytes()
    (folder / "model.safetensors").write_bytes(data[:-5000] + bytes(5000))


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (infinite_bias, "up_proj.bias holds an infinity"),
        (hollow_end, "unfinished download"),
        (lambda folder: (folder / "tokenizer.json").write_text('{"model": {"vo'), "tokenizer.json is not valid JSON"),
        (lambda folder: (folder / "tokenizer.model").write_text(POINTER), "git lfs pull"),
    ],
)
def test_inspect_finds_what_loading_would_not(spoil, words, qsdk_command, tmp_path):
    save_model(tmp_path, gptq, {"mlp_bias": True})
    assert qsdk_command("inspect", tmp_path)[0] == 0
    spoil(tmp_path)
    status, text = qsdk_command("inspect", tmp_path)
    assert status == 1 and words in text
