"""A quantized weight that is still on disk, whole or a piece at a time."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from qsdk._checkpoints.stored import Stored, blaming
from qsdk._spec.format import Format, GroupedFormat, one_expert
from qsdk._spec.packing import TILE, ceil_div
from qsdk._spec.slicing import COLUMNS, OUTPUTS, columns_format, cut_outputs, cut_stored_columns
from qsdk._spec.stacks import stack
from qsdk._spec.weight import QuantizedWeight, assemble, check_values, resized


class Window(NamedTuple):
    """What to read of a weight. It starts at the edge of a tile, and of a group and of 64 columns."""

    rows: slice
    columns: slice

    def entries(self, columns_each: int, per: int = 1) -> slice:
        """The same stretch of K, in a tensor that has `per` entries for every `columns_each` columns."""
        return slice(self.columns.start * per // columns_each, ceil_div(self.columns.stop * per, columns_each))

    def of(self, format: Format) -> Format:
        format, span = resized(format, self.rows.stop - self.rows.start), range(self.columns.start, self.columns.stop)
        return format if len(span) == format.shape[1] else columns_format(format, span)

    def cut_from(self, weight: QuantizedWeight) -> QuantizedWeight:
        """For a weight that can only be had whole."""
        rows, columns = (range(span.start, span.stop) for span in self)
        part = weight if len(rows) == weight.shape[0] else cut_outputs(weight, rows)
        return part if len(columns) == weight.shape[1] else cut_stored_columns(part, columns, self.of(weight.format))


@dataclass(frozen=True)
class StoredLayer:
    """An [N, K] weight whose format is known."""

    format: Format
    # Its tensors in the spec's layout. A codebook is only ever asked for whole, and a permuted weight for all of K.
    read: Callable[[Window], Mapping[str, Tensor]]
    origin: Stored  # the tensor that errors name
    parts: Mapping[str, Stored] | None = None  # if they lie in the file in the spec's layout

    def load(self, dtype: torch.dtype, window: Window | None = None) -> QuantizedWeight:
        window = window or Window(*(slice(0, side) for side in self.format.shape))
        with blaming(f"{self.origin.file}: the layer of tensor {self.origin.name}"):
            weight = QuantizedWeight(window.of(self.format), self.read(window), dtype)
            check_values(weight)
        return weight

    def load_part(self, rows: range, columns: range) -> QuantizedWeight:
        """Some outputs of some stored columns. It reads little else."""
        window = Window(self._around(rows, OUTPUTS), self._around(columns, COLUMNS))
        weight = self.load(torch.float32, window)
        if len(rows) < weight.shape[0]:
            weight = cut_outputs(weight, _within(rows, window.rows))
        if len(columns) < weight.shape[1]:
            format = resized(columns_format(self.format, columns), len(rows))
            weight = cut_stored_columns(weight, _within(columns, window.columns), format)
        return weight

    def load_piece(self, span: range, dim: int) -> tuple[QuantizedWeight, Tensor | None]:
        """Some outputs, or some stored columns and with a permutation their numbers."""
        rows, columns = map(range, self.format.shape)
        if dim == OUTPUTS:
            return self.load_part(span, columns), None
        if not self.format.permuted:
            return self.load_part(rows, span), None
        whole = self.load(torch.float32)
        return cut_stored_columns(whole, span), whole.tensors["permutation"][span.start : span.stop].clone()

    def only(self, rows: range) -> StoredLayer:
        def read(window: Window) -> Mapping[str, Tensor]:
            return self.load_part(rows[window.rows], range(self.format.shape[1])[window.columns]).tensors

        return StoredLayer(resized(self.format, len(rows)), read, self.origin)

    def _around(self, span: range, dim: int) -> slice:
        """The least that can be read with it."""
        format, k = self.format, self.format.shape[1]
        step = format.shape[dim]
        if isinstance(format, GroupedFormat) and dim == OUTPUTS:
            step = TILE
        elif isinstance(format, GroupedFormat) and not format.permuted and k % 8 == 0:
            # A row that is one of ggml's blocks is still read whole.
            sizes = (size for size in (format.group_size, format.super_size) if 0 < size < k or size == 256)
            step = math.lcm(64, *sizes)
        return slice(span.start // step * step, min(ceil_div(span.stop, step) * step, format.shape[dim]))


def _within(span: range, around: slice) -> range:
    return range(span.start - around.start, span.stop - around.start)


@dataclass(frozen=True)
class StoredStack:
    """Experts [E, N, K], which are read one at a time."""

    format: Format
    expert: Callable[[int], StoredLayer]
    origin: Stored
    parts: Mapping[str, Stored] | None = None  # as for a layer

    @classmethod
    def of(cls, experts: Sequence[StoredLayer], common: Format) -> StoredStack:
        return cls(dataclasses.replace(common, experts=len(experts)), experts.__getitem__, experts[0].origin)

    def only(self, span: range) -> StoredStack:
        format = dataclasses.replace(self.format, experts=len(span))
        return StoredStack(format, lambda index: self.expert(span[index]), self.origin)

    def load(self, dtype: torch.dtype) -> QuantizedWeight:
        count, common = self.format.experts, one_expert(self.format)
        return stack((self.expert(index).load(dtype) for index in range(count)), count, common)


StoredWeight = StoredLayer | StoredStack


def grouped_layer(
    format: GroupedFormat, origin: Stored, read: Callable[[Window], Mapping[str, Tensor | Callable[[slice], Tensor]]]
) -> StoredLayer:
    """`read` gives what `assemble` takes, for a weight that is only the window."""
    return StoredLayer(format, lambda window: assemble(window.of(format), read(window)).tensors, origin)
