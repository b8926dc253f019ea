"""A dense weight in a file, as a stored layer that is quantized when it is read."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from qsdk._checkpoints.layer import StoredLayer, Window
from qsdk._checkpoints.stored import Stored, blaming
from qsdk._ops.quantizer import quantize_as
from qsdk._spec.slicing import cut_stored_columns


def quantized_as_read(dense: Stored, format: Any, dtype: torch.dtype) -> StoredLayer:
    """A window holds whole groups, so it gets the codes that the whole weight would. `dtype` is the model's."""

    def read(window: Window) -> Mapping[str, Tensor]:
        if format.super_size:  # groups share scales
            with blaming(f"{dense.file}: tensor {dense.name}"):
                return window.cut_from(quantize_as(dense.read().to(dtype), format)).tensors
        size = format.group_size
        groups = window.entries(size)
        wide = slice(groups.start * size, min(groups.stop * size, format.shape[1]))
        with blaming(f"{dense.file}: tensor {dense.name}"):
            values = dense.block(window.rows, wide).to(dtype)
            own = dataclasses.replace(format, shape=tuple(values.shape), group_size=min(size, values.shape[1]))
            weight = quantize_as(values, own)
        if wide != window.columns:  # one group is the whole row
            weight = cut_stored_columns(weight, range(window.columns.start, window.columns.stop))
        return weight.tensors

    return StoredLayer(format, read, dense)
