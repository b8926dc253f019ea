"""Launches the kernels. Nothing here waits for the device or reads from it, so a graph can capture every call."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from qsdk.backend import TILE, QuantizedWeight
from qsdk_backends._triton import kernels
from qsdk_backends._triton.arguments import describe
from qsdk_backends._triton.tiles import Tile

SLAB_ELEMENTS = 2**26  # of decoded weight, and of float32 sums, that the dense product holds at once
MAX_SPLITS = 16


def _launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
    kernel.run(*arguments, grid=grid, warmup=False, enable_fp_fusion=True, **options)


def _blocks(size: int, block: int) -> int:
    return -(-size // block)


def dequantize(weight: QuantizedWeight, dtype: torch.dtype, outputs: range, order: Tensor | None = None) -> Tensor:
    """Without `order`, the columns come out as they are stored."""
    w, fixed = describe(weight)
    out = torch.empty(len(outputs), w.k, dtype=dtype, device=weight.device)
    columns = 64 if fixed.whole_words else 16  # the other formats need more registers for each weight
    grid = (_blocks(len(outputs), TILE) * _blocks(w.k, columns),)
    _launch(kernels.dequantize, grid, w, order, out, outputs.start, len(outputs), fixed, TILE, columns, num_warps=4)
    return out


def fused(x: Tensor, weight: QuantizedWeight, bias: Tensor | None, tile: Tile, units: int) -> Tensor:
    """`x` has its columns in stored order. `units` is the number of multiprocessors."""
    w, fixed = describe(weight)
    m, n = len(x), weight.format.shape[0]
    programs, steps = _blocks(m, tile.rows) * _blocks(n, tile.outputs), _blocks(w.k, tile.columns)
    # K is split until the device is full, while each split still has two steps.
    splits = 1
    while programs * splits < tile.fill * units and splits < MAX_SPLITS and steps >= 4 * splits:
        splits *= 2
    may_overflow = tile.kernel == "matmul" and x.dtype == torch.float16
    direct = splits == 1 and not may_overflow

    out = x.new_empty(m, n)
    sums = out if direct else x.new_empty(splits, m, n, dtype=torch.float32)
    sizes = (tile.outputs, tile.columns, tile.rows)[: 2 + (tile.kernel == "matmul")]
    _launch(
        getattr(kernels, tile.kernel), (programs, splits),
        x, w, bias if direct else None, sums, m, n, _blocks(steps, splits), fixed, *sizes,
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    return out if direct else finish(sums, x if may_overflow else None, weight, bias, out)


def finish(
    sums: Tensor, x: Tensor | None, weight: QuantizedWeight, bias: Tensor | None, out: Tensor, first: int = 0
) -> Tensor:
    splits, m, n = sums.shape
    w, fixed = describe(weight)
    rows, outputs = 8, TILE
    _launch(
        kernels.finish, (_blocks(m, rows) * _blocks(n, outputs),),
        sums, x, w, bias, out, m, n, first, out.shape[1], fixed, splits, outputs, rows,
        num_warps=4, num_stages=1,
    )  # fmt: skip
    return out


def dense(x: Tensor, weight: QuantizedWeight, bias: Tensor | None) -> Tensor:
    """Decodes a slab at a time for the vendor's BLAS. `x` has its columns in stored order."""
    out = x.new_empty(len(x), weight.format.shape[0])
    for outputs in _slabs(weight, len(x)):
        sums = _wide_product(x, dequantize(weight, x.dtype, outputs).T)
        finish(sums[None], x if x.dtype == torch.float16 else None, weight, bias, out, outputs.start)
    return out


def dense_backward(grad: Tensor, weight: QuantizedWeight) -> Tensor:
    """The result has its columns in stored order."""
    # Nothing mends an overflow here, so float16 gradients meet float32 weights.
    factors = grad.float() if grad.dtype == torch.float16 else grad
    products = (
        _wide_product(factors[:, outputs.start : outputs.stop], dequantize(weight, factors.dtype, outputs))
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
