"""The settings of DeepSeek's kind of experts and of its latent attention, which other makers use too."""

import dataclasses
import functools

import torch
from torch import Tensor

from qsdk._checkpoints.layer import StoredWeight
from qsdk._checkpoints.readers.gguf.architecture import Config
from qsdk._checkpoints.readers.gguf.header import Header
from qsdk._checkpoints.readers.gguf.rope import rotary_part
from qsdk._checkpoints.source import Checkpoint
from qsdk._checkpoints.stored import Stored
from qsdk._errors import CheckpointError
from qsdk._ops import dequantize

_SOFTMAX, _SIGMOID = 1, 2  # expert_gating_func


def has_sigmoid(header: Header) -> bool:
    """Some files lack the key, but only such a router has a bias for its choice."""
    return any(".exp_probs_b." in name for name in header.tensors)


def _experts(header: Header) -> Config:
    gating = _SIGMOID if has_sigmoid(header) else _SOFTMAX
    header.integer("expert_gating_func", among=(gating,), default=gating)
    groups = header.count("expert_group_count") or 1
    return {
        "first_k_dense_replace": header.count("leading_dense_block_count"),
        "routed_scaling_factor": header.real("expert_weights_scale", default=1.0) or 1.0,
        "norm_topk_prob": header.settings.flag(f"{header.family}.expert_weights_norm"),
        "n_group": groups,
        "topk_group": header.count("expert_group_used_count", groups) or groups,
    }


def glm4_moe(header: Header, config: Config) -> Config:
    return _experts(header) | {
        "attention_bias": any(f"blk.0.attn_{name}.bias" in header.tensors for name in ("q", "qkv")),
        "use_qk_norm": "blk.0.attn_q_norm.weight" in header.tensors,
        "rope_parameters": config["rope_parameters"] | rotary_part(header, config["head_dim"]),
    }


def glm4_moe_keys(config: Config) -> Config:
    return {
        "leading_dense_block_count": config["first_k_dense_replace"],
        "expert_gating_func": _SIGMOID,
        "expert_weights_scale": config["routed_scaling_factor"],
        "expert_weights_norm": config["norm_topk_prob"],
        "expert_group_count": config["n_group"],
        "expert_group_used_count": config["topk_group"],
    }


def latent(header: Header, config: Config) -> Config:
    """Newer files give the sizes of the cache under the usual keys, and those of a head under others."""
    turning, rope = header.integer("rope.dimension_count"), dict(config["rope_parameters"])
    size = header.integer("attention.key_length_mla", default=config["head_dim"])
    if turning % 2 or turning >= size:
        raise header.invalid("rope.dimension_count", f"an even number below {size}")
    if rope["rope_type"] == "yarn" and (weight := 10 * header.real("rope.scaling.yarn_log_multiplier", default=0.0)):
        gain = header.real("rope.scaling.attn_factor", default=1.0)
        rope |= {"mscale": weight, "mscale_all_dim": weight, "attention_factor": gain}
        if gain == 1:  # the two others imply it, and to vLLM it would mean that the scores are not scaled
            del rope["attention_factor"]
    settings: Config = _experts(header) | {
        "q_lora_rank": header.count("attention.q_lora_rank") or None,
        "kv_lora_rank": header.integer("attention.kv_lora_rank"),
        "qk_nope_head_dim": size - turning,
        "v_head_dim": header.integer("attention.value_length_mla", default=header.integer("attention.value_length")),
        **dict.fromkeys(("qk_rope_head_dim", "head_dim"), turning),
        "num_key_value_heads": config["num_attention_heads"],
        "rope_parameters": rope,
    }
    if has_sigmoid(header):
        return settings
    if settings["norm_topk_prob"]:
        raise header.invalid("expert_weights_norm", "only false, with a softmax")
    return settings | {"topk_method": "group_limited_greedy" if settings["n_group"] > 1 else "greedy"}


def join_latent_halves(checkpoint: Checkpoint) -> None:
    """The file has the keys' half of kv_b_proj transposed, and each half as a stack. Together they are dense."""

    def take(module: str) -> StoredWeight | Stored:
        if not (found := checkpoint.layers.pop(module, None) or checkpoint.dense.pop(f"{module}.weight", None)):
            raise CheckpointError(f"{checkpoint.where} has only one of attn_k_b and attn_v_b for {module}")
        return found

    names = (*checkpoint.layers, *(name.removesuffix(".weight") for name in checkpoint.dense))
    for parent in {name.rpartition(".")[0] for name in names if name.endswith((".k_b_proj", ".v_b_proj"))}:
        keys, values = take(f"{parent}.k_b_proj"), take(f"{parent}.v_b_proj")
        origin, name = keys if isinstance(keys, Stored) else keys.origin, f"{parent}.kv_b_proj.weight"
        sides = [*_sides(keys), *_sides(values)]
        if len(sides) != 6 or sides[:2] != sides[3::2] or name in checkpoint.dense:
            raise origin.error("does not go with its block's attn_v_b")
        shape, read = (sides[0] * (sides[2] + sides[4]), sides[1]), functools.partial(_joined, keys, values)
        checkpoint.dense[name] = dataclasses.replace(origin, shape=shape, dtype=torch.float32, read=read, offset=None)
        checkpoint.halves[name] = {f"{parent}.k_b_proj.weight": keys, f"{parent}.v_b_proj.weight": values}


def _sides(source: StoredWeight | Stored) -> tuple[int, ...]:
    return source.shape if isinstance(source, Stored) else source.format.sizes


def _joined(*halves: StoredWeight | Stored) -> Tensor:
    keys, values = (
        own.read().float() if isinstance(own, Stored) else dequantize(own.load(torch.float32)) for own in halves
    )
    return torch.cat((keys.mT, values), 1).flatten(0, 1)
