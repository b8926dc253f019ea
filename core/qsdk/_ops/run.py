"""Hands checked arguments to the chosen kernel, in the one plain form that backends are promised."""

import contextlib
import functools
from collections.abc import Callable

import torch
from torch import Tensor

from qsdk._dispatch.choice import kernel_for
from qsdk._dispatch.composed import by_expert
from qsdk._errors import OutOfRangeError
from qsdk._spec.format import TILE
from qsdk._spec.slicing import take_rows
from qsdk._spec.weight import QuantizedWeight

# Not `view`: autograd forbids changing in place a view that was made inside an op.
_reshape = torch.ops.aten._unsafe_view.default


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    device_type = device.type
    if device_type != "meta" and torch.is_autocast_enabled(device_type):
        return torch.get_autocast_dtype(device_type)
    return None


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[object]:
    return torch.autocast(device.type, enabled=False) if autocast_dtype(device) else contextlib.nullcontext()


def run_dequantize(weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
    if count := weight.format.experts:
        out = torch.empty(weight.shape, dtype=dtype, device=weight.device)
        for index in range(count):
            out[index] = run_dequantize(weight.expert(index), dtype)
        return out
    with without_autocast(weight.device):
        return kernel_for("dequantize", weight, dtype, 0).run(weight, dtype).contiguous()


def run_embedding(indices: Tensor, weight: QuantizedWeight) -> Tensor:
    n, k = weight.format.shape
    flat = indices.reshape(-1)
    if not len(flat):
        return indices.new_empty(*indices.shape, k, dtype=weight.dtype)
    outside = (flat < 0) | (flat >= n)
    if not flat.is_cpu:  # reading the answer would stall the device, so its own bounds check is made to fire
        flat = flat.masked_fill(outside, n + TILE)
    elif outside.any():
        raise OutOfRangeError(f"index {flat[outside][0].item()} is out of range for an embedding of {n} rows")
    return _reshape(run_dequantize(take_rows(weight, flat), weight.dtype), (*indices.shape, k))


def run_product(operator: str, x: Tensor, weight: QuantizedWeight, bias: Tensor | None) -> Tensor:
    backward = operator == "linear_backward"
    shape, width = x.shape, weight.format.shape[backward]
    rows = x.numel() // shape[-1]
    if rows == 0:
        return x.new_empty(*shape[:-1], width)
    choice = kernel_for(operator, weight, x.dtype, rows)
    flat = x if len(shape) == 2 else x.reshape(rows, shape[-1])
    if not choice.strided_input:
        flat = flat.contiguous()
    if x.is_neg():  # a lazily negated view, whose memory holds the other sign
        flat = flat.resolve_neg()
    if backward:
        out = choice.run(flat, weight)
    else:
        out = choice.run(flat, weight, None if bias is None else bias.contiguous())
    out = out.contiguous()
    return out if len(shape) == 2 else _reshape(out, (*shape[:-1], width))


def run_experts(x: Tensor, weight: QuantizedWeight, experts: Tensor, bias: Tensor | None, backward: bool) -> Tensor:
    # A product leaves the caches cold, and then each torch call costs as much as 100 KB of weights. So few are made.
    shape, width, rows = experts.shape, weight.format.shape[backward], experts.numel()
    if rows == 0:
        return x.new_empty(*shape, width)
    if len(shape) != 2:
        x, experts = x.reshape(-1, *x.shape[len(shape) - 1 :]), experts.reshape(-1, shape[-1])
    x, experts = x.resolve_neg().contiguous(), experts.long().contiguous()
    if backward:
        run: Callable[..., Tensor] = functools.partial(by_expert, functools.partial(run_product, "linear_backward"))
    else:
        run = kernel_for("matmul_experts", weight, x.dtype, rows).run
    try:
        out = run(x, weight, experts, None if bias is None else bias.contiguous()).contiguous()
    except IndexError:
        for end in experts.aminmax():
            weight.expert(int(end))  # raises, and names the index
        raise
    return out if len(shape) == 2 else _reshape(out, (*shape, width))
