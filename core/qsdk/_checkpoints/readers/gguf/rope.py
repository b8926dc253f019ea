"""From GGUF's rotary keys and divisors to one of transformers' rope rules."""

import math
from typing import Any

import torch
from torch import Tensor

from qsdk._checkpoints.settings import Settings
from qsdk._checkpoints.stored import Stored


def rope_parameters(settings: Settings, family: str, head_size: int, stored: Stored | None) -> dict[str, Any]:
    """`stored` has a divisor for each frequency."""
    prefix, scaling = f"{family}.rope", f"{family}.rope.scaling"
    theta = settings.real(f"{prefix}.freq_base", default=10000.0)
    if theta <= 0:
        raise settings.invalid(f"{prefix}.freq_base", theta, "a positive number")
    kind = settings.word(f"{scaling}.type", among=("none", "linear", "yarn"), default="linear")
    factor = settings.real(f"{scaling}.factor", f"{prefix}.scale_linear", default=1.0) or 1.0
    factor, gain = 1.0 if kind == "none" else factor, settings.real(f"{scaling}.attn_factor", default=1.0)
    context = settings.integer(f"{scaling}.original_context_length", f"{family}.context_length")
    rope: dict[str, Any] = {"rope_type": kind if factor != 1 else "default", "rope_theta": theta}
    if factor != 1:
        rope["factor"] = factor

    if rope["rope_type"] == "yarn":
        if stored:
            raise stored.error("rescales the rotary frequencies, which transformers cannot combine with YaRN")
        for name in ("beta_fast", "beta_slow"):
            if settings.get(f"{scaling}.yarn_{name}") is not None:
                rope[name] = settings.real(f"{scaling}.yarn_{name}")
        if gain != 1 or settings.get(f"{scaling}.yarn_attn_factor") is not None:
            usual = 1 + 0.1 * math.log(max(factor, 1))
            rope["attention_factor"] = gain * settings.real(f"{scaling}.yarn_attn_factor", default=usual)
        return {**rope, "original_max_position_embeddings": context}
    if not stored and gain == 1:
        return rope

    divisors = torch.ones(head_size // 2, device="cpu")
    if stored:
        divisors = stored.expect((head_size // 2,), torch.float32).read()
        if not (divisors > 0).all():
            raise stored.error("holds a divisor that is not positive")
    if factor == gain == 1 and (rule := _llama3_rule(divisors.double(), theta)):
        return {**rope, **rule}
    each = (divisors * factor).tolist()  # LongRoPE, with its two lists the same, is any divisors and any gain
    rule = {"rope_type": "longrope", "short_factor": each, "long_factor": each, "factor": 1.0}
    return {**rope, **rule, "attention_factor": gain, "original_max_position_embeddings": context}


def _llama3_rule(divisors: Tensor, theta: float) -> dict[str, Any] | None:
    factor, low, high, context = divisors.max().item(), 1.0, 4.0, 8192
    turns = context / (2 * math.pi) * theta ** -(torch.arange(len(divisors), device="cpu").double() / len(divisors))
    kept = ((turns - low) / (high - low)).clamp(0, 1)
    if not (factor >= 1 and torch.allclose(1 / divisors, (1 - kept) / factor + kept, rtol=1e-4)):
        return None
    rule = {"factor": factor, "low_freq_factor": low, "high_freq_factor": high}
    return {"rope_type": "llama3", **rule, "original_max_position_embeddings": context}
