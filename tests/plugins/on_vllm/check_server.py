"""`vllm serve`, as a user starts it, answers OpenAI's client with a real model."""

import contextlib
import os
import signal
import socket
import subprocess
import time

import openai
import pytest
import torch
import transformers

import qsdk
from on_vllm import SHORT, TOLERANCE, reference
from support import SMOLLM

ON_A_CPU = [
    "--dtype", "float32", "--enforce-eager", "--max-model-len", "128", "--max-num-seqs", "2",
    "--kv-cache-memory-bytes", "64M", "--gpu-memory-utilization", "0.1",
    "--compilation-config", '{"custom_ops": ["none"]}', "--host", "127.0.0.1",
]  # fmt: skip
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@contextlib.contextmanager
def served(model, *options):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    command = ["vllm", "serve", str(model), "--quantization", "qsdk", "--port", str(port), *ON_A_CPU, *options]
    process = subprocess.Popen(command, start_new_session=True)
    client, end = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none"), time.monotonic() + 400
    try:
        while True:
            assert process.poll() is None and time.monotonic() < end
            with contextlib.suppress(openai.APIConnectionError):
                client.models.list()
                break
            time.sleep(1)
        yield client
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def assert_answers(client, name, model):
    assert [each.id for each in client.models.list()] == [name]
    options = {"temperature": 0, "max_tokens": 8, "logprobs": True, "extra_body": {"return_token_ids": True}}
    reply = client.chat.completions.create(model=name, messages=QUESTION, **options)
    (choice,), tokenizer = reply.choices, transformers.AutoTokenizer.from_pretrained(SMOLLM)
    assert "Paris" in choice.message.content
    assert reply.prompt_token_ids == tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True)["input_ids"]
    logits = model(torch.tensor([reply.prompt_token_ids + choice.token_ids[:-1]])).logits[0, -len(choice.token_ids) :]
    expected = logits.log_softmax(-1).max(-1)
    assert expected.indices.tolist() == choice.token_ids
    assert (
        torch.tensor([token.logprob for token in choice.logprobs.content]) - expected.values
    ).abs().max() < TOLERANCE


def test_a_gguf_file_on_a_pipeline_of_two_ranks(tmp_path):
    file = qsdk.export(SMOLLM, tmp_path / "smol.gguf", quantize=qsdk.QuantizationConfig("int4", embeddings=True))
    with served(file, "--pipeline-parallel-size", "2") as client:
        assert_answers(client, str(file), reference(file))


@pytest.mark.skipif(SHORT, reason="one server is enough for the short form")
def test_a_dense_model_from_the_hub():
    with served(SMOLLM) as client:
        assert_answers(client, SMOLLM, reference(SMOLLM, quantize="nf4"))
