"""llama.cpp's own server, to check exported files with. QSDK_TEST_LLAMA_SERVER is the path of `llama-server`."""

import contextlib
import http.client
import json
import os
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import pytest
import torch

PROGRAM = os.environ.get("QSDK_TEST_LLAMA_SERVER")
needs_llama_cpp = pytest.mark.skipif(not PROGRAM, reason="QSDK_TEST_LLAMA_SERVER is not set")
_OPTIONS = "--ctx-size 256 --parallel 1 --threads 1 --no-warmup --fit off --flash-attn off -ctk f32 -ctv f32 --no-jinja"


class LlamaCpp:
    def __init__(self, port):
        self._port = port

    def _ask(self, method, path, body=None):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self._port, timeout=120)) as connection:
            connection.request(method, path, body)
            return (response := connection.getresponse()).status, response.read()

    def _post(self, path, **body):
        status, answer = self._ask("POST", path, json.dumps(body))
        assert status == 200, answer
        return json.loads(answer)

    def is_ready(self):
        try:
            return self._ask("GET", "/health")[0] == 200
        except ConnectionError:
            return False

    def encode(self, text, add_special_tokens=True):
        return self._post("/tokenize", content=text, add_special=add_special_tokens, parse_special=True)["tokens"]

    def decode(self, tokens):
        return self._post("/detokenize", tokens=tokens)["content"]

    def log_probabilities(self, tokens, count):
        """Of the token that follows, for a vocabulary of `count`."""
        answer = self._post("/completion", prompt=tokens, n_predict=1, n_probs=count, grammar='root ::= "a"')
        found = {entry["id"]: entry["logprob"] for entry in answer["completion_probabilities"][0]["top_logprobs"]}
        return torch.tensor([found[number] for number in range(count)])


@contextlib.contextmanager
def llama_cpp(file):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [PROGRAM, "--model", file, "--port", str(port), "--chat-template", "chatml", *_OPTIONS.split()]
    with tempfile.NamedTemporaryFile() as log, subprocess.Popen(command, stdout=log, stderr=log) as server:
        try:
            while not LlamaCpp(port).is_ready():
                assert server.poll() is None, Path(log.name).read_text(errors="replace")[-2000:]
                time.sleep(0.05)
            yield LlamaCpp(port)
        finally:
            server.kill()
