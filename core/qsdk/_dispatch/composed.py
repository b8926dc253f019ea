"""Kernels that the core builds from a backend's own, for the ones it lacks."""

from collections.abc import Callable

import torch
from torch import Tensor

from qsdk._dispatch.interface import Backend
from qsdk._spec.weight import QuantizedWeight

Product = Callable[[Tensor, QuantizedWeight, Tensor | None], Tensor]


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


def in_batches(gemv: Product, rows: int, x: Tensor, weight: QuantizedWeight, bias: Tensor | None) -> Tensor:
    """Keeps a few-rows kernel from ever seeing more rows than it was written for."""
    return torch.cat([gemv(batch, weight, bias) for batch in x.split(rows)])


def by_expert(product: Product, x: Tensor, weight: QuantizedWeight, experts: Tensor, bias: Tensor | None) -> Tensor:
    """One product for each expert that has rows. Finding out which those are waits for the device."""
    ordered, order = experts.cpu().flatten().sort(stable=True)
    chosen, counts = (values.tolist() for values in ordered.unique_consecutive(return_counts=True))
    rows = order if x.dim() == 3 else order // experts.shape[1]
    batches = x.flatten(0, -2).index_select(0, rows.to(x.device)).split(counts)
    results = [
        product(batch, weight.expert(index), None if bias is None else bias[index])
        for index, batch in zip(chosen, batches, strict=True)
    ]
    return torch.cat(results)[order.argsort().view(experts.shape).to(x.device)]
