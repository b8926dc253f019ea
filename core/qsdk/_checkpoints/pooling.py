"""How an embedding model makes one vector of a text, from the files that sentence-transformers saves."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from qsdk._checkpoints.files import open_tensors, weights_at
from qsdk._checkpoints.settings import Settings
from qsdk._checkpoints.stored import read_json
from qsdk._errors import CheckpointError

MODULES = "modules.json"
# From a text's states, a row for each token.
_POOLS: dict[str, Callable[[Tensor], Tensor]] = {
    "cls": lambda states: states[0],
    "max": lambda states: states.amax(0),
    "mean": lambda states: states.mean(0),
    "mean_sqrt_len_tokens": lambda states: states.sum(0) / len(states) ** 0.5,
    "weightedmean": lambda states: functional.normalize(states.new_ones(len(states)).cumsum(0), 1, 0) @ states,
    "lasttoken": lambda states: states[-1],
}
_FLAGS = "cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken"
_ACTIVATIONS: dict[str, Any] = {
    "Identity": torch.clone,
    "Tanh": torch.tanh,
    "ReLU": torch.relu,
    "GELU": functional.gelu,
}


@dataclass(frozen=True)
class Pooling:
    modes: list[str]  # their results are joined
    steps: list[Callable[[Tensor], Tensor]]  # after that
    prompt: str  # before every text
    lower_case: bool
    length: int | None  # the most tokens that it was made for

    def __call__(self, states: Tensor) -> Tensor:
        pooled = torch.cat([_POOLS[mode](states) for mode in self.modes])
        return functools.reduce(lambda vector, step: step(vector), self.steps, pooled)


def read_pooling(folder: Path) -> Pooling | None:
    """None if it is no embedding model."""
    if not (file := folder / MODULES).is_file():
        return None
    modules = [Settings(module, file) for module in read_json(file, list)]
    kinds = [str(module.get("type")).rpartition(".")[2] for module in modules]
    if kinds[:2] != ["Transformer", "Pooling"] or not set(kinds[2:]) <= {"Dense", "Normalize"}:
        raise CheckpointError(f"{file} has {', '.join(kinds)}; qsdk takes Transformer, Pooling, Dense and Normalize")
    places = [folder / Path(str(module.get("path"))).name for module in modules]
    pool, whole = _settings(places[1] / "config.json"), _optional(folder / "config_sentence_transformers.json")
    prompt = str(whole.section("prompts").get(str(whole.get("default_prompt_name")).lower(), default=""))
    if prompt and not pool.flag("include_prompt", default=True):
        raise pool.invalid("include_prompt", False, "true, where there is a default prompt")
    normalize = functools.partial(functional.normalize, dim=0)
    steps = [_dense(place) if kind == "Dense" else normalize for kind, place in zip(kinds[2:], places[2:], strict=True)]
    reading = _optional(folder / "sentence_bert_config.json")
    length = reading.integer("max_seq_length") if reading.get("max_seq_length") else None
    return Pooling(_modes(pool), steps, prompt, reading.flag("do_lower_case"), length)


def _settings(file: Path) -> Settings:
    return Settings(read_json(file), file)


def _optional(file: Path) -> Settings:
    return _settings(file) if file.is_file() else Settings({}, file)


def _modes(pool: Settings) -> list[str]:
    flagged = [mode for mode, flag in zip(_POOLS, _FLAGS, strict=True) if pool.flag(f"pooling_mode_{flag}")]
    named: Any = pool.get("pooling_mode", default=flagged)
    modes = named if isinstance(named, list) else [named]
    if not (modes and all(str(mode) in _POOLS for mode in modes)):
        raise pool.invalid("pooling_mode", named, ", ".join(_POOLS))
    return modes


def _dense(folder: Path) -> Callable[[Tensor], Tensor]:
    settings, tensors = _settings(folder / "config.json"), open_tensors(weights_at(folder))[0]
    named = str(settings.get("activation_function", default="Tanh")).rpartition(".")[2]
    if named not in _ACTIVATIONS:
        raise settings.invalid("activation_function", named, ", ".join(_ACTIVATIONS))
    if settings.flag("use_residual") or tensors.keys() - {"linear.bias"} != {"linear.weight"}:
        raise CheckpointError(f"{folder} is not a plain linear layer")
    weight = tensors["linear.weight"].read().float()
    bias = tensors["linear.bias"].read().float() if "linear.bias" in tensors else None
    return lambda vector: _ACTIVATIONS[named](functional.linear(vector, weight, bias))
