"""A tiny random model of each family that the engine has."""

import copy
import threading

import pytest
import torch

import qsdk
from qsdk._engine.engine import _THREAD_NAME
from qsdk._engine.sizing import Options, request_bytes

transformers = pytest.importorskip("transformers")
IDS = torch.randint(3, 90, (3, 40), generator=torch.Generator().manual_seed(0))
SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 96, "pad_token_id": 0}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "initializer_range": 0.15}
MIXED = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
LONG = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [3.0] * 4, "partial_rotary_factor": 0.5}
PLAIN = {"rope_type": "default", "rope_theta": 30.0}
YARN = {"rope_type": "yarn", "rope_theta": 50.0, "factor": 4.0, "original_max_position_embeddings": 16}
LINEAR = {
    "num_hidden_layers": 3, "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 16, "linear_value_head_dim": 24,
    "rope_parameters": {**PLAIN, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]},
}  # fmt: skip
GROUPED = {**EXPERTS, "n_routed_experts": 8, "n_group": 4, "topk_group": 2, "first_k_dense_replace": 1}
GROUPED |= {"routed_scaling_factor": 1.5}
LATENT = {
    **GROUPED, "num_key_value_heads": 4, "head_dim": 8, "q_lora_rank": 32, "kv_lora_rank": 32, "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 32, "v_head_dim": 24,
}  # fmt: skip
FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mistral": {"sliding_window": 8},
    "qwen2": {"use_sliding_window": True, **MIXED},
    "qwen3": {"head_dim": 32},
    "gemma": {"num_key_value_heads": 1},
    "gemma2": {**MIXED, "attn_logit_softcapping": 1.0, "attn_implementation": "eager"},
    "gemma3_text": MIXED,
    "phi3": {"rope_parameters": LONG, "original_max_position_embeddings": 24, "max_position_embeddings": 96},
    "mixtral": {"num_local_experts": 4, **EXPERTS},
    "qwen2_moe": {"num_experts": 5, "shared_expert_intermediate_size": 64, **EXPERTS},
    "qwen3_moe": {"num_experts": 4, "norm_topk_prob": True, **EXPERTS},
    "gpt_oss": {"num_local_experts": 4, "swiglu_limit": 1.0, **EXPERTS, **MIXED},
    "ministral3": {"sliding_window": 30, "rope_parameters": {**YARN, "llama_4_scaling_beta": 0.5}},
    "granite": {
        "embedding_multiplier": 3.0, "residual_multiplier": 0.5, "attention_multiplier": 0.2, "logits_scaling": 2.0,
    },
    "smollm3": {"no_rope_layers": [0, 1], "use_sliding_window": True, "bos_token_id": 1, **MIXED},
    "olmo2": {"attention_bias": True},
    "olmo3": {**MIXED, "rope_parameters": {"full_attention": YARN, "sliding_attention": PLAIN}},
    "qwen3_5_text": LINEAR,
    "qwen3_5_moe_text": {**LINEAR, **EXPERTS, "num_experts": 4, "shared_expert_intermediate_size": 64},
    "gemma4_text": {
        **MIXED, "num_hidden_layers": 4, "layer_types": MIXED["layer_types"] * 2, "num_kv_shared_layers": 2,
        "global_head_dim": 32, "use_double_wide_mlp": True, "hidden_size_per_layer_input": 32,
        "vocab_size_per_layer_input": 96, "final_logit_softcapping": 3.0,
    },
    "gemma4_unified_text": {
        **MIXED, "global_head_dim": 32, "attention_k_eq_v": True, "num_global_key_value_heads": 1,
        "final_logit_softcapping": 3.0,
    },
    "deepseek_v2": {**LATENT, "q_lora_rank": None, "topk_method": "group_limited_greedy", "n_shared_experts": 2},
    "deepseek_v3": {**LATENT, "rope_parameters": {**YARN, "mscale": 1.0, "mscale_all_dim": 0.7}},
    "glm4_moe": {**GROUPED, "use_qk_norm": True, "attention_bias": True},
    "glm4_moe_lite": {**LATENT, "rope_interleave": False, "n_group": 1, "topk_group": 1, "attention_bias": True},
}  # fmt: skip
GEMMA4_EXPERTS = {
    **MIXED, "num_hidden_layers": 2, "num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True, "num_global_key_value_heads": 1, "enable_moe_block": True, "num_experts": 4,
    "top_k_experts": 2, "moe_intermediate_size": 32,
}  # fmt: skip
SECTIONS = {"rope_parameters": {**PLAIN, "mrope_section": [4, 2, 2]}}
VISION = {"depth": 1, "hidden_size": 32, "num_heads": 2, "intermediate_size": 32, "out_hidden_size": 64}
# The type of a model with a tower, and the settings of its text.
TOWERS = {
    "qwen3_vl": SECTIONS,
    "qwen3_vl_moe": {**SECTIONS, **EXPERTS, "num_experts": 4, "mlp_only_layers": [0]},
    "qwen3_5": LINEAR,
    "qwen3_5_moe": FAMILIES["qwen3_5_moe_text"],
    "gemma4": FAMILIES["gemma4_text"],
    "gemma4_unified": FAMILIES["gemma4_unified_text"],
}


def build(family="llama", dtype=torch.float32, **changes):
    settings = copy.deepcopy({**SIZES, **(FAMILIES | TOWERS)[family], "eos_token_id": None, **changes})
    if family in TOWERS:
        vision = {} if family.startswith("gemma4") else {"vision_config": VISION}
        tied = settings.setdefault("tie_word_embeddings", False)
        config = transformers.AutoConfig.for_model(family, text_config=settings, tie_word_embeddings=tied, **vision)
        model = transformers.AutoModelForImageTextToText.from_config(config, dtype=dtype)
    else:
        config = transformers.AutoConfig.for_model(family, **settings)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    for name, tensor in model.state_dict().items():
        if tensor.dim() == 1:
            tensor += 0.2 * torch.randn_like(tensor)
        if name.endswith("A_log"):  # as it starts, a state forgets within a token
            tensor -= 5
    return model.eval()


def packed(family="llama", scheme="int4", **changes):
    """It runs by its own code."""
    return qsdk.quantize_model(build(family, **changes), scheme, quiet=True, fuse=False)


def exact_llm(model, **options):
    """It rounds nothing that the model's own code does not."""
    return qsdk.LLM(model, **{"activations": "float", "kv_cache_dtype": "float32", "quiet": True} | options)


def greedy(count=6, **options):
    return qsdk.SamplingParams(**{"max_tokens": count, "temperature": 0} | options)


def as_rows(places):
    """Log-probabilities of the whole vocabulary, from a result's dicts."""
    return torch.tensor([[place[token].logprob for token in range(len(place))] for place in places if place])


def wait_until_idle():
    """An engine's thread holds its model for a moment after the last answer."""
    for thread in (thread for thread in threading.enumerate() if thread.name == _THREAD_NAME):
        thread.join(20)
        assert not thread.is_alive()


def one_request(llm):
    """The least budget that its context needs."""
    decoder, dtype = llm._service.engine.stepper.runner.decoder, llm._service.engine.stepper.runner.caches[0].dtype
    return request_bytes(decoder, decoder.device, llm.max_model_len, Options(kv_cache_dtype=dtype))
