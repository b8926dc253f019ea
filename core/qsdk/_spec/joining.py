"""Puts weights side by side without decoding them, so that no value changes."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from qsdk._errors import InvalidValueError, MismatchError, public
from qsdk._spec import slicing, stacks
from qsdk._spec.format import CodebookFormat, Format, GroupedFormat
from qsdk._spec.packing import tile, untile
from qsdk._spec.slicing import COLUMNS, NO_OUTLIERS, OUTPUTS, by_column, check_cuts, check_dim, end_to_end, store
from qsdk._spec.stacks import common_format, widened
from qsdk._spec.weight import QuantizedWeight, check_weight, empty_weight, in_spec_layout, resized, slab_rows


@public
@torch.inference_mode(False)
def join(qweights: Iterable[QuantizedWeight], dim: int = 0) -> QuantizedWeight:
    """As `torch.cat`, and the inverse of `split`. The weights must agree in everything that they come to share."""
    given = list(qweights)
    for weight in given:
        check_weight(weight)
    if not given:
        raise InvalidValueError("join needs at least one weight")
    if len(kinds := {weight.format.activations for weight in given}) > 1:
        raise MismatchError(f"these weights have activations {' and '.join(sorted(kinds))}; prepare them alike first")
    weights, dim = [in_spec_layout(weight) for weight in given], check_dim(given[0], dim)
    if len({(w.device, tuple(side for i, side in enumerate(w.shape, -len(w.shape)) if i != dim)) for w in weights}) > 1:
        described = ", ".join(f"{list(weight.shape)} on {weight.device}" for weight in weights)
        raise MismatchError(f"weights to join may differ only along that dimension, but these are {described}")
    count = weights[0].format.experts
    if dim < OUTPUTS:
        return stack(weight.expert(index) for weight in weights for index in range(weight.format.experts))
    if count:
        return stacks.stack((join([weight.expert(index) for weight in weights], dim) for index in range(count)), count)
    if len({getattr(weight.format, "lattice", "") for weight in weights}) > 1:
        weights = [slicing.without_lattice(weight) for weight in weights]
    if dim == OUTPUTS:
        return _join_outputs(weights)
    return _join_groups(weights) if isinstance(weights[0].format, GroupedFormat) else _join_codebooks(weights)


@public
def stack(qweights: Iterable[QuantizedWeight]) -> QuantizedWeight:
    """As `torch.stack`: from [N, K] weights of one format, a stack of experts [E, N, K]."""
    given = list(qweights)
    for weight in given:
        check_weight(weight)
    if not given or any(weight.format.experts for weight in given):
        raise InvalidValueError("stack needs at least one weight, and each must be [N, K]; for stacks use join")
    if len({weight.device for weight in given}) > 1:
        raise MismatchError("weights to stack must be on one device")
    experts = [in_spec_layout(weight) for weight in given]
    return stacks.stack(experts, len(experts), common_format([expert.format for expert in experts]))


def _shared(weights: Sequence[QuantizedWeight], name: str) -> Tensor:
    first, *others = (weight.tensors[name] for weight in weights)
    if not first.is_meta and not all(torch.equal(first, other) for other in others):
        raise MismatchError(f"these weights cannot be joined, because their {name} tensors differ")
    return first.clone()


def _join_outputs(weights: Sequence[QuantizedWeight]) -> QuantizedWeight:
    spans = end_to_end(weight.shape[OUTPUTS] for weight in weights)
    format = common_format([resized(weight.format, spans[-1].stop) for weight in weights])
    check_cuts(format, spans, OUTPUTS)
    weights = [widened(weight, resized(format, weight.shape[0])) for weight in weights]

    def joined(name: str) -> Tensor:
        if not format.parts[name].rows:
            return _shared(weights, name)
        if isinstance(format, GroupedFormat):
            return tile(torch.cat([untile(weight.part(name), weight.shape[0]) for weight in weights]))
        return torch.cat([weight.tensors[name] for weight in weights])

    return QuantizedWeight(format, {name: joined(name) for name in format.parts}, weights[0].dtype)


def _join_groups(weights: Sequence[QuantizedWeight]) -> QuantizedWeight:
    if len({getattr(weight.format, "group_size", 0) for weight in weights}) > 1:
        weights = [slicing.without_lattice(weight) for weight in weights]
    spans = end_to_end(weight.shape[COLUMNS] for weight in weights)
    shape = (weights[0].shape[0], spans[-1].stop)

    def run(field: str) -> int:
        """The longest that crosses neither a seam nor an edge inside a weight."""
        sizes = [(getattr(weight.format, field, 0), weight.shape[1]) for weight in weights]
        return math.gcd(*(span.start for span in spans), *(size for size, k in sizes if size < k)) or sizes[0][0]

    def regrouped(format: Format, shape: tuple[int, int], group: int, wide: int) -> Format:
        if not isinstance(format, GroupedFormat):
            return format
        return dataclasses.replace(format, shape=shape, group_size=group, super_size=format.super_size and wide)

    format = common_format([regrouped(w.format, shape, run("group_size"), run("super_size")) for w in weights])
    assert isinstance(format, GroupedFormat)
    options = {"zeros": format.zeros, "zero_point": format.zero_point, "permuted": format.permuted}
    weights = [widened(weight, dataclasses.replace(weight.format, **options)) for weight in weights]  # type: ignore[arg-type]
    whole = empty_weight(format, weights[0].dtype, weights[0].device)
    if format.table:
        whole.tensors["table"].copy_(_shared(weights, "table"))
    if format.permuted:
        orders = [weight.tensors["permutation"] + span.start for weight, span in zip(weights, spans, strict=True)]
        whole.tensors["permutation"].copy_(torch.cat(orders))
    tiled = [name for name, part in format.parts.items() if part.rows]
    if format.lattice:  # each weight is whole blocks
        for name in tiled:
            whole.part(name).copy_(torch.cat([weight.part(name) for weight in weights], 1))
        return whole
    for rows, name in itertools.product(slab_rows(format), tiled):
        starts = (torch.arange(0, w.shape[1], slicing.width_of(format, name), device=w.device) for w in weights)
        pieces = [by_column(weight, name, rows, at) for weight, at in zip(weights, starts, strict=True)]
        store(whole, name, rows, torch.cat(pieces, 2))
    return whole


def _join_codebooks(weights: Sequence[QuantizedWeight]) -> QuantizedWeight:
    first = weights[0].format
    assert isinstance(first, CodebookFormat)
    for other in (weight.format for weight in weights[1:]):
        books = getattr(other, "codebooks", 1)
        if first.permuted or other != dataclasses.replace(first, shape=other.shape, codebooks=books, **NO_OUTLIERS):
            raise MismatchError(f"{first} and {other} cannot be joined along K")
    fields, tensors = [slicing.codebook_fields(weight) for weight in weights], dict(weights[0].tensors)
    tables: list[str] = [name for name in ("centroids", "residuals") if name in tensors]
    side_by_side: list[str] = [name for name in ("column_scales", "column_offsets") if name in tensors]
    alike = all(torch.equal(weight.tensors[name], tensors[name]) for weight in weights for name in tables)
    if alike and first.codebooks == 1:
        joined = torch.cat(fields, 2)
    elif len({field.shape[2] for field in fields}) == 1:
        joined, side_by_side = torch.cat(fields, 1), side_by_side + tables
    else:
        raise MismatchError("codebooks that differ can be joined along K only if each has the same number of columns")
    shape = (first.shape[0], sum(weight.shape[1] for weight in weights))
    format = dataclasses.replace(first, shape=shape, codebooks=joined.shape[1])
    tensors.update({name: torch.cat([weight.part(name) for weight in weights]) for name in side_by_side})
    return QuantizedWeight(format, {**tensors, "indices": slicing.codebook_indices(joined, format)}, weights[0].dtype)
