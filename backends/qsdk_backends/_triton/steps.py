"""Launches the kernels of the fused steps."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
import triton
from torch import Tensor

from qsdk.backend import steps as spec
from qsdk_backends._steps import GATED_COLUMNS, KernelSteps, cache_sizes, memory_of
from qsdk_backends._triton import step_kernels
from qsdk_backends._triton.arguments import MAX_SIDE
from qsdk_backends._triton.launch import Launch
from qsdk_backends._triton.tape import Recorder

MAX_WIDTH, MAX_HEAD_SIZE = 2**14, 512  # one program holds a whole row, or head
FEW_TOKENS = 8  # more go to the vendor's attention, which uses the matrix units
MAX_SPLITS, LEAST_SHARE = 16, 64  # of the keys
RECORDED_ROWS = 16  # a tape holds all that its launches hand on


class TritonSteps(KernelSteps):
    def __init__(
        self,
        steps: Sequence[spec.Step],
        units: int,
        on_device: Callable[[], AbstractContextManager[Any]],
        stream: Callable[[], int | None],
    ) -> None:
        """`stream` gives the current one's handle, or None where launches are not to be recorded."""
        super().__init__(steps, _launch)
        self._units, self._on_device = units, on_device
        self._stream, self._recorder = stream, Recorder()

    def __call__(self, x: Tensor, pasts: Sequence[spec.Past], visible: Tensor | None) -> Tensor:
        with self._on_device():
            if x.shape[1] > FEW_TOKENS or len(x) * x.shape[1] > RECORDED_ROWS or (stream := self._stream()) is None:
                return super().__call__(x, pasts, visible)
            shares = [_shares(past.keys.shape[2]) for past in pasts]
            return self._recorder(super().__call__, x, pasts, visible, stream, shares)

    def attend(self, step: spec.Attention, queries: Tensor, past: spec.Past, visible: Tensor | None) -> Tensor:
        (batch, heads, tokens, size), length = queries.shape, past.keys.shape[2]
        if tokens > FEW_TOKENS:
            return super().attend(step, queries, past, visible)
        count, window = batch * tokens * heads, step.window or MAX_SIDE
        splits = min(_shares(length), _shares(window), triton.cdiv(4 * self._units, count))
        sums, scores = (queries.new_empty(count, splits, last, dtype=torch.float32) for last in (size, 2))
        flags, out = (
            None if visible is None else visible.view(torch.uint8),
            queries.new_empty(batch, tokens, heads, size),
        )
        tensors = (
            queries.transpose(1, 2),
            memory_of(past.keys),
            memory_of(past.values),
            flags,
            past.places,
            sums,
            scores,
        )
        sizes = cache_sizes(queries, past) | {"sharing": heads // step.key_heads, "window": window}
        sizes["flags"] = 0 if flags is None else flags.shape[1]
        _launch("attend", (count, splits), tensors, sizes, {"scale": step.scale, "softcap": step.softcap})
        sinks = None if step.sinks is None else step.sinks.contiguous()
        _launch("merge", (count, 1), (sums, scores, sinks, out), {"heads": heads, "size": size, "splits": splits}, {})
        return out.transpose(1, 2)


def _shares(keys: int) -> int:
    """A power of two, so that it seldom changes as the cache grows."""
    return min(MAX_SPLITS, 1 << ((keys - 1) // LEAST_SHARE).bit_length())


def _launch(
    name: str, grid: tuple[int, int], tensors: Sequence[Tensor | None], sizes: dict[str, int], reals: dict[str, float]
) -> None:
    block = GATED_COLUMNS if name == "gate" else triton.next_power_of_2(sizes.get("size") or sizes["width"])
    more = {"attend": (max(8, 2048 // block),), "merge": (MAX_SPLITS,)}.get(name, ())
    arguments = (*tensors, *sizes.values(), *map(float, reals.values()), block, *more)
    warps = 1 if name == "rotate_heads" else min(16, max(4, block // 512))
    Launch(getattr(step_kernels, name), grid, arguments, warps).run()
