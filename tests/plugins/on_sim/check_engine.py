"""The engine on a device that is not the host."""

import pytest
import torch

import qsdk
from families import exact_llm, greedy, packed
from qsdk._dispatch.registry import registry
from qsdk._dispatch.selection import Selection, applied

PROMPTS = [list(range(40)), [5]]


@pytest.fixture
def saved(tmp_path):
    (model := packed("gemma3_text")).save_pretrained(tmp_path)
    with applied(Selection()):
        yield tmp_path, [result.outputs for result in exact_llm(model).generate(PROMPTS, greedy())]


def test_a_device_that_is_present_is_taken_and_named(saved, monkeypatch):
    assert "backend: sim" not in repr(exact_llm(saved[0]))  # an emulated one is not
    monkeypatch.setattr(registry().find("sim").backend, "emulated", False)
    llm = exact_llm(saved[0])
    assert "backend: sim" in repr(llm) and [r.outputs for r in llm.generate(PROMPTS, greedy())] == saved[1]
    params = [qsdk.SamplingParams(seed=1, logprobs=1, repetition_penalty=1.1, top_k=k, top_p=0.9) for k in (0, 5)]
    on_the_host = exact_llm(saved[0], device_map="cpu").generate(PROMPTS, params)
    for ours, theirs in zip(llm.generate(PROMPTS, params), on_the_host, strict=True):
        assert ours.outputs[0].token_ids == theirs.outputs[0].token_ids


def test_a_device_with_wrong_results_is_caught_before_it_answers(saved, monkeypatch):
    backend = registry().find("sim").backend
    monkeypatch.setattr(backend, "emulated", False)
    for name in ("gemv", "matmul"):
        monkeypatch.setattr(type(backend), name, lambda self, x, weight, bias: x[:, :1].repeat(1, weight.shape[0]))
    with pytest.warns(qsdk.FallbackWarning, match="the CPU is used in place of sim, because .* off those of the ref"):
        llm = exact_llm(saved[0])
    assert [result.outputs for result in llm.generate(PROMPTS, greedy())] == saved[1]
    with qsdk.use_backend("sim"), pytest.raises(qsdk.QsdkError, match="off those of the reference backend"):
        exact_llm(saved[0])


def test_a_kernel_that_fails_on_the_device_is_named_and_generate_goes_on(saved, monkeypatch):
    model, ids = qsdk.load_pretrained(saved[0], device_map="sim"), torch.tensor(PROMPTS[:1], device="sim")
    monkeypatch.setattr(qsdk.backend.Cache, "attend", lambda *_: 1 / 0)
    with pytest.warns(qsdk.FallbackWarning, match="own code, because a first few tokens failed on sim.*ZeroDivision"):
        tokens = model.generate(ids, max_new_tokens=6)
    assert tokens[0, 40:].tolist() == saved[1][0][0].token_ids
