"""The default quantizer's speed. calibration.py measures its quality."""

import time

import torch

import qsdk

model = qsdk.load_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", torch.float32)
start = time.perf_counter()
report = qsdk.quantize_model(model).quantization_report
print(f"{report.weights / (time.perf_counter() - start) / 1e6:.0f} million weights a second")
