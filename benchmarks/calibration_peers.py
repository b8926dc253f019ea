"""The other quantizers that calibration.py and gguf_sizes.py measure. Each writes what `qsdk eval` reads."""

import subprocess
from pathlib import Path

import gguf
import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import qsdk
from qsdk._compat.transformers import is_conv1d


def bitsandbytes_nf4(name: str, path: Path) -> None:
    """Saved as dense weights with its values."""
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    for layer in model.base_model.modules():
        if isinstance(layer, nn.Linear) or is_conv1d(layer):
            weight = layer.weight.data if isinstance(layer, nn.Linear) else layer.weight.data.T
            weight.copy_(dequantize_4bit(*quantize_4bit(weight.contiguous(), blocksize=64, quant_type="nf4")))
    model.save_pretrained(path)


def auto_round(name: str, samples: Tensor, bits: int, path: Path) -> None:
    """Its default tuning, in float32, with a 16-bit scale for 32 weights. Saved as dense weights with its values."""
    from auto_round import AutoRound

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    data = {"dataset": list(samples.split(1)), "nsamples": len(samples), "seqlen": samples.shape[1]}
    running = {"device_map": "cpu", "amp": False, "enable_torch_compile": False, "low_cpu_mem_usage": False}
    tuner = AutoRound(model, AutoTokenizer.from_pretrained(name), bits=bits, group_size=32, **data, **running)
    state = tuner.quantize()[0].state_dict()
    plain = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    plain.load_state_dict({key: state[key] for key in plain.state_dict()})
    plain.save_pretrained(path)


def llama_cpp(name: str, samples: Tensor, kind: str, folder: Path, path: Path, dense_embedding: bool = True) -> None:
    """With an importance matrix from the samples."""
    dense, text, matrix = (folder / file for file in ("dense.gguf", "samples.txt", "importance.gguf"))
    if not matrix.exists():
        qsdk.export(name, dense, dtype=torch.float16)
        text.write_text("".join(AutoTokenizer.from_pretrained(name).batch_decode(samples)), "utf-8")
        batch = 2048 - 2048 % samples.shape[1]
        options = "-c", samples.shape[1], "-b", batch, "-ub", batch, "--parse-special", "--no-ppl"
        _run("llama-imatrix", "-m", dense, "-f", text, "-o", matrix, *options)
    embedding = ("--token-embedding-type", "f16") if dense_embedding else ()
    _run("llama-quantize", "--imatrix", matrix, *embedding, dense, path, kind)


def gguf_bits(path: Path) -> float:
    """As the file has them. qsdk holds the scales of K blocks in a little more."""
    matrices = [t for t in gguf.GGUFReader(path).tensors if t.name.startswith("blk.") and len(t.shape) == 2]
    return 8 * sum(int(t.n_bytes) for t in matrices) / sum(int(t.n_elements) for t in matrices)


def _run(*command: object) -> None:
    subprocess.run([*map(str, command)], check=True)
