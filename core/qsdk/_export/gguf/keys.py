"""From transformers' config to GGUF's keys. They are then read back, so that no setting is lost unnoticed."""

import array
import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from qsdk._checkpoints.readers.gguf.architecture import Architecture, Config
from qsdk._checkpoints.readers.gguf.architectures import ARCHITECTURES
from qsdk._checkpoints.readers.gguf.model import REAL_KEYS, describe_model
from qsdk._checkpoints.readers.gguf.rope import DIVISORS, LONG, SHORT
from qsdk._checkpoints.settings import Settings
from qsdk._checkpoints.stored import Stored
from qsdk._errors import InvalidValueError

_REAL = ("freq_base", "factor", "scale", "softcapping", "epsilon", "beta_", *REAL_KEYS)
# Settings that play no part in running a model, or that are written in a way of their own.
_BESIDE_THE_POINT = (
    "token_id", "dropout", "pdrop", "initializer_range", "use_cache", "router_", "pretraining_tp", "rope_parameters",
    "max_window_layers", "no_rope_layer_interval", "_bias", "max_position_embeddings", "sliding_window",
    "use_bidirectional_attention", "vocab_size_per_layer_input", "num_mtp_layers",
)  # fmt: skip


def architecture_of(text_config: Any) -> Architecture:
    kind, written = text_config.model_type, [each for each in ARCHITECTURES if each.writable]
    if found := next((each for each in written if kind in (each.model_type, *each.also)), None):
        return found
    known = ", ".join(sorted({name for each in written for name in (each.model_type, *each.also)}))
    raise InvalidValueError(f"qsdk writes GGUF files of {known}, and not of {kind}; use another --to")


def settings_of(text_config: Any) -> Config:
    config = text_config.to_dict()
    config |= {name: config[own] for name, own in text_config.attribute_map.items() if own in config}
    config["head_dim"] = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    return config


def model_keys(architecture: Architecture, text_config: Any) -> tuple[Config, dict[str, Tensor]]:
    """With the tensors that hold its rope rule."""
    config = settings_of(text_config)
    rope, tensors = _rope(text_config, config)
    own = architecture.written(config)
    keys = {
        "block_count": config["num_hidden_layers"],
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config.get("intermediate_size"),
        "attention.head_count": config["num_attention_heads"],
        "attention.head_count_kv": config["num_key_value_heads"],
        "attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        **dict.fromkeys(("attention.key_length", "attention.value_length"), config["head_dim"]),
        "vocab_size": config["vocab_size"],
        **rope,
        **{key: config[name] for name, key in architecture.keys.items()},
        **own,
    }
    if "attention.sliding_window" not in own and (window := _window(config)):  # up to there it changes nothing
        keys["context_length"] = window
    numbers = {
        key: float(value) if any(word in key for word in _REAL) and value is not None else value
        for key, value in keys.items()
    }
    named = {f"{architecture.family}.{key}": value for key, value in numbers.items() if value is not None}
    return {"general.architecture": architecture.family, **named}, tensors


def _window(config: Config) -> int | None:
    used = "sliding_attention" in (config.get("layer_types") or ["sliding_attention"])
    window = config.get("sliding_window")
    return window if used and window and window < config["max_position_embeddings"] else None


def _rope(text_config: Any, config: Config) -> tuple[Config, dict[str, Tensor]]:
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    by_layer = "full_attention" in config["rope_parameters"]
    rope = config["rope_parameters"]["full_attention"] if by_layer else config["rope_parameters"]
    kind, theta = rope["rope_type"], rope["rope_theta"]
    share = 1 if kind == "proportional" else rope.get("partial_rotary_factor", 1)
    keys = {"rope.freq_base": theta, "rope.dimension_count": int(config["head_dim"] * share)}
    if kind == "default":
        return keys, {}
    if kind == "linear":
        return keys | {"rope.scaling.type": kind, "rope.scaling.factor": rope["factor"]}, {}
    if kind not in ("yarn", "longrope", "llama3", "proportional"):
        raise InvalidValueError(f"GGUF has no form for the rope rule {kind!r}")
    last = text_config.per_layer_config[-1] if config.get("per_layer_config") else text_config
    frequencies, gain = ROPE_INIT_FUNCTIONS[kind](last, device="cpu", layer_type="full_attention" if by_layer else None)
    scaling = {"original_context_length": rope.get("original_max_position_embeddings"), "attn_factor": gain}
    if kind == "yarn":
        factor = rope.get("factor") or config["max_position_embeddings"] / scaling["original_context_length"]
        scaling |= {f"yarn_{name}": rope.get(name) for name in ("beta_fast", "beta_slow")}
        scaling |= {"type": kind, "factor": factor, "yarn_truncate": rope.get("truncate", True)}
        scaling["attn_factor"], tensors = gain / (1 + 0.1 * math.log(max(factor, 1))), {}
    elif kind == "longrope":
        short, long = (torch.tensor(rope[f"{n}_factor"], dtype=torch.float32, device="cpu") for n in ("short", "long"))
        tensors = {DIVISORS: short} if torch.equal(short, long) and share == 1 else {SHORT: short, LONG: long}
    else:
        plain = theta ** -(torch.arange(len(frequencies), device="cpu").double() / len(frequencies))
        divisors = (plain / frequencies).clamp(max=1e30).float()
        scaling, tensors = {}, {DIVISORS: divisors.masked_fill((divisors - 1).abs() < 1e-6, 1)}
    return keys | {f"rope.scaling.{name}": value for name, value in scaling.items()}, tensors


def passed_over(keys: Config) -> list[str]:
    """The keys that change this model's results, and that llama.cpp does not read, though its converter writes them."""
    family, usual = keys["general.architecture"], dict[str, Any]({"rope.scaling.yarn_truncate": True})
    if family != "mistral3":
        usual |= {"rope.scaling.yarn_beta_fast": 32, "rope.scaling.yarn_beta_slow": 1}
    usual["attention.rope_pattern"] = [index % 4 != 3 for index in range(keys[f"{family}.block_count"])]
    found = [key for key, value in usual.items() if keys.get(f"{family}.{key}", value) != value]
    slides = 0 < keys.get("phi3.attention.sliding_window", 0) < keys.get("phi3.context_length", 0)
    return found + ["attention.sliding_window"] * slides


def unsupported(family: str, config: Config) -> list[str]:
    """Settings of transformers' that llama.cpp's model of that family cannot have."""
    biased = family in ("llama", "mistral3", "granite", "gpt-oss", "glm4moe")
    found = [name for name in ("attention_bias", "mlp_bias") if config.get(name) and not biased]
    tied = config.get("tie_word_embeddings")
    if family in (("olmo2", "qwen2moe", "gpt-oss") if tied else ("gemma2",)):
        found.append("tie_word_embeddings")
    if family == "gemma2" and not config["final_logit_softcapping"]:
        found.append("final_logit_softcapping")
    square = config["head_dim"] * config["num_attention_heads"] == config["hidden_size"]
    if family in ("olmo2", "qwen2", "qwen2moe", "phi3") and not square:
        found.append("head_dim")
    return [f"{name}={config.get(name)}" for name in found]


def as_read(keys: Config) -> Settings:
    """As the reader would find them in the file."""

    def stored(value: Any) -> Any:
        is_numbers = isinstance(value, list) and not any(isinstance(item, str) for item in value[:1])
        return array.array("f" if any(isinstance(n, float) for n in value[:1]) else "i", value) if is_numbers else value

    return Settings({key: stored(value) for key, value in keys.items()}, "the GGUF file")


def check_nothing_lost(text_config: Any, keys: Config, tensors: Mapping[str, Stored]) -> None:
    import transformers

    values = describe_model(as_read(keys), tensors)[1]
    back, wanted = settings_of(transformers.AutoConfig.for_model(**values)), settings_of(text_config)
    common = {field.name for field in dataclasses.fields(transformers.PreTrainedConfig)}
    for name in (field.name for field in dataclasses.fields(text_config) if field.name not in common):
        ours, theirs = wanted.get(name), back.get(name)
        close = isinstance(ours, float) and isinstance(theirs, int | float) and math.isclose(ours, theirs, rel_tol=1e-6)
        idle = any(word in name for word in _BESIDE_THE_POINT) or (name == "layer_types" and _window(wanted))
        if not (close or idle or ours == theirs or not (ours or theirs)):
            raise InvalidValueError(f"GGUF has no form for this model's {name}={ours!r}, and would mean {theirs!r}")
    if wanted.get("use_bidirectional_attention") in (True, "all"):
        raise InvalidValueError("qsdk writes GGUF files only of models whose attention is causal")
