"""From a path or a hub id to the files that hold the weights."""

import os
import re
from pathlib import Path
from typing import Any

from qsdk._checkpoints.stored import Stored, open_pickle, open_safetensors, read_json
from qsdk._errors import CheckpointError, InvalidTypeError, NotFoundError, require

HUB_OPTIONS = ("revision", "token", "cache_dir", "local_files_only", "force_download")
_INDEXES = ("model.safetensors.index.json", "pytorch_model.bin.index.json")
_SUFFIXES = (".gguf", ".pt", ".safetensors", ".bin")
# In order of preference, the suffixes too. A folder often holds other tensors too, so only the first match is read.
_WEIGHTS = ("model.safetensors", _INDEXES[0], "pytorch_model.bin", _INDEXES[1], *(f"*{end}" for end in _SUFFIXES))
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_SHARD = re.compile(r"-\d{5}-of-\d{5}(?=\.)")


def locate(name: str | os.PathLike[str], subfolder: str = "", gguf_file: str | None = None, **hub_options: Any) -> Path:
    """The file that the weights start from: an index, or the only file."""
    if not isinstance(name, str | os.PathLike):
        raise InvalidTypeError(f"a checkpoint is named by a path or a hub id, not by {type(name).__name__}")
    path = Path(name).expanduser()
    if not path.exists():
        if not isinstance(name, str) or not _HUB_ID.fullmatch(name) or path.suffix.lower() in _SUFFIXES:
            raise NotFoundError(f"{name} does not exist")
        path = _download(name, subfolder, gguf_file, hub_options)
    path = path / subfolder / (gguf_file or "")
    if not path.exists():
        raise NotFoundError(f"{path} does not exist")
    if path.is_file() and path.name != "config.json":
        return path
    folder = path if path.is_dir() else path.parent
    if not (found := _weights_in(folder)):
        raise NotFoundError(f"{folder} holds no weights: no .safetensors, .gguf, .pt or .bin file")
    if len({_SHARD.sub("", file.name) for file in found}) > 1:
        raise CheckpointError(f"{folder} holds {', '.join(file.name for file in found)}; name the one to load")
    return found[0]


def _weights_in(folder: Path) -> list[Path]:
    matches = (sorted(f for f in folder.glob(pattern) if f.is_file() and f.name[0] != ".") for pattern in _WEIGHTS)
    return next(filter(None, matches), [])


def _download(repository: str, subfolder: str, gguf_file: str | None, options: dict[str, Any]) -> Path:
    hub = require("huggingface_hub", f"{repository} is no local path, and downloading it")
    choices = [["model.safetensors", "model-*.safetensors"], ["pytorch_model*.bin"], ["*.safetensors"], ["*.pt"]]
    for patterns in [[_SHARD.sub("-*", gguf_file)]] if gguf_file else choices:
        wanted = [f"{subfolder}/{pattern}".lstrip("/") for pattern in (*patterns, "*config.json", *_INDEXES)]
        try:
            folder = Path(hub.snapshot_download(repository, allow_patterns=wanted, **options))
        except Exception as error:
            cause = str(error).strip().partition("\n")[0]
            raise NotFoundError(f"{repository} is no local path, and the hub did not give it: {cause}") from None
        if any(any((folder / subfolder).glob(pattern)) for pattern in patterns):
            return folder
    raise NotFoundError(f"{repository} has no weights under the usual names; for a GGUF file pass gguf_file=")


def open_tensors(start: Path) -> tuple[dict[str, Stored], dict[str, Any], int]:
    """Every tensor of a file or of an index's shards, their metadata, and their size on disk."""
    if not start.name.endswith(".index.json"):
        if _SHARD.search(start.name):
            raise CheckpointError(f"{start} is one shard; load its folder, which must hold {_INDEXES[0]}")
        return open_shards([start])
    index = read_json(start).get("weight_map")
    if not isinstance(index, dict) or not all(isinstance(shard, str) for shard in index.values()):
        raise CheckpointError(f"{start} has no weight_map from tensor names to file names")
    shards = {shard: name for name, shard in index.items()}
    for shard, name in shards.items():
        if not re.fullmatch(r"[^/\\\0]{1,255}", shard):
            raise CheckpointError(f"{start} puts tensor {name} in {shard!r}, which is outside its folder")
        if not (start.parent / shard).is_file():
            raise NotFoundError(f"shard {start.parent / shard} is missing; {start.name} puts tensor {name} in it")
    tensors, metadata, size = open_shards([start.parent / shard for shard in shards])
    if absent := index.keys() - tensors.keys():
        raise CheckpointError(f"{start.parent / index[min(absent)]}: tensor {min(absent)} is missing")
    return tensors, metadata, size


def open_shards(files: list[Path]) -> tuple[dict[str, Stored], dict[str, Any], int]:
    tensors: dict[str, Stored] = {}
    metadata: dict[str, Any] = {}
    for file in files:
        pickled = file.suffix.lower() in (".pt", ".pth", ".bin")
        found, notes = (open_pickle(file), {}) if pickled else open_safetensors(file)
        if twice := found.keys() & tensors.keys():
            raise found[min(twice)].error(f"is also in {tensors[min(twice)].file}")
        tensors.update(found)
        metadata.update(notes)
    return tensors, metadata, sum(file.stat().st_size for file in files)
