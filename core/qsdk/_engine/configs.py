"""A checkpoint's config as transformers would complete it, and the tensors that it then calls for.

It guesses nothing. A key that is missing raises KeyError, and the model is then left to transformers.
"""

from collections.abc import Container, Iterator, Mapping
from typing import Any

from qsdk._engine.families import FAMILIES, Unsupported

Config = dict[str, Any]
Shapes = Iterator[tuple[str, tuple[int, ...]]]
_SIZES = ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads", "head_dim")
_SCALED_FROM = ("llama3", "yarn", "longrope")
_FIRST_CONTEXT = "original_max_position_embeddings"


def completed(given: Mapping[str, Any], from_gguf: bool) -> Config:
    config, kind = dict(given), given["model_type"]
    named = kind.removesuffix("_text").replace("_", "") + "forcausallm"
    if [name.lower() for name in config["architectures"]] != [named] or config.get("auto_map"):
        raise Unsupported("it is of another class")
    family = FAMILIES[kind]
    if kind not in ("qwen3", "gpt_oss") and not family.gemma:  # those have a size of their own by default
        config["head_dim"] = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    if not all(type(config[name]) is int and config[name] > 0 for name in (*_SIZES, "max_position_embeddings")):
        raise Unsupported("a size is no positive integer")
    if from_gguf:  # the file has no key for these
        usual = {family.activation: "gelu_pytorch_tanh" if family.gemma else "silu", "swiglu_alpha": 1.702}
        config = usual | {"sliding_window": None} | config
    if kind.startswith("qwen") and not config.get("use_sliding_window"):
        config |= {"sliding_window": None, "layer_types": ["full_attention"] * config["num_hidden_layers"]}
    if kind == "gemma" and config["hidden_act"] == "gelu":  # the first models' name for its tanh form
        raise Unsupported("its activation is ambiguous")
    return config | {"rope_parameters": _rope(config)}


def _rope(config: Config) -> Config:
    """Before its release 5, transformers had the base apart from the scaling."""
    if config.get("rope_parameters") and not {"rope_theta", "rope_scaling"} & config.keys():
        rope = dict(config["rope_parameters"])
    elif not config.get("rope_parameters") and config["model_type"] not in ("gemma3_text", "phi3", "gpt_oss"):
        rope = {"rope_theta": config["rope_theta"], **(config.get("rope_scaling") or {})}
        rope.setdefault("rope_type", rope.get("type", "default"))
    else:
        raise Unsupported("its rope needs converting")
    if "rope_type" not in rope:  # it has one for each type of layer
        return rope
    if config["model_type"] == "gemma3_text":
        raise Unsupported("its rope needs converting")
    if config.get("partial_rotary_factor") is not None:
        rope.setdefault("partial_rotary_factor", config["partial_rotary_factor"])
    if rope["rope_type"] in _SCALED_FROM:
        outside = _FIRST_CONTEXT in config or config["model_type"] == "phi3"  # which has it there by default
        rope[_FIRST_CONTEXT] = (config if outside else rope)[_FIRST_CONTEXT]
    return rope


def tensor_shapes(config: Config, present: Container[str]) -> Shapes:
    """Of every tensor that it must have. Where projections may be joined or apart, it goes by those `present`."""
    width, family = config["hidden_size"], FAMILIES[config["model_type"]]
    yield "model.embed_tokens.weight", (config["vocab_size"], width)
    yield "lm_head.weight", (config["vocab_size"], width)
    yield "model.norm.weight", (width,)
    norms = ("input", "post_attention", "pre_feedforward", "post_feedforward")[: 4 if family.four_norms else 2]
    for index in range(config["num_hidden_layers"]):
        block = f"model.layers.{index}"
        yield from ((f"{block}.{name}_layernorm.weight", (width,)) for name in norms)
        yield from _attention(config, f"{block}.self_attn", present)
        yield from _feed_forward(config, index, f"{block}.mlp", present)


def _linear(name: str, shape: tuple[int, ...], bias: object = False) -> Shapes:
    yield f"{name}.weight", shape
    if bias:
        yield f"{name}.bias", shape[:-1]


def _attention(config: Config, name: str, present: Container[str]) -> Shapes:
    family, width, size = FAMILIES[config["model_type"]], config["hidden_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * size, config["num_key_value_heads"] * size
    if queries % keys:
        raise Unsupported("its heads do not share keys evenly")
    biases, joined = "qkvo" if config.get("attention_bias") else family.biases, f"{name}.qkv_proj.weight" in present
    for letters, height in ({"qkv": queries + 2 * keys} if joined else {"q": queries, "k": keys, "v": keys}).items():
        yield from _linear(f"{name}.{letters}_proj", (height, width), letters in biases)
    yield from _linear(f"{name}.o_proj", (width, queries), "o" in biases)
    yield from ((f"{name}.{letter}_norm.weight", (size,)) for letter in "qk" * family.head_norms)
    if family.clamped_experts:
        yield f"{name}.sinks", (config["num_attention_heads"],)


def _network(name: str, sides: tuple[int, ...], bias: object, present: Container[str]) -> Shapes:
    *experts, inner, width = sides
    heights = {"gate_up": 2 * inner} if f"{name}.gate_up_proj.weight" in present else {"gate": inner, "up": inner}
    for part, height in heights.items():
        yield from _linear(f"{name}.{part}_proj", (*experts, height, width), bias)
    yield from _linear(f"{name}.down_proj", (*experts, width, inner), bias)


def _feed_forward(config: Config, index: int, name: str, present: Container[str]) -> Shapes:
    width, clamped = config["hidden_size"], FAMILIES[config["model_type"]].clamped_experts
    is_plain = index in (config.get("mlp_only_layers") or ()) or (index + 1) % config.get("decoder_sparse_step", 1)
    if is_plain or config["model_type"] not in ("mixtral", "qwen2_moe", "qwen3_moe", "gpt_oss"):
        yield from _network(name, (config["intermediate_size"], width), config.get("mlp_bias"), present)
        return
    count = config.get("num_local_experts") or config["num_experts"]
    if not 0 < config["num_experts_per_tok"] <= count:
        raise Unsupported("it chooses more experts than it has")
    inner = config["moe_intermediate_size" if config["model_type"].startswith("qwen") else "intermediate_size"]
    yield from _linear(f"{name}.router" if clamped else f"{name}.gate", (count, width), clamped)
    yield from _network(f"{name}.experts", (count, inner, width), clamped, present)
    if config["model_type"] == "qwen2_moe":
        yield from _network(f"{name}.shared_expert", (config["shared_expert_intermediate_size"], width), False, present)
        yield from _linear(f"{name}.shared_expert_gate", (1, width))
