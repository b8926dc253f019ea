"""GGUF: its container, its block types, and its names for a model's parts."""

import dataclasses
import re
from collections import Counter
from pathlib import Path

import torch

from qsdk._checkpoints.layer import StoredWeight
from qsdk._checkpoints.readers.gguf.blocks import BLOCKS, block_layer
from qsdk._checkpoints.readers.gguf.container import read_container
from qsdk._checkpoints.readers.gguf.model import model_config, module_name, row_order
from qsdk._checkpoints.settings import Settings
from qsdk._checkpoints.source import Checkpoint
from qsdk._checkpoints.stored import Stored, blaming, check_whole
from qsdk._errors import CheckpointError, NotFoundError


def open_gguf(file: Path) -> Checkpoint:
    values, records = read_container(file)
    settings = Settings(values, file)
    files = [file, *_other_shards(file, settings)]
    for shard in files[1:]:
        check_whole(shard)
        records.update(read_container(shard)[1])
    config = model_config(settings, {name: record.tensor for name, record in records.items()})
    records.pop("rope_freqs.weight", None)

    layers: dict[str, StoredWeight] = {}
    dense = {}
    sizes: Counter[torch.dtype] = Counter({torch.float32: 0})
    for record in records.values():
        tensor = record.tensor
        stem, _, leaf = tensor.name.rpartition(".")
        name, order = module_name(stem, tensor), row_order(stem, tensor, config)
        if record.type not in BLOCKS:
            dense[f"{name}.{leaf}"] = tensor if order is None else _reordered(tensor, order)
            sizes[tensor.dtype] += tensor.nbytes
        elif leaf == "weight":
            with blaming(f"{file}: tensor {tensor.name}"):
                layers[name] = block_layer(record, order)
        else:
            raise tensor.error("is quantized, but is no weight")
    method = "gguf" if layers else "dense"
    return Checkpoint(file, method, config, sizes.most_common(1)[0][0], layers, dense, files, [], is_gguf=True)


def _reordered(tensor: Stored, order: torch.Tensor) -> Stored:
    return dataclasses.replace(tensor, read=lambda: tensor.read()[order], offset=None)


def _other_shards(file: Path, settings: Settings) -> list[Path]:
    count = settings.integer("split.count", among=range(100_000), default=1)
    if count < 2:
        return []
    if not (match := re.fullmatch(r"(.*)-00001(-of-\d{5}\.gguf)", file.name, re.IGNORECASE)):
        raise CheckpointError(f"{file} is one of {count} shards; load the one named *-00001-of-{count:05}.gguf")
    shards = [file.with_name(f"{match[1]}-{index:05}{match[2]}") for index in range(2, count + 1)]
    if missing := next((shard for shard in shards if not shard.is_file()), None):
        raise NotFoundError(f"shard {missing} is missing")
    return shards
