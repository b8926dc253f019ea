"""Through real sockets on loopback, with OpenAI's own client."""

import contextlib
import http.client
import json
import re
import signal
import socket
import subprocess
import sys
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import qsdk
from chatting import END, chat_model, chat_tokenizer, greedy_answer, save_chat_model, user
from qsdk._engine.sizing import Options
from qsdk._llm.service import Service
from qsdk._spec.runner import Runner

openai = pytest.importorskip("openai")
serving = pytest.importorskip("qsdk._serving")
GOOD = {"model": "tiny", "messages": [user("hi")], "max_tokens": 2}


@pytest.fixture(scope="module")
def server():
    torch.manual_seed(0)
    model = chat_model(tokenizer := chat_tokenizer(), max_position_embeddings=100_000)
    with serving.listening("127.0.0.1", 0) as listener:
        worker, url = (
            serving.Worker(Service(model, tokenizer, Options(max_num_seqs=4, kv_cache_dtype=torch.float32))),
            serving.url_of(listener),
        )
        (thread := threading.Thread(target=serving.serve, args=(worker, "tiny", listener))).start()
        client, port = client_of(url), listener.getsockname()[1]

        def ask(text="hi", **options):
            return client.chat.completions.create(**GOOD | {"messages": [user(text)], "max_tokens": 16} | options)

        yield types.SimpleNamespace(**locals())
        worker.close()
        thread.join()


def client_of(url):
    direct = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=url, api_key="none", max_retries=0, timeout=60, http_client=direct)


def send(server, body, path="/v1/chat/completions", **headers):
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=60)
    body = json.dumps(body).encode() if isinstance(body, dict) else body
    connection.request("POST", path, body, {"Content-Type": "application/json", **headers})
    return connection


def post(*arguments, **options):
    with contextlib.closing(send(*arguments, **options)) as connection:
        return (reply := connection.getresponse()).status, reply.read().decode()


def said(reply):
    if isinstance(reply, openai.Stream):
        return "".join(chunk.choices[0].delta.content or "" for chunk in reply if chunk.choices)
    return reply.choices[0].message.content


def test_the_answer_is_the_models_own_streamed_or_not(server):
    expected = greedy_answer(server.model, server.tokenizer, [user("hi")], 16)
    whole, chunks = server.ask(), list(server.ask(stream=True, stream_options={"include_usage": True}))
    assert said(whole) == said(server.ask(stream=True)) == expected and chunks[-1].usage == whole.usage
    assert whole.choices[0].finish_reason == chunks[-2].choices[0].finish_reason == "length"
    assert whole.usage.completion_tokens == 16 and [model.id for model in server.client.models.list()] == ["tiny"]
    assert post(server, GOOD | {"stream": True})[1].endswith("data: [DONE]\n\n")


def test_a_request_is_answered_while_a_long_one_runs(server):
    with contextlib.closing(send(server, GOOD | {"max_tokens": 90_000, "stream": True})) as endless:
        assert endless.getresponse().status == 200 and len(said(server.ask("again"))) == 16
        assert any(answer.running.most == 90_000 and not answer.running.finish_reason for answer in server.worker._open)


def test_requests_that_arrive_together_each_get_their_own_answer(server):
    texts = [f"question {number}" * (number + 1) for number in range(6)]
    expected = [greedy_answer(server.model, server.tokenizer, [user(text)], 16) for text in texts]
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(lambda n: said(server.ask(texts[n], stream=n % 2 == 0)), range(6))) == expected
    assert len(set(expected)) == 6


def test_the_next_turn_of_a_conversation_takes_the_cache(server):
    first = server.ask("hello")
    turns = [user("hello"), first.choices[0].message.model_dump(), user([{"type": "text", "text": "more"}])]
    second, again = server.ask(messages=turns), server.ask(messages=turns)
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens
    assert said(again) == said(second)


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_string_ends_the_answer_and_is_no_part_of_it(server, stream):
    text = said(server.ask())
    assert said(server.ask(stop=[text[:2] + "#", text[5:9]], stream=stream)) == text[: text.index(text[5:9])]
    assert said(server.ask(stop=text[-2:] + "#", stream=stream)) == text


def test_the_settings_of_sampling_are_honoured(server):
    drawn = [said(server.ask(temperature=1.5, seed=seed)) for seed in (1, 2, 1)]
    assert drawn[0] == drawn[2] != drawn[1] and said(server.ask(temperature=2, top_p=0)) == said(server.ask())
    ended = server.ask(logit_bias={END: 100})
    assert (said(ended), ended.choices[0].finish_reason) == ("", "stop")
    letters = {server.tokenizer.convert_tokens_to_ids(letter): 100 for letter in "ab"}
    counts = [said(server.ask(logit_bias=letters, max_tokens=60, frequency_penalty=f)).count("a") for f in (2, -2)]
    assert abs(counts[0] - 30) < 3 < 20 < abs(counts[1] - 30)


def test_reasoning_and_tool_calls_come_in_their_own_fields(server, monkeypatch):
    text = '<think>hm</think>ok<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>'
    monkeypatch.setattr(server.model.config, "model_type", "qwen3")

    def recite(requests, logits):
        tokens = [*server.tokenizer.encode(text), END]
        requests[0].most = len(tokens)
        return requests[0].append(tokens[requests[0].written]) or []

    monkeypatch.setattr("qsdk._engine.sampler.advance", recite)
    tools = [{"type": "function", "function": {"name": "add", "parameters": {}}}]
    message = (choice := server.ask(tools=tools).choices[0]).message
    assert (message.reasoning_content, message.content, choice.finish_reason) == ("hm", "ok", "tool_calls")
    streamed = [call for chunk in server.ask(stream=True) for call in chunk.choices[0].delta.tool_calls or ()]
    assert [(c.function.name, c.function.arguments) for c in message.tool_calls + streamed] == [("add", '{"a": 1}')] * 2


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        (b"{", 400, "JSON object"),
        (b"[]", 400, "JSON object"),
        (b'{"messages": "\xff"}', 400, "body"),
        (b'{"user": ' + b"[" * 500 + b"]" * 500 + b"}", 400, "recursion|nested"),
        (b"[" * 100_000, 400, "body"),
        ({"messages": None}, 400, "messages: Field required"),
        ({"messages": []}, 400, "messages: .* at least 1"),
        ({"messages": [{"role": "user"}]}, 400, "messages.0: .*needs content"),
        ({"messages": [{"role": "king", "content": "a"}]}, 400, "messages.0.role"),
        ({"messages": [user([{"type": "image_url", "image_url": {"url": "a.png"}}])]}, 400, "content.0.type"),
        ({"messages": [user("\ud800")]}, 400, "JSON"),
        ({"messages": [user("refuse")]}, 400, "not that"),
        ({"messages": [user("q" * 100_000)], "stream": True}, 400, "holds only 100000"),
        ({"messages": [user("q" * 3_000_000)]}, 400, "far longer"),
        ({"messages": [user("q" * serving.MAX_BODY_BYTES)]}, 413, "Too Large"),
        ({"model": "gpt2"}, 404, "only the model 'tiny'"),
        ({"max_tokens": 0}, 400, "max_tokens"),
        ({"temperature": "1"}, 400, "temperature"),
        ({"temperature": float("nan")}, 400, "temperature"),
        ({"logit_bias": {"352": 1}}, 400, "logit_bias"),
        ({"n": 2}, 400, "n: Input should be 1"),
        ({"response_format": {"type": "json_object"}}, 400, "response_format"),
        ({"generation_config": "{}"}, 400, "generation_config: this server does not take it"),
        ({"chat_template_kwargs": {"chat_template": "a"}}, 400, "chat_template_kwargs.chat_template"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_request_gets_its_cause_and_the_server_goes_on(server, body, status, words):
    got = post(server, GOOD | body if isinstance(body, dict) else body)
    assert got[0] == status and re.search(words, got[1]) and post(server, GOOD)[0] == 200


def test_a_body_of_unstated_length_is_held_to_the_limit(server):
    assert post(server, iter([b" " * 2**20] * 5))[0] == 413


def test_transformers_other_routes_and_other_names_for_the_host_are_refused(server):
    assert {post(server, GOOD, path)[0] for path in ("/load_model", "/reset", "/v1/responses", "/docs")} == {404}
    assert [post(server, GOOD, Host=host)[0] for host in ("example.invalid", "localhost:1")] == [400, 200]


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_stops_its_work(server, stream, monkeypatch):
    with contextlib.closing(send(server, GOOD | {"max_tokens": 89_999, "stream": stream})):
        while not (
            own := [a.running for a in list(server.worker._open) if a.running.most == 89_999 and a.running.written]
        ):
            time.sleep(0.01)
    while not own[0].finish_reason:
        time.sleep(0.01)
    assert post(server, GOOD)[0] == 200 and own[0].finish_reason == "abort"


def test_too_many_waiting_requests_are_turned_away(server):
    with contextlib.ExitStack() as stack:
        statuses = []
        while 429 not in statuses and len(statuses) < 99:
            connection = send(server, GOOD | {"max_tokens": 90_000, "stream": True})
            statuses.append(stack.enter_context(contextlib.closing(connection)).getresponse().status)
    assert statuses == [200] * (4 + serving.worker.MAX_WAITING) + [429]
    while post(server, GOOD)[0] == 429:
        time.sleep(0.01)


@pytest.mark.parametrize("stream", [False, True])
def test_a_failure_of_the_model_reaches_its_client_alone(server, stream, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(openai.APIError, match="ZeroDivisionError"):
        patch.setattr(Runner, "run", lambda *_, **__: 1 / 0)
        said(server.ask(stream=stream))
    assert post(server, GOOD)[0] == 200


def test_a_port_that_is_taken_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(qsdk.QsdkError, match="already in use"):
        serving.listening(*taken.getsockname())


@pytest.mark.slow
def test_the_command_serves_on_loopback_with_the_chosen_backend_until_ctrl_c(tmp_path):
    model, tokenizer = save_chat_model(tmp_path, max_position_embeddings=100_000)
    command = [sys.executable, "-m", "qsdk", "serve", tmp_path, "--port", "0", "--backend", "reference"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert any(line.startswith("backend: reference") for line in process.stderr)
            url = process.stderr.readline().split()[-1]
            assert url.startswith("http://127.0.0.1:")
            reply = client_of(url).chat.completions.create(**GOOD | {"model": str(tmp_path)})
            assert said(reply) == greedy_answer(model, tokenizer, [user("hi")], 2)
            endless = GOOD | {"model": str(tmp_path), "max_tokens": None, "stream": True}
            unfinished = [client_of(url).chat.completions.create(**endless) for _ in range(2)]
            process.send_signal(signal.SIGINT)
            assert (process.communicate(timeout=60)[1], process.returncode) == ("", 0)
        finally:
            process.kill()
    for stream in unfinished:
        with pytest.raises(openai.APIError, match="the server is stopping"):
            said(stream)
