"""A checkpoint's config as transformers would complete it.

It guesses nothing. A key that is missing raises KeyError, and the model is then left to transformers.
"""

from typing import Any

from qsdk._engine.families import WITH_TOWERS
from qsdk._engine.traits import Config, Unsupported

_SIZES = ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads", "head_dim")
_MOST_BLOCKS = 10_000
_SCALED_FROM = ("llama3", "yarn", "longrope")
_FIRST_CONTEXT = "original_max_position_embeddings"
# By the start of a model's type: those with defaults of their own, where the others have the plain value.
_OWN_HEAD_SIZE = ("gemma", "gpt_oss", "ministral3", "qwen3_5", "qwen3_vl_text")
_OWN_ROPE = ("gemma3", "gemma4", "gpt_oss", "ministral3", "olmo3", "phi3")
_ROPE_BY_LAYER = ("gemma3", "gemma4", "olmo3")
_PARTIAL_ROPE = ("qwen3_5_text", "qwen3_5_moe_text", "glm4_moe")  # whole names


def completed(given: Config, from_gguf: bool) -> dict[str, Any]:
    """That of its text."""
    config = _of_text(given)
    kind, blocks = config["model_type"], config["num_hidden_layers"]
    if blocks not in range(_MOST_BLOCKS):
        raise Unsupported("it has too many blocks")
    if kind != "qwen3" and not kind.startswith(_OWN_HEAD_SIZE):
        config["head_dim"] = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    if not all(type(config[name]) is int and config[name] > 0 for name in (*_SIZES, "max_position_embeddings")):
        raise Unsupported("a size is no positive integer")
    if from_gguf:  # the file has no key for these
        usual = {"hidden_act": "silu", "hidden_activation": "gelu_pytorch_tanh", "swiglu_alpha": 1.702}
        config = usual | {"sliding_window": None, "rope_interleave": True} | config
    if kind in ("qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "smollm3") and not config.get("use_sliding_window"):
        if "sliding_attention" in (config.get("layer_types") or ()):
            raise Unsupported("it has windows, and says that it does not")
        config |= {"sliding_window": None, "layer_types": ["full_attention"] * blocks}
    if kind == "gemma" and config["hidden_act"] == "gelu":  # the first models' name for its tanh form
        raise Unsupported("its activation is ambiguous")
    if kind.startswith("gemma4"):
        _complete_gemma4(config)
    return config | {"rope_parameters": _rope(config)}


def _of_text(given: Config) -> dict[str, Any]:
    (name,) = given["architectures"]
    if ("text_config" in given) != (name in WITH_TOWERS):
        raise Unsupported("it is of another class")
    causal = given["model_type"].removesuffix("_text").replace("_", "") + "forcausallm"
    if given.get("auto_map") or (name.lower().replace("_", "") != causal and name not in WITH_TOWERS):
        raise Unsupported("it is of another class")
    if name not in WITH_TOWERS:
        return {"tie_word_embeddings": given["model_type"].startswith("gemma"), **given}
    outer = {key: given[key] for key in ("tie_word_embeddings", "eos_token_id") if given.get(key) is not None}
    config = {**given["text_config"], **outer}
    if config["tie_word_embeddings"] != given["text_config"].get("tie_word_embeddings", config["tie_word_embeddings"]):
        raise Unsupported("it says both that its head is tied and that it is not")
    return config if WITH_TOWERS[name] else config | {"final_logit_softcapping": None}


def _complete_gemma4(config: dict[str, Any]) -> None:
    """As Google published it, the blocks with no window have their sizes under keys of their own."""
    if config["layer_types"][-1] != "full_attention":
        raise Unsupported("transformers changes the type of its last block")
    if "per_layer_config" not in config:
        own = {"head_dim": config["global_head_dim"]}
        if config["attention_k_eq_v"] and config["num_global_key_value_heads"]:
            own["num_key_value_heads"] = config["num_global_key_value_heads"]
        kinds = enumerate(config["layer_types"])
        config["per_layer_config"] = {index: own for index, kind in kinds if kind == "full_attention"}


def _rope(config: Config) -> dict[str, Any]:
    """Before its release 5, transformers had the base apart from the scaling."""
    kind = config["model_type"]
    if config.get("rope_parameters") and not {"rope_theta", "rope_scaling"} & config.keys():
        rope = dict(config["rope_parameters"])
    elif not config.get("rope_parameters") and not kind.startswith(_OWN_ROPE):
        rope = {"rope_theta": config["rope_theta"], **(config.get("rope_scaling") or {})}
        rope.setdefault("rope_type", rope.get("type", "default"))
    else:
        raise Unsupported("its rope needs converting")
    if ("rope_type" in rope) == kind.startswith(_ROPE_BY_LAYER):
        raise Unsupported("its rope needs converting")
    if "rope_type" not in rope:
        return rope
    if config.get("partial_rotary_factor") is not None:
        rope.setdefault("partial_rotary_factor", config["partial_rotary_factor"])
    if kind in _PARTIAL_ROPE and "partial_rotary_factor" not in rope:
        raise Unsupported("it does not say how much of a head turns")
    if rope["rope_type"] in _SCALED_FROM:
        outside = _FIRST_CONTEXT in config or kind == "phi3"  # which has it there by default
        rope[_FIRST_CONTEXT] = (config if outside else rope)[_FIRST_CONTEXT]
    return rope
