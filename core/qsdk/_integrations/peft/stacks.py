"""LoRA on packed experts. peft would add the update to the parameter, and here it runs beside the product."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from peft.tuners.lora.layer import ParamWrapper
from torch import nn

from qsdk._compat.peft import ACTIVATE_PARAMETER_LORA
from qsdk._compat.torch import own_parameters
from qsdk._integrations.patching import around
from qsdk._integrations.peft.merging import holder
from qsdk.nn._experts import QuantizedExperts


def placeholders(experts: Any) -> dict[str, nn.Parameter]:
    """Like the dense parameters in all but their values. They take no memory."""
    piece = getattr(experts, "piece", experts)
    likes = {}
    for name, (stack, *_) in piece.projections().items():
        count, *sides = piece.dense_shape(name)
        like = torch.zeros((), dtype=stack.qweight.dtype, device=stack.qweight.device)
        likes[name] = nn.Parameter(like.expand(experts.count if experts is not piece else count, *sides), False)
    return likes


@around(ParamWrapper, "get_param")
def _parameter(original: Any, wrapper: Any) -> Any:
    base, name = wrapper.get_base_layer(), wrapper.parameter_name
    if name in own_parameters(base) or not hasattr(base, "adding"):
        return original(wrapper)
    if isinstance(holder(wrapper), QuantizedExperts):
        return placeholders(base)[name]
    own = getattr(base, name)  # a rank's piece, unpacked for a merge
    return own.new_zeros(()).expand(base.count, *own.shape[1:])


@around(ParamWrapper, ACTIVATE_PARAMETER_LORA)
def _activate(original: Any, wrapper: Any, active_adapters: list[str]) -> Any:
    return (
        _adding(wrapper, active_adapters)
        if hasattr(wrapper.get_base_layer(), "adding")
        else original(wrapper, active_adapters)
    )


@contextlib.contextmanager
def _adding(wrapper: Any, adapters: list[str]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for adapter in (adapter for adapter in adapters if adapter in wrapper.lora_A):
            left, right, scaling = wrapper.get_delta_factors(adapter)
            stack.enter_context(wrapper.get_base_layer().adding(wrapper.parameter_name, left, right * scaling))
        yield
