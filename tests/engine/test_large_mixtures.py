"""A mixture in qsdk's format needs no memory of the process's own for its experts."""

import json
import sys

import pytest
import torch

import qsdk
from families import greedy, packed
from qsdk._bench import random_models
from support import run_python

pytestmark = pytest.mark.native
CAP = 2**27  # beyond what torch takes


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux holds a process to this limit")
def test_a_mixture_twice_the_size_of_a_cap_on_the_memory_gives_the_same_tokens(tmp_path):
    config = {"model_type": "qwen3_moe", "hidden_size": 512, "moe_intermediate_size": 512, "num_hidden_layers": 4}
    config |= {"num_experts": 160, "num_attention_heads": 4, "vocab_size": 256}
    (tmp_path / "config.json").write_text(json.dumps(config))
    model = random_models.packed(tmp_path, torch.float32, "int4")
    for stack in (module for module in model.modules() if type(module).__name__ == "QuantizedStack"):
        stack.codes.random_()  # so that it matters which experts are read
    model.save_pretrained(folder := tmp_path / "model")
    assert (folder / "model.safetensors").stat().st_size > 2 * CAP
    program = f"""
import resource, psutil, torch, qsdk
from qsdk import LLM
torch.set_num_threads(1)
resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + {CAP},) * 2)
print(LLM({str(folder)!r}).generate([3, 4, 5], qsdk.SamplingParams(max_tokens=40, seed=1))[0].outputs[0].token_ids)
"""
    (expected,) = qsdk.LLM(model).generate([3, 4, 5], qsdk.SamplingParams(max_tokens=40, seed=1))
    assert run_python("-c", program).stdout.strip() == str(expected.outputs[0].token_ids)


@pytest.mark.filterwarnings("error:.*MB are free")
def test_a_file_that_must_be_read_whole_and_will_not_fit_says_how_to_run_it(qsdk_command, tmp_path, monkeypatch):
    file = qsdk.export(packed("mixtral"), tmp_path / "model.gguf", tokenizer="none")
    qsdk_command("convert", file, folder := tmp_path / "folder", "--tokenizer", "none")
    monkeypatch.setattr("qsdk._llm.direct.free_memory", lambda device: 1000)
    with pytest.warns(UserWarning, match="MB are free; qsdk convert writes a folder"):
        expected = qsdk.LLM(file).generate([3, 4], greedy())[0].outputs
    assert qsdk.LLM(folder).generate([3, 4], greedy())[0].outputs == expected
