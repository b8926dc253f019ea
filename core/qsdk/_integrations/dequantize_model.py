from typing import TypeVar

import torch
from torch import nn

from qsdk._errors import InvalidTypeError, InvalidValueError, public
from qsdk._integrations.accelerate import is_offloaded
from qsdk._integrations.owners import settle
from qsdk._models.unpacking import is_packed, unpack
from qsdk._spec.format import check_float

Model = TypeVar("Model", bound=nn.Module)


@public
def dequantize_model(model: Model, dtype: torch.dtype | None = None) -> Model:
    """Turns every quantized layer back into the dense one that it stood for, in place, and returns the model.

    The weights have the quantized values. `dtype` casts the whole model. If anything fails, it is left as it was.
    """
    if not isinstance(model, nn.Module):
        raise InvalidTypeError(f"model must be an nn.Module, not {type(model).__name__}")
    layers = {name: module for name, module in model.named_modules() if is_packed(module)}
    for name in (name for name, layer in layers.items() if any(map(is_offloaded, layer.modules()))):
        raise InvalidValueError(f"{name} is offloaded; load the model with device_map='cpu' to dequantize it")
    if dtype is not None:
        check_float("the requested model", dtype)
        nn.Module.to(model, dtype)
    # Under an adapter the base stays frozen.
    unpack(layers.values(), trainable=not any(hasattr(module, "base_layer") for module in model.modules()))
    settle(model)
    vars(model).pop("quantization_report", None)
    return model
