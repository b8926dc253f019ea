"""The WebGPU plugin. CI runs it on Mesa's lavapipe, a software driver."""

import ast
import json
import os

import pytest
import torch

import families
import qsdk
from qsdk._dispatch.registry import registry
from served import served
from support import ROOT, SMOLLM, assert_product, downloads, run_qsdk, sample

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def backend():
    entry = next((entry for entry in registry().entries if entry.name == "webgpu"), None)
    if problem := entry.problem() if entry else "plugins/qsdk-webgpu is not installed":
        (pytest.fail if os.environ.get("QSDK_TEST_WEBGPU") else pytest.skip)(problem)
    return entry.backend


def test_it_is_never_chosen_unasked(tmp_path):
    families.packed().save_pretrained(tmp_path)
    assert qsdk.get_backend() != "webgpu" and "webgpu" not in families.exact_llm(tmp_path)._service.description


def test_it_uses_only_the_plugin_interface():
    trees = (ast.parse(file.read_text()) for file in (ROOT / "plugins" / "qsdk-webgpu" / "src").rglob("*.py"))
    imports = [node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]
    names = {getattr(node, "module", None) or node.names[0].name for node in imports}
    assert {name for name in names if name.split(".")[0] == "qsdk"} == {"qsdk.backend"}


def test_it_conforms():
    report = json.loads(run_qsdk("conformance", "--backend", "webgpu", *sample(24), "--json").stdout)
    assert report["counts"]["failed"] == 0 and report["version"] == "0.1.0"
    assert all(report["operators"][name]["own"] for name in ("gemv", "backward", "experts", "embedding", "steps"))


@pytest.mark.parametrize("family", families.FAMILIES)
def test_each_family_gives_the_logits_of_the_cpu(family, tmp_path):
    families.packed(family).save_pretrained(tmp_path)
    prompts = [{"prompt_token_ids": list(range(3, 3 + count))} for count in (45, 2, 19)]

    def rows():
        llm = families.exact_llm(tmp_path)
        results = llm.generate(prompts, families.greedy(4, logprobs=96, ignore_eos=True))
        return torch.cat([families.as_rows(result.outputs[0].logprobs) for result in results]), llm

    expected, _ = rows()
    qsdk.set_backend("webgpu")
    got, llm = rows()
    torch.testing.assert_close(got, expected, rtol=0, atol=1e-3)
    assert type(llm._service.engine.stepper.runner).__name__ == "DeviceDecoder"


def test_a_token_is_one_submission_and_one_read(backend, monkeypatch, tmp_path):
    import wgpu.backends.wgpu_native as native

    families.packed("qwen3_5_moe_text").save_pretrained(tmp_path)
    qsdk.set_backend("webgpu")
    llm, calls = families.exact_llm(tmp_path, speculative=None), []
    llm.generate({"prompt_token_ids": [9]}, families.greedy(1))  # which makes room in the cache
    for kind, name in ((native.GPUQueue, "submit"), (native.GPUBuffer, "map_async")):
        original = getattr(kind, name)
        monkeypatch.setattr(kind, name, lambda *a, name=name, run=original, **k: calls.append(name) or run(*a, **k))
    llm.generate({"prompt_token_ids": [3, 4, 5]}, families.greedy(6, ignore_eos=True))
    assert calls == ["submit", "map_async"] * 6


@pytest.mark.parametrize("slices", [1, 2, 4])
def test_a_weight_or_a_result_larger_than_a_buffer_is_taken_in_pieces(backend, monkeypatch, slices):
    monkeypatch.setattr(backend._device, "largest", 40_000)
    monkeypatch.setattr(backend, "_slices", slices)
    weight, stack = qsdk.quantize(torch.randn(700, 288), "int5"), qsdk.quantize(torch.randn(2, 300, 288))
    x, bias, grad = torch.randn(40, 288, requires_grad=True), torch.randn(700), torch.randn(40, 700)
    dense, chosen = qsdk.dequantize(weight), torch.tensor([[1]] * 40)
    with qsdk.use_backend("webgpu", strict=True):
        there, stack_there = qsdk.prepare(weight), qsdk.prepare(stack)
        assert len(there.resident._buffers) > 2 and torch.equal(qsdk.dequantize(there), dense)
        for rows in (x[:1], x):
            assert_product(out := qsdk.linear(rows, there, bias), rows, weight, bias)
        torch.testing.assert_close(torch.autograd.grad(out, x, grad)[0], grad @ dense, rtol=0, atol=1e-3)
        assert_product(qsdk.matmul_experts(x, stack_there, chosen)[:, 0], x, stack.expert(1))
    for own, whole in ((stack_there, stack), (stack_there.expert(1), stack.expert(1)), (there, weight)):
        assert all(torch.equal(tensor, whole.tensors[name]) for name, tensor in own.resident.download().items())


def test_logits_larger_than_a_buffer_are_read_in_pieces(backend, monkeypatch, tmp_path):
    families.packed(vocab_size=3000).save_pretrained(tmp_path)

    def scores():
        llm = families.exact_llm(tmp_path, max_num_batched_tokens=64, max_num_seqs=1, max_model_len=64)
        (result,) = llm.generate({"prompt_token_ids": list(range(3, 50))}, families.greedy(1, prompt_logprobs=0))
        return torch.tensor([next(iter(place.values())).logprob for place in result.prompt_logprobs[1:]]), llm

    expected, _ = scores()
    monkeypatch.setattr(backend._device, "largest", 150_000)
    qsdk.set_backend("webgpu")
    got, llm = scores()
    assert type(llm._service.engine.stepper.runner).__name__ == "DeviceDecoder"
    torch.testing.assert_close(got, expected, rtol=0, atol=1e-3)


@pytest.mark.rotating
def test_tuning_stores_a_setting_that_the_next_process_takes(tmp_path):
    options = "--backend", "webgpu", "--shape", "256x256", "--rows", 1, "--rounds", 1, "--pool", 0, "--peers", "none"
    assert "stored" in run_qsdk("bench", *options, "--tune", XDG_CACHE_HOME=tmp_path).stderr
    (file,) = (tmp_path / "qsdk" / "webgpu").iterdir()
    file.write_text('{"slices": 3}')
    assert "slices is not one of" in run_qsdk("bench", *options, XDG_CACHE_HOME=tmp_path).stderr


@downloads
@pytest.mark.rotating
def test_smollm2_answers_through_the_server():
    qsdk.set_backend("webgpu")
    llm = qsdk.LLM(SMOLLM, quantize="int8", quiet=True)
    with served(llm._service) as server:
        reply = server.ask("What is the capital of France?", max_tokens=8, temperature=0)
    assert "Paris" in reply.choices[0].message.content and "webgpu" in llm._service.description
