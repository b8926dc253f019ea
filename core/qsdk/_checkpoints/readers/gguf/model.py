"""From GGUF's keys and tensor names to transformers' config and module names."""

import math
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from qsdk._checkpoints.settings import Settings
from qsdk._checkpoints.stored import Stored
from qsdk._errors import CheckpointError

_CLASSES = {"llama": "LlamaForCausalLM", "qwen2": "Qwen2ForCausalLM", "qwen3": "Qwen3ForCausalLM"}
_TOP = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_IN_LAYER = {
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}


def module_name(stem: str, tensor: Stored) -> str:
    match = re.fullmatch(r"blk\.(\d+)\.(\w+)", stem)
    if match and match[2] in _IN_LAYER:
        return f"model.layers.{match[1]}.{_IN_LAYER[match[2]]}"
    if stem not in _TOP:
        raise tensor.error("has no place in the model that qsdk knows by this architecture")
    return _TOP[stem]


def row_order(stem: str, tensor: Stored, config: Mapping[str, Any]) -> Tensor | None:
    """llama.cpp interleaves the two halves of each rotary head in a Llama's queries and keys."""
    if config["model_type"] != "llama" or not stem.endswith((".attn_q", ".attn_k")):
        return None
    heads, size = config["num_attention_heads" if stem.endswith("q") else "num_key_value_heads"], config["head_dim"]
    if tensor.shape[0] != heads * size or size % 2:
        raise tensor.error(f"has {tensor.shape[0]} rows, but the header gives it {heads} heads of {size}")
    return torch.arange(heads * size, device="cpu").view(heads, size // 2, 2).transpose(1, 2).flatten()


def model_config(settings: Settings, tensors: Mapping[str, Stored]) -> dict[str, Any]:
    family = settings.word("general.architecture", among=_CLASSES)
    if "token_embd.weight" not in tensors:
        raise CheckpointError(f"{settings.where}: tensor token_embd.weight is missing")
    settings.integer(f"{family}.expert_count", among=(0,), default=0)
    hidden, heads = settings.integer(f"{family}.embedding_length"), settings.integer(f"{family}.attention.head_count")
    head_size = settings.integer(f"{family}.attention.key_length", default=hidden // heads)
    settings.integer(f"{family}.rope.dimension_count", among=(head_size,), default=head_size)
    config: dict[str, Any] = {
        "model_type": family,
        "architectures": [_CLASSES[family]],
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "hidden_size": hidden,
        "intermediate_size": settings.integer(f"{family}.feed_forward_length"),
        "num_hidden_layers": settings.integer(f"{family}.block_count"),
        "num_attention_heads": heads,
        "num_key_value_heads": settings.integer(f"{family}.attention.head_count_kv", default=heads),
        "head_dim": head_size,
        "max_position_embeddings": settings.integer(f"{family}.context_length"),
        "rms_norm_eps": settings.real(f"{family}.attention.layer_norm_rms_epsilon"),
        "rope_parameters": _rope(settings, family, head_size, tensors.get("rope_freqs.weight")),
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": "blk.0.attn_output.bias" in tensors,
        "mlp_bias": "blk.0.ffn_down.bias" in tensors,
    }
    for ours, theirs in (("bos", "bos"), ("eos", "eos"), ("pad", "padding")):
        token = settings.get(f"tokenizer.ggml.{theirs}_token_id")
        config[f"{ours}_token_id"] = token if type(token) is int and 0 <= token < config["vocab_size"] else None
    return config


def _rope(settings: Settings, family: str, head_size: int, divisors: Stored | None) -> dict[str, Any]:
    prefix = f"{family}.rope"
    theta = settings.real(f"{prefix}.freq_base", default=10000.0)
    if theta <= 0:
        raise settings.invalid(f"{prefix}.freq_base", theta, "a positive number")
    kind = settings.word(f"{prefix}.scaling.type", among=("none", "linear", "yarn"), default="linear")
    factor = settings.real(f"{prefix}.scaling.factor", f"{prefix}.scale_linear", default=1.0)
    rope: dict[str, Any] = {"rope_type": "default", "rope_theta": theta}
    if divisors:
        rope.update(_llama3_rope(divisors.expect((head_size // 2,), torch.float32), theta))
    elif kind != "none" and factor not in (0, 1):
        rope.update(rope_type=kind, factor=factor)
        if kind == "yarn":
            original = settings.integer(f"{prefix}.scaling.original_context_length", f"{family}.context_length")
            rope["original_max_position_embeddings"] = original
    return rope


def _llama3_rope(divisors: Stored, theta: float) -> dict[str, Any]:
    """The file holds only each frequency's divisor. transformers needs the rule, so check that it is Llama 3's."""
    stored = divisors.read().double()
    factor, low, high, context = stored.max().item(), 1.0, 4.0, 8192
    turns = context / (2 * math.pi) * theta ** -(torch.arange(len(stored), device="cpu").double() / len(stored))
    kept = ((turns - low) / (high - low)).clamp(0, 1)
    if not (factor >= 1 and torch.allclose(1 / stored, (1 - kept) / factor + kept, rtol=1e-4)):
        raise divisors.error("rescales the rotary frequencies by a rule that is not Llama 3's")
    rule = {"factor": factor, "low_freq_factor": low, "high_freq_factor": high}
    return {"rope_type": "llama3", **rule, "original_max_position_embeddings": context}
