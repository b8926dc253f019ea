"""Launches the kernels. Nothing here waits for the device or reads from it, so a graph can capture every call."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qsdk.backend import TILE, QuantizedWeight
from qsdk_backends._triton import kernels
from qsdk_backends._triton.arguments import Block, compiled_in, describe
from qsdk_backends._triton.gpu import Gpu
from qsdk_backends._triton.tiles import Tile

SLAB_ELEMENTS = 2**26  # of decoded weight, and of float32 sums, that the dense product holds at once
MAX_SPLITS = 16
GATHERED_ROWS = 2  # act-order: beyond this, one gather of x costs less than one in every program
ARRANGED_COLUMNS = 2048
BLOCK_REGISTERS = 2**16  # on every NVIDIA GPU


class Launch(NamedTuple):
    kernel: Any
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]
    warps: int
    stages: int = 1
    registers: int = 0

    def run(self, warmup: bool = False) -> Any:
        options = {"num_warps": self.warps, "num_stages": self.stages, "enable_fp_fusion": True}
        if self.registers:
            options["maxnreg"] = min(self.registers, 255, BLOCK_REGISTERS // (32 * self.warps))
        return self.kernel.run(*self.arguments, grid=self.grid, warmup=warmup, **options)

    def compile(self) -> Any:
        return self.run(warmup=True)


class Fused(NamedTuple):
    """A product that is ready to run."""

    x: Tensor
    out: Tensor
    scratch: list[Tensor]  # what one launch hands to the next
    launches: list[Launch]

    def run(self) -> Tensor:
        for launch in self.launches:
            launch.run()
        return self.out


def _blocks(size: int, block: int) -> int:
    return -(-size // block)


def dequantize(
    weight: QuantizedWeight, dtype: torch.dtype, gpu: Gpu, outputs: range, order: Tensor | None = None
) -> Tensor:
    """Without `order`, the columns come out as they are stored."""
    w, fixed = describe(weight)
    out = torch.empty(len(outputs), w.k, dtype=dtype, device=weight.device)
    columns = 128 if fixed.bits in (2, 4, 8) else 64  # the other formats need more registers for each weight
    grid = (_blocks(len(outputs), TILE) * _blocks(w.k, columns),)
    Launch(
        kernels.dequantize, grid, (w, order, out, outputs.start, len(outputs), fixed, TILE, columns), gpu.warps(8)
    ).run()
    return out


def _share_out(m: int, n: int, k: int, tile: Tile, units: int) -> tuple[int, int, int]:
    """Programs for each split of K, splits, and steps in each."""
    programs, steps = _blocks(m, tile.rows) * _blocks(n, tile.outputs), _blocks(k, tile.slices * tile.columns)
    # K is split until the device is full, while each split still has two steps.
    splits = 1
    while programs * splits * 1.25 < tile.fill * units and splits < MAX_SPLITS and steps >= 4 * splits:
        splits *= 2
    return programs, splits, _blocks(steps, splits)


def fused(
    x: Tensor, weight: QuantizedWeight, bias: Tensor | None, tile: Tile, gpu: Gpu, experts: Tensor | None = None
) -> Fused:
    """With `experts`, the tile is for one row, and the columns of x are in stored order."""
    w, fixed = describe(weight)
    m, n = len(x) if experts is None else experts.numel(), weight.format.shape[0]
    sharing = experts.shape[1] if experts is not None and x.dim() == 2 else 1
    order = weight.tensors.get("permutation") if experts is None else None
    programs, splits, steps = _share_out(m, n, w.k, tile, gpu.units)
    width = gpu.operand_width(tile, w)
    arranges = tile.kernel == "matmul" and (tile.arranged or (order is not None and m > GATHERED_ROWS))
    inside = splits * steps * tile.slices * tile.columns == w.k and w.n % tile.outputs == 0
    fixed = dataclasses.replace(fixed, ptx=gpu.ptx, inside=inside and (experts is None or tile.outputs <= TILE))
    block = Block(tile.kernel, tile.outputs, tile.columns, tile.rows, tile.slices, width, arranges)

    out = x.new_empty(m, n)
    sums = out if splits == 1 else x.new_empty(splits, m, n, dtype=torch.float32)
    arranged = x.new_empty(m, _blocks(w.k, 128) * 128) if arranges else None
    launches = []
    if arranged is not None:
        grid = (m * _blocks(w.k, ARRANGED_COLUMNS),)
        launches.append(Launch(kernels.arrange, grid, (x, order, arranged, m, w.k, width, ARRANGED_COLUMNS), 4))
    arguments = (
        x,
        order,
        arranged,
        w,
        bias,
        sums,
        m,
        n,
        steps,
        experts,
        sharing,
        compiled_in(fixed),
        compiled_in(block),
    )
    launches.append(Launch(kernels.product, (programs, splits), arguments, tile.warps, tile.stages, tile.registers))
    if splits > 1:
        launches.append(finish(sums, None, weight, None, out, gpu))
    return Fused(x, out, [t for t in (arranged, sums) if t is not None and t is not out], launches)


def finish(
    sums: Tensor, x: Tensor | None, weight: QuantizedWeight, bias: Tensor | None, out: Tensor, gpu: Gpu, first: int = 0
) -> Launch:
    (splits, m, n), rows = sums.shape, 8
    w, fixed = (None, None) if x is None else describe(weight)  # with nothing to mend, all formats share a kernel
    arguments = (sums, x, w, bias, out, m, n, first, out.shape[-1], fixed, splits, TILE, rows)
    return Launch(kernels.finish, (_blocks(m, rows) * _blocks(n, TILE),), arguments, 4 if x is None else gpu.warps(4))


def dense(x: Tensor, weight: QuantizedWeight, bias: Tensor | None, gpu: Gpu) -> Tensor:
    """Decodes a slab at a time for the vendor's BLAS."""
    if weight.format.permuted:
        x = x.index_select(1, weight.tensors["permutation"])
    out = x.new_empty(len(x), weight.format.shape[0])
    for outputs in _slabs(weight, len(x)):
        sums = _wide_product(x, dequantize(weight, x.dtype, gpu, outputs).T)
        finish(sums[None], x if x.dtype == torch.float16 else None, weight, bias, out, gpu, outputs.start).run()
    return out


def dense_backward(grad: Tensor, weight: QuantizedWeight, gpu: Gpu) -> Tensor:
    """The result has its columns in stored order."""
    # Nothing mends an overflow here, so float16 gradients meet float32 weights.
    factors = grad.float() if grad.dtype == torch.float16 else grad
    products = (
        _wide_product(factors[:, outputs.start : outputs.stop], dequantize(weight, factors.dtype, gpu, outputs))
        for outputs in _slabs(weight, 1)
    )
    total = next(products)
    for product in products:
        total += product
    return total.to(grad.dtype)


def _slabs(weight: QuantizedWeight, rows: int) -> Iterator[range]:
    n, k = weight.format.shape
    height = TILE * max(1, SLAB_ELEMENTS // (TILE * max(k, rows)))
    return (range(first, min(first + height, n)) for first in range(0, n, height))


def _wide_product(left: Tensor, right: Tensor) -> Tensor:
    """In float32. Asked for 16 bits, a BLAS may also hold partial sums in 16."""
    if left.dtype != torch.float32:
        try:
            return torch.mm(left, right, out_dtype=torch.float32)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:  # which builds and settings of torch have it changes from release to release
            pass
    return left.float() @ right.float()
