"""Turns a plan into one whose weights are already made, to suit what each layer is really given."""

import dataclasses
import functools
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import ExitStack, closing
from typing import NamedTuple

import torch
from torch import Tensor, nn

from qsdk._calibration import budget, drift
from qsdk._calibration.batches import Batch, Batches, evaluating
from qsdk._calibration.draft import Read, dense_of, for_draft, layers_of
from qsdk._calibration.feedback import quantize_against
from qsdk._calibration.hessians import Hessian, hessians, shares_of
from qsdk._calibration.journal import Journal, Record
from qsdk._calibration.lockstep import Call, lockstep
from qsdk._calibration.residuals import residual_readers
from qsdk._calibration.sensitivity import Sensitivity, measure
from qsdk._calibration.stages import MEASURING, ROUNDING, SHARING, Stages
from qsdk._errors import InvalidValueError, concerning, warn
from qsdk._memory import release_freed_memory
from qsdk._models.plan import Plan, Step
from qsdk._spec.format import Format
from qsdk._spec.weight import QuantizedWeight
from qsdk.nn._packed import PackedModule

_Work = Callable[[Step, Tensor, Iterator[Hessian]], Record]  # is given the dense weight, as [N, K]
_DRIFTING = 5  # bits. With more, a model drifts less than its draft's 8-bit activations make it seem to.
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
            on_some = sweeper._replace(batches=batches.whole[: batches.enough], part=batches.part)
            formats = budget.share_out(plan, _costs(on_some, journal), bits)
        drifts = any(getattr(format, "bits", 0) <= _DRIFTING for format in formats.values())
        residuals = residual_readers(draft, batches.pieces[0], layers) if drifts else {}
        weights = _weights(sweeper._replace(residuals=residuals), formats, journal)
    steps = (_made(step, weights[step]) if step in weights else step for step in plan.steps)
    return dataclasses.replace(plan, steps=tuple(steps))


class _Sweeper(NamedTuple):
    draft: nn.Module
    layers: Mapping[Step, list[PackedModule]]
    read: Read
    batches: list[Batch]
    sensitivities: Mapping[Step, Sensitivity]
    stages: Stages
    part: float = 1  # of the data, that these batches are
    residuals: Mapping[Step, nn.Module] = {}  # for the steps that are to take back the drift

    def sweep(self, stage: str, work: _Work, journal: Journal) -> Generator[tuple[Step, Record], None, None]:
        """Takes the data through the draft, and gives each step's record before its layer runs."""
        names = {step: f"layer-{index}" for index, step in enumerate(self.layers)}
        done = sum(map(journal.has, names.values()))
        if done == len(names) and all(records := [journal.read(name) for name in names.values()]):
            yield from zip(names, filter(None, records), strict=True)
            return
        takers = {step: [m for m in own if not isinstance(m, nn.Embedding)] for step, own in self.layers.items()}
        with ExitStack() as stack:
            start = functools.partial(lockstep, self.draft, self.batches, takers, self.residuals)
            stops = stack.enter_context(closing(start()))
            twin = drift.Twin(stack.enter_context(closing(start())), self.layers, self.read)
            for _, (step, calls) in zip(self.stages.track(stage, [*names], done), stops, strict=True):
                twins = twin.calls_of(step) if self.residuals else []
                if (record := journal.read(names[step])) is None:
                    journal.write(names[step], record := self._record(step, calls, twins, work, stage == ROUNDING))
                yield step, record
                calls.clear()
                twins.clear()
                release_freed_memory()

    def _record(self, step: Step, calls: list[Call], twins: list[Call], work: _Work, rounds: bool) -> Record:
        dense, sensitivity = dense_of(step, self.read, self.layers[step][0]), self.sensitivities[step]
        calls = [call for call in calls if call[0].shape[-1:] == step.format.shape[1:] and call[0].numel()]
        reached = torch.tensor(bool(calls) or sensitivity.lookups is not None, device="cpu")
        with concerning(f"cannot calibrate {step.layers[0]}"):
            found = hessians(step, calls, sensitivity, self.part, with_excess=rounds)
            if step in self.residuals and calls:
                if (hessian := next(found)) is not None:
                    shares = shares_of([call[0] for call in calls], sensitivity).capped
                    dense = drift.corrected(dense, calls, twins, shares, hessian)
                found = iter([hessian])
            return work(step, dense, found) | {_REACHED: reached}


def _costs(sweeper: _Sweeper, journal: Journal) -> dict[Step, list[float]]:
    if not any(sensitivity.is_known for sensitivity in sweeper.sensitivities.values()):
        raise InvalidValueError("bits= needs the gradient of the model's output, but it has none; name a scheme")

    def work(step: Step, dense: Tensor, found: Iterator[Hessian]) -> Record:
        return {"costs": budget.costs(step, dense, found, sweeper.sensitivities[step])}

    tried = [[choice.format.text for choice in budget.choices(step)] for step in sweeper.layers]
    with closing(sweeper.sweep(SHARING, work, journal.given(SHARING, tried))) as records:
        return {step: record["costs"].tolist() for step, record in records}


def _weights(sweeper: _Sweeper, formats: Mapping[Step, Format], journal: Journal) -> dict[Step, QuantizedWeight]:
    def work(step: Step, dense: Tensor, found: Iterator[Hessian]) -> Record:
        return quantize_against(dense, found, formats[step], sweeper.sensitivities[step].outputs).tensors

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
