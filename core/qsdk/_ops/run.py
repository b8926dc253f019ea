"""Hands checked operands to the chosen kernel, in the one plain form that backends are promised."""

import contextlib
from typing import Any

import torch
from torch import Tensor

from qsdk._compat.torch import unsafe_view
from qsdk._dispatch.choice import kernel_for
from qsdk._dispatch.operator import Operator
from qsdk._errors import OutOfRangeError
from qsdk._spec.packing import TILE
from qsdk._spec.slicing import take_rows
from qsdk._spec.weight import QuantizedWeight, on_host


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    device_type = device.type
    if device_type != "meta" and torch.is_autocast_enabled(device_type):
        return torch.get_autocast_dtype(device_type)
    return None


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[object]:
    return torch.autocast(device.type, enabled=False) if autocast_dtype(device) else contextlib.nullcontext()


def dequantize(operator: Any, weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
    if count := weight.format.experts:
        out = torch.empty(weight.shape, dtype=dtype, device=weight.device)
        for index in range(count):
            out[index] = dequantize(operator, weight.expert(index), dtype)
        return out
    with without_autocast(weight.device):
        return kernel_for(operator, weight, dtype, 0).run(weight, dtype).contiguous()


def embedding(operator: Operator, indices: Tensor, weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
    n, flat, shape = weight.format.shape[0], indices.reshape(-1), operator.shape(indices, weight, dtype)
    if not len(flat):
        return indices.new_empty(shape, dtype=dtype)
    if own := kernel_for(operator.inner, weight, dtype, 0).embedding:  # type: ignore[arg-type]
        with contextlib.suppress(IndexError):  # the check below names the index
            return unsafe_view(own(flat.long().contiguous(), weight, dtype), shape)
    outside = (flat < 0) | (flat >= n)
    if not flat.is_cpu:  # reading the answer would stall the device, so its own bounds check is made to fire
        flat = flat.masked_fill(outside, n + TILE)
    elif outside.any():
        raise OutOfRangeError(f"index {flat[outside][0].item()} is out of range for an embedding of {n} rows")
    return unsafe_view(dequantize(operator.inner, take_rows(on_host(weight), flat), dtype), shape)


def product(operator: Operator, x: Tensor, weight: QuantizedWeight, *bias: Tensor | None) -> Tensor:
    shape = x.shape
    if not (rows := x.numel() // shape[-1]):
        return x.new_empty(operator.shape(x, weight, *bias))
    choice = kernel_for(operator, weight, x.dtype, rows)
    flat = x if len(shape) == 2 else x.reshape(rows, shape[-1])
    if not choice.strided_input:
        flat = flat.contiguous()
    if x.is_neg():  # a lazily negated view, whose memory holds the other sign
        flat = flat.resolve_neg()
    out = choice.run(flat, weight, *map(_contiguous, bias)).contiguous()
    return out if len(shape) == 2 else unsafe_view(out, (*shape[:-1], -1))


def experts(operator: Operator, x: Tensor, weight: QuantizedWeight, chosen: Tensor, *bias: Tensor | None) -> Tensor:
    # A product leaves the caches cold, and then each torch call costs as much as 100 KB of weights. So few are made.
    shape, rows = operator.shape(x, weight, chosen, *bias), chosen.numel()
    if rows == 0:
        return x.new_empty(shape)
    if len(shape) != 3:
        x, chosen = x.reshape(-1, *x.shape[len(shape) - 2 :]), chosen.reshape(-1, shape[-2])
    x, chosen = x.resolve_neg().contiguous(), chosen.long().contiguous()
    try:
        out = kernel_for(operator, weight, x.dtype, rows).run(x, weight, chosen, *map(_contiguous, bias)).contiguous()
    except IndexError:
        for end in chosen.aminmax():
            weight.expert(int(end))  # raises, and names the index
        raise
    return out if len(shape) == 3 else unsafe_view(out, shape)


def _contiguous(bias: Tensor | None) -> Tensor | None:
    return None if bias is None else bias.resolve_neg().contiguous()
