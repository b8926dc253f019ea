"""LoftQ, for a model that got its adapters while it was dense: each is fitted to its own layer's rounding."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from qsdk.nn import QuantizedLinear


@contextmanager
def adapters_refitted(model: nn.Module) -> Iterator[None]:
    """Around quantizing. An adapter becomes the best of its rank for what it and the weight came to before."""
    configs = {name: config for m in model.modules() for name, config in vars(m).get("peft_config", {}).items()}
    names = [name for name, config in configs.items() if getattr(config, "init_lora_weights", None) == "loftq"]
    layers: list[Any] = [module for module in model.modules() if hasattr(module, "lora_A")] if names else []
    dense = [layer.get_base_layer() for layer in layers]
    yield
    for layer, before in zip(layers, dense, strict=True):
        if (packed := layer.get_base_layer()) is not before and isinstance(packed, QuantizedLinear):
            for name in (name for name in names if name in layer.lora_A and not layer.merged):
                _refit(
                    layer, name, (before.weight.T if layer.fan_in_fan_out else before.weight).float() - packed.weight
                )


@torch.no_grad()
def _refit(layer: Any, name: str, rounding: torch.Tensor) -> None:
    left, right, scaling = layer.lora_B[name].weight, layer.lora_A[name].weight, layer.scaling[name]
    columns, sizes, rows = torch.linalg.svd(rounding / scaling + left.float() @ right.float(), full_matrices=False)
    roots = sizes[: len(right)].sqrt()
    left[:, : len(roots)], right[: len(roots)] = columns[:, : len(roots)] * roots, roots[:, None] * rows[: len(roots)]
