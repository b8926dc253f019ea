"""Searches for the fastest tile at each row count, one setting at a time, starting from the shipped one."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence

import torch
import triton.testing
from torch import Tensor

from qsdk.backend import QuantizedWeight
from qsdk_backends._triton import launch
from qsdk_backends._triton.gpu import Gpu
from qsdk_backends._triton.tiles import Table, Tile

ROW_COUNTS = (1, 4, 16, 32, 64, 128, 256, 512, 1024, 4096)
CHOICES = {
    "fill": (0, 1, 2, 4, 8),
    "outputs": (16, 32, 64, 128),
    "columns": (64, 128, 256),
    "warps": (2, 4, 8, 16),
    "stages": (1, 2, 3, 4, 5),
    "rows": (16, 32, 64, 128, 256),
    "sliced": (False, True),
    "arranged": (False, True),
}
GAIN = 0.98  # anything less is noise
WRONG = 0.02  # a relative error that no rounding explains


def seconds(run: Callable[[], Tensor]) -> float:
    """On the device alone, with its cache flushed before each call."""
    return triton.testing.do_bench(run, warmup=1, rep=5, return_mode="median") / 1e3


class _Trial:
    def __init__(self, weights: Sequence[QuantizedWeight], dtype: torch.dtype, rows: int, gpu: Gpu) -> None:
        self.rows, self.gpu = rows, gpu
        inputs = [torch.randn(rows, weight.shape[1], dtype=dtype, device=weight.device) for weight in weights]
        self.calls = [(x, w, launch.dense(x, w, None, gpu).float()) for x, w in zip(inputs, weights, strict=True)]
        self.cost = functools.cache(self._cost)

    def _cost(self, tile: Tile | None) -> float:
        """The geometric mean over the weights. None is the dense product."""
        times = []
        for x, weight, expected in self.calls:
            dense = functools.partial(launch.dense, x, weight, None, self.gpu)
            run = launch.fused(x, weight, None, tile, self.gpu).run if tile else dense
            try:
                error = (run().float() - expected).norm() / expected.norm()
            except (triton.TritonError, RuntimeError):  # the compiler or the device refuses this tile
                return math.inf
            if not error < WRONG:
                raise RuntimeError(f"{tile} gave a wrong result on {weight}")
            times.append(seconds(run))
        return math.prod(times) ** (1 / len(times))

    def improve(self, tile: Tile) -> Tile:
        for name, values in CHOICES.items():
            if tile.kernel == "gemv" and name in ("rows", "sliced", "arranged"):
                continue
            if name == "rows":
                values = tuple(v for v in values if self.rows // 4 <= v <= self.rows)
            for other in [dataclasses.replace(tile, **{name: value}) for value in values]:  # type: ignore[arg-type]
                if self.cost(other) < GAIN * self.cost(tile):
                    tile = other
        return tile


def search(
    weights: Sequence[QuantizedWeight], dtype: torch.dtype, shipped: Table, gpu: Gpu
) -> Iterator[tuple[str, Table]]:
    """After each row count, a line about it and a whole table, so that a search that is stopped is not lost."""
    table = [tile for tile in shipped if not tile.up_to]  # for float32 alone
    for rows in ROW_COUNTS:
        trial = _Trial(weights, dtype, rows, gpu)
        usual = next((tile for tile in shipped if rows <= tile.up_to), None)
        starts = [dataclasses.replace(tile, up_to=rows) for tile in (usual or shipped[-1], *table[-1:]) if tile.up_to]
        best = trial.improve(min(starts, key=trial.cost))
        if rows > 1 and trial.cost(None) < trial.cost(best):
            yield f"{rows} rows and more: the dense product, {trial.cost(None) * 1e6:.1f} us", tuple(table)
            return
        table.append(dataclasses.replace(best, up_to=2**30) if rows == ROW_COUNTS[-1] else best)
        line = f"{rows} rows: {trial.cost(best) * 1e6:.1f} us, from {trial.cost(usual) * 1e6:.1f}, with {best}"
        yield line, (*table, *(tile for tile in shipped if tile.up_to > table[-1].up_to))
