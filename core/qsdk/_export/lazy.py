"""A model's tensors as another runtime sees them: it reads the slices that it wants, packed if they are."""

import dataclasses
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from qsdk._checkpoints.layer import StoredLayer, StoredStack, StoredWeight
from qsdk._checkpoints.stored import Stored
from qsdk._errors import InvalidValueError, OutOfRangeError, public
from qsdk._ops import dequantize
from qsdk._spec.format import CodebookFormat, Format
from qsdk._spec.packing import ceil_div
from qsdk._spec.slicing import take_rows
from qsdk._spec.weight import QuantizedWeight


class LazyWeight:
    """A packed [N, K] weight, or a stack of them, that is still in its file.

    outputs: where its N rows lie among the outputs of the tensor that it is a part of.
    """

    def __init__(self, stored: StoredWeight, outputs: range) -> None:
        self._stored, self.outputs = stored, outputs

    @property
    def format(self) -> Format:
        return self._stored.format

    @property
    def splits_columns(self) -> bool:
        """Whether `read` takes some of its columns. With act-order, or codebooks, it takes only all."""
        return not (self.format.permuted or isinstance(self.format, CodebookFormat))

    def rows_around(self, rows: range) -> range:
        """The fewest that `read` takes with these. Only a codebook, whose vectors run along N, needs others."""
        format = self.format
        step = math.lcm(format.vector_length, format.outlier_length or 1) if isinstance(format, CodebookFormat) else 1
        return range(rows.start // step * step, min(ceil_div(rows.stop, step) * step, format.shape[0]))

    @public
    def read(
        self, rows: Sequence[int] | None = None, columns: range | None = None, expert: int | None = None
    ) -> QuantizedWeight:
        """W[rows, columns], packed and on the CPU, with every value unchanged. Of a stack it reads one `expert`."""
        (n, k), layer = self.format.shape, self._layer(expert)
        rows, columns = range(n) if rows is None else rows, range(k) if columns is None else columns
        if not (len(rows) and 0 <= min(rows) <= max(rows) < n and 0 <= columns.start < columns.stop <= k):
            raise OutOfRangeError(f"rows and columns must each be some of those of {self.format}")
        if columns.step != 1 or (len(columns) < k and not self.splits_columns):
            raise InvalidValueError(f"columns {columns} cannot be cut from {self.format}; see splits_columns")
        run = self.rows_around(range(min(rows), max(rows) + 1))
        if list(rows) == list(run):
            return layer.load_part(run, columns)
        if isinstance(self.format, CodebookFormat):
            raise InvalidValueError(f"these rows cannot be cut from {self.format}; rows_around gives some that can")
        return take_rows(layer.load_part(run, columns), torch.tensor(rows, device="cpu") - run.start)

    def _layer(self, expert: int | None) -> StoredLayer:
        if isinstance(self._stored, StoredLayer) and expert is None:
            return self._stored
        if isinstance(self._stored, StoredStack) and expert is not None and 0 <= expert < self.format.experts:
            return self._stored.expert(expert)
        raise OutOfRangeError(f"expert={expert} does not fit {self.format}")

    def _decode_into(self, out: Tensor, outputs: range, columns: range, expert: int | None) -> None:
        """Writes those rows that it has of `out`, which is the whole tensor's [outputs, columns]."""
        own = [row for row, output in enumerate(self.outputs) if output in outputs]
        if not own:
            return
        run = self.rows_around(range(own[0], own[-1] + 1))
        values = dequantize(self.read(run, columns if self.splits_columns else None, expert), torch.float32)
        values = values if self.splits_columns else values[:, columns.start : columns.stop]
        first = self.outputs[own[0]] - outputs.start
        out[first :: self.outputs.step][: len(own)] = values[own[0] - run.start :][: len(own)]


@dataclasses.dataclass(frozen=True, eq=False)
class LazyTensor:
    """One tensor of the dense model, still in its file.

    packed: the weights that make it up, if it is quantized. There are two if a file keeps experts' gate and up apart.
    transposed: its last two dimensions are [K, N], as in GPT-2's layers and gpt-oss's experts.
    """

    shape: tuple[int, ...]
    dtype: torch.dtype
    packed: tuple[LazyWeight, ...] = ()
    transposed: bool = False
    _dense: Stored | None = dataclasses.field(default=None, repr=False)

    @public
    def read(self, *spans: range, dtype: torch.dtype | None = None) -> Tensor:
        """Its values on the CPU, decoded if it is packed. `spans` has a run of each of the first dimensions."""
        dtype, whole = dtype or self.dtype, [range(side) for side in self.shape]
        pairs = list(zip(spans, whole, strict=False))
        if len(spans) > len(whole) or not all(s.step == 1 and 0 <= s.start < s.stop <= len(w) for s, w in pairs):
            raise OutOfRangeError(f"{list(spans)} are not runs within a tensor of shape {list(self.shape)}")
        spans = (*spans, *whole[len(spans) :])
        stored = self._dense or self.packed[0]._stored.origin
        # Without the offset, the checks are made on what is read.
        part = dataclasses.replace(stored, read=lambda: self._values(spans), offset=None)
        return part.checked(dtype).read().to(dtype)

    def _values(self, spans: Sequence[range]) -> Tensor:
        if self._dense:
            return self._dense.block(*(slice(span.start, span.stop) for span in spans))
        out = torch.empty([len(span) for span in spans], dtype=torch.float32, device="cpu")
        outputs, columns = spans[-2:][:: -1 if self.transposed else 1]
        experts: Sequence[int | None] = spans[0] if len(spans) > 2 else [None]
        for matrix, expert in zip(out.view(-1, *out.shape[-2:]), experts, strict=True):
            for weight in self.packed:
                weight._decode_into(matrix.T if self.transposed else matrix, outputs, columns, expert)
        return out
