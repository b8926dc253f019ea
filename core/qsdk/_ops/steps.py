"""Hands each run of fused steps to the backend that serves it."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from qsdk._dispatch.choice import COMPOSED, Explanation, choose
from qsdk._dispatch.interface import implements
from qsdk._dispatch.registry import registry
from qsdk._dispatch.selection import current
from qsdk._errors import public
from qsdk._ops import usual_operator
from qsdk._ops.composed_steps import ComposedSteps
from qsdk._spec.steps import Attention, Norm, Past, Step, Steps

NATIVE = "bind_steps"


def explain_step(step: Step, dtype: torch.dtype, before: Step | None = None) -> Explanation:
    """A backend is asked only if it would serve all of the step's packed weights, or for a norm those `before` it."""
    owner = before if before and isinstance(step, Norm) else step
    weights = [p.weight for p in owner.projections() if not isinstance(p.weight, Tensor)]
    choices = (choose(usual_operator(w.format), w.format, dtype, 1, w.device, current()) for w in weights)
    names = sorted({choice.explanation.backend for choice in choices})
    if len(names) != 1:
        return Explanation(" and ".join(names) or "torch", COMPOSED, {})
    backend = registry().find(names[0]).backend
    answer = backend.supports_step(step, dtype) if implements(backend, NATIVE) else "it has no fused steps"
    return Explanation(names[0], NATIVE, {}) if answer is True else Explanation(names[0], COMPOSED, {names[0]: answer})


def bind_steps(steps: Sequence[Step], dtype: torch.dtype) -> Steps:
    """The result keeps the steps, and so their memory, alive."""
    runs: list[tuple[Steps, slice, list[Step]]] = []

    def server(index: int) -> str | None:
        explanation = explain_step(steps[index], dtype, steps[index - 1])
        return explanation.backend if explanation.kernel == NATIVE else None

    for name, group in itertools.groupby(range(len(steps)), server):
        own, first = [steps[index] for index in group], runs[-1][1].stop if runs else 0
        run = registry().find(name).backend.bind_steps(own, dtype) if name else ComposedSteps(own)
        runs.append((run, slice(first, first + sum(isinstance(step, Attention) for step in own)), own))

    @public
    def run_all(x: Tensor, pasts: Sequence[Past], visible: Tensor | None) -> Tensor:
        for run, used, _ in runs:
            own, seen = pasts[used], visible
            if own and own[0].places is not None and not isinstance(run, ComposedSteps):
                own, seen = _cut_to_length(own, visible)
            x = run(x.contiguous(), own, seen)
        return x

    return run_all


def _cut_to_length(pasts: Sequence[Past], visible: Tensor | None) -> tuple[list[Past], Tensor | None]:
    """A cache of fixed length, as if it ended with the new tokens. This waits for the device."""
    assert pasts[0].places is not None
    end, length = int(pasts[0].places[-1]) + 1, pasts[0].keys.shape[2]
    cut = [Past(past.keys[:, :, :end], past.values[:, :, :end], past.cos, past.sin) for past in pasts]
    return cut, None if visible is None else visible[:, -length:][:, :end].contiguous()
