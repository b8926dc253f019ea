"""Turns a plan into one whose weights are already made, to suit what each layer is really given."""

import dataclasses
import functools
from collections.abc import Callable, Generator, Iterator
from contextlib import closing

import torch
from torch import Tensor, nn

from qsdk._calibration import budget
from qsdk._calibration.batches import Batches, evaluating
from qsdk._calibration.draft import for_draft
from qsdk._calibration.feedback import quantize_against
from qsdk._calibration.hessians import Hessian, hessians
from qsdk._calibration.lockstep import lockstep
from qsdk._calibration.sensitivity import measure
from qsdk._errors import InvalidValueError, concerning, warn
from qsdk._memory import release_freed_memory
from qsdk._models.plan import Plan, Step
from qsdk._progress import track
from qsdk._spec.weight import QuantizedWeight
from qsdk.nn._packed import PackedModule

Read = Callable[[Step], Tensor]  # a step's dense weight, as its model would hold it


def calibrate(
    draft: nn.Module, plan: Plan, read: Read, batches: Batches, bits: float | None, seed: int, quiet: bool
) -> Plan:
    """The draft is used up: each of its layers takes its new weight, so that those after it get their real inputs."""
    layers = {step: _packed(draft, step) for step in plan.steps}
    layers = {step: modules for step, modules in layers.items() if modules}  # a new head has no weight yet

    def sweep(progress: str) -> Generator[tuple[Step, Tensor, Iterator[Hessian]], None, None]:
        takers = {step: [m for m in modules if not isinstance(m, nn.Embedding)] for step, modules in layers.items()}
        with closing(lockstep(draft, batches.whole, takers)) as stops:
            for _, (step, calls) in zip(track([*layers], None if quiet else progress, True), stops, strict=True):
                dense = read(step).detach().to(layers[step][0].qweight.device, step.dtype)
                calls = [call for call in calls if call[0].shape[-1:] == step.format.shape[1:] and call[0].numel()]
                if calls or sensitivities[step].lookups is not None:
                    reached.add(step)
                with concerning(f"cannot calibrate {step.layers[0]}"):
                    found = hessians(step, calls, sensitivities[step])
                yield step, dense.mT if step.transposed else dense, found
                release_freed_memory()

    reached: set[Step] = set()
    formats, weights = {step: step.format for step in plan.steps}, dict[Step, QuantizedWeight]()
    with evaluating(draft), torch.inference_mode(False), torch.no_grad():
        sensitivities = measure(draft, batches.pieces, layers, seed, None if quiet else "Measuring sensitivity")
        if bits is not None:
            if not any(sensitivity.is_known for sensitivity in sensitivities.values()):
                raise InvalidValueError(
                    "bits= needs the gradient of the model's output, but it has none; name a scheme"
                )
            with closing(sweep("Sharing out the bits")) as stops:
                costs = {step: budget.costs(step, dense, found, sensitivities[step]) for step, dense, found in stops}
            formats = budget.share_out(plan, costs, bits)
        with closing(sweep("Calibrating")) as stops:
            for step, dense, found in stops:
                weights[step] = weight = quantize_against(dense, found, formats[step])
                for layer in layers[step]:
                    layer.qweight = for_draft(weight)
    _check_reached([step for step in layers if step not in reached], len(layers))
    steps = (_made(step, weights[step]) if step in weights else step for step in plan.steps)
    return dataclasses.replace(plan, steps=tuple(steps))


def _packed(draft: nn.Module, step: Step) -> list[PackedModule]:
    modules = dict.fromkeys(functools.reduce(getattr, name.split("."), draft) for name in step.layers)
    return [module for module in modules if isinstance(module, PackedModule)]


def _made(step: Step, weight: QuantizedWeight) -> Step:
    return dataclasses.replace(step, format=weight.format, recipe=None, packer=lambda dense, _: weight.to(dense.device))


def _check_reached(missed: list[Step], count: int) -> None:
    if missed and len(missed) == count:
        raise InvalidValueError("the calibration data reached none of the layers that are to be quantized")
    if missed:
        warn(f"the data never reached {len(missed)} layers, such as {missed[0].layers[0]}, so they are not calibrated")
