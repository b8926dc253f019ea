"""The other quantizers that calibration.py measures. Each writes a checkpoint that `qsdk eval` reads."""

import json
import subprocess
from pathlib import Path

import gguf
import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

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


def llama_cpp(name: str, samples: Tensor, kind: str, folder: Path, path: Path) -> None:
    """With an importance matrix. The embedding, which is also the head, stays dense, as it does for the others."""
    dense, text, matrix = (folder / file for file in ("dense.gguf", "samples.txt", "importance.gguf"))
    if not matrix.exists():
        _write_gguf(name, dense)
        text.write_text("".join(AutoTokenizer.from_pretrained(name).batch_decode(samples)), "utf-8")
        _run(
            "llama-imatrix",
            "-m",
            dense,
            "-f",
            text,
            "-o",
            matrix,
            "-c",
            samples.shape[1],
            "--parse-special",
            "--no-ppl",
        )
    _run("llama-quantize", "--imatrix", matrix, "--token-embedding-type", "f16", dense, path, kind)


def gguf_bits(path: Path) -> float:
    """As the file has them. qsdk holds the scales of K blocks in a little more."""
    matrices = [t for t in gguf.GGUFReader(path).tensors if t.name.startswith("blk.") and len(t.shape) == 2]
    return 8 * sum(int(t.n_bytes) for t in matrices) / sum(int(t.n_elements) for t in matrices)


def _run(*command: object) -> None:
    subprocess.run([*map(str, command)], check=True)


def _write_gguf(name: str, path: Path) -> None:
    """For SmolLM2."""
    model, words = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), AutoTokenizer.from_pretrained(name)
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(words.convert_ids_to_tokens(list(range(config.vocab_size))))
    kinds, special = gguf.TokenType, words.added_tokens_decoder
    writer.add_token_types([kinds.CONTROL if i in special else kinds.NORMAL for i in range(config.vocab_size)])
    writer.add_token_merges([*map(" ".join, json.loads(words.backend_tokenizer.to_str())["model"]["merges"])])
    writer.add_bos_token_id(words.bos_token_id)
    writer.add_eos_token_id(words.eos_token_id)
    writer.add_add_bos_token(False)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for key, weight in model.requires_grad_(False).named_parameters():
        if key.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp rotates neighbours, and not halves
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        stored = weight.half() if weight.dim() == 2 else weight
        writer.add_tensor(names.get_name(key, try_suffixes=(".weight",)), stored.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
