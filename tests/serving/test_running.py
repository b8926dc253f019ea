"""Keys, limits, clients that leave, the log, and stopping."""

import contextlib
import re
import signal
import socket
import subprocess
import sys

import pytest

import qsdk
from chatting import greedy_answer, save_chat_model, user
from served import ENDLESS, GOOD, client_of, openai, said, served, serving, tiny_service, wait_until


def test_a_key_guards_all_but_the_health_check_and_each_key_has_its_own_prefixes():
    with served(tiny_service(), keys=["one", "two"]) as server:
        for given in ({}, {"Authorization": "Bearer on"}, {"Authorization": "one"}, {"Authorization": "Bearer é"}):
            assert server.refusal(GOOD, **given)["code"] == "invalid_api_key"
        assert [server.post(None, path, "GET")[0] for path in ("/health", "/metrics", "/v1/models", "/x")] == [
            200,
            401,
            401,
            401,
        ]
        asked = GOOD | {"messages": [user("a secret " * 9)]}
        replies = [client_of(server.url, key).chat.completions.create(**asked) for key in ("one", "two", "one")]
        assert [reply.usage.prompt_tokens_details.cached_tokens > 0 for reply in replies] == [False, False, True]


@pytest.mark.parametrize(
    ("options", "answered"),
    [
        ({}, "localhost:1 [::1]:2"),
        ({"hosts": ["LLM.test:80"]}, "localhost:1 [::1]:2 llm.test"),
        ({"loopback": False}, "localhost:1 [::1]:2 192.0.2.1"),
        ({"loopback": False, "keys": ["k"]}, "localhost:1 [::1]:2 192.0.2.1 llm.test other.test"),
    ],
)
def test_it_answers_only_to_names_that_a_web_page_cannot_use(options, answered):
    names = "localhost:1", "[::1]:2", "192.0.2.1", "llm.test", "other.test"
    with served(tiny_service(), **options) as server:
        assert [
            name for name in names if server.post(GOOD, Host=name, Authorization="Bearer k")[0] == 200
        ] == answered.split()


def test_only_allowed_web_pages_may_call_it():
    with served(tiny_service(), keys=["k"], origins=["https://app.test/"]) as server:
        asking = {
            "Origin": "https://app.test",
            "Access-Control-Request-Method": "POST",
            "Access-Control-Request-Headers": "authorization",
        }
        with contextlib.closing(server.send(None, method="OPTIONS", **asking)) as preflight:
            assert preflight.getresponse().getheader("access-control-allow-origin") == "https://app.test"
        statuses = [
            server.post(GOOD, Origin=page, Authorization="Bearer k")[0]
            for page in ("https://app.test", "https://other.test")
        ]
        assert statuses == [200, 403]


def test_other_routes_and_other_types_of_body_are_refused(server):
    assert {server.refusal(GOOD, path)["code"] for path in ("/load_model", "/docs")} == {"unknown_url"}
    assert server.refusal(GOOD, **{"Content-Type": "text/plain"})["status"] == 400
    assert server.refusal(iter([b" " * 2**20] * 5))["status"] == 413


@pytest.mark.parametrize("stream", [False, True])
def test_clients_that_leave_free_their_places_and_their_blocks(server, stream):
    jobs, cache, most = server.server.jobs, server.model.engine.stepper.scheduler.cache, 4 + serving.jobs.MAX_WAITING
    with contextlib.ExitStack() as stack:
        for _ in range(most):
            stack.enter_context(contextlib.closing(server.send(ENDLESS | {"stream": stream})))
        wait_until(lambda: len(jobs) == most and cache.bytes_in_use)
        assert server.refusal(GOOD)["status"] == 429
    wait_until(lambda: not len(jobs) and not cache.bytes_in_use)
    assert server.post(GOOD)[0] == 200


def test_the_log_and_the_metrics_count_a_request_and_have_none_of_its_text():
    with served(tiny_service()) as server:
        usage = server.ask("a secret", user="secret").usage
        server.post(GOOD | {"secret": 1})
        server.post(None, "/secret?secret", "GET")
        wait_until(lambda: len(server.log) == 3)
        text = server.post(None, "/metrics", "GET")[1]
    assert re.search(f"POST /v1/chat/completions 200 .*prompt={usage.prompt_tokens} cached=0 answer=16", server.log[0])
    assert len(server.log) == 3 and "secret" not in "".join(server.log) + text
    families = pytest.importorskip("prometheus_client.parser").text_string_to_metric_families(text)
    values = {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}
    assert (
        values["qsdk_requests_total", "/v1/chat/completions", "400"]
        == values["qsdk_time_to_first_token_seconds_count",]
        == 1
    )
    assert (values["qsdk_generation_tokens_total",], values["qsdk_kv_cache_used_bytes",]) == (16, 0)


def test_a_port_that_is_taken_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(qsdk.QsdkError, match="already in use"):
        serving.listening(*taken.getsockname())


@pytest.mark.parametrize(("options", "count"), [((), 1), (("--no-api-key",), 0), (("--api-key", "given"), 1)])
def test_beyond_loopback_it_makes_a_key_unless_told_otherwise(qsdk_command, tmp_path, monkeypatch, options, count):
    save_chat_model(tmp_path)
    made, access, notes = [], serving.Access, []
    monkeypatch.setattr(serving, "is_loopback", lambda _: False)
    monkeypatch.setattr(serving, "Access", lambda keys, *rest: made.extend(keys) or access(keys, *rest))
    monkeypatch.setattr(serving.Server, "run", lambda _: None)
    monkeypatch.setattr("qsdk._cli.serve.note", notes.append)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    assert qsdk_command("serve", tmp_path, "--port", 0, *options)[0] == 0 and len(made) == count
    assert any(key in notes[0] for key in made) == (not options)


@pytest.mark.slow
@pytest.mark.parametrize("sign", [signal.SIGINT, signal.SIGTERM])
def test_the_command_serves_with_the_chosen_backend_and_ends_its_answers_cleanly(tmp_path, sign):
    model, tokenizer = save_chat_model(tmp_path, max_position_embeddings=100_000)
    options = "--port 0 --backend reference --served-model-name tiny --shutdown-timeout 6"
    with subprocess.Popen(
        [sys.executable, "-m", "qsdk", "serve", tmp_path, *options.split()], stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            assert any(re.match("backend: reference.*context: 100,000.*cache: .* MB", line) for line in process.stderr)
            url = process.stderr.readline().split()[-1]
            assert url.startswith("http://127.0.0.1:")
            create = client_of(url).chat.completions.create
            assert said(create(**GOOD)) == greedy_answer(model, tokenizer, [user("hi")], 2)
            endless, short = create(**ENDLESS, stream=True), create(**GOOD | {"max_tokens": 30}, stream=True)
            process.send_signal(sign)
            assert sign == signal.SIGINT or len(said(short)) == 30
            with pytest.raises(openai.APIError, match="the server is stopping"):
                said(endless)
            assert (process.communicate(timeout=60)[1].count("\n"), process.returncode) == (3, 0)
        finally:
            process.kill()
