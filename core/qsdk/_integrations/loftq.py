"""LoftQ: an adapter starts as the best of its rank for what quantizing took from its layer."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from qsdk._checkpoints.reading import DENSE, open_model
from qsdk._checkpoints.source import Checkpoint
from qsdk._errors import CheckpointError, public
from qsdk._integrations.transformers.names import TransformersNames
from qsdk.nn import QuantizedLinear


def open_dense(path: str | os.PathLike[str]) -> Checkpoint:
    if not path or (checkpoint := open_model(path)).method != DENSE:
        way_out = "start the adapter plainly, and give their path to peft.replace_lora_weights_loftq"
        raise CheckpointError(f"LoftQ needs the dense weights, and {str(path)!r} does not name them; {way_out}")
    return checkpoint


@public
@torch.no_grad()
def fit_to_checkpoint(
    model: Any, checkpoint: Checkpoint, adapter: str, accepts: Callable[[str], bool] = lambda name: True
) -> None:
    """For adapters that came after quantizing. `accepts` is asked once each layer has its new start."""
    names, pairs = TransformersNames(model), []
    stored = {names(key)[0].removeprefix(names.base): tensor for key, tensor in checkpoint.dense.items()}
    for name, layer in model.named_modules():
        if adapter in getattr(layer, "lora_A", ()) and isinstance(base := layer.get_base_layer(), QuantizedLinear):
            if (tensor := stored.get(f"{name}.weight".removeprefix(names.base))) is None:
                raise CheckpointError(f"{checkpoint.where}: tensor {name}.weight, which LoftQ needs, is missing")
            pairs.append((name, layer, tensor.expect(tuple(base.weight.shape)[:: -1 if layer.fan_in_fan_out else 1])))
    for name, layer, tensor in pairs:
        factors = layer.lora_B[adapter].weight, layer.lora_A[adapter].weight
        before = [factor.clone() for factor in factors]
        factors[0].zero_()
        _refit(layer, adapter, tensor.read())
        for factor, earlier in () if accepts(name) else zip(factors, before, strict=True):
            factor.copy_(earlier)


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
                _refit(layer, name, before.weight)


@torch.no_grad()
def _refit(layer: Any, name: str, dense: Tensor) -> None:
    packed = layer.get_base_layer().weight
    rounding = (dense.T if layer.fan_in_fan_out else dense).to(packed.device, torch.float32) - packed
    left, right, scaling = layer.lora_B[name].weight, layer.lora_A[name].weight, layer.scaling[name]
    columns, sizes, rows = torch.linalg.svd(rounding / scaling + left.float() @ right.float(), full_matrices=False)
    roots = sizes[: len(right)].sqrt()
    left[:, : len(roots)], right[: len(roots)] = columns[:, : len(roots)] * roots, roots[:, None] * rows[: len(roots)]
