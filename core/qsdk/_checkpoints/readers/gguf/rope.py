"""From GGUF's rotary keys and divisors to one of transformers' rope rules."""

import math
from typing import Any

import torch
from torch import Tensor

from qsdk._checkpoints.readers.gguf.header import Header
from qsdk._checkpoints.stored import Stored
from qsdk._errors import CheckpointError

# Each has a divisor for every frequency.
ROPE_TENSORS = DIVISORS, SHORT, LONG = tuple(
    f"rope_{name}.weight" for name in ("freqs", "factors_short", "factors_long")
)
_STILL = 1e20  # a divisor above this stops its frequency


def rotary_part(header: Header, head_size: int) -> dict[str, float]:
    """For the architectures that may turn only the start of a head."""
    size = header.integer("rope.dimension_count", among=range(2, head_size + 1, 2), default=head_size)
    share = size / head_size  # transformers rounds the product down
    return {"partial_rotary_factor": share if int(head_size * share) == size else math.nextafter(share, 2)}


def rope_parameters(header: Header, head_size: int) -> dict[str, Any]:
    settings, stored, theta = (
        header.settings,
        header.tensors.get(DIVISORS),
        header.positive("rope.freq_base", default=1e4),
    )
    kinds = ("none", "linear", "yarn", "longrope")
    kind = settings.word(f"{header.family}.rope.scaling.type", among=kinds, default="linear")
    factor = header.real("rope.scaling.factor", default=header.real("rope.scale_linear", default=1.0)) or 1.0
    factor, gain = 1.0 if kind == "none" else factor, header.real("rope.scaling.attn_factor", default=1.0)
    context = header.integer("rope.scaling.original_context_length", default=header.integer("context_length"))
    rope: dict[str, Any] = {"rope_type": kind if factor != 1 else "default", "rope_theta": theta}
    if factor != 1:
        rope["factor"] = factor

    def long_rope(short: Tensor, long: Tensor) -> dict[str, Any]:
        lists = {"short_factor": (short * factor).tolist(), "long_factor": (long * factor).tolist()}
        rule = {"rope_type": "longrope", "factor": 1.0, "attention_factor": gain}
        return {**rope, **rule, **lists, "original_max_position_embeddings": context}

    given = [tensor for name, tensor in header.tensors.items() if name in ROPE_TENSORS]
    if given and (rope["rope_type"] == "yarn" or (stored and len(given) > 1)):
        raise given[0].error("rescales the rotary frequencies, which transformers cannot combine with another rule")
    if kind == "longrope" or (given and not stored):
        for name in {SHORT, LONG} - header.tensors.keys():
            raise CheckpointError(f"{settings.where}: tensor {name} is missing")
        size = settings.raw.get(f"{header.family}.rope.dimension_count", head_size)
        return long_rope(
            *(_divisors(header.tensors[name], size // 2 if type(size) is int else 0) for name in (SHORT, LONG))
        )
    if rope["rope_type"] == "yarn":
        return {**rope, **_yarn(header, factor, gain), "original_max_position_embeddings": context}
    if not stored and gain == 1:
        return rope

    divisors = _divisors(stored, head_size // 2) if stored else torch.ones(head_size // 2, device="cpu")
    if factor == gain == 1 and (rule := _proportional_rule(divisors) or _llama3_rule(divisors.double(), theta)):
        return {**rope, **rule}
    return long_rope(divisors, divisors)  # with its two lists the same, it is any divisors and any gain


def _divisors(stored: Stored, count: int) -> Tensor:
    divisors = stored.expect((count,), torch.float32).read()
    if not (divisors > 0).all():
        raise stored.error("holds a divisor that is not positive")
    return divisors


def _yarn(header: Header, factor: float, gain: float) -> dict[str, Any]:
    def has(name: str) -> bool:
        return header.get(f"rope.scaling.yarn_{name}") is not None

    def magnitude(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    rule: dict[str, Any] = {n: header.positive(f"rope.scaling.yarn_{n}") for n in ("beta_fast", "beta_slow") if has(n)}
    if has("truncate"):
        rule["truncate"] = header.settings.flag(f"{header.family}.rope.scaling.yarn_truncate")
    if gain != 1 or has("attn_factor") or has("log_multiplier"):
        usual = magnitude(1) / magnitude(abs(header.real("rope.scaling.yarn_log_multiplier", default=0.0)))
        rule["attention_factor"] = gain * header.real("rope.scaling.yarn_attn_factor", default=usual)
    return rule


def _proportional_rule(divisors: Tensor) -> dict[str, Any] | None:
    turning = int((divisors == 1).sum())
    if turning == len(divisors) or not (divisors[turning:] > _STILL).all():
        return None
    return {"rope_type": "proportional", "partial_rotary_factor": math.nextafter(turning / len(divisors), 2)}


def _llama3_rule(divisors: Tensor, theta: float) -> dict[str, Any] | None:
    factor, low, high, context = divisors.max().item(), 1.0, 4.0, 8192
    turns = context / (2 * math.pi) * theta ** -(torch.arange(len(divisors), device="cpu").double() / len(divisors))
    kept = ((turns - low) / (high - low)).clamp(0, 1)
    if not (factor >= 1 and torch.allclose(1 / divisors, (1 - kept) / factor + kept, rtol=1e-4)):
        return None
    rule = {"factor": factor, "low_freq_factor": low, "high_freq_factor": high}
    return {"rope_type": "llama3", **rule, "original_max_position_embeddings": context}
