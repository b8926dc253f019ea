"""How far other runtimes are from qsdk on its exports: python benchmarks/export_fidelity.py PYTHON [LLAMA_PYTHON]

PYTHON has transformers and compressed-tensors, LLAMA_PYTHON has llama-cpp-python, and neither needs qsdk.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from transformers import AutoTokenizer

import qsdk

NAME, TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 256
TEXT = (Path(__file__).parents[1] / "LICENSE").read_text("utf-8") + " naïve 你好 🙂 it's I'LL 1234567\r\n\t  x"
BEFORE = "import json, sys, numpy; path, out = sys.argv[1:]; text, ids, count = json.load(sys.stdin)\n"
TRANSFORMERS = """
import torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)
assert transformers.AutoTokenizer.from_pretrained(path).encode(text) == ids
numpy.save(out, model(torch.tensor([ids[:count]])).logits[0].detach().numpy())
"""
LLAMA_CPP = """
import llama_cpp
model = llama_cpp.Llama(path, logits_all=True, n_batch=16, verbose=False)  # a larger batch may go to BLAS, in floats
assert model.tokenize(text.encode(), special=True) == ids
model.eval(ids[:count])
numpy.save(out, model.scores[:count])
chat = [{"role": "user", "content": "What is the capital of France?"}]
print("llama.cpp says:", model.create_chat_completion(chat, temperature=0)["choices"][0]["message"]["content"])
"""


def report(label: str, logits: torch.Tensor) -> None:
    divergence = torch.nn.functional.kl_div(logits.log_softmax(-1), exact.softmax(-1), reduction="batchmean")
    print(f"{label}: relative error {(logits - exact).norm() / exact.norm():.1e}, KL {divergence:.1e}", flush=True)


ids, python, llama_python = AutoTokenizer.from_pretrained(NAME).encode(TEXT), sys.argv[1], sys.argv[-1]
with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
    own, out, inputs = Path(scratch, "int4"), Path(scratch, "logits.npy"), torch.tensor([ids[:TOKENS]])
    subprocess.run([sys.executable, "-m", "qsdk", "convert", NAME, own, "--scheme", "int4"], check=True)
    exact = qsdk.load_pretrained(own, torch.float32)(inputs).logits[0]
    report("qsdk, int8 activations", qsdk.load_pretrained(own, torch.float32, activations="int8")(inputs).logits[0])
    report("qsdk, bfloat16", qsdk.load_pretrained(own, torch.bfloat16)(inputs).logits[0].float())
    folders = [(to, dtype) for to in ("compressed-tensors", "dense") for dtype in ("float32", "bfloat16")]
    for to, dtype in [("gguf", "bfloat16"), *folders]:
        path = qsdk.export(own, Path(scratch, f"{dtype}.{to}"), to, dtype=dtype)
        program, code = (llama_python, LLAMA_CPP) if to == "gguf" else (python, TRANSFORMERS)
        given = json.dumps([TEXT, ids, TOKENS])
        subprocess.run([program, "-c", BEFORE + code, path, out], input=given, text=True, check=True)
        report(f"{to}, {dtype}, the same {len(ids)} tokens", torch.from_numpy(np.load(out)))
