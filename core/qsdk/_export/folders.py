"""transformers folders: dense ones and qsdk's own, and the writing that compressed-tensors shares with them."""

import copy
import json
import shutil
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch

from qsdk._checkpoints.layer import StoredWeight
from qsdk._checkpoints.stored import DTYPE_NAMES, Stored
from qsdk._errors import InvalidValueError, QsdkError, warn
from qsdk._export.contents import Contents, decoded, lazily_packed, lazy, matrix_of
from qsdk._export.experts import experts_in, taken_apart
from qsdk._integrations.transformers.filling import stored_parts
from qsdk._integrations.transformers.names import TransformersNames
from qsdk._integrations.transformers.tokenizer import TOKENIZER_FILES, load_tokenizer
from qsdk._memory import release_freed_memory
from qsdk._models.packed import MARKER
from qsdk._progress import track
from qsdk._spec.format import VERSION, dtype_name, one_expert
from qsdk._spec.state import marker_name

SHARD_BYTES = 5 * 10**9
_COMPANIONS = (
    *TOKENIZER_FILES, "additional_chat_templates/*", "*processor_config.json", "spk_dict.pt", "LICENSE*", "NOTICE*",
)  # fmt: skip
_ROLES = ("gate_proj", "up_proj", "down_proj")
_STORED_AS = {name: stored for stored, name in DTYPE_NAMES.items()}


def write_own(contents: Contents, folder: Path) -> None:
    from qsdk._integrations.transformers.methods import add_import_notice

    tensors, marker = dict(contents.dense), torch.tensor(list(MARKER), dtype=torch.uint8, device="cpu")
    for name, weight in contents.packed.items():
        tensors |= stored_parts(name, weight)
        tensors[marker_name(name, weight.format)] = lazy(name, marker.shape, marker.dtype, marker.clone)
    record = {"format_version": VERSION, **contents.record, "quant_method": "qsdk"}
    write_folder(contents, tensors, record if contents.packed else None, folder)
    if contents.packed:
        add_import_notice(folder)


def write_dense(contents: Contents, folder: Path) -> None:
    check_biases(contents)
    write_folder(contents, one_by_one(decoded(contents))[0], None, folder)


def check_biases(contents: Contents) -> None:
    for key in contents.dense.keys() - contents.skeleton.state_dict().keys():
        raise InvalidValueError(f"transformers would drop {key}, since the model's config has no place for it")


def one_by_one(contents: Contents) -> tuple[dict[str, Stored], dict[str, StoredWeight]]:
    """The dense tensors and the packed layers, with each expert a layer where the model's published files have that."""
    names, published = TransformersNames(contents.skeleton), {}
    for owner in experts_in(contents):
        block = owner.replace(".mlp.experts", ".block_sparse_moe.experts")
        for parent, leaves in ((block, ("w1", "w3", "w2")), (owner, _ROLES)):
            if names.stacked(f"{parent}.0.{leaves[2]}.weight") == (f"{owner}.down_proj", None):
                published[owner] = parent, leaves
    contents, stacks = taken_apart(contents, list(published))
    dense, packed = dict(contents.dense), dict(contents.packed)
    for owner, (parent, leaves) in published.items():
        whole = [(packed.pop(f"{owner}.{role}", None), stacks.get(f"{owner}.{role}")) for role in _ROLES]
        for index in range(len(contents.skeleton.get_submodule(owner).down_proj)):
            for name, (weight, stack) in zip((f"{parent}.{index}.{leaf}" for leaf in leaves), whole, strict=True):
                if weight:
                    packed[name] = _expert(name, weight, index)
                elif stack:
                    dense[f"{name}.weight"] = lazy(name, stack.shape[1:], stack.dtype, partial(stack.expert, index))
        router = f"{owner.removesuffix('experts')}gate.weight"
        if parent != owner and router in dense:
            dense[f"{parent.removesuffix('experts')}gate.weight"] = dense.pop(router)
    return dense, packed


def _expert(name: str, stack: StoredWeight, index: int) -> StoredWeight:
    return lazily_packed(name, one_expert(stack.format), lambda _: matrix_of(stack, index))


def write_folder(contents: Contents, tensors: Mapping[str, Stored], record: Any, folder: Path) -> None:
    config = copy.deepcopy(contents.skeleton.config)
    config.architectures = [type(contents.skeleton).__name__]
    if record:
        config.quantization_config = record
    config.save_pretrained(folder)
    if contents.generation:  # transformers loads settings that its `save_pretrained` refuses
        contents.generation.to_json_file(folder / "generation_config.json")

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


def save_tokenizer(tokenizer: Any, folder: Path) -> None:
    """From its files if there are any, with the licence. Or else `tokenizer` is a GGUF file, a hub id or an object."""
    if isinstance(tokenizer, Path) and tokenizer.suffix.lower() != ".gguf":
        return copy_files(tokenizer if tokenizer.is_dir() else tokenizer.parent, _COMPANIONS, folder)
    try:
        (load_tokenizer(tokenizer) if isinstance(tokenizer, str | Path) else tokenizer).save_pretrained(folder)
    except QsdkError as error:
        warn(f"no tokenizer was saved: {error}")
    return None


def copy_files(origin: Path, patterns: tuple[str, ...], folder: Path) -> None:
    for file in (file for pattern in patterns for file in origin.glob(pattern) if not file.is_dir()):
        (place := folder / file.relative_to(origin)).parent.mkdir(exist_ok=True)
        shutil.copyfile(file, place)
