"""Moves a decoder's packed weights to a device with its own memory."""

import dataclasses
from typing import Any

import torch

from qsdk._dispatch.registry import Entry
from qsdk._dispatch.residence import is_kept_by, keeper, kept_by, would_keep
from qsdk._errors import InvalidValueError, MismatchError
from qsdk._spec.decoder import Decoder
from qsdk._spec.joining import join
from qsdk._spec.resident import is_any_held
from qsdk._spec.steps import Attention, Network, Projection, parts_of, replaced
from qsdk._spec.weight import QuantizedWeight, in_spec_layout, resized


def with_resident_weights(decoder: Decoder) -> Decoder:
    """For the selected backend. With any other kind of backend, weights that are resident come back."""
    entry, moved = keeper(), dict[tuple[int, str], QuantizedWeight]()
    if not (entry or is_any_held()):  # the walk below takes milliseconds, and `generate` binds for each call
        return decoder
    if entry and entry.backend.joins_inputs:
        decoder = replaced(decoder, (Attention, Network), lambda part: _with_joined_inputs(entry, part))
    multiplied = {_identity(own.weight) for own in decoder.projections() if isinstance(own.weight, QuantizedWeight)}

    def move(weight: QuantizedWeight) -> QuantizedWeight:
        if is_kept_by(entry, weight.format):
            return weight
        if (key := _identity(weight)) not in moved:
            if entry and would_keep(entry, weight, as_table=key not in multiplied):
                moved[key] = kept_by(entry, weight)
            else:
                moved[key] = in_spec_layout(weight) if weight.format.is_resident else weight
        return weight if moved[key].format == weight.format else moved[key]

    return replaced(decoder, QuantizedWeight, move)


def packed_bytes(decoder: Decoder) -> int:
    """Wherever they are."""
    return sum({_identity(weight): weight.nbytes for weight in parts_of(decoder, QuantizedWeight)}.values())


def _identity(weight: QuantizedWeight) -> tuple[int, str]:
    """A tied head has its embedding's."""
    return next(iter(weight.tensors.values())).data_ptr(), weight.format.text


def _with_joined_inputs(entry: Entry, part: Attention | Network) -> Attention | Network:
    """Not if they are resident already, as a live model's are: the device would hold them twice."""
    inputs: Any = part.inputs
    apart = len(inputs) == 3 if isinstance(part, Attention) else len(inputs) == 2 and not part.gate.interleaved
    if not (apart and all(isinstance(own.weight, QuantizedWeight) and not own.norm for own in inputs)):
        return part
    kinds = {(resized(own.weight.format, 1), own.scale, own.bias is None) for own in inputs}
    if len(kinds) > 1 or inputs[0].weight.format.layout or not would_keep(entry, inputs[0].weight):
        return part
    try:
        weight = join((own.weight for own in inputs), dim=-2)
    except (MismatchError, InvalidValueError):  # their tables or permutations differ
        return part
    if not would_keep(entry, weight):
        return part
    bias = None if inputs[0].bias is None else torch.cat([own.bias for own in inputs], -1)
    return dataclasses.replace(part, inputs=(Projection(kept_by(entry, weight), bias, inputs[0].scale),))
