"""Through real sockets on loopback, with OpenAI's own client."""

import contextlib
import json
import re
import typing
from concurrent.futures import ThreadPoolExecutor

import pytest

from chatting import END, greedy_answer, user
from qsdk._spec.runner import Runner
from served import CHAT, ENDLESS, GOOD, openai, said, serving


def expected(server, text, count=16):
    return greedy_answer(server.model.model, server.model.tokenizer, [user(text)], count)


def test_the_answer_is_the_models_own_streamed_or_not(server):
    whole, chunks = server.ask(), list(server.ask(stream=True, stream_options={"include_usage": True}))
    assert said(whole) == said(server.ask(stream=True)) == expected(server, "hi")
    assert whole.choices[0].finish_reason == chunks[-2].choices[0].finish_reason == "length"
    assert whole.usage.completion_tokens == 16 and chunks[-1].usage.total_tokens == whole.usage.total_tokens
    assert server.post(GOOD | {"stream": True})[1].endswith("data: [DONE]\n\n")


def test_the_model_goes_by_each_of_its_names(server):
    assert [model.id for model in server.client.models.list()] == ["tiny", "other/name"]
    assert server.ask(model="other/name").model == server.client.models.retrieve("other/name").id == "other/name"
    with pytest.raises(openai.NotFoundError):
        server.client.models.retrieve("gpt2")


def test_a_request_is_answered_while_a_long_one_runs(server):
    with contextlib.closing(server.send(ENDLESS | {"stream": True})) as endless:
        assert endless.getresponse().status == 200 and len(said(server.ask("again"))) == 16
        assert len(server.server.jobs) == 1


def test_requests_that_arrive_together_each_get_their_own_answer(server):
    texts = [f"question {number}" * (number + 1) for number in range(6)]
    alone = [expected(server, text) for text in texts]
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(lambda n: said(server.ask(texts[n], stream=n % 2 == 0)), range(6))) == alone
    assert len(set(alone)) == 6


def test_the_next_turn_of_a_conversation_takes_the_cache(server):
    first = server.ask("hello")
    turns = [user("hello"), first.choices[0].message.model_dump(), user([{"type": "text", "text": "more"}])]
    second, again = server.ask(messages=turns), server.ask(messages=turns)
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens
    assert said(again) == said(second)


def test_a_prefix_is_shared_only_under_one_salt(server):
    replies = [server.ask("a secret " * 9, extra_body={"cache_salt": salt}) for salt in ("a", "b", None, "a")]
    assert [reply.usage.prompt_tokens_details.cached_tokens > 0 for reply in replies] == [False, False, False, True]


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_string_ends_the_answer_and_is_no_part_of_it(server, stream):
    text = said(server.ask())
    assert said(server.ask(stop=[text[:2] + "#", text[5:9]], stream=stream)) == text[: text.index(text[5:9])]
    assert said(server.ask(stop=text[-2:] + "#", stream=stream)) == text


def test_the_settings_of_sampling_are_honoured(server):
    drawn = [said(server.ask(temperature=1.5, seed=seed)) for seed in (1, 2, 1)]
    assert drawn[0] == drawn[2] != drawn[1] and said(server.ask(temperature=2, top_p=0)) == said(server.ask())
    assert [choice.message.content for choice in server.ask(temperature=1.5, seed=1, n=2).choices] == drawn[:2]
    ended = server.ask(logit_bias={END: 100})
    assert (said(ended), ended.choices[0].finish_reason) == ("", "stop")
    letters = {server.model.tokenizer.convert_tokens_to_ids(letter): 100 for letter in "ab"}
    counts = [said(server.ask(logit_bias=letters, max_tokens=60, frequency_penalty=f)).count("a") for f in (2, -2)]
    assert abs(counts[0] - 30) < 3 < 20 < abs(counts[1] - 30)


def test_each_token_has_its_log_probability_and_its_bytes(server):
    (choice,), chunks = (
        server.ask(logprobs=True, top_logprobs=3).choices,
        server.ask(logprobs=True, top_logprobs=3, stream=True),
    )
    scored = choice.logprobs.content
    assert b"".join(bytes(each.bytes) for each in scored).decode() == choice.message.content
    assert all(len(each.top_logprobs) == 3 and each.top_logprobs[0].logprob == each.logprob < 0 for each in scored)
    assert [
        each for chunk in chunks if chunk.choices[0].logprobs for each in chunk.choices[0].logprobs.content
    ] == scored


@pytest.mark.parametrize(
    ("body", "param", "code", "words"),
    [
        (b"{", None, "invalid_json", "JSON object"),
        (b"[]", None, "invalid_json", "JSON object"),
        (b'{"messages": "\xff"}', None, "invalid_json", "UTF-8"),
        (b'{"user": ' + b"[" * 500 + b"]" * 500 + b"}", None, "invalid_json", "recursion"),
        ({"messages": [user("\ud800")]}, None, "invalid_json", "escape"),
        ({"temperature": float("nan")}, None, "invalid_json", "JSON"),
        ({"messages": [user([1] * 1_000_000)]}, None, "too_many_values", "commas"),
        ({"messages": [user("q" * 2**22)]}, None, "too_large", "4,194,304"),
        ({"messages": None}, "messages", "missing_required_parameter", "messages is required"),
        ({"messages": []}, "messages", "invalid_value", "must have at least 1"),
        ({"messages": [{"role": "user"}]}, "messages[0].content", "invalid_value", "needs a text"),
        ({"messages": [{"role": "king", "content": "a"}]}, "messages[0].role", "invalid_value", "one of"),
        ({"messages": [user([{"type": "image_url"}])]}, "messages[0].content[0]", "invalid_value", "must be a text"),
        ({"messages": [user("refuse")]}, "messages", "invalid_value", "not that"),
        ({"messages": [user("q" * 100_000)], "stream": True}, "messages", "context_length_exceeded", "only 100000"),
        ({"messages": [user("q" * 3_000_000)]}, "messages", "context_length_exceeded", "far longer"),
        ({"model": "gpt2"}, "model", "model_not_found", "only the model 'tiny'"),
        ({"max_tokens": 0}, "max_tokens", "invalid_value", "must be greater"),
        ({"temperature": "1"}, "temperature", "invalid_type", "must be a number"),
        ({"logit_bias": {"352": 1}}, "logit_bias", "invalid_value", "vocabulary"),
        ({"stop": ["a", ""]}, "stop[1]", "invalid_value", "at least 1"),
        ({"top_logprobs": 1}, "top_logprobs", "invalid_value", "needs logprobs"),
        ({"stream_options": {"other": 1}}, "stream_options.other", "unsupported_parameter", "does not take"),
        ({"tools": [{"type": "function", "function": {}}]}, "tools[0].function.name",
         "missing_required_parameter", "required"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools", "invalid_value", "no place for tools"),
        ({"tool_choice": "required"}, "tool_choice", "invalid_value", "not in tools"),
        ({"response_format": {"type": "json_schema"}}, "response_format", "missing_required_parameter", "schema"),
        ({"structured_outputs": {"regex": "("}}, "structured_outputs", "invalid_value", "cannot be enforced"),
        ({"chat_template_kwargs": {"chat_template": "a"}}, "chat_template_kwargs.chat_template",
         "invalid_value", "no variable"),
    ],
    ids=lambda value: str(value)[:40],
)  # fmt: skip
def test_a_bad_request_gets_its_cause_and_the_server_goes_on(server, body, param, code, words):
    error = server.refusal(GOOD | body if isinstance(body, dict) else body)
    assert (error["param"], error["code"]) == (param, code) and re.search(words, error["message"])
    assert error["status"] == {"too_large": 413, "model_not_found": 404}.get(code, 400) and server.post(GOOD)[0] == 200


FIELDS = {
    CHAT: (openai.types.chat.completion_create_params.CompletionCreateParamsStreaming, GOOD),
    "/v1/completions": (openai.types.completion_create_params.CompletionCreateParamsStreaming, {"prompt": "a"}),
    "/v1/responses": (
        openai.types.responses.response_create_params.ResponseCreateParamsStreaming,
        {"input": "a", "max_output_tokens": 1},
    ),
}
IGNORED = {"user", "metadata", "service_tier", "prompt_cache_key", "safety_identifier", "store", "prediction"}


@pytest.mark.parametrize("path", FIELDS)
def test_every_field_of_openais_is_read_or_refused_and_no_value_breaks_the_server(server, path):
    kind, good = FIELDS[path]
    for name in {*typing.get_type_hints(kind), *serving.app.POSTS[path][0].model_fields}:
        statuses = set()
        for value in (-1, 1.5, "?", [[]], [{"type": [1], "role": {}}], {"type": {}, "?": 1}):
            status, text = server.post(good | {name: value}, path)
            statuses.add(status)
            assert status == 200 or (status < 500 and json.loads(text)["error"]["param"]), (name, value, text)
        assert name in IGNORED or statuses != {200}, name


@pytest.mark.parametrize("stream", [False, True])
def test_a_failure_of_the_model_reaches_its_client_alone(server, stream, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(openai.APIError, match="ZeroDivisionError"):
        patch.setattr(Runner, "run", lambda *_, **__: 1 / 0)
        said(server.ask(stream=stream))
    assert server.post(GOOD)[0] == 200
