"""Why a quantized module could not stand in for a dense one. None means that it could."""

from typing import Any

import torch
from torch import Tensor, nn

from qsdk._compat.accelerate import has_replaced_forward
from qsdk._compat.torch import own_parameters
from qsdk._compat.transformers import experts_layout, is_library_class
from qsdk._spec.format import FLOAT_DTYPES
from qsdk.nn._packed import PackedModule
from qsdk.nn._subclasses import has_own_forward

ALREADY, WRITTEN = "already quantized", "the model's own code needs its weight dense"


def obstacle(layer: nn.Module, name: str = "") -> str | None:
    if isinstance(layer, PackedModule):
        return ALREADY
    if has_own_forward(layer) and not is_library_class(type(layer)):  # those of the libraries are tested
        return f"{type(layer).__name__} has a forward of its own"
    if any(part.startswith("lora_") or part == "modules_to_save" for part in name.split(".")):
        return "part of a LoRA adapter"
    weight = own_parameters(layer).get("weight")
    if not isinstance(weight, Tensor) or isinstance(weight, nn.UninitializedParameter):
        return "its weight is computed or not yet made"
    if weight.dtype not in (*FLOAT_DTYPES, torch.float64) or weight.dim() != 2 or not weight.numel():
        return f"its weight is {weight.dtype} {list(weight.shape)}"
    if getattr(layer, "max_norm", None) is not None:
        return "max_norm rewrites its weight"
    return _altered(layer)


def expert_sizes(module: Any) -> dict[str, tuple[int, ...]]:
    """[E, N, K] of each dense stack."""
    layout = experts_layout(module)
    assert layout
    stacks = {name: getattr(module, name) for name in ("gate_up_proj" if layout.gated else "up_proj", "down_proj")}
    return {name: tuple((weight.mT if layout.transposed else weight).shape) for name, weight in stacks.items()}


def experts_obstacle(module: Any) -> str | None:
    layout, held = experts_layout(module), dict(module.named_parameters()) | dict(module.named_buffers())
    assert layout
    stacks = {"gate_up_proj" if layout.gated else "up_proj", "down_proj"}
    own = (name for name in held if not (layout.normed and name.startswith("post_expert_norm.")))
    if {name.removesuffix("_bias") for name in own} != stacks:
        return f"{type(module).__name__} has more than its projections"
    if any(held[name].dtype not in FLOAT_DTYPES or held[name].dim() != 3 or not held[name].numel() for name in stacks):
        return "its projections are not stacks of floats"
    return _altered(module)


def _altered(module: nn.Module) -> str | None:
    if nn.utils.parametrize.is_parametrized(module) or ("bias" in vars(module) and isinstance(module.bias, Tensor)):
        return "one of its tensors is computed"
    return "its forward was replaced" if has_replaced_forward(module) else None
