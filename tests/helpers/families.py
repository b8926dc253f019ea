"""A tiny random model of each family that the engine has."""

import pytest
import torch

import qsdk

transformers = pytest.importorskip("transformers")
IDS = torch.randint(3, 90, (3, 40), generator=torch.Generator().manual_seed(0))
SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 96, "pad_token_id": 0}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "initializer_range": 0.15}
MIXED = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
LONG = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [3.0] * 4, "partial_rotary_factor": 0.5}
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
}


def build(family="llama", dtype=torch.float32, **changes):
    config = transformers.AutoConfig.for_model(family, **{**SIZES, **FAMILIES[family], "eos_token_id": None, **changes})
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    for parameter in (parameter for parameter in model.parameters() if parameter.dim() == 1):
        parameter.data += 0.2 * torch.randn_like(parameter)
    return model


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
