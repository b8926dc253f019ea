"""Mixes and budgets for other runtimes' files, and conversions that are stopped and go on."""

import json
import re

import pytest
import torch

import families
import qsdk
from qsdk import _calibration, _progress
from qsdk._calibration import sensitivity
from qsdk._checkpoints.reading import open_model
from qsdk._export.streamed import streamed
from qsdk._integrations.transformers import samples
from support import relative_error, save_with_letters, tiny_llama, tiny_moe

gguf = pytest.importorskip("gguf")
pytestmark = pytest.mark.native
IDS = torch.randint(27, (16, 16), generator=torch.Generator().manual_seed(0))
SIZES = {"hidden_size": 256, "intermediate_size": 288, "num_hidden_layers": 1}
TO_GGUF = "--to", "gguf", "--tokenizer", "none"


@pytest.fixture(autouse=True)
def short_text(monkeypatch):
    monkeypatch.setattr(samples, "TOKENS", 512)
    monkeypatch.setattr(samples, "LENGTH", 8)


@pytest.fixture
def dense(tmp_path):
    return save_with_letters(tiny_llama(tied=True, **SIZES), tmp_path / "dense")


def types_in(file):
    return {t.name.split(".")[-2]: t.tensor_type.name for t in gguf.GGUFReader(file).tensors if len(t.shape) > 1}


@pytest.mark.parametrize(
    ("name", "label", "up", "down", "head"),
    [
        ("Q4_K_M", "Q4_K_M", "Q4_K", "Q8_0", "Q6_K"), ("q3_k", "Q3_K_M", "Q3_K", "Q5_0", "Q6_K"),
        ("q8_0", "Q8_0", "Q8_0", "Q8_0", "Q8_0"), ("Iq2_M", "IQ2_M", "IQ2_S", "IQ4_NL", "Q5_K"),
    ],
)  # fmt: skip
def test_a_name_that_people_know_gives_its_types(name, label, up, down, head, qsdk_command, dense, tmp_path):
    status, text = qsdk_command("convert", dense, file := tmp_path / "cli.gguf", *TO_GGUF, "--quantize", name)
    assert status == 0 and ("KL divergence" in text) == (label == "IQ2_M")  # which calibrates unasked
    assert [types_in(file)[role] for role in ("ffn_up", "ffn_down", "token_embd")] == [up, down, head]
    assert gguf.LlamaFileType(gguf.GGUFReader(file).fields["general.file_type"].contents()).name == f"MOSTLY_{label}"
    assert qsdk.export(dense, tmp_path / "api.gguf", quantize=name, tokenizer="none").read_bytes() == file.read_bytes()


def test_named_layers_keep_their_types_in_a_mix_and_in_a_budget(qsdk_command, dense, tmp_path):
    for how in (("--quantize", "q4_k_m"), ("--bits", 5)):
        file, own = (
            tmp_path / f"{how[1]}.gguf",
            ("--layer", "q_proj=iq2_s", "--layer", "v_proj=int8", "--head", "dense"),
        )
        assert qsdk_command("convert", dense, file, *TO_GGUF, *how, *own)[0] == 0
        assert [types_in(file)[role] for role in ("attn_q", "attn_v", "token_embd")] == ["IQ2_S", "Q8_0", "F32"]


def test_a_mix_loads_and_saves_in_qsdks_own_format_too(dense, tmp_path):
    (model := qsdk.load_pretrained(dense, quantize="Q4_K_M")).save_pretrained(tmp_path / "own")
    assert model.model.layers[0].self_attn.v_proj.qweight.format.scheme == "q6_k"
    assert torch.equal(qsdk.load_pretrained(tmp_path / "own")(IDS).logits, model(IDS).logits)


MODELS = {
    "llama": lambda: tiny_llama(**SIZES, attention_bias=True, dtype=torch.bfloat16),
    "mixtral": lambda: tiny_moe("mixtral", **SIZES),
}


@pytest.mark.parametrize("family", MODELS)
@pytest.mark.parametrize("to", ["gguf", "compressed-tensors"])
@torch.no_grad()
def test_a_size_holds_is_used_and_buys_quality(family, to, tmp_path):
    (model := MODELS[family]()).save_pretrained(dense := tmp_path / "dense")
    with pytest.raises(qsdk.QsdkError, match="too few") as refusal:
        qsdk.export(dense, tmp_path / "out", to, size="1KB", tokenizer="none")
    least, errors = int(str(refusal.value).split()[-1].replace(",", "")), []
    for size in (least, least * 3 // 2):
        out = qsdk.export(dense, tmp_path / str(size), to, size=size, calibration=IDS, tokenizer="none")
        written = (out if to == "gguf" else out / "model.safetensors").stat().st_size
        assert (0.97 if to == "gguf" else 0.75) * size < written <= size
        result = qsdk.load_pretrained(out.rename(tmp_path / f"{size}.gguf") if to == "gguf" else out, torch.float32)
        errors.append(relative_error(result(IDS).logits, model(IDS).logits.float()))
    assert errors[1] < 0.8 * errors[0]


def test_the_bytes_go_to_the_layers_that_matter(tmp_path):
    model = tiny_llama(**SIZES | {"intermediate_size": 256}, initializer_range=0.05)
    model.model.layers[0].self_attn.o_proj.weight.data *= 1e-3
    file = qsdk.export(model, tmp_path / "model.gguf", bits=3.5, calibration=IDS, tokenizer="none")
    tensors = {t.name.split(".")[-2]: t for t in gguf.GGUFReader(file).tensors if len(t.shape) > 1}
    assert 3.4 < 8 * sum(t.n_bytes for t in tensors.values()) / sum(t.n_elements for t in tensors.values()) <= 3.5
    assert types_in(file)["attn_q"] == "IQ2_XXS" and tensors["ffn_down"].n_bytes > 2 * tensors["attn_q"].n_bytes


def test_a_budget_for_vllm_has_its_widths_and_one_scheme_for_what_it_joins(tmp_path):
    folder = qsdk.export(tiny_llama(**SIZES), tmp_path / "out", "compressed-tensors", bits=6, tokenizer="none")
    formats = {
        name.split(".")[-1]: (w.format.bits, w.format.group_size) for name, w in qsdk.read_checkpoint(folder).items()
    }
    assert {bits for bits, _ in formats.values()} == {4, 8} and {size for _, size in formats.values()} <= {32, 64, 128}
    assert formats["q_proj"] == formats["k_proj"] == formats["v_proj"] and formats["gate_proj"] == formats["up_proj"]


def test_a_calibrated_conversion_ends_with_the_divergence_that_eval_gives(qsdk_command, dense, tmp_path):
    text = qsdk_command("convert", dense, out := tmp_path / "out", "--scheme", "int2", "--calibration-tokens", 256)[1]
    measured = json.loads(qsdk_command("eval", out, "--against", dense, "--tokens", 2048, "--json")[1])["models"][1]
    assert "MB of weights" in text and f"from the source is {measured['kl']['mean']:.4f} +- " in text


@pytest.mark.parametrize("family", ["llama", "mixtral", "gemma3_text", "qwen3_5_text", "deepseek_v3"])
@torch.no_grad()
def test_the_source_is_measured_without_being_held(family, tmp_path):
    (model := families.build(family)).save_pretrained(tmp_path)
    lazy = streamed(open_model(tmp_path), torch.float32)
    torch.testing.assert_close(lazy(input_ids=IDS, use_cache=False).logits, model(IDS, use_cache=False).logits)
    assert all(parameter.is_meta for parameter in lazy.parameters())


class Counted:
    """Stands for a function, and is stopped after so many calls."""

    def __init__(self, monkeypatch, owner, name, most=float("inf")):
        self.calls, self.most, original = 0, most, getattr(owner, name)

        def call(*arguments):
            if self.calls >= self.most:
                raise KeyboardInterrupt
            self.calls += 1
            return original(*arguments)

        monkeypatch.setattr(owner, name, call)


STAGES = {
    "sensitivity": (sensitivity, "_push"),
    "costs": (_calibration.budget, "costs"),
    "rounding": (_calibration, "quantize_against"),
}


@pytest.mark.parametrize("stage", STAGES)
def test_a_stopped_run_goes_on_where_it_was_and_writes_the_same_file(stage, dense, tmp_path, monkeypatch):
    monkeypatch.setattr(sensitivity, "_SAVED_EVERY", 0)
    counted, options = Counted(monkeypatch, *STAGES[stage]), {"bits": 4, "tokenizer": "none"}
    whole = qsdk.export(dense, tmp_path / "whole.gguf", **options).read_bytes()
    needed, counted.calls, counted.most = counted.calls, 0, counted.calls // 2
    with pytest.raises(KeyboardInterrupt):
        qsdk.export(dense, file := tmp_path / "stopped.gguf", **options)
    counted.most, written = needed, Counted(monkeypatch, samples, "written_by")
    assert qsdk.export(dense, file, **options).read_bytes() == whole and not written.calls
    assert sorted(path.name for path in tmp_path.iterdir()) == ["dense", "stopped.gguf", "whole.gguf"]


def test_a_run_goes_on_in_a_folder_that_was_empty(dense, tmp_path, monkeypatch):
    counted, out = Counted(monkeypatch, *STAGES["rounding"], 3), tmp_path / "out"
    out.mkdir()
    with pytest.raises(KeyboardInterrupt):
        qsdk.export(dense, out, "compressed-tensors", calibration=IDS)
    counted.most = 7
    assert not list(qsdk.export(dense, out, "compressed-tensors", calibration=IDS).glob(".*"))


@pytest.mark.parametrize("change", ["weights", "config", "data", "bits", "damage"])
def test_what_another_job_left_is_never_taken_for_this_ones(change, dense, tmp_path, monkeypatch):
    options, counted = (
        {"bits": 4, "calibration": IDS, "tokenizer": "none"},
        Counted(monkeypatch, *STAGES["rounding"], 5),
    )
    with pytest.raises(KeyboardInterrupt):
        qsdk.export(dense, file := tmp_path / "stopped.gguf", **options)
    counted.most = float("inf")
    options |= {"data": {"calibration": IDS.flip(1)}, "bits": {"bits": 4.5}}.get(change, {})
    if change == "weights":
        tiny_llama(tied=True, **SIZES).save_pretrained(dense)
    if change == "config":
        (dense / "config.json").write_text((dense / "config.json").read_text().replace("1e-06", "0.01"))
    for kept in tmp_path.glob(".qsdk-*/*") if change == "damage" else ():
        kept.write_bytes(kept.read_bytes()[:100])
    fresh = qsdk.export(dense, tmp_path / "fresh.gguf", **options)
    assert qsdk.export(dense, file, **options).read_bytes() == fresh.read_bytes()


def test_the_time_left_counts_later_stages_and_not_what_was_done_before(monkeypatch, capsys):
    clock = [0]
    monkeypatch.setattr(_progress.time, "monotonic", lambda: clock[0])
    for index in _progress.track(range(10), "Working", logged=True, then=2, done=4):
        clock[0] += 1 if index < 4 else 60
    assert re.findall(r"(\d) of 10, about (\d+) min", capsys.readouterr().err) == [
        (f"{n}", f"{30 - n}") for n in range(5, 10)
    ]
