"""Saved failures, replays and real models, through the command."""

import json
import os
import shlex

import pytest
import safetensors.torch
import torch

import qsdk
import wrong_methods
from qsdk._conformance.checks import run_case
from qsdk._conformance.real_model import Subject
from qsdk._conformance.target import Target
from support import install_plugin, register, run_qsdk, tiny_llama, tiny_moe
from wrong_backends import WRONG as WRONG_BACKENDS

PLUGIN = """
    import ctypes, os
    from qsdk.backend import BackendInfo, hookimpl
    from wrong_methods import Whole

    class Slips(Whole):
        def matmul(self, x, w, bias):
            if os.environ.get("MENDED"):
                print("mended in process", os.getpid(), "of", os.getppid())
            elif len(x) == 7:
                ctypes.string_at(0)
            elif w.shape[1] >= 160 and (len(x) == 1 or bias is not None):
                return super().matmul(x.roll(1, 1), w, bias)
            return super().matmul(x, w, bias)

    @hookimpl
    def qsdk_backends():
        return [BackendInfo(name="slips", device_type="cpu", api_version=1, load=Slips)]
"""
WRONG, CRASHES = (f"shape/matmul_4bit/nf4/m{rows}-n72-k160/fp16-exact-bias" for rows in (3, 7))


@pytest.fixture
def conformance(tmp_path):
    install_plugin(tmp_path, "slips", PLUGIN)
    return lambda *words, **more: run_qsdk("conformance", *words, path=tmp_path, cwd=tmp_path, check=False, **more)


@pytest.mark.slow
def test_a_failure_is_shrunk_saved_and_replayed_in_the_same_process(conformance, tmp_path):
    options = ("--case", WRONG, "--case", CRASHES, "--save-failures", "out dir", "--shrink", 1, "--report", "r.json")
    done = conformance("--backend", "slips", *options)
    assert done.returncode == 1 and "found: passes at K = 159, fails from 160" in done.stdout
    assert "Testing slips: 1 of 2" in done.stderr
    wrong, crashed = (tmp_path / case["file"] for case in json.loads((tmp_path / "r.json").read_text())["cases"])
    tensors = safetensors.torch.load_file(wrong)
    assert tensors["x"].shape == (3, 160) and tensors["expected"].shape == tensors["actual"].shape == (3, 72)
    assert safetensors.torch.load_file(crashed).keys() == tensors.keys() - {"expected", "actual"}

    smallest = next(shlex.split(line)[3:] for line in done.stdout.splitlines() if line.startswith("    replay:"))
    again = conformance(*smallest)
    assert again.returncode == 1 and "-n1-k160/" in again.stdout and "1 of 1 elements are wrong" in again.stdout
    mended = conformance("--replay", crashed, MENDED=1)
    assert mended.returncode == 0 and f"of {os.getpid()}\n" in mended.stdout


@pytest.mark.slow
def test_a_models_wrong_layer_is_named_and_replayed_without_the_model(conformance, tmp_path):
    tiny_llama().save_pretrained(tmp_path / "model")
    done = conformance("--backend", "slips", "--model", "model", "--scheme", "int4", "--save-failures", "out", "--json")
    failed = {case["id"]: case for case in json.loads(done.stdout)["cases"] if case["status"] == "failed"}
    layers = [f"layer/linear/int4/model.layers.{index}.mlp.down_proj" for index in (0, 1)]
    assert done.returncode == 1 and list(failed) == [*layers, "layer/model/whole/logits"]
    assert "down_proj, on one token" in failed[layers[0]]["message"]
    (tmp_path / "model").rename(tmp_path / "gone")
    again = conformance("--replay", failed[layers[0]]["file"])
    assert again.returncode == 1 and layers[0] in again.stdout and "elements are wrong" in again.stdout


def statuses(model, backend):
    subject, target = Subject(lambda: (model, torch.arange(12)[None] * 5)), Target(backend)
    check = lambda part, target: subject.check(part, target, lambda *_: None)  # noqa: E731
    return {part.id: run_case(part, target, check).status for part in subject.parts}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_right_backend_passes_a_models_experts_and_tied_embedding(dtype):
    register("whole", wrong_methods.Whole())
    tied = statuses(qsdk.quantize_model(tiny_llama(True, dtype), embeddings=True), "whole")
    mixture = statuses(qsdk.quantize_model(tiny_moe("mixtral").to(dtype)), "whole")
    assert {*tied.values(), *mixture.values()} == {"passed"}
    assert {"layer/embedding/nf4/model.embed_tokens", "layer/linear/nf4/lm_head"} <= tied.keys()
    assert any("matmul_experts" in name for name in mixture)


def test_wrong_fused_steps_fail_the_logits_though_every_layer_is_right():
    register("slips", WRONG_BACKENDS["GivesEveryBlockTheFirstCache"][0]())
    ended = statuses(qsdk.quantize_model(tiny_llama()), "slips")
    assert [name for name, status in ended.items() if status != "passed"] == ["layer/model/whole/logits"]


@pytest.mark.parametrize("content", [b"", b"not safetensors", safetensors.torch.save({"x": torch.ones(1)})])
def test_another_file_is_not_replayed(qsdk_command, tmp_path, content):
    (tmp_path / "file").write_bytes(content)
    status, text = qsdk_command("conformance", "--replay", tmp_path / "file")
    assert status == 1 and "not a saved failure" in text and "\n" not in text
