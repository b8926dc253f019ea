"""Describes each call to the native library. The structures that it fills are in native/abi.h."""

import functools
import math
import os
import struct
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from qsdk.backend import Backend, Format, QuantizedWeight
from qsdk_backends.cpu.library import INSTALLED, Library, why_missing

_DEQUANTIZE, _PRODUCT, _BACKWARD, _EXPERTS = range(4)
_REALS = ("float32", "bfloat16", "float16", "e8m0")  # `Type`, in order
_TYPES = {getattr(torch, name): index for index, name in enumerate(_REALS[:3])}
_SIZES = (
    "bits", "group_size", "super_size", "zero_point",
    "codebooks", "vector_length", "index_bits", "residual_bits", "outlier_columns", "outlier_length", "outlier_bits",
)  # fmt: skip
_FAILURES = {
    1: (MemoryError, "the cpu backend could not allocate its working memory"),
    2: (ValueError, "the weight's permutation names a column outside the weight"),
    3: (ValueError, "a tensor of this call has no memory behind it; its storage may have been freed"),
    4: (IndexError, "an index in experts is outside the stack"),
}


def _library_path() -> Path:
    return Path(os.environ.get("QSDK_CPU_LIBRARY") or INSTALLED)


def probe() -> str | None:
    return why_missing(_library_path())


class CpuBackend(Backend):
    kinds = ("grouped", "codebook")
    bits = range(2, 9)
    features = (
        "table", "zeros", "offsets", "permutation", "super_scales", "residuals", "outliers", "column_norms",
        *_REALS[3:],
    )  # fmt: skip

    def __init__(self, library: Library | None = None) -> None:
        self._library = library or Library(_library_path())
        self.emulated = self._library.emulated
        isas = self._library.isas
        self.isa = os.environ.get("QSDK_CPU_ISA", "").strip().lower() or isas[0]
        if self.isa not in isas:
            raise ValueError(f"QSDK_CPU_ISA={self.isa} cannot run here; choose from {', '.join(isas)}")

    def describe(self) -> str:
        threads = torch.get_num_threads() if self._library.threaded else 1
        return f"{self.isa}, {threads} thread{'s' * (threads != 1)}"

    def dequantize(self, weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
        out = torch.empty(weight.shape, dtype=dtype, device=weight.device)
        return self._run(_DEQUANTIZE, weight, 0, out, None, out)

    def matmul(self, x: Tensor, weight: QuantizedWeight, bias: Tensor | None) -> Tensor:
        rows = x.shape[0]
        return self._run(_PRODUCT, weight, rows, x, bias, x.new_empty(rows, weight.format.shape[0]))

    gemv = matmul  # the library knows best at how many rows its own kernels cross over

    def matmul_backward(self, grad: Tensor, weight: QuantizedWeight) -> Tensor:
        rows = grad.shape[0]
        return self._run(_BACKWARD, weight, rows, grad, None, grad.new_empty(rows, weight.format.shape[1]))

    def matmul_experts(self, x: Tensor, weight: QuantizedWeight, experts: Tensor, bias: Tensor | None) -> Tensor:
        tokens, top = experts.shape
        out = x.new_empty(tokens, top, weight.format.shape[0])
        call = self._describe(_EXPERTS, weight, tokens * top, bias, x.dtype)
        call += _pack_buffers(torch.get_num_threads(), x.data_ptr(), out.data_ptr())
        call += _stack_packer(weight.format)(top if x.dim() == 2 else 1, experts.data_ptr())
        if status := self._library.run(call):
            raise _failure(status)
        return out

    def bind(self, x: Tensor, weight: QuantizedWeight, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
        described = self._describe(_PRODUCT, weight, x.numel() // x.shape[-1], bias, x.dtype)
        shape, run = (*x.shape[:-1], weight.format.shape[0]), self._library.run

        def product(x: Tensor) -> Tensor:
            out = x.new_empty(*shape)
            if status := run(described + _pack_buffers(torch.get_num_threads(), x.data_ptr(), out.data_ptr())):
                raise _failure(status)
            return out

        return product

    def _run(
        self, operation: int, weight: QuantizedWeight, rows: int, x: Tensor, bias: Tensor | None, out: Tensor
    ) -> Tensor:
        described = self._describe(operation, weight, rows, bias, out.dtype)
        if status := self._library.run(
            described + _pack_buffers(torch.get_num_threads(), x.data_ptr(), out.data_ptr())
        ):
            raise _failure(status)
        return out

    def _describe(
        self, operation: int, weight: QuantizedWeight, rows: int, bias: Tensor | None, dtype: torch.dtype
    ) -> bytes:
        """The bytes of a `Call`, up to its last three fields."""
        pack = _packer(self._library.isas.index(self.isa), weight.format)
        addresses = map(Tensor.data_ptr, weight.tensors.values())
        return pack(operation, _TYPES[dtype], rows, 0 if bias is None else bias.data_ptr(), *addresses)


_pack_buffers = struct.Struct("=qQQ").pack


@functools.lru_cache(maxsize=4096)
def _packer(isa: int, format: Format) -> Callable[..., bytes]:
    slots = format.part_names
    real = _REALS.index(getattr(format, "scale_type" if format.kind == "grouped" else "value_type"))
    sizes = (*format.shape, *(getattr(format, name, 0) for name in _SIZES))
    present = sum(1 << slots.index(name) for name in format.parts)
    fixed = (isa, *sizes, real, format.activations == "int8", present)
    pointers = "".join("Q" if name in format.parts else "8x" for name in slots)
    return functools.partial(struct.Struct(f"={len(fixed) + 3}qQ{pointers}").pack, *fixed)


@functools.lru_cache(maxsize=4096)
def _stack_packer(format: Format) -> Callable[[int, int], bytes]:
    strides = {name: math.prod(shape[1:]) * dtype.itemsize for name, shape, dtype in format.stored}
    fixed = (format.experts, *(strides.get(name, 0) for name in format.part_names))
    return functools.partial(struct.Struct("=10qQ").pack, *fixed)


def _failure(status: int) -> Exception:
    error, message = _FAILURES[status]
    return error(message)
