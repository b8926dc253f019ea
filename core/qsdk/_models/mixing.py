"""Which scheme a layer takes when its model is given one of ggml's mixes."""

import re

from torch import nn

from qsdk._spec import mixes
from qsdk._spec.mixes import ALIASES, MIXES, Mix, Place

_ROLES = {
    "q_proj": mixes.QUERY,
    "k_proj": mixes.KEY,
    "v_proj": mixes.VALUE,
    "qkv_proj": mixes.VALUE,
    "in_proj_qkv": mixes.VALUE,
    "o_proj": mixes.OUTPUT,
    "gate_proj": mixes.GATE,
    "up_proj": mixes.UP,
    "gate_up_proj": mixes.UP,
    "down_proj": mixes.DOWN,
}


def mix_named(scheme: str) -> Mix | None:
    return MIXES.get(ALIASES.get(scheme, scheme))


def place_of(model: nn.Module, layer: str, role: str | None = None) -> Place:
    """Unless it is given, the role is told by the names of transformers' Llama. Other layers have none."""
    config = getattr(model, "config", None)
    config = config.get_text_config() if config is not None and hasattr(config, "get_text_config") else None
    heads = getattr(config, "num_attention_heads", None) or 1
    sharing = heads // (getattr(config, "num_key_value_heads", None) or heads)
    block = re.search(r"(?:^|\.)(\d+)\.", layer)
    role = role or _ROLES.get(layer.rpartition(".")[2], "")
    return Place(role, int(block[1]) if block else 0, getattr(config, "num_hidden_layers", None) or 1, sharing)
