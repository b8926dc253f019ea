"""The cpu backend: each of its kernels is one call of the native library."""

import ctypes
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from qsdk.backend import Backend, Cache, Decoder, GroupedFormat, Limits, QuantizedWeight, Runner, State, steps
from qsdk_backends.cpu import abi, calls
from qsdk_backends.cpu.cache import CpuCache
from qsdk_backends.cpu.decoder import CpuRunner
from qsdk_backends.cpu.library import INSTALLED, Library, why_missing
from qsdk_backends.cpu.state import CpuState

_FAILURES = {
    1: (MemoryError, "the cpu backend could not allocate its working memory"),
    2: (ValueError, "the weight's permutation names a column outside the weight"),
    3: (ValueError, "a tensor of this call has no memory behind it; its storage may have been freed"),
    4: (IndexError, "an index in experts is outside the stack"),
    5: (IndexError, "an index is outside the embedding"),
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
        "e4m3_scales", "float_codes", "lattice", *abi.REALS[3:],
    )  # fmt: skip

    def __init__(self, library: Library | None = None) -> None:
        self._library = library or Library(_library_path())
        self.emulated = self._library.emulated
        isas = self._library.isas
        self.isa = os.environ.get("QSDK_CPU_ISA", "").strip().lower() or isas[0]
        if self.isa not in isas:
            raise ValueError(f"QSDK_CPU_ISA={self.isa} cannot run here; choose from {', '.join(isas)}")

    def describe(self) -> str:
        threads = calls.threads()
        return f"{self.isa}, {threads} thread{'s' * (threads != 1)}"

    def dequantize(self, weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
        out = torch.empty(weight.shape, dtype=dtype, device=weight.device)
        return self._run(abi.DEQUANTIZE, weight, 0, out, None, out)

    def embedding(self, indices: Tensor, weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
        out = indices.new_empty(len(indices), weight.format.shape[1], dtype=dtype)
        return self._run(abi.ROWS, weight, len(indices), indices, None, out)

    def matmul(self, x: Tensor, weight: QuantizedWeight, bias: Tensor | None) -> Tensor:
        rows = x.shape[0]
        return self._run(abi.PRODUCT, weight, rows, x, bias, x.new_empty(rows, weight.format.shape[0]))

    gemv = matmul  # the library knows best at how many rows its own kernels cross over

    def matmul_backward(self, grad: Tensor, weight: QuantizedWeight) -> Tensor:
        rows = grad.shape[0]
        return self._run(abi.BACKWARD, weight, rows, grad, None, grad.new_empty(rows, weight.format.shape[1]))

    def matmul_experts(self, x: Tensor, weight: QuantizedWeight, experts: Tensor, bias: Tensor | None) -> Tensor:
        tokens, top = experts.shape
        out = x.new_empty(tokens, top, weight.shape[1])
        call = calls.describe(self._isa_index, abi.EXPERTS, weight, tokens * top, bias, x.dtype)
        projection = abi.Projection(calls.with_buffers(call, x, out), calls.stack_of(weight.format))
        projection.stack.sharing = top if x.dim() == 2 else 1
        projection.stack.chosen = experts.data_ptr()
        self._call(projection)
        return out

    def bind(self, x: Tensor, weight: QuantizedWeight, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
        described = calls.describe(self._isa_index, abi.PRODUCT, weight, x.numel() // x.shape[-1], bias, x.dtype)
        shape, call, copy = (*x.shape[:-1], weight.format.shape[0]), self._call, abi.Call.from_buffer_copy

        def product(x: Tensor) -> Tensor:
            out = x.new_empty(*shape)
            call(calls.with_buffers(copy(described), x, out))  # a copy, since several threads may call at once
            return out

        return product

    def new_cache(self, step: steps.Attention, dtype: torch.dtype, blocks: int) -> Cache:
        return CpuCache(self._call, self._isa_index, step, dtype, blocks)

    def new_state(self, step: steps.DeltaRule, slots: int) -> State:
        return CpuState(self._call, self._isa_index, step, slots)

    def bind_decoder(self, decoder: Decoder, cache_dtype: torch.dtype, limits: Limits) -> Runner:
        return CpuRunner(self._call, self._isa_index, decoder, cache_dtype, limits)

    def move_bits(self, blocks: Tensor, moves: Tensor, flips: Tensor, out: Tensor) -> None:
        """For the core's GGUF reader: bytes [N, blocks, size] become tiles of codes. See native/moves.h."""
        n, count, size = blocks.shape
        call = abi.Call(self._isa_index, n, count, bits=len(flips), group_size=size, operation=abi.MOVES)
        call.rows, call.bias, call.tensors[0] = len(moves), flips.data_ptr(), moves.data_ptr()
        self._call(calls.with_buffers(call, blocks, out))

    def fit(self, dense: Tensor, format: GroupedFormat, peaks: Sequence[float], parts: Mapping[str, Tensor]) -> bool:
        """For the core's quantizer: fills the parts of some whole tiles, or else says False. See native/fit.h."""
        if parts.keys() - {"codes", "scales", "table"} or format.scale_type != "bfloat16" or format.float_codes:
            return False
        trials = torch.tensor(peaks, dtype=torch.float32, device="cpu")
        call = abi.Call(self._isa_index, *dense.shape, operation=abi.FIT, type=calls.TYPES[dense.dtype])
        call.bits, call.group_size, call.zero_point = format.bits, format.group_size, format.zero_point
        call.rows, call.bias = len(trials), trials.data_ptr()
        for name in ("scales", "table"):
            call.tensors[format.part_names.index(name)] = calls.address(parts.get(name))
        return self._call(calls.with_buffers(call, dense, parts["codes"]))

    def has_bfloat16_units(self) -> bool:
        """For the core's calibration: whether torch multiplies bfloat16 several times faster than float32 here."""
        return "avx512_bf16" in self._library.isas

    def round_columns(
        self,
        format: GroupedFormat,
        table: Tensor | None,
        trials: Sequence[tuple[float, float]],
        narrow: tuple[int, int],
        even_signs: bool,
        given: Mapping[str, Tensor],
    ) -> dict[str, Tensor]:
        """For the core's quantizer: the codes, factors and errors of some columns. See native/rounding.h."""
        values, levels = given["values"], torch.tensor(trials, dtype=torch.float32, device="cpu")
        (k, n), largest = values.shape, torch.finfo(getattr(torch, format.scale_type)).max
        factors = ("scales", "offsets")[: 1 + format.offsets]
        found = {name: values.new_empty(k // format.group_size, n) for name in factors}
        found |= {"codes": values.new_empty(k, n, dtype=torch.int32), "errors": values.new_empty(k, n)}
        inputs = (given.get(name) for name in ("carried", "carry", "prices", "super_scales", "super_offsets"))
        outputs = (calls.address(found.get(name)) for name in ("scales", "offsets", "codes"))
        job = abi.Rounding(*map(calls.address, (*inputs, levels)), len(levels), even_signs, *narrow, largest, *outputs)
        call = calls.for_format(self._isa_index, format)
        call.operation, call.n, call.k, call.present, call.bias = abi.ROUND, n, k, 0, ctypes.addressof(job)
        call.tensors[format.part_names.index("table")] = calls.address(table)
        self._call(calls.with_buffers(call, values, found["errors"]))
        return found

    @property
    def _isa_index(self) -> int:
        return self._library.isas.index(self.isa)

    def _run(
        self, operation: int, weight: QuantizedWeight, rows: int, x: Tensor, bias: Tensor | None, out: Tensor
    ) -> Tensor:
        described = calls.describe(self._isa_index, operation, weight, rows, bias, out.dtype)
        self._call(calls.with_buffers(described, x, out))
        return out

    def _call(self, described: ctypes.Structure) -> bool:
        """Whether the library took the call. It declines only a `fit`."""
        if (status := self._library.run(bytes(described))) in _FAILURES:
            error, message = _FAILURES[status]
            raise error(message)
        return not status
