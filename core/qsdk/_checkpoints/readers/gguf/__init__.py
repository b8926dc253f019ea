"""GGUF: its container, its block types, and its names for a model's parts."""

import dataclasses
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from qsdk._checkpoints.layer import StoredWeight
from qsdk._checkpoints.readers.gguf.architecture import BLOCK_NAMES, TOP_NAMES, Architecture, Config, Move
from qsdk._checkpoints.readers.gguf.blocks import BLOCKS, Record, block_weight
from qsdk._checkpoints.readers.gguf.container import read_container
from qsdk._checkpoints.readers.gguf.deepseek import join_latent_halves
from qsdk._checkpoints.readers.gguf.model import describe_model
from qsdk._checkpoints.readers.gguf.rope import ROPE_TENSORS
from qsdk._checkpoints.settings import Settings
from qsdk._checkpoints.source import Checkpoint
from qsdk._checkpoints.stored import Stored, blaming, check_whole
from qsdk._errors import CheckpointError, NotFoundError

_NAME = re.compile(r"(?:blk\.(\d{1,9})\.)?(\w+)(\.\w+)?")


def open_gguf(file: Path) -> Checkpoint:
    values, records = read_container(file)
    settings = Settings(values, file)
    files = [file, *_other_shards(file, settings)]
    for shard in files[1:]:
        check_whole(shard)
        records.update(read_container(shard)[1])
    architecture, config = describe_model(settings, {name: record.tensor for name, record in records.items()})
    spare = range(config["num_hidden_layers"], settings.integer(f"{architecture.family}.block_count"))

    layers: dict[str, StoredWeight] = {}
    dense = {}
    sizes: Counter[torch.dtype] = Counter({torch.float32: 0})
    for whole in records.values():
        if whole.tensor.name in ROPE_TENSORS or any(whole.tensor.name.startswith(f"blk.{n}.") for n in spare):
            continue
        for name, record, move in _placed(whole, architecture, config):
            tensor = record.tensor
            if name in dense or name.removesuffix(".weight") in layers:
                raise tensor.error(f"holds {name}, which another tensor holds too")
            if record.type not in BLOCKS:
                dense[name] = _moved(tensor, move)
                sizes[tensor.dtype] += tensor.nbytes
            elif name.endswith(".weight") and not move.values:
                with blaming(f"{file}: tensor {tensor.name}"):
                    layers[name.removesuffix(".weight")] = block_weight(record, move.rows, move.columns)
            else:
                raise tensor.error("is quantized, but is no weight")
    method = "gguf" if layers else "dense"
    checkpoint = Checkpoint(file, method, config, sizes.most_common(1)[0][0], layers, dense, files, [], header=settings)
    join_latent_halves(checkpoint)
    return checkpoint


def _placed(record: Record, architecture: Architecture, config: Config) -> Iterator[tuple[str, Record, Move]]:
    """A tensor, or the several that it holds, each with transformers' name for it."""
    tensor, match = record.tensor, _NAME.fullmatch(record.tensor.name)
    block, stem, leaf = match.groups("") if match else ("", "", "")
    names = {**BLOCK_NAMES, **architecture.names} if block else {**TOP_NAMES, **architecture.top_names}
    known = stem in names or stem + leaf in names
    if not (heights := {stem: tensor.shape[0]} if known else block and architecture.merged(stem, config)):
        raise tensor.error("has no place in the model that qsdk knows by this architecture")
    if sum(heights.values()) != tensor.shape[0]:
        raise tensor.error(f"has {tensor.shape[0]} rows, but the header's sizes give it {sum(heights.values())}")
    for (part, height), end in zip(heights.items(), itertools.accumulate(heights.values()), strict=True):
        name, move = names.get(part + leaf) or names[part] + leaf, architecture.moves(part + leaf, config)
        width = tensor.shape[1] * BLOCKS[record.type].type.values if record.type in BLOCKS else tensor.shape[-1]
        for order, size, side in ((move.rows, height, "rows"), (move.columns, width, "columns")):
            if order is not None and len(order) != size:
                raise tensor.error(f"has {size} {side}, but the header's heads give it {len(order)}")
        own = record if known else Record(tensor.rows(range(end - height, end)), record.type)
        yield f"model.layers.{block}.{name}" if block else name, own, move


def _moved(tensor: Stored, move: Move) -> Stored:
    if all(step is None for step in move):
        return tensor
    shape = move.shape(tensor.shape) if move.shape else tensor.shape

    def read() -> Tensor:
        values = tensor.read() if move.rows is None else tensor.read()[move.rows]
        values = values if move.columns is None else values[..., move.columns]
        if move.values and (values := move.values[0](values.float())).isnan().any():
            raise tensor.error("holds a value that the model could not have had")
        return values.view(shape)

    dtype = torch.float32 if move.values else tensor.dtype
    return dataclasses.replace(tensor, shape=shape, dtype=dtype, read=read, offset=None)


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
