"""Takes pieces out of a weight without decoding it, so that no value changes."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from qsdk._errors import InvalidTypeError, InvalidValueError, public
from qsdk._spec.format import CodebookFormat, Format, GroupedFormat
from qsdk._spec.lattices import LATTICE_BLOCK, LATTICES
from qsdk._spec.packing import TILE, ceil_div, pack_bits, tile, unpack_bits
from qsdk._spec.stacks import stack
from qsdk._spec.weight import QuantizedWeight, check_weight, empty_weight, in_spec_layout, resized, slab_of, slab_rows

OUTPUTS, COLUMNS = -2, -1  # as dimensions of a weight or of a stack
NO_OUTLIERS: dict[str, Any] = {"outlier_columns": 0, "outlier_length": 0, "outlier_bits": 0}


@public
def split(qweight: QuantizedWeight, sizes: int | Sequence[int], dim: int = 0) -> list[QuantizedWeight]:
    """As `torch.split`, and each piece dequantizes to exactly that part of the whole. The pieces are copies.

    sizes: that of every piece but perhaps the last, or a list that adds up to the dimension.
    """
    check_weight(qweight)
    weight, dim = in_spec_layout(qweight), check_dim(qweight, dim)
    length = weight.shape[dim]
    if type(sizes) is int and sizes > 0:
        sizes = [min(sizes, length - start) for start in range(0, length, sizes)]
    if not isinstance(sizes, Sequence) or not all(type(size) is int and size > 0 for size in sizes):
        raise InvalidValueError(f"sizes={sizes!r} must be a positive integer, or a list of them")
    if sum(sizes) != length:
        raise InvalidValueError(f"sizes={list(sizes)} add up to {sum(sizes)}, but that dimension has {length}")
    spans = end_to_end(sizes)
    check_cuts(weight.format, spans, dim)
    return [_piece(weight, span, dim) for span in spans]


def end_to_end(sizes: Iterable[int]) -> list[range]:
    return [range(*ends) for ends in itertools.pairwise([0, *itertools.accumulate(sizes)])]


def check_dim(weight: QuantizedWeight, dim: object) -> int:
    """Counted from the end."""
    count = len(weight.shape)
    if type(dim) is not int:
        raise InvalidTypeError(f"dim={dim!r} must be an integer")
    if not -count <= dim < count:
        raise InvalidValueError(f"dim={dim} is out of range for a weight of shape {list(weight.shape)}")
    return dim % count - count


def check_cuts(format: Format, spans: Sequence[range], dim: int) -> None:
    """A grouped weight can be cut anywhere, but a codebook's vectors and tables cannot."""
    if not isinstance(format, CodebookFormat) or dim not in (OUTPUTS, COLUMNS):
        return
    length = format.shape[dim]
    if dim == OUTPUTS:
        step = math.lcm(format.vector_length, format.outlier_length or 1)
        allowed = range(step, length, step)
    else:
        step = format.codebook_columns if format.codebooks > 1 else 1
        allowed = range(format.outlier_columns + step, length, step)
    cuts = [span.start for span in spans[1:]]
    if not all(cut in allowed for cut in cuts):
        nearest = (min(max(0, round((cut - allowed.start) / step)), len(allowed) - 1) for cut in cuts)
        ends = sorted({0, length, *(allowed[index] for index in nearest if allowed)})
        raise InvalidValueError(
            f"{format} cannot be split exactly into {[len(span) for span in spans]} along {'NK'[dim]}; "
            f"the nearest sizes that can are {[stop - start for start, stop in itertools.pairwise(ends)]}"
        )


def _piece(weight: QuantizedWeight, span: range, dim: int) -> QuantizedWeight:
    format = weight.format
    if dim < OUTPUTS:
        tensors = {name: tensor[span.start : span.stop].clone() for name, tensor in weight.tensors.items()}
        return QuantizedWeight(dataclasses.replace(format, experts=len(span)), tensors, weight.dtype)
    if format.experts:
        return stack((_piece(weight.expert(index), span, dim) for index in range(format.experts)), format.experts)
    if dim == OUTPUTS or len(span) == format.shape[1]:
        return cut_outputs(weight, span if dim == OUTPUTS else range(format.shape[0]))
    if not format.permuted:
        return cut_stored_columns(weight, span)
    if not isinstance(format, GroupedFormat):
        raise InvalidValueError(f"{format} is permuted, so no split along K is exact; split it along N")
    # Neighbouring columns are in unrelated groups, so each keeps a scale of its own.
    piece = dataclasses.replace(
        format, shape=(format.shape[0], len(span)), permuted=False, lattice="", group_size=1,
        super_size=min(format.super_size, 1),
    )  # fmt: skip
    return take_columns(weight, weight.tensors["permutation"].argsort()[span.start : span.stop], piece)


def take_rows(weight: QuantizedWeight, rows: Tensor) -> QuantizedWeight:
    """W[rows], for a non-empty 1-D tensor of indices from 0 to N - 1."""
    format = weight.format
    if not isinstance(format, GroupedFormat) or format.layout or format.experts:
        raise InvalidValueError(f"rows can be taken only from a grouped [N, K] weight, not from {format}")
    tiles, lanes = rows // TILE, rows % TILE
    tensors = {
        name: tile(weight.part(name)[tiles, :, lanes]) if part.rows else weight.tensors[name]
        for name, part in format.parts.items()
    }
    return QuantizedWeight(resized(format, len(rows)), tensors, weight.dtype)


@torch.inference_mode(False)
def cut_outputs(weight: QuantizedWeight, span: range) -> QuantizedWeight:
    format = weight.format
    if isinstance(format, GroupedFormat):
        piece = take_rows(weight, torch.arange(span.start, span.stop, device=weight.device))
        tensors = {name: t if format.parts[name].rows else t.clone() for name, t in piece.tensors.items()}
    else:
        rows = slice(span.start, span.stop)
        tensors = {name: slab_of(format, name, t, rows).clone() for name, t in weight.tensors.items()}
    return QuantizedWeight(resized(format, len(span)), tensors, weight.dtype)


def columns_format(format: Format, span: range) -> Format:
    """Of `cut_stored_columns`."""
    shape = (format.shape[0], len(span))
    if isinstance(format, CodebookFormat):
        outliers = {} if span.start == 0 else NO_OUTLIERS
        books = ceil_div(span.stop - max(span.start, format.outlier_columns), format.codebook_columns)
        return dataclasses.replace(format, shape=shape, permuted=False, codebooks=books, **outliers)
    assert isinstance(format, GroupedFormat)
    if format.lattice and span.start % LATTICE_BLOCK == span.stop % LATTICE_BLOCK == 0:
        return dataclasses.replace(format, shape=shape, permuted=False)

    def run(size: int) -> int:
        """A cut inside a group shortens the piece's groups until none crosses an old edge."""
        return len(span) if span.start // size == (span.stop - 1) // size else math.gcd(size, span.start)

    group, wide = run(format.group_size), format.super_size and run(format.super_size)
    if wide == len(span):  # it must still be a multiple of the group
        wide = group * ceil_div(wide, group)
    return dataclasses.replace(format, shape=shape, permuted=False, lattice="", group_size=group, super_size=wide)


def cut_stored_columns(weight: QuantizedWeight, span: range, piece: Format | None = None) -> QuantizedWeight:
    """With a permutation, these are columns `permutation[span]` of W. `piece` may ask for finer groups."""
    format, piece = weight.format, piece or columns_format(weight.format, span)
    if isinstance(piece, GroupedFormat) and piece.lattice:
        spans = {name: entries_of(piece, name, span) for name, part in piece.parts.items() if part.rows}
        tiled = {name: weight.part(name)[:, along].clone() for name, along in spans.items()}
        return QuantizedWeight(piece, {**tiled, "table": weight.tensors["table"].clone()}, weight.dtype)
    if isinstance(piece, GroupedFormat):
        return take_columns(weight, torch.arange(span.start, span.stop, device=weight.device), piece)
    assert isinstance(format, CodebookFormat) and isinstance(piece, CodebookFormat)
    first, column = divmod(max(0, span.start - format.outlier_columns), format.codebook_columns)
    books, tensors = slice(first, first + piece.codebooks), {name: weight.part(name) for name in format.parts}
    fields = codebook_fields(weight)[:, books, column : column + piece.codebook_columns]
    tensors["indices"] = codebook_indices(fields, piece)
    own = tensors["permutation"][span.start : span.stop] if format.permuted else slice(span.start, span.stop)
    for name, index in (("centroids", books), ("residuals", books), ("column_scales", own), ("column_offsets", own)):
        if name in tensors:
            tensors[name] = tensors[name][index]
    return QuantizedWeight(piece, {name: tensors[name].clone() for name in piece.parts}, weight.dtype)


def codebook_fields(weight: QuantizedWeight) -> Tensor:
    """[vectors, codebooks, columns]"""
    format = weight.format
    assert isinstance(format, CodebookFormat)
    return unpack_bits(weight.tensors["indices"], format.index_bits + format.residual_bits, format.codebook_columns)


def codebook_indices(fields: Tensor, format: CodebookFormat) -> Tensor:
    return pack_bits(fields, format.index_bits + format.residual_bits)[..., : format.parts["indices"].shape[-1]]


def entries_of(format: GroupedFormat, name: str, columns: range | slice) -> slice:
    """Where a part has what these columns need."""
    each, entries = format.stretch(name)
    return slice(columns.start // each * entries, ceil_div(columns.stop, each) * entries)


@torch.inference_mode(False)
def without_lattice(weight: QuantizedWeight) -> QuantizedWeight:
    """The same values in plain codes and scales, which can be cut anywhere."""
    format = weight.format
    if not isinstance(format, GroupedFormat) or not format.lattice:
        return weight
    codes = LATTICES[format.lattice].expand(weight.part("codes").mT).mT
    scales = 2 * unpack_bits(weight.part("scales").mT, 4, format.shape[1] // format.group_size).mT + 1
    tensors = {**weight.tensors, "codes": codes, "scales": scales.to(torch.int8)}
    return QuantizedWeight(dataclasses.replace(format, lattice=""), tensors, weight.dtype)


def width_of(format: GroupedFormat, name: str) -> int:
    """How many columns share an entry of this part."""
    return 1 if name == "codes" else format.super_size if name.startswith("super_") else format.group_size


def by_column(weight: QuantizedWeight, name: str, rows: slice, columns: Tensor) -> Tensor:
    """A grouped weight's codes, scales or the like at some stored columns: [tiles, 64, columns]."""
    format = weight.format
    assert isinstance(format, GroupedFormat)
    stored = slab_of(format, name, weight.part(name), rows).transpose(1, 2)
    values = unpack_bits(stored, format.bits, format.shape[1]) if name == "codes" else stored
    return values[..., columns // width_of(format, name)]


@torch.inference_mode(False)
def take_columns(weight: QuantizedWeight, columns: Tensor, format: GroupedFormat) -> QuantizedWeight:
    """Some stored columns, in a `format` whose groups each lie within one of the weight's."""
    weight, piece = without_lattice(weight), empty_weight(format, weight.dtype, weight.device)
    if format.table:
        piece.tensors["table"].copy_(weight.tensors["table"])
    for rows in slab_rows(weight.format):
        for name in (name for name, part in format.parts.items() if part.rows):
            store(piece, name, rows, by_column(weight, name, rows, columns[:: width_of(format, name)]))
    return piece


def store(weight: QuantizedWeight, name: str, rows: slice, values: Tensor) -> None:
    """The inverse of `by_column`, from one value for each entry."""
    assert isinstance(weight.format, GroupedFormat)
    stored = pack_bits(values, weight.format.bits) if name == "codes" else values
    slab_of(weight.format, name, weight.part(name), rows).copy_(stored.transpose(1, 2))
