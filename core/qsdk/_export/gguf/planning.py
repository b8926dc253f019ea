"""Suits a plan for quantizing to what a GGUF file holds, and tells a budget what each choice takes there."""

import dataclasses
import math
from typing import Any

import torch
from torch import Tensor

from qsdk._calibration.budget import left_dense
from qsdk._checkpoints.readers.gguf.blocks import BLOCKS
from qsdk._errors import warn
from qsdk._export.gguf.blocks import block_type
from qsdk._export.gguf.keys import architecture_of, model_keys
from qsdk._export.gguf.places import Place, Places
from qsdk._models.plan import Choice, Plan, Step
from qsdk._spec.format import Format
from qsdk._spec.ggml import LONG, SHORT, TYPES, GgmlType, type_of
from qsdk._spec.schemes import scheme_like

ALIGNMENT = 32
_ENTRY_BYTES = 64 + 48 + ALIGNMENT  # at most, for a tensor: its name, the rest of its entry, and its padding
_SCHEMES = {"q4_0": "int4", "q5_0": "int5", "q8_0": "int8", "iq4_nl": "iq4_nl", "mxfp4": "mxfp4"}  # that fill each type
# What a budget chooses from, the smallest first. Each of the other types is beaten by one of these that is no larger.
_FOR_LONG_ROWS = (
    "iq2_xxs", "iq2_xs", "iq2_s", "q2_k", "iq3_xxs", "iq3_s", "q3_k", "iq4_xs", "q4_k", "q5_k", "q6_k", "q8_0",
)  # fmt: skip
_FOR_SHORT_ROWS = ("iq4_nl", "q4_1", "q5_0", "q5_1", "q8_0")


def check_format(format: Format) -> None:
    _widest_type(format)


def _widest_type(format: Format) -> GgmlType:
    """Whatever its zero points turn out to be."""
    ends = torch.tensor([0, 2 ** getattr(format, "bits", 0) - 1], device="cpu")
    return BLOCKS[block_type(format, lambda: ends)].type


def fit_plan(model: Any, plan: Plan) -> Plan:
    """A layer takes its block type's bytes whatever its scheme, so it is quantized as finely as that type allows."""
    steps, places, widened = [], Places(model), {}
    for step in (step for step in plan.steps if not places.is_of_tower(step.layers[0] + ".")):
        place = places.find(f"{step.layers[0]}.weight") if not step.format.experts else None
        if step.format.shape[1] % SHORT or (place and place.exact):  # it is written as floats
            continue
        long_fits = step.format.shape[1] % LONG == 0 and not _moves_columns(place)
        names = _FOR_LONG_ROWS if long_fits else _FOR_SHORT_ROWS
        choices = tuple(_choice(step, TYPES[name]) for name in names)
        if kind := type_of(step.format):
            choice = _choice(step, kind if long_fits or kind.values == SHORT else TYPES[kind.stand_in])
        elif step.format.scheme == "nf4":  # which only a budget gets this far with
            choice = choices[0]
        else:
            kind = _widest_type(step.format)
            scheme, asked = _SCHEMES[kind.name], step.format.scheme
            if scheme != asked:
                widened[asked] = f"{asked} would take the bytes of {kind.name.upper()}, so {scheme} is used"
            choice = Choice(scheme_like(step.format, scheme, SHORT), _choice(step, kind).nbytes)
        choices = (choice,) if step.pinned else choices
        steps.append(dataclasses.replace(step, format=choice.format, choices=choices, recipe=None))
    for message in widened.values():
        warn(f"in a GGUF file {message}")
    plan = dataclasses.replace(plan, steps=tuple(steps), into_safetensors=False)
    return dataclasses.replace(plan, other_bytes=_other_bytes(model, plan, places))


def _moves_columns(place: Place | None) -> bool:
    """By whole heads, which leaves short blocks whole, but not long ones."""
    columns = place.move.columns if place else None
    return columns is not None and not torch.equal(columns, columns.sort().values)


def _choice(step: Step, kind: GgmlType) -> Choice:
    own = step.format
    format = dataclasses.replace(kind.format(own.shape), experts=own.experts, activations=own.activations)
    return Choice(format, kind.bytes_for(math.prod(own.sizes)))


def _other_bytes(model: Any, plan: Plan, places: Places) -> int:
    """At most: the dense tensors, and every tensor's entry. A stack may come apart in two."""
    config = model.config.get_text_config()
    dense = {key: tensor for key, tensor in left_dense(model, plan).items() if not places.is_of_tower(key)}
    sizes = [_dense_bytes(key, tensor, places) for key, tensor in dense.items()]
    sizes += [factors.nbytes for factors in model_keys(architecture_of(config), config)[1].values()]
    stacks = sum(tensor.dim() > 1 for tensor in dense.values()) + sum(step.format.experts > 0 for step in plan.steps)
    return sum(sizes) + _ENTRY_BYTES * (len(sizes) + len(plan.steps) + stacks)


def _dense_bytes(key: str, tensor: Tensor, places: Places) -> int:
    """Only plain matrices and stacks of experts keep their dtype. All else is float32."""
    if key.endswith(".weight") and (place := places.find(key)):
        keeps_dtype = tensor.dim() > 1 and not place.exact
    else:
        keeps_dtype = tensor.dim() == 3
    return tensor.nbytes if keeps_dtype else 4 * tensor.numel()
