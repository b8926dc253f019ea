"""What differs between operating systems. These also run in Windows' and Arm's own Python; see ci/systems."""

import _thread
import json
import os
import signal
import subprocess
import sys
import threading
import urllib.request

import pytest
import torch

import qsdk
from chatting import save_chat_model
from support import SMOLLM, downloads, run_python, run_qsdk, tiny_llama, tiny_moe

pytestmark = pytest.mark.native
GREEDY = qsdk.SamplingParams(max_tokens=6, temperature=0, ignore_eos=True, logprobs=1)


@pytest.mark.parametrize("make", [tiny_llama, lambda: tiny_moe("mixtral")], ids=["dense", "experts"])
def test_the_native_decoder_answers_as_the_reference_does(make, tmp_path):
    qsdk.quantize_model(make(), "int4", quiet=True).save_pretrained(folder := tmp_path / "模型 é")
    answers = []
    for backend in ("cpu", "reference"):
        with qsdk.use_backend(backend, strict=True):
            llm = qsdk.LLM(folder, activations="float", kv_cache_dtype="float32", quiet=True)
            (answer,) = llm.generate([list(range(40))], GREEDY)[0].outputs
        answers.append({(i, t): place[t].logprob for i, place in enumerate(answer.logprobs) for t in place})
    assert answers[0] == pytest.approx(answers[1], abs=1e-4)


def test_ctrl_c_ends_a_wait_for_an_answer():
    llm = qsdk.LLM(qsdk.quantize_model(tiny_llama(max_position_embeddings=10**5), quiet=True), quiet=True)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts out deaf to it
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.3, _thread.interrupt_main).start()
        llm.generate([[1]], qsdk.SamplingParams(max_tokens=90_000, ignore_eos=True))


def test_a_model_that_is_running_is_replaced_whole_or_not_at_all(qsdk_command, tmp_path):
    def files():
        return {file.name: file.read_bytes() for file in out.iterdir()}

    tiny_llama().save_pretrained(source := tmp_path / "dense")
    out = tmp_path / "out"
    assert qsdk_command("convert", source, out, "--scheme", "int4")[0] == 0
    before, llm = files(), qsdk.LLM(out, quiet=True)
    expected = llm.generate([[1, 2]], GREEDY)[0].outputs[0].token_ids
    status, text = qsdk_command("convert", source, out, "--scheme", "int8", "--overwrite")
    if sys.platform == "win32":
        assert status == 1 and "is open in a program" in text and files() == before
    else:
        assert status == 0 and qsdk.load_pretrained(out).model.layers[0].mlp.up_proj.qweight.format.bits == 8
    assert llm.generate([[1, 2]], GREEDY)[0].outputs[0].token_ids == expected


def test_a_calibrated_gguf_file_is_written_and_leaves_nothing_beside_it(tmp_path):
    tiny_llama(hidden_size=256, intermediate_size=256, num_hidden_layers=1).save_pretrained(
        source := tmp_path / "dense"
    )
    with pytest.warns(match="no tokenizer"):
        qsdk.export(source, tmp_path / "out.gguf", quantize="q4_k", calibration=torch.randint(200, (4, 16)))
    assert sorted(file.name for file in tmp_path.iterdir()) == ["dense", "out.gguf"]
    assert len(qsdk.LLM(tmp_path / "out.gguf", quiet=True).generate([[1]], GREEDY)[0].outputs[0].token_ids) == 6


@pytest.mark.slow
def test_output_to_a_file_is_utf_8_whatever_the_code_page():
    program = "import sys, qsdk._cli as c\nwith c.as_command(): print('\\u4f60'), print('\\u597d', file=sys.stderr)"
    environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, env=environment)
    assert (done.stdout.strip().decode(), done.stderr.strip().decode()) == ("你", "好")


@pytest.mark.slow
def test_a_library_for_another_processor_is_never_run():
    program = """
import ctypes, torch, qsdk

class Library(ctypes.CDLL):
    qsdk_isa_name = staticmethod(lambda index: None)

ctypes.CDLL = Library
print(qsdk.linear(torch.ones(8), qsdk.quantize(torch.ones(1, 8))).item(), qsdk.get_backend())
"""
    done = run_python("-c", program)
    assert done.stdout == "8.0 reference\n" and "instructions that this one lacks" in done.stderr


@pytest.mark.slow
def test_the_server_answers(tmp_path):
    pytest.importorskip("fastapi")
    save_chat_model(tmp_path)
    command = [sys.executable, "-m", "qsdk", "serve", tmp_path, "--port", "0", "--served-model-name", "tiny"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(line for line in server.stderr if line.startswith("Serving")).split()[-1]
            body = json.dumps({"model": "tiny", "prompt": "the", "max_tokens": 3}).encode()
            request = urllib.request.Request(f"{url}/completions", body, {"Content-Type": "application/json"})
            assert json.load(urllib.request.urlopen(request))["usage"]["completion_tokens"] == 3
        finally:
            server.kill()


@downloads
@pytest.mark.slow
def test_a_real_model_answers_on_the_native_backend():
    done = run_qsdk("generate", SMOLLM, "--prompt", "What is the capital of France?", "--max-new-tokens", 8)
    assert "Paris" in done.stdout and "backend: cpu (" in done.stderr
