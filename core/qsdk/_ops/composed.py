"""Kernels that the core builds from a backend's own, for the ones it lacks."""

import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor

from qsdk._dispatch.choice import best_kernel, kernel_for
from qsdk._dispatch.interface import Backend, Call, refusal
from qsdk._dispatch.operator import Kernel, Operator
from qsdk._spec.format import one_expert
from qsdk._spec.weight import QuantizedWeight, resized, slab_rows


def from_slabs(product: Kernel, operator: Operator, backend: Backend, call: Call) -> Kernel | str:
    """The backend must accept each slab that it will be handed, not just the whole."""
    slabs = {resized(call.format, rows.stop - rows.start) for rows in slab_rows(call.format, backend.slab_elements)}
    reasons = (refusal(backend, Call("dequantize", format, torch.float32, 0, call.device)) for format in slabs)
    return next(filter(None, reasons), None) or functools.partial(product, backend)


def matmul(backend: Backend, x: Tensor, weight: QuantizedWeight, bias: Tensor | None) -> Tensor:
    out = x.new_empty(len(x), weight.format.shape[0])
    wide = x.float()
    for rows, slab in weight.slabs(backend.slab_elements):
        product = wide @ backend.dequantize(slab, torch.float32).T
        out[:, rows] = product if bias is None else product + bias[rows]
    return out


def matmul_backward(backend: Backend, grad: Tensor, weight: QuantizedWeight) -> Tensor:
    total = grad.new_zeros(len(grad), weight.format.shape[1], dtype=torch.float32)
    for rows, slab in weight.slabs(backend.slab_elements):
        total.addmm_(grad[:, rows].float(), backend.dequantize(slab, torch.float32))
    return total.to(grad.dtype)


def from_each_expert(operator: Operator, backend: Backend, call: Call) -> Kernel | str:
    assert operator.inner
    offer = best_kernel(backend, operator.inner, dataclasses.replace(call, format=one_expert(call.format)))
    return offer if isinstance(offer, str) else functools.partial(_by_expert, operator.inner)


def _by_expert(product: Operator, x: Tensor, weight: QuantizedWeight, experts: Tensor, *bias: Any) -> Tensor:
    """One product for each expert that has rows. Finding out which those are waits for the device."""
    ordered, order = experts.cpu().flatten().sort(stable=True)
    chosen, counts = (values.tolist() for values in ordered.unique_consecutive(return_counts=True))
    rows = order if x.dim() == 3 else order // experts.shape[1]
    results = []
    for index, batch in zip(chosen, x.flatten(0, -2).index_select(0, rows.to(x.device)).split(counts), strict=True):
        expert, own_bias = weight.expert(index), (None if stacked is None else stacked[index] for stacked in bias)
        results.append(kernel_for(product, expert, x.dtype, len(batch)).run(batch, expert, *own_bias))
    return torch.cat(results)[order.argsort().view(experts.shape).to(x.device)]
