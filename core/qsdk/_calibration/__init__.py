"""Turns a plan into one whose weights are already made, to suit what each layer is really given."""

import dataclasses
import functools
from collections.abc import Callable, Generator, Mapping
from contextlib import closing
from typing import NamedTuple

import torch
from torch import Tensor, nn

from qsdk._calibration import budget
from qsdk._calibration.batches import Batch, Batches, evaluating
from qsdk._calibration.draft import Read, dense_of, for_draft, layers_of
from qsdk._calibration.feedback import quantize_against
from qsdk._calibration.hessians import hessians
from qsdk._calibration.journal import Journal, Record
from qsdk._calibration.lockstep import Call, lockstep
from qsdk._calibration.sensitivity import Sensitivity, measure
from qsdk._calibration.stages import MEASURING, ROUNDING, SHARING, Stages
from qsdk._errors import InvalidValueError, concerning, warn
from qsdk._memory import release_freed_memory
from qsdk._models.plan import Plan, Step
from qsdk._spec.format import Format
from qsdk._spec.weight import QuantizedWeight
from qsdk.nn._packed import PackedModule

_Work = Callable[[Step, Tensor, list[Call]], Record]  # is given the dense weight, as [N, K]
_REACHED = "reached"  # in a step's record: whether the data did


def calibrate(
    draft: nn.Module,
    plan: Plan,
    read: Read,
    batches: Batches,
    bits: float | None,
    seed: int,
    stages: Stages,
    journal: Journal,
) -> Plan:
    """The draft is used up: each of its layers takes its new weight, so that those after it get their real inputs."""
    layers = layers_of(draft, plan)
    journal = journal.given(batches, seed, [step.layers for step in layers])
    with evaluating(draft), torch.inference_mode(False), torch.no_grad():
        progress = functools.partial(stages.track, MEASURING)
        sensitivities = measure(draft, batches.pieces, layers, seed, progress, journal)
        sweeper = _Sweeper(draft, layers, read, batches.whole, sensitivities, stages)
        formats = {step: step.format for step in plan.steps}
        if bits is not None:
            on_some = sweeper._replace(batches=batches.whole[: batches.enough])
            formats = budget.share_out(plan, _costs(on_some, batches.part, journal), bits)
        weights = _weights(sweeper, formats, journal)
    steps = (_made(step, weights[step]) if step in weights else step for step in plan.steps)
    return dataclasses.replace(plan, steps=tuple(steps))


class _Sweeper(NamedTuple):
    draft: nn.Module
    layers: Mapping[Step, list[PackedModule]]
    read: Read
    batches: list[Batch]
    sensitivities: Mapping[Step, Sensitivity]
    stages: Stages

    def sweep(self, stage: str, work: _Work, journal: Journal) -> Generator[tuple[Step, Record], None, None]:
        """Takes the data through the draft, and gives each step's record before its layer runs."""
        names = {step: f"layer-{index}" for index, step in enumerate(self.layers)}
        done = sum(map(journal.has, names.values()))
        if done == len(names) and all(records := [journal.read(name) for name in names.values()]):
            yield from zip(names, filter(None, records), strict=True)
            return
        takers = {step: [m for m in own if not isinstance(m, nn.Embedding)] for step, own in self.layers.items()}
        with closing(lockstep(self.draft, self.batches, takers)) as stops:
            for _, (step, calls) in zip(self.stages.track(stage, [*names], done), stops, strict=True):
                if (record := journal.read(names[step])) is None:
                    journal.write(names[step], record := self._record(step, calls, work))
                yield step, record
                calls.clear()
                release_freed_memory()

    def _record(self, step: Step, calls: list[Call], work: _Work) -> Record:
        dense = dense_of(step, self.read, self.layers[step][0])
        calls = [call for call in calls if call[0].shape[-1:] == step.format.shape[1:] and call[0].numel()]
        reached = torch.tensor(bool(calls) or self.sensitivities[step].lookups is not None, device="cpu")
        with concerning(f"cannot calibrate {step.layers[0]}"):
            return work(step, dense, calls) | {_REACHED: reached}


def _costs(sweeper: _Sweeper, part: float, journal: Journal) -> dict[Step, list[float]]:
    """The sweeper's batches are that `part` of the data."""
    if not any(sensitivity.is_known for sensitivity in sweeper.sensitivities.values()):
        raise InvalidValueError("bits= needs the gradient of the model's output, but it has none; name a scheme")

    def work(step: Step, dense: Tensor, calls: list[Call]) -> Record:
        sensitivity = sweeper.sensitivities[step]
        return {"costs": budget.costs(step, dense, hessians(step, calls, sensitivity, part), sensitivity)}

    tried = [[choice.format.text for choice in budget.choices(step)] for step in sweeper.layers]
    with closing(sweeper.sweep(SHARING, work, journal.given(SHARING, tried))) as records:
        return {step: record["costs"].tolist() for step, record in records}


def _weights(sweeper: _Sweeper, formats: Mapping[Step, Format], journal: Journal) -> dict[Step, QuantizedWeight]:
    def work(step: Step, dense: Tensor, calls: list[Call]) -> Record:
        sensitivity = sweeper.sensitivities[step]
        found = hessians(step, calls, sensitivity, with_excess=True)
        return quantize_against(dense, found, formats[step], sensitivity.outputs).tensors

    weights, missed = {}, []
    with closing(sweeper.sweep(ROUNDING, work, journal.given([each.text for each in formats.values()]))) as records:
        for step, record in records:
            device = sweeper.layers[step][0].qweight.device
            weights[step] = weight = QuantizedWeight(formats[step], record, step.dtype).to(device)
            for layer in sweeper.layers[step]:
                layer.qweight = for_draft(weight)
            if not record[_REACHED]:
                missed.append(step)
    _check_reached(missed, len(weights))
    return weights


def _made(step: Step, weight: QuantizedWeight) -> Step:
    return dataclasses.replace(step, format=weight.format, recipe=None, packer=lambda dense, _: weight.to(dense.device))


def _check_reached(missed: list[Step], count: int) -> None:
    if missed and len(missed) == count:
        raise InvalidValueError("the calibration data reached none of the layers that are to be quantized")
    if missed:
        warn(f"the data never reached {len(missed)} layers, such as {missed[0].layers[0]}, so they are not calibrated")
