"""What a description of an architecture can say. architectures.py has the descriptions."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qsdk._checkpoints.readers.gguf.header import Header

Config = dict[str, Any]  # transformers' config.json

# A name is the file's without its block's number, and without its last part if that is the same in transformers.
TOP_NAMES = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
BLOCK_NAMES = {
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


class Move(NamedTuple):
    """From a file's tensor to transformers'. Only a tensor that is not quantized can change its values or shape."""

    rows: Tensor | None = None  # row i is the file's row `rows[i]`
    columns: Tensor | None = None
    values: tuple[Callable[[Tensor], Tensor], Callable[[Tensor], Tensor]] | None = None  # in float32; there and back
    shape: Callable[[tuple[int, ...]], tuple[int, ...]] | None = None  # it only adds sides of 1


def _heights(name: str, config: Config) -> dict[str, int] | None:
    queries, keys = (config[f"num_{kind}_heads"] * config["head_dim"] for kind in ("attention", "key_value"))
    return {"attn_q": queries, "attn_k": keys, "attn_v": keys} if name == "attn_qkv" else None


@dataclass(frozen=True)
class Architecture:
    """How it differs from a Llama whose tensors are stored as they are."""

    family: str  # general.architecture
    model_type: str
    model_class: str
    when: Callable[[Header], bool] = lambda header: True  # where several models share a family
    keys: Mapping[str, str] = field(default_factory=dict)  # settings that are a positive number's key
    fixed: Mapping[str, Any] = field(default_factory=dict)  # settings that no key gives
    settings: Callable[[Header, Config], Config] = lambda header, config: {}  # any others, given those so far
    written: Callable[[Config], Config] = lambda config: {}  # the keys from which `settings` gets them back
    writable: bool = True
    also: tuple[str, ...] = ()  # other model types that may be the same model, and then are written as this one
    names: Mapping[str, str] = field(default_factory=dict)  # within a block
    top_names: Mapping[str, str] = field(default_factory=dict)
    moves: Callable[[str, Config], Move] = lambda name, config: Move()
    # For a tensor that has no name of its own, those that it holds, one above the other, with their heights.
    merged: Callable[[str, Config], dict[str, int] | None] = _heights


def numbers(*shape: int) -> Tensor:
    return torch.arange(torch.Size(shape).numel(), device="cpu").view(shape)
