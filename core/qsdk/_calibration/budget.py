"""Chooses each weight's format, for the least loss within a number of bits a weight."""

import dataclasses
import functools
import heapq
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from qsdk._calibration import outputs
from qsdk._calibration.columns import take_turns
from qsdk._calibration.feedback import tried_rows
from qsdk._calibration.hessians import Hessian
from qsdk._calibration.sensitivity import Sensitivity
from qsdk._errors import InvalidValueError
from qsdk._models.plan import Choice, Plan, Step
from qsdk._ops import dequantize
from qsdk._ops.quantizer import quantize_as
from qsdk._ops.rounding import is_searched, round_rows
from qsdk._spec.format import Format, GroupedFormat, one_expert
from qsdk._spec.schemes import scheme_like
from qsdk._spec.weight import empty_weight, resized

_SCHEMES, _GROUPS = ("int2", "int3", "nf4", "int5", "int6"), (128, 64, 32)
_SUPER_SIZE = 1024
_SHRINKING = 2  # its price against noise in queries and keys, whose rows cannot make up for it
# At most, in a safetensors file: a tensor's entry, less its name; a packed layer's format and marker. That has up to
# six entries.
ENTRY_BYTES, _LAYER_BYTES = 112, 384


def choices(step: Step) -> Sequence[Choice]:
    """The smallest first. Unless the file that it goes into has others, they are those of qsdk's own format."""
    return step.choices or _own_choices(step.format, step.pinned)


@functools.lru_cache(maxsize=1024)
def _own_choices(format: Format, pinned: bool) -> list[Choice]:
    lean = (_lean(scheme_like(format, scheme, group)) for scheme in _SCHEMES for group in _GROUPS)
    formats = [format] if pinned else dict.fromkeys([*lean, scheme_like(format, "int8")])
    found = (Choice(each, empty_weight(each, torch.float32, "meta").nbytes) for each in formats)
    return sorted(found, key=lambda choice: choice.nbytes)


def _lean(format: GroupedFormat) -> Format:
    """Scales of 8 bits do almost as well as those of 16, and pay for groups of half the size."""
    if format.shape[1] <= 2 * format.group_size:
        return format
    return dataclasses.replace(format, super_size=_SUPER_SIZE)


def _weights_in(steps: Iterable[Step]) -> int:
    return sum(math.prod(step.format.sizes) for step in steps)


def least_bytes(plan: Plan) -> int:
    return sum(choices(step)[0].nbytes for step in plan.steps)


def allowed_bytes(plan: Plan, bits: float) -> int:
    if (allowed := math.floor(bits * _weights_in(plan.steps) / 8)) < least_bytes(plan):
        least = math.ceil(800 * least_bytes(plan) / _weights_in(plan.steps)) / 100
        raise InvalidValueError(f"bits={bits:g} is too few; these layers need at least {least} bits a weight")
    return allowed


def left_dense(model: nn.Module, plan: Plan) -> dict[str, Tensor]:
    """Of tied tensors, only one."""
    packed = {id(model.get_parameter(step.keys[0])) for step in plan.steps}
    kept = {id(t): (name, t) for name, t in reversed(model.state_dict(keep_vars=True).items()) if id(t) not in packed}
    return dict(kept.values())


def bits_within(file_bytes: int, model: nn.Module, plan: Plan) -> float:
    """The bits a weight that keep a dense model, once it is packed and saved, within a size."""
    other = plan.other_bytes
    if plan.into_safetensors:
        other += sum(tensor.nbytes + len(name) + ENTRY_BYTES for name, tensor in left_dense(model, plan).items())
        other += sum(_LAYER_BYTES + 6 * (len(step.layers[0]) + ENTRY_BYTES) for step in plan.steps) + ENTRY_BYTES
    if file_bytes < (least := other + least_bytes(plan) + 1):
        raise InvalidValueError(f"{file_bytes:,} bytes are too few; this model needs at least {least:,}")
    return 8 * (file_bytes - other) / max(1, _weights_in(plan.steps))


def costs(step: Step, dense: Tensor, hessians: Iterable[Hessian | None], sensitivity: Sensitivity) -> Tensor:
    """The loss that each choice would bring, or zeros if nothing is known. A few rows stand for the rest."""
    found, (n, k) = torch.zeros(len(choices(step)), dtype=torch.float64, device="cpu"), step.format.shape
    if len(found) == 1 or not sensitivity.is_known:
        return found
    rows = dense.new_ones(n, dtype=torch.float32)
    if sensitivity.rows is not None and sensitivity.rows.any():
        rows = sensitivity.rows
    rows = rows / rows.sum()
    per_shrinking = 0.0
    if sensitivity.outputs is not None and (stages := outputs.stages(sensitivity.outputs)):
        rows = rows * stages.kept[:n]
        per_shrinking = _SHRINKING / rows.sum().item()
    for matrix, hessian in zip(dense.reshape(-1, n, k), hessians, strict=True):
        if hessian is None:
            continue
        turns, prices = take_turns(hessian, _GROUPS[-1]), hessian.matrix.new_empty(k)
        prices[turns.columns] = turns.prices
        total = torch.cat([run.float().square() @ prices for run in matrix.split(1024)]) @ rows
        tried = tried_rows(matrix)
        energy = (tried.square() @ prices).sum().clamp(min=1e-30)
        for index, choice in enumerate(choices(step)):
            errors = _errors(tried, resized(one_expert(choice.format), len(tried)), prices)
            lost = float((errors.square() @ prices).sum() / energy)  # which is also about how much the weight shrinks
            found[index] += float(total) * lost * (1 + per_shrinking * lost)
    return found


def _errors(rows: Tensor, format: Any, prices: Tensor) -> Tensor:
    if is_searched(format, rows.device) and rows.isfinite().all():
        return round_rows(rows, format, prices=prices).errors
    return dequantize(quantize_as(rows, format)) - rows


@dataclasses.dataclass
class _Unit:
    """Steps that take the same one of their choices."""

    steps: list[Step]
    sizes: list[int]
    costs: list[float]
    chosen: int = 0

    def extra(self, index: int) -> int:
        return self.sizes[index] - self.sizes[self.chosen]

    def gain(self, index: int) -> float:
        return self.costs[self.chosen] - self.costs[index]


def _units(plan: Plan, costs: Mapping[Step, Sequence[float]]) -> list[_Unit]:
    together = defaultdict[object, list[Step]](list)
    for step in plan.steps:
        together[step.bound or step].append(step)
    units = []
    for steps in together.values():
        places = range(len(choices(steps[0])))
        sizes = [sum(choices(step)[index].nbytes for step in steps) for index in places]
        units.append(_Unit(steps, sizes, [sum(costs[s][index] for s in steps if s in costs) for index in places]))
    return units


def share_out(plan: Plan, costs: Mapping[Step, Sequence[float]], bits: float) -> dict[Step, Format]:
    """Every weight starts at its smallest. Then, while any fits, the move that gains most for a byte is made."""
    units, spare = _units(plan, costs), allowed_bytes(plan, bits) - least_bytes(plan)
    per_weight = spare / max(1, _weights_in(step for step in plan.steps if not step.pinned))
    for unit in (unit for unit in units if not any(unit.costs)):  # other data may need it, so it gets its share
        share = min(spare, per_weight * _weights_in(unit.steps))
        unit.chosen = max(index for index in range(len(unit.sizes)) if unit.extra(index) <= share)
        spare -= unit.sizes[unit.chosen] - unit.sizes[0]
    moves: list[tuple[float, int, int]] = []

    def offer(number: int) -> None:
        unit = units[number]
        better = [i for i in range(len(unit.sizes)) if 0 <= unit.extra(i) <= spare and unit.gain(i) > 0]
        if better:
            heapq.heappush(moves, min((-unit.gain(i) / max(1, unit.extra(i)), number, i) for i in better))

    for number in range(len(units)):
        offer(number)
    while moves:
        _, number, index = heapq.heappop(moves)
        if (extra := units[number].extra(index)) <= spare:
            units[number].chosen, spare = index, spare - extra
        offer(number)
    return {step: choices(step)[unit.chosen].format for unit in units for step in unit.steps}
