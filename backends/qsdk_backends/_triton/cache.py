"""Launches the kernels of the cache. No argument of a launch depends on a position, so a graph can replay it."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
import triton
from torch import Tensor

from qsdk.backend import BLOCK, Batch, Cache, steps
from qsdk_backends._decoder import memory_of
from qsdk_backends._triton import cache_kernels
from qsdk_backends._triton.arguments import MAX_SIDE
from qsdk_backends._triton.gpu import Gpu
from qsdk_backends._triton.launch import Launch

MAX_HEAD_SIZE = 512  # one program holds a whole head
MAX_SPLITS, LEAST_SHARE = 16, 64  # of the keys
OnDevice = Callable[[], AbstractContextManager[Any]]


class TritonCache(Cache):
    def __init__(self, step: steps.Attention, dtype: torch.dtype, blocks: int, gpu: Gpu, on_device: OnDevice) -> None:
        super().__init__(step, dtype, blocks)
        self._gpu, self._on_device = gpu, on_device
        self._columns = max(16, triton.next_power_of_2(step.head_size))
        self._rows = max(1, 1024 // self._columns)  # for a program that only moves them

    def write(self, keys: Tensor, values: Tensor, batch: Batch) -> None:
        step = self.step
        tensors = memory_of(keys), memory_of(values), batch.slots(step.window), self.keys, self.values, self.scales
        sizes = len(keys), step.key_heads, step.head_size, keys.stride(0), values.stride(0), self._rows, self._columns
        grid = triton.cdiv(len(keys), self._rows), step.key_heads
        with self._on_device():
            Launch(cache_kernels.write_cache, grid, (*tensors, *sizes), 4).run()

    def attend(self, queries: Tensor, batch: Batch) -> Tensor:
        step, count = self.step, len(queries) * self.step.heads
        sharing, size, window = step.heads // step.key_heads, step.head_size, step.window or MAX_SIDE
        most = max(len(span.tokens) for span in batch.spans) * sharing
        rows, keys, warps = self._tile(queries.dtype, most)
        tiles = triton.cdiv(most, rows)
        programs, reach = len(batch.spans) * tiles * step.key_heads, min(window, batch.width * BLOCK)
        splits = min(MAX_SPLITS, triton.cdiv(reach, LEAST_SHARE), triton.cdiv(4 * self._gpu.units, programs))
        sums, scores = (queries.new_empty(count, splits, last, dtype=torch.float32) for last in (size, 2))
        given = queries.contiguous(), self.keys, self.values, self.scales, batch.table(step.window)
        sizes = step.key_heads, sharing, size, batch.width, window, tiles, float(step.scale), float(step.softcap)
        arguments = (*given, batch.starts, batch.positions, sums, scores, *sizes, rows, keys, self._columns)
        out, sinks = queries.new_empty(queries.shape), None if step.sinks is None else step.sinks.contiguous()
        merging = sums, scores, sinks, out, count, step.heads, size, splits, self._rows, self._columns
        with self._on_device():
            Launch(cache_kernels.attend, (len(batch.spans) * tiles, step.key_heads, splits), arguments, warps).run()
            Launch(cache_kernels.merge, (triton.cdiv(count, self._rows),), merging, 4).run()
        return out

    def _tile(self, dtype: torch.dtype, queries: int) -> tuple[int, int, int]:
        """Queries, keys and warps. Matrix units would round float32."""
        chip = self._gpu.architecture
        would_spill = chip == "xe" or (chip.startswith("gfx1") and self._columns > 128)  # on the matrix units
        if dtype == torch.float32 or would_spill:
            return 1, max(4, 2048 // self._columns), 8 if chip == "xe" else 4
        if chip == "sm_75":  # Triton multiplies on its float lanes, with the tiles in registers
            return 16, 16, max(4, self._columns // 32)
        if self._columns > 256:  # on AMD's data centre chips, a wave has twice the registers if it runs alone
            return 16, 16, 4 if chip.startswith("gfx9") else 16
        rows = 64 if queries > 32 and self._columns <= 128 else 16
        return rows, 32 if self._columns <= 128 else 16, 8 if rows * self._columns > 4096 else 4
