"""The families of models that the engine runs. A test holds each to transformers' own model.

An entry reads a config with `[]`, so that a key which is missing is never guessed.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from qsdk._engine.traits import Config, Mixture, Norms, Traits, Unsupported
from qsdk._spec.steps import Gate

_FOUR_NORMS = Norms(
    "input_layernorm", "post_attention_layernorm", "pre_feedforward_layernorm", "post_feedforward_layernorm"
)
_NORMS_AFTER = Norms(None, "post_attention_layernorm", None, "post_feedforward_layernorm")


def _blocks(c: Config) -> range:
    return range(c["num_hidden_layers"])


def _blocks_of(c: Config, kind: str) -> list[int]:
    return [index for index in _blocks(c) if c["layer_types"][index] == kind]


def _windows(c: Config) -> list[int | None]:
    return [c["sliding_window"] if c["layer_types"][index] == "sliding_attention" else None for index in _blocks(c)]


def _one_window(c: Config) -> list[int | None]:
    return [c["sliding_window"]] * c["num_hidden_layers"]


def _biases(c: Config, letters: str = "qkvo") -> str:
    return letters if c.get("attention_bias") else ""


def _plain(c: Config, **traits: Any) -> Traits:
    return Traits(c["hidden_act"], **traits)


def _llama(c: Config, **traits: Any) -> Traits:
    return _plain(c, biases=_biases(c), network_bias=bool(c.get("mlp_bias")), **traits)


def _mixtral(c: Config) -> Mixture:
    return Mixture(c["num_local_experts"], c["num_experts_per_tok"], c["intermediate_size"])


def _ministral3(c: Config) -> Traits:
    rope = c["rope_parameters"]
    gain, period = rope["llama_4_scaling_beta"], rope["original_max_position_embeddings"]
    return _plain(c, windows=_one_window(c), query_gain=gain, query_period=period)


def _granite(c: Config) -> Traits:
    scales = {"embedding_scale": c["embedding_multiplier"], "residual_scale": c["residual_multiplier"]}
    return _llama(c, score_scale=c["attention_multiplier"], logit_scale=1 / c["logits_scaling"], **scales)


def _smollm3(c: Config) -> Traits:
    unturned = [index for index in _blocks(c) if not c["no_rope_layers"][index]]  # the key's name says the opposite
    return _llama(c, unturned_blocks=unturned, windows=_windows(c))


def _olmo2(c: Config, **traits: Any) -> Traits:
    return _plain(c, biases=_biases(c), norms=_NORMS_AFTER, head_norms="together", **traits)


def _qwen3(c: Config, **traits: Any) -> Traits:
    return _plain(c, biases=_biases(c), head_norms="each", **traits)


def _qwen35(c: Config, **traits: Any) -> Traits:
    recurrent = _blocks_of(c, "linear_attention")
    return _qwen3(c, norm_offset=1.0, gated=True, partial_rope=True, recurrent_blocks=recurrent, **traits)


def _qwen_experts(c: Config, normalized: bool = True, shared: bool = False) -> Mixture:
    sparse = _blocks(c)[(step := c.get("decoder_sparse_step", 1)) - 1 :: step]
    plain = {*_blocks(c)} - {*sparse} | {*(c.get("mlp_only_layers") or ())}
    count = c.get("num_local_experts") or c["num_experts"]
    mixture = Mixture(count, c["num_experts_per_tok"], c["moe_intermediate_size"], normalized, plain)
    if not shared:
        return mixture
    return replace(mixture, shared="shared_expert", shared_size=c["shared_expert_intermediate_size"], shared_gate=True)


def _gemma(c: Config, activation: str, **traits: Any) -> Traits:
    return Traits(activation, embedding_scale=math.sqrt(c["hidden_size"]), biases=_biases(c), **traits)


def _later_gemma(c: Config, **traits: Any) -> Traits:
    cap = c["final_logit_softcapping"]
    return _gemma(c, c["hidden_activation"], norms=_FOUR_NORMS, windows=_windows(c), logit_cap=cap, **traits)


def _gemma2(c: Config, **traits: Any) -> Traits:
    return _later_gemma(c, norm_offset=1.0, score_scale=c["query_pre_attn_scalar"] ** -0.5, **traits)


def _gemma4(c: Config) -> Traits:
    sharing, mixture = c["num_kv_shared_layers"], None
    settings = {int(index): dict(own) for index, own in c["per_layer_config"].items()}
    if any(own.keys() - {"head_dim", "num_key_value_heads"} for own in settings.values()):
        raise Unsupported("its layers have settings of their own")
    if c["hidden_size_per_layer_input"] and c["vocab_size_per_layer_input"] != c["vocab_size"]:
        raise Unsupported("only some of its tokens have inputs for each layer")
    for index in _blocks(c)[len(_blocks(c)) - sharing :] if c["use_double_wide_mlp"] else ():
        settings.setdefault(index, {})["intermediate_size"] = 2 * c["intermediate_size"]
    if c.get("enable_moe_block"):
        mixture = Mixture(c["num_experts"], c["top_k_experts"], c["moe_intermediate_size"], beside_network=True)
    return _later_gemma(
        c, score_scale=1.0, head_norms="each", value_norm=True, block_scales=True, block_settings=settings,
        layer_input_size=c["hidden_size_per_layer_input"], sharing_blocks=sharing, mixture=mixture,
        keys_as_values=_blocks_of(c, "full_attention") if c["attention_k_eq_v"] else (),
    )  # fmt: skip


def _gpt_oss(c: Config) -> Traits:
    gate = Gate(c["swiglu_alpha"], limit=c["swiglu_limit"], offset=1.0, interleaved=True)
    mixture = replace(_mixtral(c), router="router", biased=True, gate=gate)
    return Traits("silu", biases="qkvo" * c["attention_bias"], windows=_windows(c), sinks=True, mixture=mixture)


def _deepseek_experts(c: Config, **traits: Any) -> Mixture:
    size = c["moe_intermediate_size"]
    return Mixture(
        c["n_routed_experts"], c["num_experts_per_tok"], size, float32_router=True, scale=c["routed_scaling_factor"],
        shared="shared_experts", shared_size=size * c["n_shared_experts"], **traits,
    )  # fmt: skip


def _sigmoid_experts(c: Config, plain_blocks: list[int] | None = None) -> Mixture:
    plain = range(c["first_k_dense_replace"]) if plain_blocks is None else plain_blocks
    groups = {"groups": c["n_group"], "top_groups": c["topk_group"]}
    return _deepseek_experts(c, sigmoid=True, normalized=bool(c["norm_topk_prob"]), plain_blocks=plain, **groups)


def _latent(c: Config, mixture: Mixture, interleaved: bool, **traits: Any) -> Traits:
    """Its YaRN scales all of a score, and not only the part that turns."""
    rope, scale = c["rope_parameters"], (c["qk_nope_head_dim"] + c["qk_rope_head_dim"]) ** -0.5
    if rope["rope_type"] != "default" and rope.get("mscale_all_dim"):
        scale *= (1 + 0.1 * rope["mscale_all_dim"] * math.log(max(rope["factor"], 1))) ** 2
    order = "interleaved" if interleaved else "halves"
    return _plain(c, biases=_biases(c), latent=order, score_scale=scale, mixture=mixture, **traits)


def _deepseek_v2(c: Config) -> Traits:
    groups = {} if c["topk_method"] == "greedy" else {"groups": c["n_group"], "top_groups": c["topk_group"]}
    mixture = _deepseek_experts(c, normalized=False, plain_blocks=range(c["first_k_dense_replace"]), **groups)
    return _latent(c, mixture, interleaved=True, network_bias=bool(c.get("mlp_bias")))


def _glm4_moe(c: Config) -> Traits:
    norms = "each" if c["use_qk_norm"] else None
    return _plain(c, biases=_biases(c, "qkv"), head_norms=norms, partial_rope=True, mixture=_sigmoid_experts(c))


def _glm4_moe_lite(c: Config) -> Traits:
    plain = [index for index in _blocks(c) if c["mlp_layer_types"][index] != "sparse"]
    return _latent(c, _sigmoid_experts(c, plain), c["rope_interleave"])


FAMILIES: dict[str, Callable[[Config], Traits]] = {
    "llama": _llama,
    "mistral": lambda c: _plain(c, windows=_one_window(c)),
    "mixtral": lambda c: _plain(c, windows=_one_window(c), mixture=_mixtral(c)),
    "ministral3": _ministral3,
    "phi3": lambda c: _plain(c, windows=_one_window(c), partial_rope=True),
    "granite": _granite,
    "smollm3": _smollm3,
    "olmo2": _olmo2,
    "olmo3": lambda c: _olmo2(c, windows=_windows(c)),
    "qwen2": lambda c: _plain(c, biases="qkv", windows=_windows(c)),
    "qwen2_moe": lambda c: _plain(
        c, biases="qkv" * c.get("qkv_bias", True), windows=_windows(c),
        mixture=_qwen_experts(c, c["norm_topk_prob"], shared=True),
    ),
    "qwen3": lambda c: _qwen3(c, windows=_windows(c)),
    "qwen3_moe": lambda c: _qwen3(c, windows=_one_window(c), mixture=_qwen_experts(c, c["norm_topk_prob"])),
    "qwen3_vl_text": _qwen3,  # for text, every section of its rope turns by the same position
    "qwen3_vl_moe_text": lambda c: _qwen3(c, mixture=_qwen_experts(c)),
    "qwen3_5_text": _qwen35,
    "qwen3_5_moe_text": lambda c: _qwen35(c, mixture=replace(_qwen_experts(c, shared=True), plain_blocks=())),
    "gemma": lambda c: _gemma(c, c["hidden_act"], norm_offset=1.0),
    "gemma2": lambda c: _gemma2(c, score_cap=c["attn_logit_softcapping"]),
    "gemma3_text": lambda c: _gemma2(c, head_norms="each"),
    "gemma4_text": _gemma4,
    "gemma4_unified_text": lambda c: _gemma4({**c, "hidden_size_per_layer_input": 0, "enable_moe_block": False}),
    "gpt_oss": _gpt_oss,
    "deepseek_v2": _deepseek_v2,
    "deepseek_v3": lambda c: _latent(c, _sigmoid_experts(c), c["rope_interleave"]),
    "glm4_moe": _glm4_moe,
    "glm4_moe_lite": _glm4_moe_lite,
}  # fmt: skip

# The classes that have a tower for images or sound beside one of those, and whether each applies its cap to the logits.
WITH_TOWERS = {
    "Gemma3ForConditionalGeneration": False,
    "Gemma4ForConditionalGeneration": True,
    "Gemma4UnifiedForConditionalGeneration": True,
    "LlavaForConditionalGeneration": False,
    "Mistral3ForConditionalGeneration": False,
    "Qwen3VLForConditionalGeneration": False,
    "Qwen3VLMoeForConditionalGeneration": False,
    "Qwen3_5ForConditionalGeneration": False,
    "Qwen3_5MoeForConditionalGeneration": False,
}


def traits_of(config: Config) -> Traits:
    if config["model_type"] not in FAMILIES:
        raise Unsupported(f"{config['model_type']} is not among the families that qsdk's decoder has")
    if not config.get("is_causal", True) or config.get("use_bidirectional_attention") not in (None, False, "vision"):
        raise Unsupported("its attention is not causal")
    traits = FAMILIES[config["model_type"]](config)
    if config.get("per_layer_config") and not traits.block_settings:
        raise Unsupported("its layers have settings of their own")
    return traits
