"""Guessing changes no answer, and is done only as far as it pays."""

import functools
import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import qsdk
from chatting import chat_model, chat_tokenizer, save_chat_model
from families import FAMILIES, build, greedy, one_request, packed
from qsdk._engine.costs import Costs
from qsdk._engine.proposals import Lookup
from qsdk._engine.request import Request
from qsdk._engine.speculation import Speculator

pytestmark = pytest.mark.native
model_of = functools.cache(lambda family: packed(family, max_position_embeddings=96))


def batcher_of(llm):
    return llm._service.engine.stepper


def guess_from(llm, results, wrong=0.2, token=0):
    """Every pass then has guesses, from these answers, with `token` in place of a share of them."""
    texts, draws = [[*r.prompt_token_ids, *o.token_ids] for r in results for o in r.outputs], random.Random(0)

    def choose(requests):
        found = ((r, t[len(r.tokens) :]) for r in requests for t in texts if t[: len(r.tokens)] == r.tokens)
        guesses = {r: [*rest, 1, 1][: draws.randrange(1, 16)] for r, rest in found if r.speculates}
        return {r: [token if draws.random() < wrong else each for each in own] for r, own in guesses.items()}

    speculator = batcher_of(llm).speculator
    usual = speculator.propose
    speculator.propose = lambda requests: (usual(requests), choose(requests))[1]


def outputs(results):
    return [result.outputs for result in results]


@settings(max_examples=40)
@given(
    family=st.sampled_from([*FAMILIES, *["qwen3_5_text"] * 8]),
    prompts=st.lists(st.lists(st.integers(0, 95), min_size=1, max_size=30), min_size=1, max_size=4),
    sampling=st.sampled_from([{"temperature": 0}, {}, {"top_p": 0.8, "n": 2}, {"top_k": 5, "frequency_penalty": 0.5}]),
    cache=st.sampled_from(["auto", "int8"]),
    tight=st.booleans(),
)
def test_tokens_and_logprobs_are_the_same_with_guesses_and_from_the_blocks_that_they_filled(
    family, prompts, sampling, cache, tight
):
    params = qsdk.SamplingParams(max_tokens=40, seed=3, logprobs=2, stop_token_ids=[7], **sampling)
    options = {"kv_cache_dtype": cache, "quiet": True, "max_model_len": 96}
    plain = qsdk.LLM(model_of(family), speculative=None, enable_prefix_caching=False, **options)
    expected = plain.generate(prompts, params)
    llm = qsdk.LLM(model_of(family), kv_cache_memory=one_request(plain) if tight else None, **options)
    guess_from(llm, expected)
    assert outputs(llm.generate(prompts, params)) == outputs(expected)
    assert batcher_of(llm).guessed or max(len(each.token_ids) for r in expected for each in r.outputs) < 4
    longer = [[*result.prompt_token_ids, *result.outputs[0].token_ids, 5] for result in expected]
    assert outputs(llm.generate(longer, params)) == outputs(plain.generate(longer, params))


def test_right_guesses_save_passes_and_their_blocks_are_cached(monkeypatch):
    expected = qsdk.LLM(model_of("llama"), speculative=None).generate([3, 4, 5], greedy(64))
    llm, passes = qsdk.LLM(model_of("llama")), []
    guess_from(llm, expected, wrong=0)
    run = batcher_of(llm).runner.run
    monkeypatch.setattr(batcher_of(llm).runner, "run", lambda batch: passes.append(batch) or run(batch))
    assert outputs(llm.generate([3, 4, 5], greedy(64))) == outputs(expected)
    assert len(passes) == 64 - batcher_of(llm).guessed_right < 20
    assert llm.generate([3, 4, 5, *expected[0].outputs[0].token_ids], greedy(1))[0].num_cached_tokens == 64


@pytest.mark.parametrize("rule", [{"structured_outputs": {"regex": "[a-h]{9}!( [0-9]+)?"}}, {"stop": ["e"]}])
def test_a_structure_and_a_stop_string_hold_among_guesses(rule):
    model, params = chat_model(tokenizer := chat_tokenizer()), qsdk.SamplingParams(max_tokens=60, seed=1, n=3, **rule)
    expected = qsdk.LLM(model, tokenizer, speculative=None).generate("the user", params)
    guess_from(llm := qsdk.LLM(model, tokenizer), expected, token=300)
    assert outputs(llm.generate("the user", params)) == outputs(expected) and batcher_of(llm).guessed_right


def test_a_wrong_guess_that_gives_nan_does_not_fail_the_answer():
    model = packed()
    expected = qsdk.LLM(model, speculative=None).generate([3, 4, 5], greedy(12))
    unused = min(set(range(6, 96)) - set(expected[0].outputs[0].token_ids))
    model.get_input_embeddings().weight.data[unused] = torch.nan
    guess_from(llm := qsdk.LLM(model), expected, wrong=1, token=unused)
    assert outputs(llm.generate([3, 4, 5], greedy(12))) == outputs(expected) and batcher_of(llm).guessed


def test_the_longest_match_wins_and_a_repeat_goes_on():
    def guessed(tokens):
        return [guess.token for guess in Lookup().guesses(tokens)]

    assert guessed([1, 2, 3, 4, 5, 9, 3, 8, 1, 2, 3])[:3] == [4, 5, 9]
    assert guessed([7, 200_000, 6, 200_000, 6])[:5] == [200_000, 6, 200_000, 6, 200_000]
    assert guessed([1, 2, 3]) == guessed([1]) == []
    assert guessed([*range(50_000), 40_000, 40_001])[:2] == [40_002, 40_003]


def speed_up(cost, text, requests=1):
    """Over plain decoding, with a clock that only passes move. `cost` is that of so many rows."""
    now, answers = [0.0], [Request(text[:200], qsdk.SamplingParams(), len(text)) for _ in range(requests)]
    speculator = Speculator(clock=lambda: now[0])
    while len(answers[0].tokens) < len(text) - 16:
        proposals = speculator.propose(answers)
        now[0] += cost(requests + (guessed := sum(map(len, proposals.values()))))
        for request in answers:
            for guess in [*proposals.get(request, ()), None]:
                request.append(text[min(len(request.tokens), len(text) - 1)])
                if guess != request.tokens[-1]:
                    break
        speculator.settle(answers, guessed)
    return sum(request.written for request in answers) / requests * cost(requests) / now[0]


def copied(change):
    """A text that keeps copying its start, with this share of its tokens changed."""
    draws = random.Random(0)
    return [draws.randrange(200) if draws.random() < change else index % 200 for index in range(2200)]


COSTS = {
    "bound by memory": lambda rows: max(1, 0.25 * rows),
    "bound by arithmetic": lambda rows: rows,
    "ten times as slow with guesses": lambda rows: 1 if rows in (1, 8) else 10,
}


@pytest.mark.parametrize("cost", COSTS)
@pytest.mark.parametrize("change", [0.02, 0.5, 1])
@pytest.mark.parametrize("requests", [1, 8])
def test_guessing_never_loses_more_than_its_allowance(cost, change, requests):
    assert speed_up(COSTS[cost], copied(change), requests) > 0.975


def test_guessing_gains_most_of_what_a_machine_allows():
    assert speed_up(COSTS["bound by memory"], copied(0.02)) > 3.3  # of 4


def test_one_slow_time_does_not_rule_a_size_out():
    costs = Costs()
    for guesses, seconds in [(0, 10), (1, 30), (4, 14), (8, 34)] * 2:
        costs.add(1, guesses, seconds)
    assert costs.curve(1, 9) == [10, 11, 12, 13, 14, 19, 24, 29, 34, 39]


@pytest.fixture
def eager(monkeypatch):
    """Rows and the draft's passes seem to cost nothing."""
    monkeypatch.setattr(Costs, "plain", lambda self, requests: 1e3 if self is not draft_costs[0] else 1e-3)
    monkeypatch.setattr(Costs, "curve", lambda self, requests, most: [1.0] * (most + 1))
    draft_costs = [None]
    return lambda llm: draft_costs.__setitem__(0, batcher_of(llm).speculator._draft_costs) or llm


@pytest.mark.parametrize("family", ["llama", "gemma2", "phi3"])
def test_a_model_that_is_its_own_draft_is_nearly_always_right(family, eager, tmp_path, monkeypatch):
    monkeypatch.setattr(Lookup, "guesses", lambda self, tokens: [])
    model_of(family).save_pretrained(tmp_path)
    prompts, count = [[3, 4, 5], list(range(10, 14)), [9] * 2], 16 if family == "phi3" else 60
    expected = qsdk.LLM(tmp_path, speculative=None).generate(prompts, greedy(count))
    llm = eager(qsdk.LLM(tmp_path, speculative=tmp_path))
    assert outputs(llm.generate(prompts, greedy(count))) == outputs(expected)
    assert batcher_of(llm).guessed_right == batcher_of(llm).guessed > 2 * count
    llm._service.engine.close()
    assert batcher_of(llm).speculator.draft.cache.bytes_in_use == 0


@pytest.mark.parametrize("changes", [{"vocab_size": 94}, {"vocab_size": 100}, {"max_position_embeddings": 48}])
def test_a_dense_draft_with_other_padding_or_less_context_serves_long_prompts(changes, eager, tmp_path):
    build("mistral", **changes).save_pretrained(tmp_path)
    prompts, params = [[95] * 3, list(range(55, 96)), list(range(70))], qsdk.SamplingParams(max_tokens=20, seed=1)
    expected = qsdk.LLM(model_of("llama"), speculative=None).generate(prompts, params)
    llm = eager(qsdk.LLM(model_of("llama"), speculative=tmp_path, max_num_batched_tokens=16))
    assert outputs(llm.generate(prompts, params)) == outputs(expected) and batcher_of(llm).guessed


def test_a_draft_with_another_vocabulary_is_refused(tmp_path):
    save_chat_model(model := tmp_path / "model"), save_chat_model(draft := tmp_path / "draft", "pieces")
    with pytest.raises(qsdk.QsdkError, match="another vocabulary"):
        qsdk.LLM(model, speculative=draft)


def test_a_recurrent_draft_that_is_the_model_itself_is_always_right(tmp_path):
    model_of("qwen3_5_text").save_pretrained(tmp_path)
    expected = qsdk.LLM(tmp_path, speculative=None).generate([list(range(3, 40)), [5]], greedy(50))
    llm = qsdk.LLM(tmp_path, speculative=tmp_path)
    speculator, depths = batcher_of(llm).speculator, random.Random(0)

    def choose(requests):
        guesses = {request: [] for request in speculator.draft.catch_up(requests, 30)}
        for _ in range(depths.randint(0, 15)):
            for request, guess in speculator.draft.guess(guesses).items():
                guesses[request].append(guess)
        return {request: [guess.token for guess in own] for request, own in guesses.items()}

    speculator._choose, speculator.settle = choose, lambda *_: None
    speculator._costs.plain = lambda count: 1.0
    assert outputs(llm.generate([list(range(3, 40)), [5]], greedy(50))) == outputs(expected)
    assert batcher_of(llm).guessed_right == batcher_of(llm).guessed > 50
