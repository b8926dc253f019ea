"""From GGUF's keys and tensor names to transformers' config and module names."""

import re
from collections.abc import Container, Mapping
from typing import Any

import torch
from torch import Tensor

from qsdk._checkpoints.readers.gguf.rope import rope_parameters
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
_STOP_TEXTS = {"<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>", "<|endoftext|>", "<|end_of_text|>"}
# Keys that only describe, or that belong to a rope rule which is not in use.
_IDLE = re.compile(r"vocab_size|tensor_data_layout|rope\.scaling\.(finetuned|yarn_(beta|attn)_\w+)")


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
        "rope_parameters": rope_parameters(settings, family, head_size, tensors.get("rope_freqs.weight")),
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": "blk.0.attn_output.bias" in tensors,
        "mlp_bias": "blk.0.ffn_down.bias" in tensors,
    }
    stops = _stop_tokens(settings, config["vocab_size"])
    config["eos_token_id"] = stops if len(stops) > 1 else next(iter(stops), None)
    for ours, theirs in (("bos", "bos"), ("pad", "padding")):
        config[f"{ours}_token_id"] = _token(settings, theirs, config["vocab_size"])
    _check_other_keys(settings, family, config)
    return config


def _token(settings: Settings, role: str, vocab_size: int) -> int | None:
    token = settings.get(f"tokenizer.ggml.{role}_token_id")
    return token if type(token) is int and 0 <= token < vocab_size else None


def _stop_tokens(settings: Settings, vocab_size: int) -> list[int]:
    """A file often gives only one of them a key, so llama.cpp also knows them by their text."""
    keyed = (_token(settings, role, vocab_size) for role in ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep"))
    texts = texts if isinstance(texts := settings.get("tokenizer.ggml.tokens"), list) else []
    named = (token for token, text in enumerate(texts[:vocab_size]) if text in _STOP_TEXTS)
    return list(dict.fromkeys(token for token in (*keyed, *named) if token is not None))


def _check_other_keys(settings: Settings, family: str, config: Mapping[str, Any]) -> None:
    """Any key of the architecture may change the result. One that was not read must have a value that does not."""
    size, context = config["head_dim"], config["max_position_embeddings"]
    neutral: dict[str, Container[Any]] = {
        "attention.value_length": (size,),
        **dict.fromkeys(("expert_used_count", "expert_group_count", "expert_group_used_count"), (0,)),
        **dict.fromkeys(("pooling_type", "nextn_predict_layers", "rope.scaling.alpha"), (0,)),
        "attention.causal": (True,),
        "attention.sliding_window": (0,),
        "embedding_length_out": (0, config["hidden_size"]),
    }
    if type(window := settings.raw.get(f"{family}.attention.sliding_window")) is int and window >= context:
        neutral["attention.sliding_window"] = (window,)
    for key in settings.unread():
        own, value = key.removeprefix(f"{family}."), settings.get(key)
        if (own != key or ".hadamard." in key) and not _IDLE.fullmatch(own) and value not in neutral.get(own, ()):
            problem = f"{key[:100]} is {str(value)[:80]!r}, which may change the result, and qsdk cannot honour it"
            raise CheckpointError(f"{settings.where}: {problem}")
