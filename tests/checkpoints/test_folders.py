"""Folders as people really copy, download and train in them."""

import itertools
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
from writers import auto_round, awq, bitsandbytes, compressed_tensors, gptq, save, save_gguf, save_model

IDS = torch.arange(6).view(1, 6)
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12345\n"


def assert_loads_as(dense, path, **options):
    assert relative_error(qsdk.load_pretrained(path, **options)(IDS).logits, dense(IDS).logits) < 1e-5


def edit_config(folder, change):
    change(values := json.loads((folder / "config.json").read_text()))
    (folder / "config.json").write_text(json.dumps(values))


def edit_tensors(folder, change):
    change(tensors := {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()})
    save_file(tensors, folder / "model.safetensors")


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


def test_a_folder_with_two_saves_is_refused_and_either_opens_by_its_name(tmp_path):
    (earlier := tiny_llama()).save_pretrained(tmp_path)
    (later := tiny_llama()).save_pretrained(tmp_path, max_shard_size="100KB")
    with pytest.raises(qsdk.QsdkError, match="may be two models; delete the earlier save"):
        qsdk.load_pretrained(tmp_path)
    assert_loads_as(earlier, tmp_path / "model.safetensors")
    assert_loads_as(later, tmp_path / "model.safetensors.index.json")


def test_transformers_refuses_two_packed_saves_too(tmp_path):
    qsdk.quantize_model(tiny_llama()).save_pretrained(tmp_path / "single")
    qsdk.quantize_model(model := tiny_llama()).save_pretrained(tmp_path / "both", max_shard_size="60KB")
    shutil.copy(tmp_path / "single" / "model.safetensors", tmp_path / "both")
    with pytest.raises(qsdk.QsdkError, match="may be two models"):
        type(model).from_pretrained(tmp_path / "both")


@pytest.mark.parametrize(
    ("writer", "settings"),
    [
        (gptq, {"rotation": "hadamard"}),
        (auto_round, {"rotation_config": {"hadamard_type": "random", "block_size": 32}}),
        (auto_round, {"extra_config": {"model.layers.0.mlp.up_proj": {"hadamard_config": {"block_size": 32}}}}),
        (awq, {"transform_config": {"config_groups": {"u": {}}}}),
    ],
)
def test_a_rotated_model_is_refused(writer, settings, tmp_path):
    save_model(tmp_path, writer)
    edit_config(tmp_path, lambda values: values["quantization_config"].update(settings))
    with pytest.raises(qsdk.QsdkError, match="only weights that were not rotated"):
        qsdk.load_pretrained(tmp_path)


def test_a_rotation_that_is_off_is_no_obstacle(tmp_path):
    dense, off = save_model(tmp_path, auto_round), {"rotation_config": None, "rotation": "none", "transformers": "5"}
    edit_config(tmp_path, lambda values: values["quantization_config"].update(off))
    assert_loads_as(dense, tmp_path)


@pytest.mark.parametrize("writer", [gptq, awq, bitsandbytes])
@pytest.mark.parametrize("leaf", ["pre_quant_scale", "smoothing.weight"])
def test_a_tensor_of_a_layer_that_no_reader_knows_is_refused(writer, leaf, tmp_path):
    save_model(tmp_path, writer)
    edit_tensors(tmp_path, lambda tensors: tensors.update({f"model.layers.0.mlp.up_proj.{leaf}": torch.rand(64)}))
    with pytest.raises(qsdk.QsdkError, match=f"{leaf} may change its layer's result"):
        qsdk.load_pretrained(tmp_path)


def test_a_class_of_the_checkpoints_own_is_not_taken_for_the_one_whose_type_it_borrows(tmp_path):
    (dense := tiny_llama()).save_pretrained(tmp_path)
    own = {"architectures": ["LlamaBidirectional"], "auto_map": {"AutoModel": "own.LlamaBidirectional"}}
    edit_config(tmp_path, lambda values: values.update(own))
    with pytest.raises(qsdk.QsdkError, match="LlamaBidirectional is the checkpoint's own code"):
        qsdk.load_pretrained(tmp_path)
    assert_loads_as(dense, tmp_path, architectures=["LlamaForCausalLM"])


def with_zeros_at_end(file, count):
    file.write_bytes(file.read_bytes()[:-count] + bytes(count))


@pytest.mark.parametrize(
    ("kind", "count"),
    [*itertools.product(["dense", "gptq", "qsdk", "gguf", "shard"], [4200, 50_001]), ("dense", 16384), ("gguf", 16384)],
)
def test_a_download_whose_end_is_still_zeros_is_refused_on_load(kind, count, tmp_path):
    if kind == "gptq":
        save_model(tmp_path, gptq)
    elif kind == "gguf":
        save_gguf(tmp_path / "model.gguf", tiny_llama())
    else:
        model = qsdk.quantize_model(tiny_llama()) if kind == "qsdk" else tiny_llama()
        model.save_pretrained(tmp_path, max_shard_size="200KB" if kind == "shard" else "1GB")
    with_zeros_at_end(min(file for file in tmp_path.glob("model*") if file.suffix != ".json"), count)
    with pytest.raises(qsdk.QsdkError, match=r"zero bytes, from tensor .* unfinished download"):
        qsdk.load_pretrained(tmp_path)


@pytest.mark.parametrize("rows", [slice(100, None), slice(None)])
def test_zeros_that_are_the_models_own_load(rows, tmp_path):
    (dense := tiny_llama(num_hidden_layers=1)).lm_head.weight.data[rows] = 0
    dense.lm_head.weight.data = dense.lm_head.weight.data.half().float()
    dense.save_pretrained(tmp_path)
    edit_tensors(tmp_path, lambda tensors: tensors.update({"lm_head.weight": dense.lm_head.weight.data.half()}))
    assert (tmp_path / "model.safetensors").read_bytes().endswith(bytes(12_000))  # the narrowest type comes last
    assert torch.equal(qsdk.load_pretrained(tmp_path)(IDS).logits, dense(IDS).logits)


@pytest.mark.parametrize("quantize", [None, "nf4"])
@pytest.mark.parametrize(
    ("value", "dtype", "words"),
    [
        (torch.nan, None, "holds NaN"),
        (torch.inf, None, "holds an infinity"),
        (7e4, "float16", "70000, which is too large"),
    ],
)
def test_a_dense_tensor_that_would_spoil_the_model_is_named(value, dtype, words, quantize, tmp_path):
    (model := tiny_llama()).model.norm.weight.data[3] = value
    model.save_pretrained(tmp_path)
    with pytest.raises(qsdk.QsdkError, match=f"model.norm.weight .*{words}"):
        qsdk.load_pretrained(tmp_path, dtype, quantize=quantize)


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
    edit_tensors(folder, lambda tensors: tensors["model.layers.0.mlp.up_proj.bias"][3].fill_(torch.inf))


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (infinite_bias, "up_proj.bias holds an infinity"),
        (lambda folder: with_zeros_at_end(folder / "model.safetensors", 5000), "unfinished download"),
        (lambda folder: (folder / "tokenizer.json").write_text('{"model": {"vo'), "tokenizer.json is not valid JSON"),
        (lambda folder: (folder / "tokenizer.model").write_text(POINTER), "git lfs pull"),
    ],
)
def test_inspect_finds_damage_anywhere_in_the_folder(spoil, words, qsdk_command, tmp_path):
    save_model(tmp_path, gptq, {"mlp_bias": True})
    assert qsdk_command("inspect", tmp_path)[0] == 0
    spoil(tmp_path)
    status, text = qsdk_command("inspect", tmp_path)
    assert status == 1 and words in text
