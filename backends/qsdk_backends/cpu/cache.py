"""A cache in the layout of native/cache.h."""

import contextlib
import ctypes
import mmap
import sys
from collections.abc import Callable

import torch
from torch import Tensor

from qsdk.backend import BLOCK, Batch, Cache, steps
from qsdk_backends.cpu import abi, calls

Run = Callable[[ctypes.Structure], object]


def describe_batch(batch: Batch) -> abi.Batch:
    parts = (batch.tokens, batch.positions, batch.sequences, batch.long, batch.starts, batch.wanted, batch.tables)
    return abi.Batch(
        *map(Tensor.data_ptr, (*parts, batch.carries, batch.snapshots)),
        len(batch.spans),
        batch.wanted_count,
        batch.width,
    )


def untouched(size: int, huge: bool = False) -> Tensor:
    """Bytes, for which the system gives a page when that is first written."""
    # A fork gets its own copy. Windows has no forks, and would set the memory aside twice.
    memory = mmap.mmap(-1, size, access=mmap.ACCESS_WRITE if sys.platform == "win32" else mmap.ACCESS_COPY)
    if huge and sys.platform == "linux":
        with contextlib.suppress(OSError):  # the kernel has none
            memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8)


class CpuCache(Cache):
    """It maps all of its blocks at once."""

    def __init__(self, run: Run, isa: int, step: steps.Attention, dtype: torch.dtype, blocks: int) -> None:
        super().__init__(step, dtype, blocks)
        self._run, self._isa, self._columns = run, isa, -(-step.head_size // 16) * 16
        self._halves = 2 * BLOCK * self._columns * dtype.itemsize
        record = self._halves + 2 * BLOCK * 4 * (dtype == torch.int8)
        self._records = untouched(blocks * step.key_heads * record).view(blocks, step.key_heads, record)

    def grow(self, blocks: int) -> None:
        pass

    def describe(self, table: int, sinks: int | None) -> abi.Cache:
        """`sinks` is their address."""
        step, kind = self.step, calls.TYPES.get(self.dtype, abi.INT8)
        sizes = step.heads, step.key_heads, step.head_size, step.window
        return abi.Cache(self._records.data_ptr(), kind, table, *sizes, step.scale, step.softcap, sinks)

    def write(self, keys: Tensor, values: Tensor, batch: Batch) -> None:
        keys = keys.contiguous()
        self._call(abi.WRITE_CACHE, batch, keys, keys, values.contiguous())

    def attend(self, queries: Tensor, batch: Batch) -> Tensor:
        self._call(abi.ATTEND, batch, queries.contiguous(), out := queries.new_empty(queries.shape))
        return out

    def read(self, slots: Tensor) -> tuple[Tensor, Tensor]:
        blocks, tokens, size = slots // BLOCK, slots % BLOCK, self.step.head_size
        keys, values = self._records[..., : self._halves].view(self.dtype).chunk(2, -1)
        keys = keys.unflatten(-1, (-1, BLOCK))[blocks, :, :size, tokens]
        values = values.unflatten(-1, (BLOCK, -1))[blocks, :, tokens, :size]
        if self.dtype != torch.int8:
            return keys, values
        scales = self._records[..., self._halves :].view(torch.float32)
        return keys * scales[blocks, :, tokens, None], values * scales[blocks, :, BLOCK + tokens, None]

    def _call(self, operation: int, batch: Batch, x: Tensor, out: Tensor, values: Tensor | None = None) -> None:
        sinks = None if self.step.sinks is None else self.step.sinks.to(x.dtype).contiguous()
        cache = self.describe(batch.windows.index(self.step.window), calls.address(sinks))
        call = abi.Call(self._isa, operation=operation, type=calls.TYPES[x.dtype], rows=len(x))
        call = calls.with_buffers(call, x, out)
        self._run(abi.Pass(call, describe_batch(batch), None, ctypes.addressof(cache), None, (calls.address(values),)))
