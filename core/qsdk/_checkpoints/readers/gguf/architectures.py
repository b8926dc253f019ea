"""Every architecture that qsdk reads. A new one is an entry in ARCHITECTURES, and touches nothing else."""

import math
from dataclasses import replace

import torch

from qsdk._checkpoints.readers.gguf import deepseek
from qsdk._checkpoints.readers.gguf.architecture import Architecture, Config, Move, numbers
from qsdk._checkpoints.readers.gguf.header import Header
from qsdk._checkpoints.readers.gguf.rope import rotary_part


def _interleaved(name: str, config: Config) -> Move:
    """llama.cpp interleaves the two halves of each rotary head."""
    heads = {"attn_q": "num_attention_heads", "attn_k": "num_key_value_heads"}.get(name.partition(".")[0])
    return Move(rows=numbers(config[heads], config["head_dim"] // 2, 2).mT.flatten()) if heads else Move()


def _raised_norms(name: str, config: Config) -> Move:
    """transformers adds 1 to these weights as it runs, and the file has done so already."""
    return Move(values=(lambda w: w - 1, lambda w: w + 1)) if name.endswith("norm.weight") else Move()


def _shared_gate(name: str, config: Config) -> Move:
    return Move(shape=lambda shape: (1, math.prod(shape))) if name == "ffn_gate_inp_shexp.weight" else Move()


def _windows(header: Header, period: int) -> Config:
    window = header.count("attention.sliding_window")
    slides = header.pattern("attention.sliding_window_pattern", period)
    kinds = ["sliding_attention" if window and flag else "full_attention" for flag in slides]
    return {"layer_types": kinds} | ({"sliding_window": window} if window else {})


def _window_keys(config: Config) -> Config:
    slides = [kind == "sliding_attention" for kind in config["layer_types"]]
    return {
        "attention.sliding_window": config["sliding_window"],
        "attention.sliding_window_pattern": slides,
        "rope.freq_base_swa": config["rope_parameters"].get("sliding_attention", {}).get("rope_theta"),
        "final_logit_softcapping": config.get("final_logit_softcapping"),
    }


def _by_window(header: Header, config: Config, local_theta: float) -> Config:
    """Layers with a window are never scaled."""
    local = {"rope_type": "default", "rope_theta": header.positive("rope.freq_base_swa", default=local_theta)}
    return {"rope_parameters": {"full_attention": config["rope_parameters"], "sliding_attention": local}}


def _gemma(header: Header, config: Config, depth_of_27b: int) -> Config:
    """No key gives the queries' scale. llama.cpp too knows the one model that differs by its depth."""
    wide = config["hidden_size"] // config["num_attention_heads"]
    return {
        "query_pre_attn_scalar": wide if config["num_hidden_layers"] == depth_of_27b else config["head_dim"],
        "final_logit_softcapping": header.real("final_logit_softcapping", default=0.0) or None,
    }


def _gemma2(header: Header, config: Config) -> Config:
    cap = header.real("attn_logit_softcapping", default=50.0) or None
    return _gemma(header, config, 46) | _windows(header, 2) | {"attn_logit_softcapping": cap}


def _gemma2_keys(config: Config) -> Config:
    return _window_keys(config) | {"attn_logit_softcapping": config["attn_logit_softcapping"]}


def _gemma3(header: Header, config: Config) -> Config:
    return _gemma(header, config, 62) | _windows(header, 6) | _by_window(header, config, 1e4)


def _gemma4(header: Header, config: Config) -> Config:
    windows, size = _windows(header, 6), header.integer("attention.key_length_swa")
    for key in ("attention.value_length_swa", "rope.dimension_count_swa"):
        header.integer(key, among=(size,), default=size)
    heads = header.each("attention.head_count_kv") or [config["num_key_value_heads"]] * header.blocks
    wide = [index for index, kind in enumerate(windows["layer_types"]) if kind == "full_attention"]
    if not wide or wide[-1] != header.blocks - 1:
        raise header.invalid("attention.sliding_window_pattern", "a last block with no window")
    settings = {
        "head_dim": size,
        "per_layer_config": {str(i): {"head_dim": config["head_dim"], "num_key_value_heads": heads[i]} for i in wide},
        "attention_k_eq_v": not {f"blk.{wide[0]}.attn_{name}.weight" for name in ("v", "qkv")} & header.tensors.keys(),
        "num_kv_shared_layers": header.count("attention.shared_kv_layers", header.blocks - 1),
        "use_double_wide_mlp": len(set(header.each("feed_forward_length") or ())) > 1,
        "hidden_size_per_layer_input": header.count("embedding_length_per_layer_input"),
        "vocab_size_per_layer_input": header.tensors.get(f"per_layer_{_EMBEDDING}", header.tensors[_EMBEDDING]).shape[
            0
        ],
        "final_logit_softcapping": header.real("final_logit_softcapping", default=0.0) or None,
    }
    if header.count("expert_count"):
        settings |= {"enable_moe_block": True, **{name: header.integer(key) for name, key in _GEMMA4_EXPERTS.items()}}
    return settings | windows | _by_window(header, config, 1e4)


def _gemma4_keys(config: Config) -> Config:
    """Its widest heads count as the usual ones."""
    count, own = config["num_hidden_layers"], {int(index): each for index, each in config["per_layer_config"].items()}
    blocks = [config | own.get(index, {}) for index in range(count)]
    first_wide = count - config["num_kv_shared_layers"] * config["use_double_wide_mlp"]
    sizes = ("attention.key_length", "attention.value_length", "rope.dimension_count")
    return _window_keys(config) | {
        **dict.fromkeys(sizes, blocks[-1]["head_dim"]),
        **dict.fromkeys((f"{key}_swa" for key in sizes), config["head_dim"]),
        "attention.head_count_kv": [block["num_key_value_heads"] for block in blocks],
        "feed_forward_length": [config["intermediate_size"] * (1 + (index >= first_wide)) for index in range(count)],
        "final_logit_softcapping": config["final_logit_softcapping"] or 0,  # with no key, llama.cpp takes 30
        "attention.shared_kv_layers": config["num_kv_shared_layers"],
        "embedding_length_per_layer_input": config["hidden_size_per_layer_input"],
        **{key: config[name] for name, key in _GEMMA4_EXPERTS.items() if config["enable_moe_block"]},
    }


def _gpt_oss(header: Header, config: Config) -> Config:
    # Files from before that key are of OpenAI's models, which do not truncate.
    rope = config["rope_parameters"]
    return _windows(header, 2) | {
        "rope_parameters": {"truncate": False, **rope} if rope["rope_type"] == "yarn" else rope
    }


def _mistral3(header: Header, config: Config) -> Config:
    context = header.integer("rope.scaling.original_context_length", default=config["max_position_embeddings"])
    beta = header.real("attention.temperature_scale", default=0.0)
    own = {"llama_4_scaling_beta": beta, "original_max_position_embeddings": context}
    return {"rope_parameters": config["rope_parameters"] | own}


def _mistral3_keys(config: Config) -> Config:
    rope = config["rope_parameters"]
    return {
        "attention.temperature_scale": rope["llama_4_scaling_beta"],
        "rope.scaling.original_context_length": rope["original_max_position_embeddings"],
    }


def _olmo3(header: Header, config: Config) -> Config:
    return _windows(header, 4) | _by_window(header, config, config["rope_parameters"]["rope_theta"])


def _phi3(header: Header, config: Config) -> Config:
    context = header.integer("rope.scaling.original_context_length", default=config["max_position_embeddings"])
    return {
        "rope_parameters": config["rope_parameters"] | rotary_part(header, config["head_dim"]),
        "original_max_position_embeddings": context,
        "sliding_window": header.count("attention.sliding_window") or None,
    }


def _phi3_keys(config: Config) -> Config:
    return {
        "attention.sliding_window": config["sliding_window"] or 0,
        "rope.scaling.original_context_length": config["original_max_position_embeddings"],
    }


def _granite(header: Header, config: Config) -> Config:
    if header.get("rope.scaling.finetuned") is False:  # which here means no rotation at all
        raise header.invalid("rope.scaling.finetuned", "only true")
    usual = {"attention.scale": config["head_dim"] ** -0.5}
    return {name: header.real(key, default=0.0) or usual.get(key, 1.0) for name, key in _MULTIPLIERS.items()}


def _text_only(header: Header, config: Config) -> Config:
    """For text, each section of a head turns by the same position. The tower for images is in another file."""
    header.get("rope.dimension_sections"), header.get("n_deepstack_layers")
    return {}


def _qwen35(header: Header, config: Config) -> Config:
    every = header.pattern("full_attention_interval", 4)
    linear = (header.each("attention.recurrent_layers") or every)[: config["num_hidden_layers"]]
    keys, values = config["linear_num_key_heads"], config["linear_num_value_heads"]
    if values % keys:
        raise header.invalid("ssm.time_step_rank", f"a multiple of the {keys} key heads")
    if (inner := header.integer("ssm.inner_size")) % values:
        raise header.invalid("ssm.inner_size", f"a multiple of the {values} value heads")
    if (sections := header.each("rope.dimension_sections", 4)) is None:
        raise header.invalid("rope.dimension_sections", "4 integers")
    rope = rotary_part(header, config["head_dim"]) | {"mrope_section": sections[:3], "mrope_interleaved": True}
    return {
        "layer_types": ["linear_attention" if flag else "full_attention" for flag in linear],
        "linear_value_head_dim": inner // values,
        "rope_parameters": config["rope_parameters"] | rope,
    }


def _qwen35_keys(config: Config) -> Config:
    linear = [kind == "linear_attention" for kind in config["layer_types"]]
    return {
        "attention.recurrent_layers": linear,
        "full_attention_interval": [*linear, False].index(False) + 1,
        "ssm.inner_size": config["linear_num_value_heads"] * config["linear_value_head_dim"],
        "rope.dimension_sections": [*config["rope_parameters"].get("mrope_section", (11, 11, 10)), 0],
    }


def _qwen35_heights(config: Config) -> dict[str, int]:
    keys, values = (config[f"linear_num_{kind}_heads"] * config[f"linear_{kind}_head_dim"] for kind in ("key", "value"))
    heads = config["linear_num_value_heads"]
    return {"attn_qkv": 2 * keys + values, "attn_gate": values, "ssm_beta": heads, "ssm_alpha": heads}


def _qwen35_merged(name: str, config: Config) -> dict[str, int] | None:
    parts = {"attn_qkv_gate": ("attn_qkv", "attn_gate"), "ssm_beta_alpha": ("ssm_beta", "ssm_alpha")}.get(name)
    return parts and {part: _qwen35_heights(config)[part] for part in parts}


def _qwen35_moves(name: str, config: Config) -> Move:
    """The file has every key head's first value head, then their second, and so on."""
    stem, keys, heights = name.partition(".")[0], config["linear_num_key_heads"], _qwen35_heights(config)
    if stem.endswith("norm"):
        return Move() if stem == "ssm_norm" else _raised_norms(name, config)
    if not stem.startswith(("ssm_", "attn_qkv", "attn_gate")):
        return _shared_gate(name, config)
    size = 1 if stem in ("ssm_a", "ssm_dt", "ssm_alpha", "ssm_beta") else config["linear_value_head_dim"]
    order = numbers(config["linear_num_value_heads"] // keys, keys, size).transpose(0, 1).flatten()
    if stem in ("attn_qkv", "ssm_conv1d"):
        order = torch.cat([numbers(first := heights["attn_qkv"] - len(order)), first + order])
    if stem == "ssm_out":
        return Move(columns=order if keys < config["linear_num_value_heads"] else None)
    values = (lambda decay: (-decay).log(), lambda log: -log.exp()) if stem == "ssm_a" else None
    return Move(order, None, values, (lambda shape: (shape[0], 1, *shape[1:])) if stem == "ssm_conv1d" else None)


_EMBEDDING = "token_embd.weight"
_EXPERT_WIDTH = {"moe_intermediate_size": "expert_feed_forward_length"}
_GEMMA4_EXPERTS = {"num_experts": "expert_count", "top_k_experts": "expert_used_count", **_EXPERT_WIDTH}
_MULTIPLIERS = {
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "attention_multiplier": "attention.scale",
}
_MIXTRAL_KEYS = {"num_local_experts": "expert_count", "num_experts_per_tok": "expert_used_count"}
_QWEN_MOE_KEYS = {"num_experts": "expert_count", "num_experts_per_tok": "expert_used_count", **_EXPERT_WIDTH}
_SHARED_KEYS = {**_QWEN_MOE_KEYS, "shared_expert_intermediate_size": "expert_shared_feed_forward_length"}
_STACKS = {f"ffn_{name}_exps": f"experts.{name}_proj" for name in ("gate", "up", "down")}
_FUSED_STACKS = {**_STACKS, "ffn_gate_up_exps": "experts.gate_up_proj"}
_EXPERTS = {"ffn_gate_inp": "mlp.gate", **{name: f"mlp.{own}" for name, own in _FUSED_STACKS.items()}}
_SHARED_EXPERT = {
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    **{f"ffn_{name}_shexp": f"mlp.shared_expert.{name}_proj" for name in ("gate", "up", "down")},
}
_POST_NORM = {"post_attention_norm": "post_attention_layernorm"}
_FOUR_NORMS = {**_POST_NORM, "ffn_norm": "pre_feedforward_layernorm", "post_ffw_norm": "post_feedforward_layernorm"}

_QWEN3 = Architecture("qwen3", "qwen3", "Qwen3ForCausalLM", also=("qwen3_vl_text",))
_QWEN3_MOE = Architecture(
    "qwen3moe", "qwen3_moe", "Qwen3MoeForCausalLM", keys=_QWEN_MOE_KEYS, fixed={"norm_topk_prob": True}, names=_EXPERTS
)
_QWEN35 = Architecture(
    "qwen35", "qwen3_5_text", "Qwen3_5ForCausalLM", settings=_qwen35, written=_qwen35_keys,
    moves=_qwen35_moves, merged=_qwen35_merged,
    keys={
        "linear_num_key_heads": "ssm.group_count", "linear_num_value_heads": "ssm.time_step_rank",
        "linear_key_head_dim": "ssm.state_size", "linear_conv_kernel_dim": "ssm.conv_kernel",
    },
    names={
        **_POST_NORM, "attn_qkv": "linear_attn.in_proj_qkv", "attn_gate": "linear_attn.in_proj_z",
        "ssm_beta": "linear_attn.in_proj_b", "ssm_alpha": "linear_attn.in_proj_a", "ssm_a": "linear_attn.A_log",
        "ssm_dt.bias": "linear_attn.dt_bias", "ssm_conv1d": "linear_attn.conv1d", "ssm_norm": "linear_attn.norm",
        "ssm_out": "linear_attn.out_proj",
    },
)  # fmt: skip
_GEMMA2 = Architecture(
    "gemma2",
    "gemma2",
    "Gemma2ForCausalLM",
    settings=_gemma2,
    written=_gemma2_keys,
    names=_FOUR_NORMS,
    moves=_raised_norms,
)
_OLMO2 = Architecture("olmo2", "olmo2", "Olmo2ForCausalLM", names=_FOUR_NORMS)
_DEEPSEEK_KEYS = {
    "n_routed_experts": "expert_count", "num_experts_per_tok": "expert_used_count",
    "n_shared_experts": "expert_shared_count", **_EXPERT_WIDTH,
}  # fmt: skip
_DEEPSEEK_EXPERTS = {
    **_EXPERTS,
    **{f"ffn_{name}_shexp": f"mlp.shared_experts.{name}_proj" for name in ("gate", "up", "down")},
    "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
}
_DEEPSEEK2 = Architecture(
    "deepseek2", "deepseek_v2", "DeepseekV2ForCausalLM", keys=_DEEPSEEK_KEYS, settings=deepseek.latent, writable=False,
    names={
        **_DEEPSEEK_EXPERTS, "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
        **{f"attn_{name}": f"self_attn.{name}_proj" for name in ("q_a", "q_b", "kv_b", "k_b", "v_b")},
        **{f"attn_{name}_norm": f"self_attn.{name}_layernorm" for name in ("q_a", "kv_a")},
    },
)  # fmt: skip

ARCHITECTURES = (
    Architecture(
        "llama", "mixtral", "MixtralForCausalLM", when=lambda header: header.count("expert_count") > 0,
        keys=_MIXTRAL_KEYS, names=_EXPERTS, moves=_interleaved,
    ),
    Architecture("llama", "llama", "LlamaForCausalLM", moves=_interleaved, also=("mistral",)),
    Architecture(
        "mistral3", "ministral3", "Ministral3ForCausalLM", settings=_mistral3, written=_mistral3_keys,
        moves=_interleaved,
    ),
    Architecture(
        "granite", "granite", "GraniteForCausalLM", keys={"logits_scaling": "logit_scale"}, settings=_granite,
        written=lambda config: {key: config[name] for name, key in _MULTIPLIERS.items()}, moves=_interleaved,
    ),
    Architecture(
        "smollm3", "smollm3", "SmolLM3ForCausalLM", moves=_interleaved,
        settings=lambda header, _: {"no_rope_layers": list(map(int, header.pattern("attention.rope_pattern", 4)))},
        written=lambda config: {"attention.rope_pattern": list(map(bool, config["no_rope_layers"]))},
    ),
    replace(
        _OLMO2, model_type="olmo3", model_class="Olmo3ForCausalLM", settings=_olmo3, written=_window_keys,
        when=lambda header: header.count("attention.sliding_window") > 0,
    ),
    _OLMO2,
    Architecture("qwen2", "qwen2", "Qwen2ForCausalLM"),
    Architecture(
        "qwen2moe", "qwen2_moe", "Qwen2MoeForCausalLM", keys=_SHARED_KEYS, fixed={"norm_topk_prob": False},
        names=_EXPERTS | _SHARED_EXPERT, moves=_shared_gate,
    ),
    _QWEN3,
    _QWEN3_MOE,
    replace(_QWEN3, family="qwen3vl", settings=_text_only),
    replace(_QWEN3_MOE, family="qwen3vlmoe", settings=_text_only),
    _QWEN35,
    replace(
        _QWEN35, family="qwen35moe", model_type="qwen3_5_moe_text", model_class="Qwen3_5MoeForCausalLM",
        keys={**_QWEN35.keys, **_SHARED_KEYS}, names={**_QWEN35.names, **_EXPERTS, **_SHARED_EXPERT},
    ),
    Architecture(
        "gpt-oss", "gpt_oss", "GptOssForCausalLM", settings=_gpt_oss, written=_window_keys,
        fixed={"swiglu_limit": 7.0},
        keys={**_MIXTRAL_KEYS, "intermediate_size": "expert_feed_forward_length"},
        names={
            **_POST_NORM, "attn_sinks.weight": "self_attn.sinks", "ffn_gate_inp": "mlp.router",
            **{name: f"mlp.{own}" for name, own in _STACKS.items()},
        },
    ),
    _GEMMA2,
    replace(
        _GEMMA2, family="gemma3", model_type="gemma3_text", model_class="Gemma3ForCausalLM", settings=_gemma3,
        written=_window_keys,
    ),
    Architecture(
        "gemma4", "gemma4_text", "Gemma4ForCausalLM", settings=_gemma4, written=_gemma4_keys,
        names={
            **_FOUR_NORMS, **_FUSED_STACKS, "layer_output_scale.weight": "layer_scalar",
            "inp_gate": "per_layer_input_gate", "proj": "per_layer_projection",
            "post_norm": "post_per_layer_input_norm",
            "ffn_gate_inp": "router.proj", "ffn_gate_inp.scale": "router.scale",
            "ffn_down_exps.scale": "router.per_expert_scale", "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
            "post_ffw_norm_1": "post_feedforward_layernorm_1", "post_ffw_norm_2": "post_feedforward_layernorm_2",
        },
        top_names={
            "per_layer_token_embd": "model.embed_tokens_per_layer",
            "per_layer_model_proj": "model.per_layer_model_projection",
            "per_layer_proj_norm": "model.per_layer_projection_norm",
        },
    ),
    replace(_DEEPSEEK2, model_type="deepseek_v3", model_class="DeepseekV3ForCausalLM", when=deepseek.has_sigmoid),
    _DEEPSEEK2,
    Architecture(
        "glm4moe", "glm4_moe", "Glm4MoeForCausalLM", keys=_DEEPSEEK_KEYS, settings=deepseek.glm4_moe,
        written=deepseek.glm4_moe_keys, names=_DEEPSEEK_EXPERTS | _POST_NORM,
    ),
    Architecture(
        "phi3", "phi3", "Phi3ForCausalLM", settings=_phi3, written=_phi3_keys,
        names={"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"},
    ),
)  # fmt: skip
