"""Drives the cpu backend's search for scales and codes, which alone can fill ggml's types. See its rounding.h."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qsdk._dispatch.registry import native
from qsdk._errors import BackendError, InvalidValueError
from qsdk._spec.fitting import Factors
from qsdk._spec.format import GroupedFormat
from qsdk._spec.ggml import type_of
from qsdk._spec.lattices import LATTICE_BLOCK, LATTICES
from qsdk._spec.packing import pack_bits
from qsdk._spec.scales import ENCODINGS
from qsdk._spec.schemes import scheme_table

VECTOR = 8  # columns that a lattice rounds as one
_LANES, _LARGEST_GROUP = 16, 128  # as the library takes them
_CHUNK = 128  # columns that get the feedback of all before them in one product
_LARGEST_IN_GGML = 2**14  # so that no float16 scale or decoded value overflows
_ROOM, _LEVELS_OF_ROOM = 1.15, 4  # for a scale to grow under feedback: as a factor, or in a byte, by so many levels


@dataclasses.dataclass(frozen=True)
class Turns:
    """With errors e in this order, the loss is the sum over j of `prices[j] * (e @ carry[:, j]) ** 2`."""

    groups: list[int]
    columns: Tensor
    carry: Tensor  # upper triangular, with ones on its diagonal
    prices: Tensor  # of the part of a column's error that no later column can make up for
    fastest: torch.dtype

    @functools.cached_property
    def far(self) -> Tensor:
        """`carry.T`, for what is carried beyond a column's neighbours."""
        return self.carry.T.to(self.fastest)


class Rounded(NamedTuple):
    parts: Factors  # each [rows, length]
    errors: Tensor  # [rows, K]: the dense values less the decoded ones


def is_searched(format: GroupedFormat, device: torch.device) -> bool:
    """Whether the library takes it. One of ggml's types has no other way, so it goes there from any device."""
    if type_of(format) and format.scheme != "mxfp4":
        return True
    plain = format.features <= {"table", "super_scales"} and (format.bits == 4 or not format.table)
    size = format.group_size
    whole = size % VECTOR == 0 and size <= _LARGEST_GROUP and format.shape[1] % size == 0
    return plain and whole and device.type == "cpu" and native("round_columns") is not None


def round_rows(
    dense: Tensor, format: GroupedFormat, turns: Turns | None = None, prices: Tensor | None = None
) -> Rounded:
    """With `turns` each error is carried into later columns. Without, `prices` may say how much each column counts."""
    if not (search := native("round_columns")):
        raise BackendError(f"quantizing to {format.scheme} needs the cpu backend's library; see qsdk doctor")
    (rows, k), size = dense.shape, format.group_size
    values = F.pad(dense.float(), (0, 0, 0, -rows % _LANES))
    if type_of(format) and values.abs().max() > _LARGEST_IN_GGML:
        raise InvalidValueError(f"{format.scheme} has float16 scales, and takes no value above {_LARGEST_IN_GGML}")
    shared = _super_factors(values, format, turns is not None)
    columns = turns.columns if turns else torch.arange(k, device=dense.device)
    groups = columns[::size] // size
    if prices is None:
        prices = turns.prices if turns else values.new_ones(k)
    given = {"values": values.T[columns], "prices": (prices / prices.max()).float().clamp(min=1e-12)}
    for name, wide in shared.items():
        given[name] = wide.float().T[groups * size // format.super_size]
    found = _in_turn(functools.partial(search, format, *_limits(format)), given, turns, size)

    by_column, by_group = columns.argsort(), groups.argsort()
    parts = {name: wide[:rows] for name, wide in shared.items()}
    parts["codes"] = _packed(found["codes"][by_column, :rows].T.contiguous(), format)
    for name in ("scales", "offsets")[: 1 + format.offsets]:
        stored = found[name][by_group, :rows].T
        if format.lattice:  # eight to a word
            stored = pack_bits(stored, 4)[:, : k // size // 8]
        parts[name] = stored.to(format.parts[name].dtype)
    return Rounded(parts, found["errors"][by_column, :rows].T)


def _in_turn(search: Callable[..., Factors], given: Factors, turns: Turns | None, size: int) -> Factors:
    """Every matrix has a row for each column or for each group, in the order of their turns."""
    k, device = len(given["values"]), given["values"].device

    def searched(matrices: Factors) -> Factors:
        found = search({name: matrix.cpu().contiguous() for name, matrix in matrices.items()})
        return {name: matrix.to(device) for name, matrix in found.items()}

    if turns is None:
        return searched(given)
    width, errors, chunks = _CHUNK // size * size, turns.far.new_empty(given["values"].shape), []
    for start in range(0, k, width):
        own, groups = slice(start, start + width), slice(start // size, (start + width) // size)
        matrices = {name: matrix[groups if name.startswith("super_") else own] for name, matrix in given.items()}
        matrices |= {"carried": (turns.far[own, :start] @ errors[:start]).float(), "carry": turns.carry[own, own]}
        chunks.append(searched(matrices))
        errors[own] = chunks[-1]["errors"]
    return {name: torch.cat([chunk[name] for chunk in chunks]) for name in chunks[0]}


def _packed(codes: Tensor, format: GroupedFormat) -> Tensor:
    if not format.lattice:
        return pack_bits(codes, format.bits)
    lattice, blocks = LATTICES[format.lattice], codes.unflatten(1, (-1, LATTICE_BLOCK))
    return lattice.pack(blocks[..., :: lattice.length] >> 1, blocks & 1)


def _narrow_range(format: GroupedFormat) -> tuple[int, int]:
    kind = type_of(format)
    return kind.narrow if kind and kind.narrow else (-127, 127)


def _limits(format: GroupedFormat) -> tuple[Any, ...]:
    kind = type_of(format)
    return scheme_table(format.scheme), _trials(format), _narrow_range(format), bool(kind and kind.even_signs)


@functools.lru_cache(maxsize=256)
def _trials(format: GroupedFormat) -> tuple[tuple[float, float], ...]:
    """The levels at which to try a group's lowest and highest values or, with no offset, zero and its peak.

    The first clips nothing.
    """
    top, zero, table = 2**format.bits - 1, format.zero_point, scheme_table(format.scheme)
    if format.offsets:
        step = {2: 0.15, 4: 0.3, 5: 0.4}[format.bits]  # of a level. With many levels, many lines are about as good.
        beyond = [step * count for count in (0, 1, -1, 2, -2, 3, -3, 4)]
        return tuple((-below, top + above) for below, above in itertools.product(beyond, beyond))
    if table is None:  # scales are signed, so the peak can take the longer, negative side
        beyond_ends = (0.0, 0.25, -0.25, 0.5, -0.5, 0.75, -0.75, 1.0, -1.0, 1.5)
        peaks = [side * (end + step) for step in beyond_ends for side, end in ((-1, zero), (1, top - zero))]
        return tuple((0.0, peak) for peak in peaks if abs(peak) > 0.5)
    reach = table.abs().max().item()
    if format.lattice:
        return tuple((0.0, reach * stretch) for stretch in (1.0, 0.9, 1.11, 0.8, 1.24, 0.71, 1.4))
    stretches = (1.0, 0.96, 1.04, 0.92, 1.08, 0.88, 1.14, 0.83, 0.76, 2 / 3)
    return tuple((0.0, side * reach * stretch) for stretch in stretches for side in (-1, 1))


def _super_factors(values: Tensor, format: GroupedFormat, with_feedback: bool) -> Factors:
    """They are settled before any group is, so under feedback they leave the groups room to grow."""
    if not format.super_size:
        return {}
    spans = F.pad(values, (0, -values.shape[1] % format.super_size)).unflatten(1, (-1, format.super_size))
    groups = spans.unflatten(2, (-1, format.group_size))
    low, high = groups.amin(3).clamp(max=0), groups.amax(3)
    most, level = _narrow_range(format)[1], abs(_trials(format)[0][1])
    room = 1.0
    if with_feedback:
        room = 1 + _LEVELS_OF_ROOM / 2**format.bits if most > 63 else _ROOM
    if format.lattice:
        most = 2 * most + 1
    if format.offsets:
        factors = {"super_scales": (high - low).amax(2) / level, "super_offsets": low.amin(2)}
    else:
        factors = {"super_scales": torch.maximum(high, -low).amax(2) / level}
    return {name: _away_from_zero(factor * (room / most), format) for name, factor in factors.items()}


def _away_from_zero(values: Tensor, format: GroupedFormat) -> Tensor:
    """A small float16 has few bits, and one that rounded down would clip its groups."""
    stored = ENCODINGS[format.scale_type].encode(values)
    further = torch.nextafter(stored, (values.sign() * torch.inf).to(stored))
    return torch.where(stored.abs() < values.abs(), further, stored)
