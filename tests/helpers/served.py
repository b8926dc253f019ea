"""A server on loopback, in this process, and ways to call it."""

import contextlib
import http.client
import json
import threading
import time

import pytest
import torch

from chatting import chat_model, chat_tokenizer, user
from qsdk._engine.sizing import Options
from qsdk._llm.loaded import Loaded
from qsdk._llm.service import Service

openai = pytest.importorskip("openai")
serving = pytest.importorskip("qsdk._serving")
CHAT = "/v1/chat/completions"
GOOD = {"model": "tiny", "messages": [user("hi")], "max_tokens": 2}
ENDLESS = GOOD | {"max_tokens": 90_000}


def tiny_service(tokenizer=None, stops=None, **options):
    torch.manual_seed(0)
    tokenizer = tokenizer or chat_tokenizer()
    sizes = {"max_position_embeddings": 100_000, "vocab_size": max(352, len(tokenizer))}
    model = chat_model(tokenizer, **sizes, **({"eos_token_id": stops} if stops else {}))
    return Service(
        Loaded.of(model), tokenizer, Options(**{"max_num_seqs": 4, "kv_cache_dtype": torch.float32} | options)
    )


def client_of(url, key="none"):
    """It holds every reply to the types of OpenAI's package."""
    direct = openai.DefaultHttpxClient(trust_env=False)
    options = {"max_retries": 0, "timeout": 60, "http_client": direct, "_strict_response_validation": True}
    return openai.OpenAI(base_url=url, api_key=key, **options)


class Served:
    def __init__(self, model, listener, access):
        self.model, self.log, self.port, self.url = model, [], listener.getsockname()[1], serving.url_of(listener)
        self.server = serving.Server(model, ["tiny", "other/name"], access, listener, self.log.append)
        self.client = client_of(self.url)

    def ask(self, text="hi", **options):
        return self.client.chat.completions.create(**GOOD | {"messages": [user(text)], "max_tokens": 16} | options)

    def send(self, body, path=CHAT, method="POST", **headers):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        body = json.dumps(body).encode() if isinstance(body, dict) else body
        connection.request(method, path, body, {"Content-Type": "application/json", **headers})
        return connection

    def post(self, *arguments, **options):
        with contextlib.closing(self.send(*arguments, **options)) as connection:
            return (reply := connection.getresponse()).status, reply.read().decode()

    def refusal(self, *arguments, **options):
        status, text = self.post(*arguments, **options)
        assert status != 200, text
        return json.loads(text)["error"] | {"status": status}


@contextlib.contextmanager
def served(model, keys=(), hosts=(), origins=(), loopback=True):
    with serving.listening("127.0.0.1", 0) as listener:
        running = Served(model, listener, serving.Access(keys, hosts, origins, loopback))
        (thread := threading.Thread(target=running.server.run)).start()
        try:
            yield running
        finally:
            running.server.stop()
            thread.join()


def said(reply):
    if isinstance(reply, openai.Stream):
        return "".join(chunk.choices[0].delta.content or "" for chunk in reply if chunk.choices)
    return reply.choices[0].message.content


def wait_until(holds):
    deadline = time.monotonic() + 60
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.01)
