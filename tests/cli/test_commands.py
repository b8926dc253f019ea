import contextlib
import json
import time
import types

import pytest
import torch
from safetensors.torch import load_file, save_file

import qsdk
from families import build, greedy, packed
from qsdk._export import folders
from support import SMOLLM, downloads, run_python, run_qsdk, tiny_llama
from writers import gptq, save_model

IDS = torch.arange(6).view(1, 6)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["conformance", "--backend", "cpo"], "did you mean 'cpu'"),
        (["conformance", "-k", "nothing"], "no case matches nothing"),
        (["conformance", "--report", "."], "cannot write a file"),
        (["bench", "--shape", "4096"], "write it like 4096x4096"),
        (["bench", "--peers", "bnb"], "unknown peer"),
        (["generate", "./nowhere", "--prompt", "hi"], "does not exist"),
        (["inspect", "."], "holds no weights"),
        (["new-backend", "../acme"], "cannot name a backend"),
        (["new-backend", "cpu"], "taken by qsdk"),
    ],
)
def test_a_mistake_gets_one_line(qsdk_command, arguments, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, text = qsdk_command(*arguments)
    assert status == 1 and text.startswith("error: ") and words in text and "\n" not in text
    assert not any(tmp_path.iterdir())


def test_bench_checks_and_times_each_library(qsdk_command):
    status, text = qsdk_command("bench", "--shape", "128x256", "--rows", "2", "--rounds", "1", "--pool", "0", "--json")
    timings = {timing["library"]: timing for timing in json.loads(text)["timings"]}
    assert status == 0 and all(bool(t["microseconds"]) != bool(t["note"]) for t in timings.values())
    assert all(0 < timings[name]["error"] < 0.01 for name in ("qsdk", "dense", "torch int4"))


def test_bench_labels_a_backend_by_its_name(qsdk_command):
    options = ("--shape", "64x64", "--rows", "1", "--rounds", "1", "--pool", "0", "--peers", "none")
    status, text = qsdk_command("bench", "--backend", "reference", *options)
    assert status == 0 and "qsdk reference, int8 activations" in text


@pytest.mark.slow
@pytest.mark.rotating
def test_bench_times_a_whole_model(tmp_path):
    tiny_llama(tied=True).save_pretrained(tmp_path)
    done = run_qsdk(
        "bench",
        "--model",
        tmp_path,
        "--peers",
        "generate",
        "--requests",
        "1,3",
        "--rounds",
        "1",
        "--prompt-tokens",
        "8",
        "--depth",
        "20",
        "--json",
    )
    timings = json.loads(done.stdout)["timings"]
    assert [timing["library"] for timing in timings] == ["qsdk", "qsdk model.generate"]
    assert [list(timing["tokens_per_second_by_requests"]) for timing in timings] == [["1", "3"], []]
    assert all(timing["decode_tokens_per_second"] > 0 < timing["prefill_tokens_per_second"] for timing in timings)


@pytest.mark.native
def test_bench_tunes_first_and_times_captured_calls(qsdk_command, monkeypatch):
    from qsdk_backends.cpu.backend import CpuBackend

    replays, tuned = [], []
    graph = types.SimpleNamespace(replay=lambda: replays.append(time.sleep(1e-4)))
    monkeypatch.setattr(torch.cpu, "CPUGraph", lambda: graph, raising=False)
    monkeypatch.setattr(torch.cpu, "graph", contextlib.nullcontext, raising=False)
    monkeypatch.setattr(CpuBackend, "tune", lambda self, weights, dtype: tuned.append(weights[0].shape) or [])
    sizes = ("--shape", "64x128", "--rows", "1", "--pool", "0", "--rounds", "1", "--peers", "dense")
    status, out = qsdk_command("bench", *sizes, "--tune", "--graphs", "--json")
    assert status == 0 and tuned == [(64, 128)]
    assert [timing["microseconds"] > 10 for timing in json.loads(out)["timings"]] == [True] * 4 and len(replays) == 84


@pytest.mark.native
def test_bench_never_times_a_wrong_result(qsdk_command, monkeypatch):
    from qsdk_backends.cpu.backend import CpuBackend

    monkeypatch.delattr(CpuBackend, "bind")
    monkeypatch.setattr(CpuBackend, "gemv", lambda self, x, weight, bias: 1.1 * self.matmul(x, weight, bias))
    status, text = qsdk_command("bench", "--shape", "64x64", "--rows", "1", "--peers", "none", "--pool", "0")
    assert status == 1 and "wrong result" in text


@pytest.mark.native
def test_inspect_describes_a_sound_file_and_lists_every_problem(qsdk_command, tmp_path):
    save_model(tmp_path, gptq, symmetric=True)
    status, text = qsdk_command("inspect", tmp_path, "--json")
    report = json.loads(text)
    assert (status, report["format"], report["problems"], len(report["layers"])) == (0, "gptq", [], 7)
    assert report["bits_per_weight"] == 4.5 and report["layers"][0]["one_row"] == {"backend": "cpu", "kernel": "gemv"}
    assert report["memory_bytes"] == pytest.approx(qsdk.load_pretrained(tmp_path).get_memory_footprint(), rel=0.02)

    tensors = {name: tensor.clone() for name, tensor in load_file(tmp_path / "model.safetensors").items()}
    tensors["model.layers.0.mlp.up_proj.scales"][0, 0] = torch.nan
    tensors["model.layers.0.mlp.down_proj.qzeros"][:] = -0x77777778
    tensors["model.norm.weight"] = torch.ones(3)
    del tensors["model.layers.0.self_attn.q_proj.scales"], tensors["lm_head.weight"]
    save_file(tensors, tmp_path / "model.safetensors")
    status, text = qsdk_command("inspect", tmp_path)
    assert status == 1 and text.count("problem: ") == 5
    for words in (
        "scales holds NaN",
        "contradict",
        "norm.weight has shape",
        "q_proj.scales is missing",
        "lm_head.weight is missing",
    ):
        assert words in text


def test_convert_keeps_the_values_and_the_tokenizer_and_replaces_nothing(qsdk_command, tmp_path):
    dense = save_model(tmp_path / "source", gptq, scattered=True)
    (tmp_path / "source" / "tokenizer.json").write_text("{}")
    assert qsdk_command("convert", tmp_path / "source", tmp_path / "new" / "out")[0] == 0
    assert (tmp_path / "new" / "out" / "tokenizer.json").exists()
    torch.testing.assert_close(qsdk.load_pretrained(tmp_path / "new" / "out")(IDS).logits, dense(IDS).logits)
    assert "already exists" in qsdk_command("convert", tmp_path / "source", tmp_path / "source")[1]


def test_an_interrupted_convert_leaves_nothing(qsdk_command, tmp_path, monkeypatch):
    tiny_llama().save_pretrained(tmp_path / "source")
    before, save = {file: file.read_bytes() for file in (tmp_path / "source").iterdir()}, folders.write_own

    def interrupted(contents, folder):
        save(contents, folder)
        raise KeyboardInterrupt

    monkeypatch.setattr(folders, "write_own", interrupted)
    assert qsdk_command("convert", tmp_path / "source", tmp_path / "out")[0] == 130  # the status after Ctrl-C
    assert list(tmp_path.iterdir()) == [tmp_path / "source"]
    assert before == {file: file.read_bytes() for file in (tmp_path / "source").iterdir()}


@downloads
@pytest.mark.slow
@pytest.mark.rotating
def test_a_real_model_answers_and_so_does_its_converted_copy(tmp_path):
    question = ("--prompt", "What is the capital of France?", "--max-new-tokens", "16")
    done = run_qsdk("generate", SMOLLM, *question)
    assert "Paris" in done.stdout and "backend: cpu" in done.stderr and "tokens/s" in done.stderr
    run_qsdk("convert", SMOLLM, tmp_path / "packed")
    assert run_qsdk("generate", tmp_path / "packed", *question).stdout == done.stdout


@downloads
@pytest.mark.slow
def test_gpt2_keeps_its_predictions():
    import transformers

    ids = transformers.AutoTokenizer.from_pretrained("gpt2")(
        "One, two, three, four, five,", return_tensors="pt"
    ).input_ids
    dense, packed = (qsdk.load_pretrained("gpt2", quantize=scheme)(ids).logits[0, -1] for scheme in (None, "nf4"))
    assert dense.argmax() == packed.argmax() and not torch.equal(dense, packed)


@pytest.mark.slow
def test_the_help_imports_no_torch():
    done = run_python("-X", "importtime", "-c", "from qsdk_command import main; main()", "--help")
    assert "new-backend" in done.stdout and "typer" in done.stderr and " torch" not in done.stderr


@pytest.mark.parametrize(("options", "scheme"), [((), "int8"), (("--embeddings",), "nf4"), (("--head", "dense"), None)])
def test_the_commands_pack_the_head(qsdk_command, options, scheme, tmp_path):
    tiny_llama(tied=True).save_pretrained(tmp_path / "dense")
    assert qsdk_command("convert", tmp_path / "dense", tmp_path / "out", *options)[0] == 0
    weights = qsdk.read_checkpoint(tmp_path / "out")
    assert (scheme and weights["model.embed_tokens"].format.scheme) == scheme and len(weights) == 14 + bool(scheme)


def test_inspect_says_whether_a_model_runs_in_the_engine_and_in_how_much_memory(qsdk_command, tmp_path):
    packed("qwen3_5_moe_text").save_pretrained(tmp_path)
    report = json.loads(qsdk_command("inspect", tmp_path, "--context", "100", "--json")[1])
    engine, llm = report["engine"], qsdk.LLM(tmp_path, enable_prefix_caching=False)
    llm.generate([5] * 99, greedy(1))
    assert engine["cache_bytes"] + engine["state_bytes"] == llm._service.engine.stepper.scheduler.cache.bytes_taken
    assert engine["memory_bytes"] == report["memory_bytes"] + engine["cache_bytes"] + engine["state_bytes"]
    assert engine["mapped_expert_bytes"] == sum(row["bytes"] for row in report["layers"] if ".experts." in row["name"])
    assert "engine: yes, in 0." in qsdk_command("inspect", tmp_path)[1]
    assert "more than the 32768 tokens" in qsdk_command("inspect", tmp_path, "--context", "40000")[1]


@pytest.mark.parametrize(
    ("family", "changes", "verdict"),
    [("mixtral", {}, "yes"), ("llama", {"hidden_act": "relu"}, "no, because its activation is relu")],
)
def test_inspect_judges_a_model_that_only_transformers_opens(family, changes, verdict, qsdk_command, tmp_path):
    build(family, **changes).save_pretrained(tmp_path)
    assert f"engine: {verdict}" in qsdk_command("inspect", tmp_path)[1]
