"""Any checkpoint that qsdk reads, for a runtime that builds the model itself."""

import dataclasses
import os
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from qsdk._checkpoints.files import FILE_OPTIONS
from qsdk._checkpoints.layer import StoredStack, StoredWeight
from qsdk._checkpoints.reading import open_model
from qsdk._checkpoints.rounding import quantized_as_read
from qsdk._checkpoints.stored import Stored
from qsdk._compat.transformers import SavedNames, experts_layout, is_conv1d
from qsdk._errors import InvalidValueError, public, require, unknown
from qsdk._export.companions import companions_of, home_of
from qsdk._export.contents import decoded, quantized, spare_tensors
from qsdk._export.folders import check_biases, write_configs
from qsdk._export.lazy import LazyTensor, LazyWeight
from qsdk._export.published import published
from qsdk._export.sources import as_it_is
from qsdk._integrations.transformers.logs import plain_logs
from qsdk._loading.pretrained import named_dtype, quantizing_options
from qsdk._models.config import QuantizationConfig
from qsdk._spec.format import one_expert
from qsdk.nn._experts import FUSED, HALVES


class CheckpointReader:
    """Shows a checkpoint under the names and shapes of the dense model's own files, and reads only what is asked for.

    path: anything that `load_pretrained` takes. An adapter is merged.
    dtype: that the model will run in; by default the checkpoint's. A tensor that is not converted keeps its own.
    quantize: for a dense checkpoint, a scheme or a QuantizationConfig, by which each slice is rounded as it is read.
    options: those of `load_pretrained` that find the files, such as revision, token and cache_dir.

    `tensors` has a LazyTensor for each name. Of tied tensors it has only the one that the others follow.
    `method` is the file's format, such as "gguf", "awq" or "dense".
    """

    @public
    @plain_logs()
    def __init__(
        self,
        path: str | os.PathLike[str],
        dtype: torch.dtype | str | None = None,
        *,
        quantize: str | QuantizationConfig | None = None,
        **options: Any,
    ) -> None:
        require("transformers", "reading a model's tensors")
        for option in options.keys() - FILE_OPTIONS:
            raise unknown("option", option, FILE_OPTIONS)
        self._checkpoint = checkpoint = open_model(path, **options)
        checkpoint.options |= options  # for the rest of its repository
        self._dtype = named_dtype(dtype) or checkpoint.dtype
        contents = as_it_is(checkpoint, self._dtype)
        if config := quantizing_options(quantize):
            if contents.packed:
                raise InvalidValueError(f"{checkpoint.where} is already quantized; leave quantize unset")
            if config.calibrates_on:
                raise InvalidValueError("calibration needs the whole model; run qsdk convert with --calibration first")
            contents = quantized(contents, config, None, None)
        check_biases(contents)
        self._contents = dataclasses.replace(contents, spare=spare_tensors(checkpoint))
        # These can be read in slices, and in their own dtype.
        self._in_file = {} if checkpoint.adapter else checkpoint.dense
        self.method, self.tensors = checkpoint.method, self._tensors()

    @public
    @plain_logs()
    def save_without_weights(self, folder: str | os.PathLike[str]) -> None:
        """Writes the dense model's config, its tokenizer, and whatever else a conversion takes along."""
        folder = Path(folder).expanduser()
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise InvalidValueError(f"{folder} already exists; name a new or empty folder")
        companions = companions_of(home_of(self._checkpoint, False), None, folder, into_folder=True)
        write_configs(self._contents, None, folder)
        companions.save(folder)

    def _tensors(self) -> dict[str, LazyTensor]:
        model = self._contents.skeleton
        saved, modules = SavedNames(model), dict(model.named_modules())
        dense, packed, _ = published(self._contents)
        keys = {layer: _dense_key(layer, packed) for layer in packed}
        # The published form of these is made from their values. Experts that come apart are in theirs already.
        converted = {key for key in model.state_dict() if saved.conversion(key) and not saved.transposes(key)}
        if rearranged := {layer for layer, key in keys.items() if key in converted}:
            dense, packed, _ = published(decoded(self._contents, rearranged.__contains__))
        names = saved.renamed({*keys.values(), *self._contents.dense})
        tensors = {name: _dense(self._own(name, tensor.shape) or tensor) for name, tensor in dense.items()}
        for key, tensor in self._contents.dense.items():
            if saved.transposes(key) and tensor.shape[-1] == tensor.shape[-2]:  # an export leaves it as it is
                tensors[names[key]] = _dense(tensor.transposed())
        weights = defaultdict[str, list[StoredWeight]](list)
        for layer in sorted(packed):  # a gate comes before its up
            weights[keys[layer]].append(packed[layer])
        for key, own in weights.items():
            owner = modules.get(key.rpartition(".")[0])
            layout = experts_layout(owner)
            transposed = (layout.transposed if layout else is_conv1d(owner)) != bool(owner and saved.transposes(key))
            tensors[names[key]] = self._packed(names[key], own, transposed, bool(layout and layout.interleaved))
        return tensors

    def _packed(self, name: str, weights: list[StoredWeight], transposed: bool, interleaved: bool) -> LazyTensor:
        *experts, n, k = weights[0].format.sizes
        count, dtype = len(weights), self._dtype
        shape = (*experts, *(n * count, k)[:: -1 if transposed else 1])
        if count == 1 and not transposed and (dense := self._own(name, shape)):
            weights = [self._rounded(dense, weights[0])]
        places = (range(i, n * count, count) if interleaved else range(i * n, (i + 1) * n) for i in range(count))
        return LazyTensor(shape, dtype, tuple(map(LazyWeight, weights, places)), transposed)

    def _own(self, name: str, shape: tuple[int, ...]) -> Stored | None:
        tensor = self._in_file.get(name)
        return tensor if tensor and tensor.shape == shape else None

    def _rounded(self, dense: Stored, weight: StoredWeight) -> StoredWeight:
        format, dtype = one_expert(weight.format), self._dtype
        if not weight.format.experts:
            return quantized_as_read(dense, format, dtype)
        return StoredStack(weight.format, lambda index: quantized_as_read(dense.entry(index), format, dtype), dense)


def _dense(tensor: Stored) -> LazyTensor:
    return LazyTensor(tensor.shape, tensor.dtype, _dense=tensor)


def _dense_key(layer: str, packed: Mapping[str, StoredWeight]) -> str:
    """A file's stacks of gates and of ups are one tensor of the dense model."""
    owner, _, role = layer.rpartition(".")
    if not packed[layer].format.experts:
        return f"{layer}.weight"
    return f"{owner}.{FUSED}" if role in HALVES and f"{owner}.{HALVES[0]}" in packed else layer
