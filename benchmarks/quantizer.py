"""The default quantizer's speed, and its KL divergence from the dense model beside bitsandbytes NF4's."""

import copy
import time
from pydoc_data.topics import topics

import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from transformers import AutoTokenizer

import qsdk

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
torch.set_grad_enabled(False)
ids = AutoTokenizer.from_pretrained(MODEL)(topics["execmodel"], return_tensors="pt").input_ids[:, :1024]
dense = qsdk.load_pretrained(MODEL, torch.float32)
expected = dense(ids).logits.log_softmax(-1)

ours, theirs = copy.deepcopy(dense), copy.deepcopy(dense)
start = time.perf_counter()
report = qsdk.quantize_model(ours).quantization_report
print(f"{report.weights / (time.perf_counter() - start) / 1e6:.0f} million weights a second")
for name in report.quantized:
    weight = theirs.get_submodule(name).weight
    weight.copy_(dequantize_4bit(*quantize_4bit(weight, blocksize=64, quant_type="nf4")))
for name, model in (("qsdk", ours), ("bitsandbytes", theirs)):
    print(f"{name}: KL {(expected.exp() * (expected - model(ids).logits.log_softmax(-1))).sum(-1).mean():.3f}")
