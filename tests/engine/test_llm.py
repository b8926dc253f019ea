"""`qsdk.LLM`, as a script for vLLM uses it."""

import _thread
import concurrent.futures
import copy
import gc
import signal
import threading
import weakref

import pytest
import torch

import qsdk
from chatting import END, chat_model, chat_tokenizer, greedy_answer, save_chat_model, user
from families import exact_llm, greedy, packed, wait_until_idle
from qsdk import SamplingParams
from qsdk._spec.runner import Runner
from qsdk_backends.reference import ReferenceBackend
from support import ROOT, SMOLLM, downloads, register, run_python, tiny_llama

tiny_models = pytest.importorskip("tiny_models").tiny_models


@pytest.fixture(scope="module")
def talker():
    torch.manual_seed(0)
    return chat_model(tokenizer := chat_tokenizer(), max_position_embeddings=100_000), tokenizer


@pytest.fixture(params=["in the engine", "through transformers"])
def llm(request, talker):
    if request.param == "in the engine":
        yield exact_llm(talker[0], tokenizer=talker[1])
        return
    with talker[0].lm_head.register_forward_hook(lambda *_: None):
        with pytest.warns(qsdk.FallbackWarning, match="one request at a time, because lm_head has a hook"):
            made = exact_llm(talker[0], tokenizer=talker[1])
        yield made


@pytest.fixture
def passes(monkeypatch):
    """The spans of each."""
    seen, run = [], Runner.run
    monkeypatch.setattr(Runner, "run", lambda runner, batch: seen.append(batch.spans) or run(runner, batch))
    return seen


def text(llm, prompt="the user", **options):
    return llm.generate(prompt, greedy(**{"count": 16} | options))[0].outputs[0].text


def test_each_conversation_gets_the_models_own_answer(llm, talker):
    conversations = [[user("talk " * count)] for count in (1, 9, 4)]
    results = llm.chat(conversations, [greedy(count) for count in (5, 9, 2)])
    expected = [greedy_answer(*talker, own, count) for own, count in zip(conversations, (5, 9, 2), strict=True)]
    assert [result.outputs[0].text for result in results] == expected
    assert {result.outputs[0].finish_reason for result in results} == {"length"}
    assert llm.chat(conversations[1], greedy(9))[0].outputs == results[1].outputs
    assert llm.generate([]) == [] and len(llm.generate("hi")[0].outputs[0].token_ids) == 16


def test_a_stream_adds_up_to_the_same_answer(llm):
    params = SamplingParams(max_tokens=12, seed=3, logprobs=2, n=2)
    deltas = list(llm.stream("the user", params))
    for whole in llm.generate({"prompt_token_ids": llm.get_tokenizer()("the user").input_ids}, params)[0].outputs:
        own = [delta for delta in deltas if delta.index == whole.index]
        assert "".join(delta.text for delta in own) == whole.text
        assert [token for delta in own for token in delta.token_ids] == whole.token_ids
        assert [delta.finish_reason for delta in own] == [None] * 11 + ["length"]
        chosen = [place[token].logprob for place, token in zip(whole.logprobs, whole.token_ids, strict=True)]
        assert whole.cumulative_logprob == pytest.approx(sum(chosen))


def test_a_seed_repeats_an_answer_and_the_n_answers_differ(llm):
    first, other, again, negative = (
        [own.token_ids for own in result.outputs]
        for result in llm.generate(["hi"] * 4, [SamplingParams(n=3, seed=seed) for seed in (1, 9, 1, -1)])
    )
    assert first == again and len({tuple(own) for own in (*first, *other, negative[0])}) == 7


def test_an_answer_ends_at_a_stop_string_a_stop_token_or_the_end_token(llm):
    whole, tokens = text(llm), llm.generate("the user", greedy(16))[0].outputs[0].token_ids
    (stopped,) = llm.generate("the user", greedy(16, stop=[whole[:2] + "#", whole[5:9]]))[0].outputs
    assert (stopped.text, stopped.finish_reason, stopped.stop_reason) == (
        whole[: whole.index(whole[5:9])],
        "stop",
        whole[5:9],
    )
    assert text(llm, stop=whole[5:9], include_stop_str_in_output=True) == stopped.text + whole[5:9]
    assert text(llm, stop=whole[-2:] + "#") == whole
    (stopped,) = llm.generate("the user", greedy(16, stop_token_ids=[tokens[3]]))[0].outputs
    assert stopped.token_ids == tokens[: tokens.index(tokens[3]) + 1] and stopped.stop_reason == tokens[3]
    for options, count in (({}, 1), ({"min_tokens": 3}, 4), ({"ignore_eos": True}, 6)):
        (ended,) = llm.generate("hi", greedy(logit_bias={END: 100}, **options))[0].outputs
        assert len(ended.token_ids) == count and len(ended.text) == options.get("min_tokens", 0)


@pytest.mark.parametrize("kind", ["bytes", "pieces"])
def test_a_character_of_several_tokens_comes_whole_and_a_continued_text_keeps_its_space(kind):
    from qsdk._chat.decoding import Detokenizer

    tokenizer = chat_tokenizer(kind)
    prompt, whole = (tokenizer.encode(own, add_special_tokens=False) for own in ("the 🙂", "the 🙂 end 🙂é the"))
    words = Detokenizer(tokenizer, (), prompt)
    pieces = [*map(words.add, whole[len(prompt) :]), words.finish()]
    assert "".join(pieces) == " end 🙂é the"


@torch.no_grad()
def test_the_prompt_has_its_log_probabilities_even_if_it_is_cached(llm, talker):
    prompt = list(range(2, 150))
    llm.generate(prompt)
    places = llm.generate(prompt, greedy(prompt_logprobs=1, n=2))[0].prompt_logprobs
    expected = talker[0](torch.tensor([prompt])).logits[0].log_softmax(-1)[range(147), prompt[1:]]
    assert places[0] is None and places[1][3].decoded_token == talker[1].decode([3])
    got = [place[token].logprob for place, token in zip(places[1:], prompt[1:], strict=True)]
    assert got == pytest.approx(expected.tolist(), abs=1e-3)


def test_a_second_question_reads_only_what_is_new(llm):
    shared = list(range(2, 162))
    first, second = (llm.generate(shared + question, greedy())[0] for question in ([5], [6, 7, 8]))
    llm.reset_prefix_cache()
    again = llm.generate([*shared, 6, 7, 8], greedy())[0]
    assert [result.num_cached_tokens for result in (first, second, again)] == [0, 160, 0]
    assert again.outputs == second.outputs


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        ([5] * 100_000, "holds only 100000"), ([1, 352], "token 352, outside the vocabulary"), ([-1], "token -1"),
        ([1.5], "1.5, which is no token id"), ("", "empty"), (None, "a prompt is a str"), ("a\ud800", "not UTF-8"),
        ({"prompt": "a", "multi_modal_data": {}}, "a prompt is a str"),
    ],
    ids=lambda value: str(value)[:20],
)  # fmt: skip
def test_a_bad_prompt_fails_alone_with_its_cause(llm, bad, words):
    with pytest.warns(UserWarning, match=f"1 of 3 prompts failed.*prompt 1: .*{words}"):
        first, failed, last = llm.generate(["the user", bad, "the user"], greedy(16))
    assert first.outputs[0].text == last.outputs[0].text == text(llm) and not first.error
    assert failed.outputs[0].finish_reason == "error" and words in str(failed.error)
    with pytest.raises(qsdk.QsdkError, match=words):
        llm.generate([bad])


@pytest.mark.parametrize("cache", ["auto", "int8"])
def test_nan_logits_fail_their_request_alone_though_it_shares_a_prefix(backend, cache):
    (model := packed()).model.embed_tokens.weight.data[95] = torch.nan
    prompts, shared = [[*range(32), 95], [*range(32), 7], [3]], list(range(32))
    expected = exact_llm(model, kv_cache_dtype=cache).generate([prompts[1], prompts[2], [*shared, 9]], greedy())
    llm = exact_llm(model, kv_cache_dtype=cache)
    with pytest.warns(UserWarning, match="logits are NaN"):
        failed, *others = llm.generate(prompts, greedy())
    others += llm.generate([*shared, 9], greedy())
    assert "NaN" in str(failed.error) and [own.outputs for own in others] == [own.outputs for own in expected]


def test_a_failure_in_a_pass_reaches_its_caller_and_spoils_nothing(talker, monkeypatch):
    llm, prompt = exact_llm(talker[0], tokenizer=talker[1]), "the user and the assistant" * 9
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Runner, "run", lambda *_: 1 / 0)
        list(llm.stream(prompt))
    assert text(llm, prompt) == text(exact_llm(talker[0], tokenizer=talker[1]), prompt)


def test_closing_a_stream_or_ctrl_c_cancels_the_request(llm):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts out deaf to it
    next(stream := llm.stream("hi", greedy(90_000)))
    stream.close()
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.3, _thread.interrupt_main).start()
        llm.generate(["hi", "ho"], greedy(90_000))
    assert len(text(llm)) == 16
    wait_until_idle()


def test_threads_share_its_batches(talker, passes):
    llm, prompts = exact_llm(talker[0], tokenizer=talker[1]), [f"talk {'a' * n}" for n in range(4)]
    expected = [text(llm, prompt) for prompt in prompts]
    next(endless := llm.stream("hi", greedy(90_000)))
    passes.clear()
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda prompt: text(llm, prompt), prompts)) == expected
    endless.close()
    assert max(map(len, passes)) > 1


def test_it_is_freed_when_it_is_dropped_and_keeps_no_request():
    llm = exact_llm(packed())
    llm.generate([[1, 2]] * 9)
    wait_until_idle()
    gc.collect()
    assert not llm._service.engine._open
    runner = weakref.ref(llm._service.engine.stepper.runner)
    del llm
    assert runner() is None


@pytest.mark.slow
def test_a_program_ends_cleanly_in_the_middle_of_a_stream(tmp_path):
    save_chat_model(tmp_path, max_position_embeddings=100_000)
    endless = "qsdk.SamplingParams(max_tokens=None, ignore_eos=True)"
    script = f"import qsdk, sys; next(stream := qsdk.LLM(sys.argv[1]).stream('hi', {endless}))"
    done = run_python("-c", script, tmp_path)
    assert "Traceback" not in done.stderr and "qsdk: backend: " in done.stderr


def activations_of(llm):
    weights = (own.weight for own in llm._service.engine.stepper.runner.decoder.projections())
    return {(weight.format.bits, weight.format.activations) for weight in weights}


def test_weights_of_6_bits_or_fewer_get_int8_activations_and_a_given_model_is_unchanged(tmp_path):
    model = qsdk.quantize_model(tiny_llama(), "int4", layers={"lm_head": "int8", "down_proj": "int6"})
    model.save_pretrained(tmp_path)
    for source in (model, tmp_path):
        assert activations_of(qsdk.LLM(source)) == {(4, "int8"), (6, "int8"), (8, "float")}
        assert {kind for _, kind in activations_of(qsdk.LLM(source, activations="float"))} == {"float"}
    assert model.model.layers[0].mlp.up_proj.qweight.format.activations == "float"


def test_a_file_with_no_tokenizer_works_with_token_ids(tmp_path):
    tiny_llama().save_pretrained(tmp_path)
    llm = qsdk.LLM(tmp_path, quantize="int4")
    assert (
        len(llm.generate({"prompt_token_ids": torch.tensor([4, 5])}, greedy(ignore_eos=True))[0].outputs[0].token_ids)
        == 6
    )
    for call in (
        lambda: llm.generate("hi"),
        lambda: llm.chat([user("hi")]),
        lambda: llm.generate([4], greedy(stop="a")),
    ):
        with pytest.raises(qsdk.QsdkError, match=r"needs? a tokenizer"):
            call()


def test_the_cache_has_16_bits_for_a_gguf_file_and_the_context_fits_its_budget():
    assert "cache: float16" in repr(qsdk.LLM(ROOT / "tests" / "data" / "gguf" / "gemma3.gguf"))
    llm = qsdk.LLM(packed(), kv_cache_memory="9KB")
    assert llm.max_model_len == 32 and len(llm.generate([1] * 30, greedy(None))[0].outputs[0].token_ids) == 2


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"kv_cache_memory": 9000, "max_model_len": 33}, "needs 12,288 bytes of cache"),
        ({"max_model_len": 4096}, "more than the 2048"),
        ({"kv_cache_dtype": "fp8"}, "choose from auto"), ({"kv_cache_memory": "much"}, "not a size"),
        ({"max_num_seqs": 0}, "max_num_seqs"), ({"activations": "int4"}, "activations"),
        ({"quantize": "nf4"}, "loaded already"), ({"speculative": "./draft"}, "the draft model"),
        ({"speculative": 3}, "path of a draft"),
    ],
)  # fmt: skip
def test_a_bad_option_is_named(options, words):
    with pytest.raises(qsdk.QsdkError, match=words):
        qsdk.LLM(packed(), **options)


@pytest.mark.parametrize(
    "options",
    [
        {"n": 0}, {"temperature": -1}, {"temperature": float("nan")}, {"top_p": 1.5}, {"top_k": 1.5}, {"max_tokens": 0},
        {"stop": [""]}, {"stop": 3}, {"logit_bias": {"a": 1}}, {"min_tokens": 17}, {"seed": "1"},
    ],
    ids=str,
)  # fmt: skip
def test_a_bad_parameter_is_named(options):
    with pytest.raises(qsdk.QsdkError, match=next(iter(options))):
        SamplingParams(**options)


def test_a_plugin_with_only_dequantize_gets_the_whole_engine():
    class Bare(qsdk.backend.Backend):
        def dequantize(self, weight, dtype):
            return ReferenceBackend().dequantize(weight, dtype)

    register("bare", Bare())
    model, prompts = packed("gpt_oss"), [list(range(40)), [5]]
    with qsdk.use_backend("bare", strict=True):
        llm = exact_llm(model)
    assert "backend: bare" in repr(llm) and not llm._service.engine.stepper.runner.batch_invariant
    assert [r.outputs for r in llm.generate(prompts, greedy())] == [
        r.outputs for r in exact_llm(model).generate(prompts, greedy())
    ]


@pytest.mark.parametrize(
    ("name", "reused"), [("gpt2", [0, 22, 9]), ("qwen3_next", [0, 22, 0]), ("mamba", [0] * 3), ("t5", [0] * 3)]
)
@torch.no_grad()
def test_a_model_outside_the_families_answers_and_keeps_what_cache_it_can(name, reused, monkeypatch):
    monkeypatch.setattr("qsdk._integrations.transformers.one_at_a_time.PIECE", 8)
    model, found = next(tiny_models(name)), []
    model.generation_config.decoder_start_token_id = 0
    with pytest.warns(qsdk.FallbackWarning, match="not among the families"):
        llm = exact_llm(model)

    def answer(prompt):
        (result,) = llm.generate(prompt, greedy(3, ignore_eos=True, logprobs=0))
        fresh = model.generate(
            torch.tensor([prompt]), max_new_tokens=1, do_sample=False, output_logits=True, return_dict_in_generate=True
        )
        tokens, first = result.outputs[0].token_ids, result.outputs[0].logprobs[0]
        assert first[tokens[0]].logprob == pytest.approx(fresh.logits[0].log_softmax(-1).max().item(), abs=1e-4)
        found.append(result.num_cached_tokens)
        return prompt + tokens

    longer = answer(answer(list(range(5, 25))) + list(range(2, 14)))
    answer([*longer[:9], *range(2, 32)])
    assert found == reused


@downloads
@pytest.mark.slow
def test_smollm2_answers_several_questions_at_once():
    questions = [[user(f"What is the capital of {country}?")] for country in ("France", "Italy", "Japan")]
    results = qsdk.LLM(SMOLLM, quantize="int6").chat(questions, greedy(24))
    assert all(city in r.outputs[0].text for city, r in zip(("Paris", "Rome", "Tokyo"), results, strict=True))


def test_a_rule_in_the_models_generation_config_is_obeyed(talker):
    (model := copy.deepcopy(talker[0])).generation_config.update(min_new_tokens=4, sequence_bias=[[[END], 99.0]])
    with pytest.warns(qsdk.FallbackWarning, match="its generation config has sequence_bias"):
        (answer,) = exact_llm(model).generate([5, 6], greedy())[0].outputs
    assert (len(answer.token_ids), answer.finish_reason) == (5, "stop")


def test_prefixes_are_shared_only_under_one_salt(llm):
    prompts = [{"prompt": "talk " * length, "cache_salt": salt} for length, salt in ((40, "a"), (50, "b"), (60, "b"))]
    assert [llm.generate(each, greedy(1))[0].num_cached_tokens > 0 for each in prompts] == [False, False, True]


def test_yarn_lengthens_the_context_beyond_the_stated_one():
    yarn = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 32}
    model, prompt = packed("llama", max_position_embeddings=32, rope_parameters=yarn), [n % 50 for n in range(100)]
    expected = model(torch.tensor([prompt])).logits[0, -1].argmax()
    assert exact_llm(model, max_model_len=128).generate(prompt, greedy(1))[0].outputs[0].token_ids == [expected]
    with pytest.raises(qsdk.QsdkError, match="more than the 128"):
        exact_llm(model, max_model_len=129)


def test_the_exit_waits_for_a_thread_that_has_no_more_work_but_is_still_ending():
    from qsdk._engine import engine

    dropped, ending, ended = threading.Event(), threading.Event(), threading.Event()

    class Idle:
        def forget_prefixes(self):
            dropped.wait()

        def step(self):
            return False

        def __del__(self):  # as a model's tensors are freed, inside torch
            ending.set()
            ended.wait(0.3)
            ended.set()

    engine.Engine(Idle()).forget_prefixes()
    dropped.set()
    assert ending.wait(60)
    engine._close_all()
    assert ended.is_set()
