"""The rules that give a rope its frequencies, by their names in a config."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from qsdk._spec.steps import Rope

Settings = Mapping[str, Any]  # a config's `rope_parameters`


def _stretch(settings: Settings, context: int) -> float:
    return settings.get("factor") or context / settings["original_max_position_embeddings"]


def _plain(powers: Tensor, settings: Settings, context: int) -> Rope:
    return Rope(1 / powers)


def _linear(powers: Tensor, settings: Settings, context: int) -> Rope:
    return Rope(1 / powers / settings["factor"])


def _llama3(powers: Tensor, settings: Settings, context: int) -> Rope:
    """A pair that turned often within the first context is kept, and one that turned seldom is slowed."""
    plain, low, high = 1 / powers, settings["low_freq_factor"], settings["high_freq_factor"]
    turns = settings["original_max_position_embeddings"] / (2 * math.pi / plain)
    kept = ((turns - low) / (high - low)).clamp(0, 1)
    return Rope((1 - kept) * plain / settings["factor"] + kept * plain)


def _yarn(powers: Tensor, settings: Settings, context: int) -> Rope:
    """As `_llama3`, but the ramp goes by the pair's index."""
    factor, pairs = _stretch(settings, context), len(powers)

    def pair_with(turns: float) -> float:
        ratio = settings["original_max_position_embeddings"] / (2 * math.pi * turns)
        return pairs * math.log(ratio) / math.log(settings["rope_theta"])

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    low, high = pair_with(settings.get("beta_fast") or 32), pair_with(settings.get("beta_slow") or 1)
    if settings.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * pairs - 1)
    slowed = ((torch.arange(pairs, dtype=torch.float32, device="cpu") - low) / (high - low or 0.001)).clamp(0, 1)
    own, common = settings.get("mscale"), settings.get("mscale_all_dim")
    usual = gain(own) / gain(common) if own and common else gain(1)
    return Rope(slowed / (factor * powers) + (1 - slowed) / powers, settings.get("attention_factor") or usual)


def _longrope(powers: Tensor, settings: Settings, context: int) -> Rope:
    short, long = (1 / (powers.new_tensor(settings[name]) * powers) for name in ("short_factor", "long_factor"))
    growth = math.log(max(_stretch(settings, context), 1)) / math.log(settings["original_max_position_embeddings"])
    return Rope(short, settings.get("attention_factor") or math.sqrt(1 + growth), long)


def _proportional(powers: Tensor, settings: Settings, context: int) -> Rope:
    """Only the first pairs turn, but they are spread over the whole head."""
    frequencies = 1 / powers / settings.get("factor", 1)
    frequencies[int(settings.get("partial_rotary_factor", 1) * len(powers)) :] = 0
    return Rope(frequencies)


RULES: dict[str, Callable[[Tensor, Settings, int], Rope]] = {
    "default": _plain,
    "dynamic": _plain,  # it changes only past the context
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
    "proportional": _proportional,
}


def make_rope(settings: Settings, columns: int, context: int, device: torch.device) -> Rope:
    """`columns` of a head are turned."""
    powers = settings["rope_theta"] ** (torch.arange(0, columns, 2, dtype=torch.float32, device="cpu") / columns)
    rope = RULES[settings["rope_type"]](powers, settings, context)
    long = None if rope.long_frequencies is None else rope.long_frequencies.to(device)
    return Rope(rope.frequencies.to(device), rope.scale, long)
