"""Damage gets a quick error that names the file and the tensor. Harmless differences change nothing."""

import json
import random
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import qsdk
import writers
from qsdk._checkpoints import stored
from qsdk._errors import InvalidValueError
from support import tiny_llama
from writers import WRITERS, awq, gptq, save_gguf, save_model

IDS = torch.arange(6).view(1, 6)
UP = "model.layers.0.mlp.up_proj"


@pytest.fixture
def folder(tmp_path):
    save_model(tmp_path, gptq, symmetric=True)
    return tmp_path


def edit_config(folder, change):
    config = json.loads((folder / "config.json").read_text())
    change(config)
    (folder / "config.json").write_text(json.dumps(config))


def edit_tensors(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


def edit_header(file, change):
    data = file.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:end])
    change(header)
    text = json.dumps(header).encode()
    file.write_bytes(len(text).to_bytes(8, "little") + text + data[end:])


def refused(folder, words):
    with pytest.raises(InvalidValueError, match=words) as caught:
        qsdk.load_pretrained(folder)
    assert str(folder) in str(caught.value)


@pytest.mark.parametrize(("keep", "words"), [(0, "truncated"), (100, "truncated"), (-10, "tensor model.*truncated")])
def test_a_truncated_file_is_named(folder, keep, words):
    file = folder / "model.safetensors"
    file.write_bytes(file.read_bytes()[:keep])
    refused(folder, words)


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ({"shape": [2**40, 2**20]}, "would end at byte"),
        ({"shape": [-1]}, "makes no sense"),
        ({"shape": [3]}, "needs 12 bytes"),
    ],
)
def test_an_absurd_shape_is_named(folder, entry, words):
    edit_header(folder / "model.safetensors", lambda header: header[f"{UP}.qweight"].update(entry))
    refused(folder, f"{UP}.qweight.*{words}")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda t: t.pop(f"{UP}.scales"), f"{UP}.scales is missing"),
        (lambda t: t.pop(f"{UP}.qweight"), f"{UP}.qweight is missing"),
        (lambda t: [t.pop(key) for key in list(t) if key.startswith(UP)], f"{UP}.weight is missing"),
        (lambda t: t.pop("model.norm.weight"), "model.norm.weight is missing"),
        (lambda t: t[f"{UP}.scales"].view(-1)[3].fill_(torch.nan), f"{UP}.*scales holds NaN"),
        (lambda t: t[f"{UP}.g_idx"].fill_(9), f"{UP}.g_idx does not put"),
        (lambda t: t[f"{UP}.qzeros"].fill_(-0x77777778), f"{UP}.qzeros holds gptq_v2 zeros, which contradict"),
        (lambda t: t.update({f"{UP}.qzeros": t[f"{UP}.qzeros"][:1].clone()}), f"{UP}.qzeros has shape"),
    ],
)
def test_a_damaged_tensor_is_named(folder, change, words):
    edit_tensors(folder, change)
    refused(folder, words)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda c: c["quantization_config"].update(bits=8), "qweight has shape.*bits=8"),
        (lambda c: c["quantization_config"].update(group_size=16), "scales has shape.*group_size=16"),
        (lambda c: c["quantization_config"].update(quant_method="aqlm"), "quant_method is 'aqlm'"),
        (lambda c: c["quantization_config"].update(quant_method="vptq"), "says vptq"),
        (lambda c: c["quantization_config"].update(checkpoint_format="marlin"), "checkpoint_format is 'marlin'"),
        (lambda c: c.pop("quantization_config"), "no quantization_config"),
        (lambda c: c.update(intermediate_size=2**30), "qweight holds a weight of shape.*the config needs"),
        (lambda c: c.update(vocab_size=201), "has shape.*the config needs"),
        (lambda c: c.update(num_hidden_layers=2), "model.layers.1.* is missing"),
        (lambda c: c.update(num_hidden_layers=0), "belongs to no layer"),
        (lambda c: c.update(num_hidden_layers=10**9), "num_hidden_layers is 1000000000"),
        (lambda c: c.update(model_type="novel"), "model_type 'novel'"),
    ],
)
def test_a_config_that_contradicts_its_tensors_is_named(folder, change, words):
    edit_config(folder, change)
    refused(folder, words)


def test_awq_padding_cannot_hide_a_wrong_group_size(tmp_path):
    save_model(tmp_path, awq, version="gemv")
    edit_config(tmp_path, lambda c: c["quantization_config"].update(group_size=64))
    refused(tmp_path, "scales has . groups")


def setting(**changes):
    return lambda config: config["quantization_config"].update(changes)


def tensor(leaf, change):
    return lambda tensors: tensors.update({f"{UP}.{leaf}": change(tensors.get(f"{UP}.{leaf}")).clone()})


def spoiled(values):
    return torch.full_like(values.view(torch.uint8), 0xFF).view(values.dtype)


@pytest.mark.parametrize(
    ("writer", "edit", "change", "words"),
    [
        (writers.fp8, edit_config, setting(weight_block_size=[32, 32]), "weight_scale_inv has shape.*32, 32"),
        (writers.fp8, edit_config, setting(weight_block_size=None), "lacks weight_block_size"),
        (writers.fp8, edit_config, setting(fmt="e5m2"), "fmt is 'e5m2'"),
        (writers.fp8, edit_config, lambda c: c.pop("quantization_config"), "float8_e4m3fn, with no scales"),
        (writers.fp8, edit_tensors, lambda t: t.pop(f"{UP}.weight_scale_inv"), f"{UP}.weight is .*no scales"),
        (writers.fp8, edit_tensors, tensor("weight", spoiled), f"{UP}.weight: codes holds NaN"),
        (writers.fp8, edit_tensors, tensor("weight", lambda t: t.view(torch.float8_e5m2)), "dtype torch.float8_e5m2"),
        (writers.compressed_bytes, edit_config, setting(format="marlin-24"), "format is 'marlin-24'"),
        (writers.compressed_bytes, edit_tensors, tensor("weight_scale", lambda t: t[:5]), f"{UP}.weight .*fits 0"),
        (writers.compressed_bytes, edit_tensors, tensor("weight_zero_point", lambda _: torch.ones(1)), "is not zero"),
        (writers.compressed_fp4, edit_tensors, lambda t: t.pop(f"{UP}.weight_global_scale"), "global_scale is missing"),
        (writers.compressed_fp4, edit_tensors, tensor("weight_global_scale", torch.zeros_like), "global_scale is 0.0"),
        (writers.compressed_fp4, edit_tensors, tensor("weight_scale", spoiled), "scales holds NaN"),
        (writers.modelopt, edit_config, setting(quant_algo="W4A16_AWQ"), "quant_algo is 'W4A16_AWQ'"),
        (writers.modelopt, edit_config, setting(quant_algo="FP8"), "weight has dtype torch.uint8"),
        (writers.modelopt, edit_tensors, tensor("pre_quant_scale", lambda _: torch.ones(64)), "pre_quant_scale may"),
        (writers.mlx, edit_config, setting(mode="mxfp4"), "mode is 'mxfp4'"),
        (writers.mlx, edit_config, setting(group_size=64), "scales has shape.*group_size=64"),
        (writers.mlx, edit_config, lambda c: c.update(quantization={"bits": 8}), "and quantization_config differ"),
        (writers.mlx, edit_config, lambda c: c.update(model_type="qwen3_5"), "model_type is 'qwen3_5'"),
        (writers.mlx, edit_tensors, lambda t: t.pop(f"{UP}.biases"), f"{UP}.biases is missing"),
        (writers.llm_int8, edit_tensors, tensor("weight_format", torch.ones_like), "weight_format says"),
        (writers.llm_int8, edit_tensors, lambda t: t.pop(f"{UP}.SCB"), f"{UP}.SCB is missing"),
        (writers.auto_round, edit_config, setting(data_type="mx_fp"), "data_type is 'mx_fp'"),
        (writers.auto_round, edit_config, setting(packing_format="auto_round"), "packing_format is 'auto_round'"),
        (writers.auto_round, edit_config, setting(extra_config={UP: {"bits": 16}}), f"{UP}: bits is '16'"),
    ],
)  # fmt: skip
def test_a_variant_that_is_cut_inconsistent_or_unknown_is_named(writer, edit, change, words, tmp_path):
    save_model(tmp_path, writer)
    edit(tmp_path, change)
    refused(tmp_path, words)


def test_shards_load_as_one_file_and_a_missing_one_is_named(folder):
    expected = qsdk.load_pretrained(folder)(IDS).logits
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    places = {name: f"model-0000{1 + index % 2}-of-00002.safetensors" for index, name in enumerate(sorted(tensors))}
    for shard in set(places.values()):
        save_file({name: tensor for name, tensor in tensors.items() if places[name] == shard}, folder / shard)
    refused(folder, "must hold model.safetensors.index.json")
    index = folder / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": places}))
    assert torch.equal(qsdk.load_pretrained(folder)(IDS).logits, expected)
    (folder / "model-00002-of-00002.safetensors").unlink()
    refused(folder, "tensor model.* in model-00002-of-00002.safetensors, which is missing")
    index.write_text(json.dumps({"weight_map": {"a": "../other.safetensors"}}))
    refused(folder, "outside its folder")


def test_no_code_is_run(folder, tmp_path):
    class Payload:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    torch.save({"a": Payload()}, folder / "model.pt")
    with pytest.raises(ValueError, match="never runs code"):
        qsdk.read_checkpoint(folder / "model.pt")
    (folder / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    edit_config(folder, lambda c: c.update(auto_map={"AutoConfig": "custom.C"}, _attn_implementation="some/kernel"))
    assert qsdk.load_pretrained(folder).config._attn_implementation == "sdpa"
    assert not (tmp_path / "ran").exists()


def test_harmless_differences_change_nothing(folder):
    expected = qsdk.load_pretrained(folder)(IDS).logits
    config = json.loads((folder / "config.json").read_text())
    settings = config.pop("quantization_config")
    loud = {key.upper(): value.upper() if isinstance(value, str) else value for key, value in settings.items()}
    unnamed = {key: value for key, value in settings.items() if key != "quant_method"}
    for inline, beside, encoding in (
        (loud | {"note": {"by": "café"}, "BITS": "4", "GROUP_SIZE": 32.0}, None, "utf-8-sig"),
        (None, unnamed, "utf-8"),
        ({"quant_method": "gptq"}, settings, "utf-8"),
    ):
        for name, value in (
            ("config", config | {"quantization_config": inline, "extra": 1}),
            ("quantize_config", beside or {}),
        ):
            text = json.dumps(value, indent=2, ensure_ascii=False).replace("\n", "\r\n")
            (folder / f"{name}.json").write_bytes(text.encode(encoding))
        save_file({"unrelated": torch.ones(1)}, folder / "expected.safetensors")
        assert torch.equal(qsdk.load_pretrained(folder)(IDS).logits, expected)


def test_wrong_places_are_named(tmp_path):
    for path, words in (
        (tmp_path / "absent", "does not exist"),
        (tmp_path, "holds no weights"),
        ("a.gguf", "does not exist"),
    ):
        with pytest.raises(FileNotFoundError, match=words):
            qsdk.read_checkpoint(path)


ODD_VALUES = [None, -1, 0, 1, 3, 2**31, 2**63, 1e400, 0.5, "", "x", True, [], [0, 0], [2**40, 2**40], {}, {"a": []}]


def mutate(tree, pick):
    """Replaces or removes one value somewhere in a JSON tree."""
    key = pick.choice(list(tree) if isinstance(tree, dict) else range(len(tree)))
    if isinstance(tree[key], dict | list) and tree[key] and pick.random() < 0.85:
        mutate(tree[key], pick)
    elif pick.random() < 0.2:
        del tree[key]
    else:
        tree[key] = pick.choice(ODD_VALUES)


def survives(path, load, monkeypatch):
    """It loads or is refused in qsdk's own words, having read no more than a few times the files' size."""
    budget, read_bytes = [4 * sum(file.stat().st_size for file in path.iterdir())], stored.read_bytes

    def counted(file, starts, size):
        budget[0] -= len(starts) * size
        assert budget[0] > 0
        return read_bytes(file, starts, size)

    with monkeypatch.context() as patch:
        patch.setattr(stored, "read_bytes", counted)
        try:
            load(path)
        except InvalidValueError:
            return False
    return True


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("writer", [*WRITERS, None])
def test_a_mutated_header_or_config_loads_or_is_refused(writer, tmp_path, monkeypatch):
    clean, damaged, pick = tmp_path / "clean", tmp_path / "damaged", random.Random(0)
    if writer:
        save_model(clean, writer)
    else:
        qsdk.quantize_model(tiny_llama(num_hidden_layers=1)).save_pretrained(clean)
    outcomes = set()
    for round_ in range(120):
        shutil.copytree(clean, damaged, dirs_exist_ok=True)
        file = damaged / "model.safetensors"
        if round_ % 4 == 0:
            edit_header(file, lambda header: mutate(header, pick))
        elif round_ % 4 == 1:
            data = bytearray(file.read_bytes())
            data[pick.choice((pick.randrange(2000), -pick.randrange(1, 1500)))] = pick.choice(b"0123456789\0\xff")
            file.write_bytes(data)
        else:
            edit_config(
                damaged, lambda config, r=round_: mutate(config["quantization_config"] if r % 4 == 2 else config, pick)
            )
        outcomes.add(survives(damaged, qsdk.load_pretrained if round_ % 4 == 3 else qsdk.read_checkpoint, monkeypatch))
    assert outcomes == {True, False}


def test_a_mutated_gguf_header_loads_or_is_refused(tmp_path, monkeypatch):
    pytest.importorskip("gguf")
    file, pick = save_gguf(tmp_path / "m.gguf", tiny_llama(num_hidden_layers=1)), random.Random(0)
    clean, outcomes = file.read_bytes(), set()
    for round_ in range(400):
        data, at = bytearray(clean), pick.randrange(1300)
        data[at : at + 4] = pick.choice((b"\xff" * 4, bytes(4), bytes([pick.randrange(256)]) + data[at + 1 : at + 4]))
        file.write_bytes(data[: pick.randrange(len(data))] if round_ % 10 == 0 else data)
        outcomes.add(survives(tmp_path, qsdk.load_pretrained if round_ % 3 else qsdk.read_checkpoint, monkeypatch))
    assert outcomes == {True, False}
