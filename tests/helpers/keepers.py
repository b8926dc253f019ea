"""Right backends whose device has its own memory. They count what crosses to it and back."""

import collections
import weakref

import torch

from qsdk.backend import QuantizedWeight, Resident
from wrong_backends import Right


class Copy(Resident):
    def __init__(self, weight, counts):
        self.counts, self.nbytes = counts, weight.nbytes
        self.weight = QuantizedWeight(weight.format, {n: t.clone() for n, t in weight.tensors.items()}, weight.dtype)

    def download(self):
        self.counts["download"] += 1
        return {name: tensor.clone() for name, tensor in self.weight.tensors.items()}


class Keeper(Right):
    """It has products, and nothing else."""

    def __init__(self):
        self.counts, self.held = collections.Counter(), weakref.WeakSet()

    def upload(self, weight):
        self.counts["upload"] += 1
        self.held.add(copy := Copy(weight, self.counts))
        return copy

    def values(self, weight):
        return super().values(weight.resident.weight)

    def matmul(self, x, weight, bias):
        self.counts["product"] += 1
        return super().matmul(x, weight, bias)


class WholeKeeper(Keeper):
    joins_inputs = True

    def embedding(self, indices, weight, dtype):
        if (indices < 0).any():
            raise IndexError
        return self.values(weight)[indices].to(dtype)

    def matmul_backward(self, grad, weight):
        return (grad.float() @ self.values(weight)).to(grad.dtype)

    def matmul_experts(self, x, weight, experts, bias):
        stack = weight.resident.weight
        if (experts < 0).any():
            raise IndexError
        dense = torch.stack([Right().values(stack.expert(index)) for index in range(len(stack.tensors["codes"]))])
        rows = x.float().view(len(x), -1, x.shape[-1], 1)
        return ((dense[experts] @ rows)[..., 0] + (0 if bias is None else bias[experts].float())).to(x.dtype)
