"""From a path or a hub id to the files that hold the weights."""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from qsdk._checkpoints.hub import GGUF_ID, HUB_ID, HUB_OPTIONS, SHARD, download, download_gguf, snapshot_in
from qsdk._checkpoints.stored import Stored, check_whole, open_pickle, open_safetensors, read_json
from qsdk._checkpoints.unfinished import check_finished
from qsdk._errors import CheckpointError, InvalidTypeError, InvalidValueError, NotFoundError

FILE_OPTIONS = (*HUB_OPTIONS, "subfolder", "gguf_file", "variant", "use_safetensors")
WHICH_OPTIONS = ("revision", "subfolder", "gguf_file", "variant", "use_safetensors")  # these choose the weights
ADAPTER_CONFIG = "adapter_config.json"
BASE_RECORD, BASE_WEIGHTS = "qsdk_base.json", "qsdk_base.safetensors"  # beside an adapter: how its base was quantized
SIDE_CONFIGS = ("quantize_config.json", "quant_config.json", "quantization_config.json")
WEIGHTS_KEY = "transformers_weights"  # of config.json: the file that the weights start from
# transformers looks for a file of this name, and so puts these words in its error.
IMPORT_NOTICE = "this model is quantized - install qsdk and import it before loading model.safetensors"
WEIGHT_SUFFIXES = (".gguf", ".pt", ".safetensors", ".bin")  # in order of preference
_INDEX = re.compile(r".+\.index(\.\w+)?\.json")
# What a trainer or a download leaves beside the weights.
_BYSTANDER = re.compile(
    r"\.|optimizer|scheduler|scaler|rng_state|training_args|adapter_model|qsdk_base|mmproj|imatrix", re.I
)
_UNFINISHED = (".part", ".crdownload", ".download", ".incomplete", ".aria2")


def fetch(
    name: str | os.PathLike[str],
    subfolder: str = "",
    gguf_file: str | None = None,
    variant: str | None = None,
    use_safetensors: bool | None = None,
    **hub_options: Any,
) -> Path:
    """The folder or file that is named, on this machine."""
    if not isinstance(name, str | os.PathLike):
        raise InvalidTypeError(f"a checkpoint is named by a path or a hub id, not by {type(name).__name__}")
    path = Path(name).expanduser()
    if not (path.exists() or path.is_symlink()):
        # If its first folder is here, it is a path with a slip in it, which the hub need not hear of.
        if (
            isinstance(name, str)
            and (gguf := GGUF_ID.fullmatch(name))
            and not (gguf["file"] and Path(path.parts[0]).is_dir())
        ):
            if gguf_file or subfolder:
                raise InvalidValueError(f"{name} names its file already; leave out gguf_file and subfolder")
            return download_gguf(gguf, hub_options)
        if not isinstance(name, str) or not HUB_ID.fullmatch(name) or path.suffix.lower() in WEIGHT_SUFFIXES:
            raise NotFoundError(f"{name} does not exist{_unfinished(path.parent, path.name)}")
        usual = [[file, "-*.".join(file.rsplit(".", 1))] for file, _ in _usual_names(variant, use_safetensors)]
        choices = [[SHARD.sub("-*", gguf_file)]] if gguf_file else [*usual, ["*.safetensors"], ["*.pt"], ["adapter_*"]]
        path = download(name, subfolder, choices, hub_options)
    elif path.name.startswith("models--"):
        path = snapshot_in(path)
    path = path / subfolder / (gguf_file or "")
    if not os.path.lexists(path):
        raise NotFoundError(f"{path} does not exist")
    return path.parent if path.name in ("config.json", ADAPTER_CONFIG) else path


def weights_at(place: Path, variant: str | None = None, use_safetensors: bool | None = None, **_: Any) -> Path:
    if not place.is_dir():
        return place
    if not (found := weights_in(place, variant, use_safetensors)):
        wanted = " or ".join(file for file, _ in _usual_names(variant, use_safetensors))
        wanted = wanted if variant or use_safetensors is not None else ".safetensors, .gguf, .pt or .bin file"
        raise NotFoundError(f"{place} holds no weights: no {wanted}{_unfinished(place)}")
    if len({SHARD.sub("", file.name) for file in found}) > 1:
        raise CheckpointError(f"{place} holds {', '.join(file.name for file in found)}; name the one to load")
    return found[0]


def weights_in(folder: Path, variant: str | None = None, use_safetensors: bool | None = None, **_: Any) -> list[Path]:
    """A folder often holds other tensors too, so this gives only the files of the likeliest kind."""
    config = folder / "config.json"
    if (named := read_json(config).get(WEIGHTS_KEY) if config.is_file() else None) not in (None, IMPORT_NOTICE):
        return [_beside(config, named, f"{config} puts the weights in")]
    files = {file.name: file for file in sorted(folder.iterdir()) if not file.is_dir()}
    for single, index in _usual_names(variant, use_safetensors):
        check_one_model(folder / single, folder / index)
        if single in files or index in files:
            return [files.get(single) or files[index]]
    others = [file for name, file in files.items() if not _BYSTANDER.match(name) and not variant]
    suffixes = (end for end in WEIGHT_SUFFIXES if use_safetensors in (None, end == ".safetensors"))
    return next(filter(None, ([file for file in others if file.suffix.lower() == end] for end in suffixes)), [])


def check_one_model(single: Path, index: Path) -> None:
    """transformers' saving in shards leaves an earlier single file, and its loading then takes that one."""
    if not (single.is_file() and index.is_file()):
        return
    shards = set(_shards(index).values())
    if single.name not in shards and all((index.parent / shard).is_file() for shard in shards):
        raise CheckpointError(
            f"{single.parent} holds both {single.name} and shards, which may be two models; "
            f"delete the earlier save, or name {single.name} or {index.name}"
        )


def _usual_names(variant: str | None, use_safetensors: bool | None) -> Iterator[tuple[str, str]]:
    """Of a single file and of an index."""
    mark = f".{variant}" if variant else ""
    for stem, kind in (("model", "safetensors"), ("pytorch_model", "bin")):
        if use_safetensors in (None, kind == "safetensors"):
            yield f"{stem}{mark}.{kind}", f"{stem}.{kind}.index{mark}.json"


def _unfinished(folder: Path, name: str = "") -> str:
    files = folder.iterdir() if folder.is_dir() else ()
    partial = next((file for file in files if file.name.startswith(name) and file.suffix in _UNFINISHED), None)
    return f"; {partial.name} is a download that has not finished" if partial else ""


def _beside(file: Path, name: object, claim: str) -> Path:
    if not isinstance(name, str) or not re.fullmatch(r"[^/\\\0]{1,255}", name):
        raise CheckpointError(f"{claim} {name!r}, which is outside its folder")
    if not os.path.lexists(file.parent / name):
        raise NotFoundError(f"{claim} {name}, which is missing{_unfinished(file.parent, name)}")
    return file.parent / name


def _shards(index: Path) -> dict[str, str]:
    places = read_json(index).get("weight_map")
    if not isinstance(places, dict) or not all(isinstance(shard, str) for shard in places.values()):
        raise CheckpointError(f"{index} has no weight_map from tensor names to file names")
    return places


def add_import_notice(folder: Path) -> None:
    """Without qsdk, transformers looks for weights by this name, and so stops at once with these words."""
    if (file := folder / "config.json").is_file():
        values = {**json.loads(file.read_bytes()), WEIGHTS_KEY: IMPORT_NOTICE}
        file.write_text(json.dumps(values, indent=2, sort_keys=True) + "\n", encoding="utf-8")


def open_tensors(start: Path) -> tuple[dict[str, Stored], dict[str, Any]]:
    """Every tensor of a file or of an index's shards, and their metadata."""
    if not _INDEX.fullmatch(start.name):
        if SHARD.search(start.name):
            raise CheckpointError(
                f"{start} is one shard; load its folder, which must hold model.safetensors.index.json"
            )
        return open_shards([start])
    places = _shards(start)
    shards = {shard: name for name, shard in places.items()}
    tensors, metadata = open_shards([_beside(start, s, f"{start} puts tensor {name} in") for s, name in shards.items()])
    if absent := places.keys() - tensors.keys():
        raise CheckpointError(f"{start.parent / places[min(absent)]}: tensor {min(absent)} is missing")
    return tensors, metadata


def open_shards(files: list[Path]) -> tuple[dict[str, Stored], dict[str, Any]]:
    tensors: dict[str, Stored] = {}
    metadata: dict[str, Any] = {}
    for file in files:
        check_whole(file)
        pickled = file.suffix.lower() in (".pt", ".pth", ".bin")
        found, notes = (open_pickle(file), {}) if pickled else open_safetensors(file)
        if not pickled:
            check_finished(file, found.values())
        if twice := found.keys() & tensors.keys():
            raise found[min(twice)].error(f"is also in {tensors[min(twice)].file}")
        tensors.update(found)
        metadata.update(notes)
    return tensors, metadata
