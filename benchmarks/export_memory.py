"""Converts a model that is larger than the memory allowed: python benchmarks/export_memory.py FOLDER [CAP_IN_MB]

It writes a dense Llama of 4.8 GB with random weights into FOLDER. The cap is Linux's limit on a process's data.
"""

import json
import os
import resource
import shutil
import subprocess
import sys
import time
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

folder, cap = Path(sys.argv[1]), int(sys.argv[2] if sys.argv[2:] else 1500) * 10**6
SIZES = {"hidden_size": 3072, "intermediate_size": 8192, "num_attention_heads": 24, "num_key_value_heads": 8}


def write_model(place: Path) -> None:
    config = transformers.LlamaConfig(**SIZES, num_hidden_layers=22, dtype=torch.bfloat16)
    config.save_pretrained(place)
    with torch.device("meta"):
        shapes = {name: tensor.shape for name, tensor in transformers.LlamaForCausalLM(config).state_dict().items()}
    files = {name: f"model-{number:05}.safetensors" for number, name in enumerate(shapes)}
    for name, shape in shapes.items():
        rows = (torch.randn(256, *shape[1:]) * 0.02).bfloat16()
        save_file({name: rows[torch.arange(shape[0]) % 256]}, place / files[name])
    (place / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


def convert(source: str, destination: str, *options: str) -> None:
    paths, start = (folder / source, folder / destination), time.perf_counter()
    command = [sys.executable, "-m", "qsdk", "convert", *map(str, paths), *options, "--tokenizer", "none"]
    child = subprocess.Popen(command, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (cap, cap)))
    _, status, usage = os.wait4(child.pid, 0)
    outcome = "failed" if status else f"a peak of {usage.ru_maxrss * 1024 / 1e6:.0f} MB"
    print(f"{source} {' '.join(options)}: {outcome}, {time.perf_counter() - start:.0f} s", flush=True)


folder.mkdir(parents=True)
try:
    write_model(folder / "dense")
    convert("dense", "a.gguf", "--to", "gguf", "--quantize", "int4")
    convert("dense", "own", "--scheme", "int4")
    convert("a.gguf", "packed", "--to", "compressed-tensors")
    convert("packed", "b.gguf", "--to", "gguf")
    convert("own", "decoded", "--to", "dense")
finally:
    shutil.rmtree(folder)
