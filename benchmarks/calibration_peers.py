"""The other quantizers that calibration.py measures. Each writes a checkpoint that `qsdk eval` reads."""

from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer


def bitsandbytes_nf4(name: str, path: Path) -> None:
    """Saved as dense weights with its values."""
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    for layer in model.base_model.modules():
        if isinstance(layer, nn.Linear) or type(layer).__name__ == "Conv1D":
            weight = layer.weight.data if isinstance(layer, nn.Linear) else layer.weight.data.T
            weight.copy_(dequantize_4bit(*quantize_4bit(weight.contiguous(), blocksize=64, quant_type="nf4")))
    model.save_pretrained(path)


def auto_round(name: str, samples: Tensor, bits: int, path: Path, steps: int = 200) -> None:
    """Its default tuning, in float32, with a 16-bit scale for 32 weights. Saved as dense weights with its values."""
    from auto_round import AutoRound

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    data = {"dataset": list(samples.split(1)), "nsamples": len(samples), "seqlen": samples.shape[1]}
    running = {"device_map": "cpu", "amp": False, "enable_torch_compile": False, "low_cpu_mem_usage": False}
    tuner = AutoRound(
        model, AutoTokenizer.from_pretrained(name), bits=bits, group_size=32, iters=steps, **data, **running
    )
    state = tuner.quantize()[0].state_dict()
    plain = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    plain.load_state_dict({key: state[key] for key in plain.state_dict()})
    plain.save_pretrained(path)
