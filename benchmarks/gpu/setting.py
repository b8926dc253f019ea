"""What the GPU benchmarks share: the backend, and random weights in any of the suite's formats."""

import contextlib
import functools
import multiprocessing
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

import qsdk
from qsdk._conformance.recipes import make_weight, recipe_format
from qsdk._conformance.target import Target
from qsdk._dispatch.selection import default_device
from qsdk._spec.slicing import take_rows

DISTINCT_ROWS = 256


@contextlib.contextmanager
def selected(backend: str, emulate: bool = False) -> Iterator[torch.device]:
    """Strictly, so that no other backend's time is taken for this one's."""
    target = Target(backend, emulate) if emulate else None
    with target.selected() if target else qsdk.use_backend(backend, strict=True):
        yield target.device if target else default_device()


def side_by_side(compile_kernels: Callable[..., None], calls: Sequence[tuple[Any, ...]], processes: int | None) -> None:
    """Leaves kernels in Triton's cache. One after another, that would take longer than all the timing."""
    with multiprocessing.get_context("spawn").Pool(min(len(calls), processes or 1)) as pool:
        for result in [pool.apply_async(compile_kernels, call) for call in calls]:
            try:
                result.get()
            except Exception as error:  # it will fail again when it is timed, after the others have given their figures
                print(f"could not compile ahead: {error!r}", file=sys.stderr)


@functools.cache
def _some_rows(recipe: str, k: int, device: torch.device) -> qsdk.QuantizedWeight:
    """Of about the size that keeps a layer's output as large as its input."""
    weight = make_weight(recipe, recipe_format(recipe, DISTINCT_ROWS, k), "random", 0)
    weight = weight.to(device)
    shrink = 2 ** -(qsdk.dequantize(weight).square().mean() * k).sqrt().log2().round().item()
    parts = {name: weight.part(name) for name in weight.tensors}
    factors = {name: t * shrink for name, t in parts.items() if name != "table" and t.is_floating_point()}
    return qsdk.QuantizedWeight(weight.format, {**parts, **factors}, torch.float32)


def random_weight(recipe: str, n: int, k: int, device: torch.device) -> qsdk.QuantizedWeight:
    return take_rows(_some_rows(recipe, k, device), torch.randint(DISTINCT_ROWS, (n,), device=device))
