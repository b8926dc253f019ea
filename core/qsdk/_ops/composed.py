"""Kernels that the core builds from a backend's own, for the ones it lacks."""

import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor

from qsdk._dispatch.choice import best_kernel, kernel_for
from qsdk._dispatch.interface import Backend, Call, implements, refusal
from qsdk._dispatch.operator import Kernel, Operator
from qsdk._dispatch.residence import uploaded
from qsdk._ops.routes import by_expert, is_gathered
from qsdk._spec.format import one_expert
from qsdk._spec.weight import QuantizedWeight, resized, slab_rows


def from_slabs(product: Kernel, operator: Operator, backend: Backend, call: Call) -> Kernel | str:
    """The backend must accept each slab that it will be handed, not just the whole."""
    slabs = {resized(call.format, rows.stop - rows.start) for rows in slab_rows(call.format, backend.slab_elements)}
    reasons = (refusal(backend, Call("dequantize", format, torch.float32, 0, call.device)) for format in slabs)
    return next(filter(None, reasons), None) or functools.partial(product, backend)


def _decoded(backend: Backend, slab: QuantizedWeight) -> Tensor:
    return backend.dequantize(uploaded(backend, slab) if implements(backend, "upload") else slab, torch.float32)


def matmul(backend: Backend, x: Tensor, weight: QuantizedWeight, bias: Tensor | None) -> Tensor:
    out = x.new_empty(len(x), weight.format.shape[0])
    wide = x.float()
    for rows, slab in weight.slabs(backend.slab_elements):
        product = wide @ _decoded(backend, slab).T
        out[:, rows] = product if bias is None else product + bias[rows]
    return out


def matmul_backward(backend: Backend, grad: Tensor, weight: QuantizedWeight) -> Tensor:
    total = grad.new_zeros(len(grad), weight.format.shape[1], dtype=torch.float32)
    for rows, slab in weight.slabs(backend.slab_elements):
        total.addmm_(grad[:, rows].float(), _decoded(backend, slab))
    return total.to(grad.dtype)


def from_each_expert(operator: Operator, backend: Backend, call: Call) -> Kernel | str:
    assert operator.inner
    offer = best_kernel(backend, operator.inner, dataclasses.replace(call, format=one_expert(call.format)))
    return offer if isinstance(offer, str) else functools.partial(_by_expert, operator.inner)


def _by_expert(product: Operator, x: Tensor, weight: QuantizedWeight, experts: Tensor, *bias: Any) -> Tensor:
    def multiply(stack: QuantizedWeight, biases: Any, rows: Tensor, index: int) -> Tensor:
        expert, own_bias = stack.expert(index), (None if stacked is None else stacked[index] for stacked in biases)
        return kernel_for(product, expert, x.dtype, len(rows)).run(rows, expert, *own_bias)

    if not is_gathered(experts):
        return by_expert(x, experts, functools.partial(multiply, weight, bias))
    inside, top = experts.clamp(0, weight.format.experts - 1), experts.shape[1]
    format, results = dataclasses.replace(weight.format, experts=top), []
    for token, own in zip(x, inside, strict=True):
        copies = {name: part.index_select(0, own) for name, part in weight.tensors.items()}
        stack = QuantizedWeight(format, copies, weight.dtype)
        biases = [None if stacked is None else stacked.index_select(0, own) for stacked in bias]
        rows = token.expand(top, -1)
        results += [multiply(stack, biases, rows[place : place + 1], place) for place in range(top)]
    return torch.cat(results).view(*experts.shape, -1).masked_fill((inside != experts)[..., None], torch.nan)
