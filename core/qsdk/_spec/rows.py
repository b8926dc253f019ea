"""Picks rows out of a weight without decoding it."""

from torch import Tensor

from qsdk._errors import InvalidValueError
from qsdk._spec.format import TILE, GroupedFormat
from qsdk._spec.packing import tile
from qsdk._spec.weight import QuantizedWeight, resized


def take_rows(weight: QuantizedWeight, rows: Tensor) -> QuantizedWeight:
    """W[rows], for a non-empty 1-D tensor of indices from 0 to N - 1."""
    format = weight.format
    if not isinstance(format, GroupedFormat) or format.layout:
        raise InvalidValueError(f"rows can be taken only from a grouped weight, not from {format}")
    tiles, lanes = rows // TILE, rows % TILE
    tensors = {
        name: tile(tensor[tiles, :, lanes]) if format.parts[name].rows else tensor
        for name, tensor in weight.tensors.items()
    }
    return QuantizedWeight(resized(format, len(rows)), tensors, weight.dtype)
