"""vLLM joins some layers into one matrix as it loads, and then has one scheme and one NVFP4 scale for them all."""

import functools
from collections.abc import Iterable, Iterator, Mapping

import torch

from qsdk._checkpoints.layer import StoredWeight
from qsdk._errors import InvalidValueError
from qsdk._export.contents import lazily_packed, matrix_of, once_each
from qsdk._spec.scales import E4M3
from qsdk._spec.weight import QuantizedWeight

_FUSED = (
    ("q_proj", "k_proj", "v_proj"), ("query", "key", "value"), ("wq", "wk", "wv"), ("gate_proj", "up_proj"),
    ("w1", "w3"), ("in_proj_qkv", "in_proj_z"), ("in_proj_b", "in_proj_a"), ("q_a_proj", "kv_a_proj_with_mqa"),
)  # fmt: skip
_MOST_ROUNDING = 1e-3  # of a weight's scales, by their norm; NVFP4's own error is a hundred times that


def fused_sets(layers: Iterable[str]) -> Iterator[list[str]]:
    known = dict.fromkeys(layers)
    for parent in dict.fromkeys(name.rpartition(".")[0] for name in known):
        for leaves in _FUSED:
            if len(names := [name for leaf in leaves if (name := f"{parent}.{leaf}") in known]) > 1:
                yield names


def sharing_scale(weights: Mapping[str, StoredWeight]) -> dict[str, StoredWeight]:
    """NVFP4 weights, each with the largest of their scales for the whole weight, and its other scales to suit."""

    def make() -> dict[str, QuantizedWeight]:
        loaded = {name: matrix_of(weight) for name, weight in weights.items()}
        shared = max(weight.part("super_scales").max().item() for weight in loaded.values())
        return {name: _rescaled(name, weight, shared) for name, weight in loaded.items()}

    take = once_each(make)
    return {
        name: lazily_packed(name, weight.format, functools.partial(lambda name, _: take(name), name))
        for name, weight in weights.items()
    }


def _rescaled(name: str, weight: QuantizedWeight, shared: float) -> QuantizedWeight:
    """By a power of two that is exact, but for scales so small that E4M3 has few bits for them."""
    own = weight.part("super_scales")
    wanted = E4M3.decode(weight.part("scales")) * (own / shared)
    scales = E4M3.encode(wanted)
    if (E4M3.decode(scales) - wanted).norm() > _MOST_ROUNDING * wanted.norm():
        raise InvalidValueError(
            f"vLLM joins {name} to its neighbours under one NVFP4 scale, which does not hold its values; "
            "--quantize nvfp4 gives them scales that agree unless their sizes are thousands of times apart"
        )
    tensors = {**weight.tensors, "scales": scales, "super_scales": torch.where(own > 0, shared, own)}
    return QuantizedWeight(weight.format, tensors, weight.dtype)
