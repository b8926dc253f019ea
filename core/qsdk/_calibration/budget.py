"""Chooses each weight's width and group, for the least loss within a number of bits a weight."""

import dataclasses
import functools
import heapq
import math
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from qsdk._calibration.feedback import take_turns
from qsdk._calibration.hessians import Hessian
from qsdk._calibration.sensitivity import Sensitivity
from qsdk._errors import InvalidValueError
from qsdk._models.plan import Plan, Step
from qsdk._ops import dequantize
from qsdk._ops.quantizer import quantize_as
from qsdk._spec.format import Format, GroupedFormat, one_expert
from qsdk._spec.schemes import scheme_like
from qsdk._spec.weight import empty_weight, resized

_SCHEMES, _GROUPS = ("int2", "int3", "nf4", "int5", "int6"), (128, 64, 32)
_SUPER_SIZE = 1024
_TRIED_ROWS = 64
# At most, in a file: a tensor's entry, less its name; a packed layer's format and marker. That has up to six entries.
_ENTRY_BYTES, _LAYER_BYTES = 112, 384
Costs = dict[Format, float]  # the loss that each format would bring


def choices(step: Step) -> list[Format]:
    """The smallest first."""
    if step.pinned:
        return [step.format]
    formats = (_lean(scheme_like(step.format, scheme, group)) for scheme in _SCHEMES for group in _GROUPS)
    return sorted(dict.fromkeys([*formats, scheme_like(step.format, "int8")]), key=size_of)


def _lean(format: GroupedFormat) -> Format:
    """Scales of 8 bits do almost as well as those of 16, and pay for groups of half the size."""
    if format.shape[1] <= 2 * format.group_size:
        return format
    return dataclasses.replace(format, super_size=_SUPER_SIZE)


@functools.lru_cache(maxsize=1024)
def size_of(format: Format) -> int:
    return empty_weight(format, torch.float32, "meta").nbytes


def weight_count(plan: Plan) -> int:
    return sum(math.prod(step.format.sizes) for step in plan.steps)


def least_bytes(plan: Plan) -> int:
    return sum(size_of(choices(step)[0]) for step in plan.steps)


def allowed_bytes(plan: Plan, bits: float) -> int:
    if (allowed := math.floor(bits * weight_count(plan) / 8)) < least_bytes(plan):
        least = math.ceil(800 * least_bytes(plan) / weight_count(plan)) / 100
        raise InvalidValueError(f"bits={bits:g} is too few; these layers need at least {least} bits a weight")
    return allowed


def bits_within(file_bytes: int, model: nn.Module, plan: Plan) -> float:
    """The bits a weight that keep a dense model, once it is packed and saved, within a size."""
    packed = {id(model.get_parameter(step.keys[0])) for step in plan.steps}
    kept = {id(t): (name, t) for name, t in model.state_dict(keep_vars=True).items() if id(t) not in packed}
    other = sum(tensor.nbytes + len(name) + _ENTRY_BYTES for name, tensor in kept.values())
    other += sum(_LAYER_BYTES + 6 * (len(step.layers[0]) + _ENTRY_BYTES) for step in plan.steps) + _ENTRY_BYTES
    if file_bytes < (least := other + least_bytes(plan) + 1):
        raise InvalidValueError(f"{file_bytes:,} bytes are too few; this model needs at least {least:,}")
    return 8 * (file_bytes - other) / max(1, weight_count(plan))


def costs(step: Step, dense: Tensor, hessians: Iterable[Hessian], sensitivity: Sensitivity) -> Costs:
    """Each format is tried on a few rows, which stand for the rest. There are none if nothing is known."""
    if step.pinned or not sensitivity.is_known:
        return {}
    found, (n, k), rows = dict.fromkeys(choices(step), 0.0), step.format.shape, sensitivity.rows
    for matrix, hessian in zip(dense.reshape(-1, n, k), hessians, strict=True):
        if hessian is None:
            continue
        turns, prices = take_turns(hessian, _GROUPS[-1]), hessian.new_empty(k)
        prices[turns.columns] = turns.prices
        energies = torch.cat([run.float().square() @ prices for run in matrix.split(1024)])
        total = energies.mean() if rows is None or not rows.any() else energies @ (rows / rows.sum())
        tried = matrix[:: math.ceil(n / _TRIED_ROWS)].float()
        per_energy = total / (tried.square() @ prices).sum().clamp(min=1e-30)
        for format in found:
            errors = dequantize(quantize_as(tried, resized(one_expert(format), len(tried)))) - tried
            found[format] += float((errors.square() @ prices).sum() * per_energy)
    return found if any(found.values()) else {}


def share_out(plan: Plan, costs: Mapping[Step, Costs], bits: float) -> dict[Step, Format]:
    """Every weight starts at its smallest. Then, while any fits, the move that gains most for a byte is made."""
    chosen = {step: choices(step)[0] for step in plan.steps}
    spare, moves = allowed_bytes(plan, bits) - least_bytes(plan), list[tuple[float, int, int, Format]]()
    per_weight = spare / max(1, sum(math.prod(step.format.sizes) for step in plan.steps if not step.pinned))
    for step in (step for step in plan.steps if not costs.get(step)):  # other data may need it, so it gets its share
        least = size_of(chosen[step])
        chosen[step] = [f for f in choices(step) if size_of(f) - least <= per_weight * math.prod(f.sizes)][-1]
        spare -= size_of(chosen[step]) - least

    def offer(index: int) -> None:
        step = plan.steps[index]
        now, prices = chosen[step], costs.get(step, {})
        extras = {format: size_of(format) - size_of(now) for format in prices}
        rates = {f: (prices[f] - prices[now]) / extra for f, extra in extras.items() if 0 < extra <= spare}
        if rates:
            best = min(rates, key=rates.__getitem__)
            heapq.heappush(moves, (rates[best], index, extras[best], best))

    for index in range(len(plan.steps)):
        offer(index)
    while moves:
        _, index, extra, format = heapq.heappop(moves)
        if extra <= spare:
            chosen[plan.steps[index]], spare = format, spare - extra
        offer(index)
    return chosen
