"""transformers folders: dense ones and qsdk's own, and the writing that compressed-tensors shares with them."""

import copy
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from qsdk._checkpoints.files import add_import_notice
from qsdk._checkpoints.stored import DTYPE_NAMES, Stored
from qsdk._errors import InvalidValueError
from qsdk._export.contents import Contents, decoded, lazy
from qsdk._export.published import published
from qsdk._integrations.patching import having
from qsdk._integrations.transformers.filling import stored_parts
from qsdk._memory import release_freed_memory
from qsdk._models.packed import MARKER
from qsdk._progress import track
from qsdk._spec.format import VERSION, dtype_name
from qsdk._spec.state import marker_name

SHARD_BYTES = 5 * 10**9
_STORED_AS = {name: stored for stored, name in DTYPE_NAMES.items()}
# transformers' classes have these built in, and vLLM's read them from the config.
_SPELLED_OUT: dict[str, dict[str, Any]] = {
    "deepseek_v3": {"topk_method": "noaux_tc", "scoring_func": "sigmoid"},
    "qwen3_vl_moe_text": {"norm_topk_prob": True},
}


def write_own(contents: Contents, folder: Path) -> None:
    tensors, marker = {**contents.spare, **contents.dense}, torch.tensor(list(MARKER), dtype=torch.uint8, device="cpu")
    for name, weight in contents.packed.items():
        tensors |= stored_parts(name, weight)
        tensors[marker_name(name, weight.format)] = lazy(name, marker.shape, marker.dtype, marker.clone)
    record = {"format_version": VERSION, **contents.record, "quant_method": "qsdk"}
    write_folder(contents, tensors, record if contents.packed else None, folder)
    if contents.packed:
        add_import_notice(folder)


def write_dense(contents: Contents, folder: Path) -> None:
    check_biases(contents)
    write_folder(contents, published(decoded(contents)).dense, None, folder)


def save_by_itself(model: Any, folder: Path) -> None:
    if not model.can_generate():
        return model.save_pretrained(folder)
    # transformers loads settings that it refuses to save, such as a temperature without sampling.
    with having(model.generation_config, save_pretrained=lambda *_, **__: None):
        model.save_pretrained(folder)
    return model.generation_config.to_json_file(folder / "generation_config.json")


def bytes_for(tensors: Mapping[str, Stored]) -> int:
    """At most, with their entries in the header."""
    return sum(tensor.nbytes + len(name) + 128 for name, tensor in tensors.items())


def check_biases(contents: Contents) -> None:
    for key in contents.dense.keys() - contents.skeleton.state_dict().keys():
        raise InvalidValueError(f"transformers would drop {key}, since the model's config has no place for it")


def write_configs(contents: Contents, record: Any, folder: Path) -> None:
    config = copy.deepcopy(contents.skeleton.config)
    config.architectures = [type(contents.skeleton).__name__]
    text = config.get_text_config()
    text.update(_SPELLED_OUT.get(text.model_type, {}))
    if record:
        config.quantization_config = record
    config.save_pretrained(folder)
    if contents.generation:  # transformers loads settings that its `save_pretrained` refuses
        contents.generation.to_json_file(folder / "generation_config.json")


def write_folder(contents: Contents, tensors: Mapping[str, Stored], record: Any, folder: Path) -> None:
    write_configs(contents, record, folder)
    shards, room = list[list[str]](), 0
    for name, tensor in tensors.items():
        if not shards or tensor.nbytes > room:
            shards, room = [*shards, []], SHARD_BYTES
        shards[-1].append(name)
        room -= tensor.nbytes
    files = [f"model-{number + 1:05}-of-{len(shards):05}.safetensors" for number in range(len(shards))]
    for file, names in zip(files if len(files) > 1 else ["model.safetensors"], shards, strict=True):
        _write_shard({name: tensors[name] for name in names}, folder / file)
    if len(files) > 1:
        places = {name: file for file, names in zip(files, shards, strict=True) for name in names}
        index = {"metadata": {"total_size": sum(tensor.nbytes for tensor in tensors.values())}, "weight_map": places}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2), encoding="utf-8")


def _write_shard(tensors: Mapping[str, Stored], file: Path) -> None:
    """The safetensors library wants every tensor in memory at once. As it does, this lays the widest types first."""
    header, end = dict[str, Any](__metadata__={"format": "pt"}), 0
    for name, tensor in sorted(tensors.items(), key=lambda pair: -pair[1].dtype.itemsize):
        span = [end, end := end + tensor.nbytes]
        header[name] = {"dtype": _STORED_AS[dtype_name(tensor.dtype)], "shape": tensor.shape, "data_offsets": span}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with file.open("wb") as stream:
        stream.write(len(text).to_bytes(8, "little") + text)
        for name in track(list(tensors), f"Writing {file.name}"):
            values = tensors[name].read().contiguous()
            assert (values.shape, values.dtype) == (tensors[name].shape, tensors[name].dtype), name
            stream.seek(8 + len(text) + header[name]["data_offsets"][0])
            stream.write(values.view(-1).view(torch.uint8).numpy().data)
            del values
            release_freed_memory()
