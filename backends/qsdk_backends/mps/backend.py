"""Launches the kernels."""

import functools
import platform
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from qsdk.backend import TILE, Backend, Decoder, GroupedFormat, Limits, QuantizedWeight, Runner
from qsdk_backends._decoder import KernelDecoder, other_dtypes
from qsdk_backends.mps.source import BLOCK, STEP_THREADS, THREADS, kernel_source, step_source

_STRIP = 32  # outputs of one gemv threadgroup
_REGISTER_ROWS = 4  # the most rows whose sums a gemv thread keeps


class MpsBackend(Backend):
    bits = range(2, 9)
    features = (
        "table", "zeros", "offsets", "permutation", "super_scales", "e8m0", "e4m3_scales", "float_codes", "lattice",
    )  # fmt: skip

    def __init__(self, compile_shader: Callable[[str], Any]) -> None:
        self._library = functools.cache(compile_shader)  # formats that differ only in shape have one source
        self._function = functools.lru_cache(maxsize=4096)(
            lambda kernel, *variant: self._compile(kernel, kernel_source(kernel, *variant))
        )
        self._step_function = functools.cache(lambda kernel, dtype: self._compile(kernel, step_source(kernel, dtype)))

    def describe(self) -> str:
        name = getattr(torch.backends.mps, "get_name", lambda: "Apple GPU")()  # older torch cannot tell
        return f"{name}, macOS {platform.mac_ver()[0]}"

    def dequantize(self, weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
        n, k = weight.format.shape
        out = torch.empty(n, k, dtype=dtype, device=weight.device)
        self._launch("dequantize", 0, (_ceil_div(k, BLOCK), _ceil_div(n, TILE)), weight, (n, k, 0, 0), out)
        return out

    def matmul(self, x: Tensor, weight: QuantizedWeight, bias: Tensor | None) -> Tensor:
        m, (n, k) = x.shape[0], weight.format.shape
        if m <= self.gemv_rows:
            batches = _ceil_div(m, _REGISTER_ROWS)
            kernel, rows, grid = "gemv", _ceil_div(m, batches), (batches, _ceil_div(n, _STRIP))
        else:
            rows = 16 if m <= 16 else 32 if m <= 96 else 64
            kernel, grid = "matmul", (_ceil_div(n, TILE), _ceil_div(m, rows))
            if weight.format.permuted:  # once here, or else each tile would gather all of x
                x = x.index_select(1, weight.tensors["permutation"])
        out = x.new_empty(m, n)
        sizes = (n, k, m, int(bias is not None))
        self._launch(kernel, rows, grid, weight, sizes, out, x, x if bias is None else bias)
        return out

    gemv = matmul

    def bind_decoder(self, decoder: Decoder, cache_dtype: torch.dtype, limits: Limits, /) -> Runner | str:
        launch = functools.partial(self._launch_step, decoder.dtype)
        return other_dtypes(decoder) or KernelDecoder(decoder, cache_dtype, limits, launch)

    def _launch_step(
        self,
        dtype: torch.dtype,
        kernel: str,
        grid: tuple[int, int],
        tensors: Sequence[Tensor | None],
        sizes: dict[str, int],
        reals: dict[str, float],
    ) -> None:
        given, threads = sum(1 << i for i, tensor in enumerate(tensors) if tensor is not None), STEP_THREADS[kernel]
        buffers = [tensors[0] if tensor is None else tensor for tensor in tensors]
        numbers = (*sizes.values(), given), tuple(map(float, reals.values()))
        self._step_function(kernel, dtype)(*buffers, *numbers, threads=(threads, *grid), group_size=(threads, 1, 1))

    def _launch(
        self,
        kernel: str,
        rows: int,
        grid: tuple[int, int],
        weight: QuantizedWeight,
        sizes: tuple[int, int, int, int],
        out: Tensor,
        *inputs: Tensor,
    ) -> None:
        tensors, threads = weight.tensors, THREADS[kernel]
        unused = tensors["codes"]  # torch binds no None
        parts = [tensors.get(name, unused) for name in GroupedFormat.part_names]
        function = self._function(kernel, weight.format, out.dtype, rows)
        # Threadgroups are counted along y and z, where no count of threads can pass 32 bits.
        function(*parts, sizes, out, *inputs, threads=(threads, *grid), group_size=(threads, 1, 1))

    def _compile(self, kernel: str, source: str) -> Any:
        function = getattr(self._library(source), kernel)
        if (width := function.thread_execution_width) != 32:
            raise RuntimeError(f"the mps kernels need SIMD groups of 32 threads, as Apple's GPUs have, not {width}")
        return function


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)
