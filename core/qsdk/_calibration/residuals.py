"""Finds the layers whose outputs are added to a residual stream, from the values of one pass."""

import contextlib
import functools
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from qsdk._calibration.batches import Batch
from qsdk._models.plan import Step

_RECENT = 12  # inputs, among which a sum's other term is looked for
_ROWS = 32  # that are compared
_CLOSE = 0.1  # of the output's size; the sum is rounded to the model's dtype


def residual_readers(
    model: nn.Module, batch: Batch, layers: Mapping[Step, Sequence[nn.Module]]
) -> dict[Step, nn.Module]:
    """For each such layer, a module whose input is the stream as it is before that sum. Most often it is a norm."""
    found: dict[Step, nn.Module] = {}
    inputs = deque[tuple[nn.Module, tuple[int, ...], Tensor]](maxlen=_RECENT)
    sums = deque[tuple[Step, nn.Module, tuple[int, ...], Tensor, Tensor]](maxlen=_RECENT)  # that may turn up
    called: set[Step] = set()

    def entering(module: nn.Module, arguments: tuple[Any, ...]) -> None:
        if not (arguments and _has_rows(x := arguments[0])):
            return
        rows = _some_rows(x)
        for step, reader, shape, total, room in reversed(sums):
            if shape == x.shape and ((rows - total).norm(dim=1) < room).float().mean() > 0.5:
                found.setdefault(step, reader)
        inputs.append((module, x.shape, rows))

    def leaving(step: Step, _: nn.Module, __: Any, out: Any) -> None:
        if step in called or not _has_rows(out):
            return
        called.add(step)
        rows = _some_rows(out)
        latest = {reader: (shape, earlier) for reader, shape, earlier in inputs}  # no other is kept for the layer
        for reader, (shape, earlier) in latest.items():
            if shape == out.shape:
                sums.append(
                    (step, reader, shape, earlier + rows, _CLOSE * rows.norm(dim=1).minimum(earlier.norm(dim=1)))
                )

    with contextlib.ExitStack() as stack:
        for module in (module for module in model.modules() if not any(True for _ in module.children())):
            stack.enter_context(module.register_forward_pre_hook(entering))
        for step, modules in layers.items():
            if len(modules) == 1 and not step.format.experts:
                stack.enter_context(modules[0].register_forward_hook(functools.partial(leaving, step)))
        batch.run(model)
    return found


def _has_rows(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.dim() > 1 and value.numel() > 0


def _some_rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1])[:_ROWS].float().clone()
