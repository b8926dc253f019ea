"""A GGUF file, by the same description of its architecture that reading uses."""

import array
import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qsdk._checkpoints.layer import StoredWeight
from qsdk._checkpoints.readers.gguf.architecture import Move
from qsdk._checkpoints.readers.gguf.blocks import BLOCKS
from qsdk._checkpoints.readers.gguf.container import PLAIN_TYPES
from qsdk._checkpoints.stored import Stored
from qsdk._errors import InvalidValueError, require, warn
from qsdk._export.contents import Contents, lazy, matrix_of
from qsdk._export.experts import DenseStack, experts_in, taken_apart
from qsdk._export.gguf.blocks import block_type, to_blocks
from qsdk._export.gguf.keys import (
    architecture_of,
    check_nothing_lost,
    model_keys,
    passed_over,
    settings_of,
    unsupported,
)
from qsdk._export.gguf.places import Places
from qsdk._export.gguf.planning import ALIGNMENT
from qsdk._export.gguf.planning import check_format as check_format
from qsdk._export.gguf.planning import fit_plan as fit_plan
from qsdk._export.gguf.tokenizer import sampling_keys, tokenizer_keys
from qsdk._export.plain import refusing
from qsdk._memory import release_freed_memory
from qsdk._ops import dequantize
from qsdk._progress import track
from qsdk._spec.mixes import ALIASES, MIXES
from qsdk._spec.packing import untile
from qsdk._spec.slicing import take_rows
from qsdk._spec.weight import QuantizedWeight

NAME, DEFAULT_SCHEME = "GGUF", "iq4_nl"
_TYPE_NUMBERS = {dtype: number for number, dtype in PLAIN_TYPES.items()}


@dataclasses.dataclass(frozen=True)
class _Entry:
    shape: tuple[int, ...]
    type: int
    read: Callable[[], Tensor]

    @property
    def nbytes(self) -> int:
        block, count = BLOCKS.get(self.type), torch.Size(self.shape).numel()
        return block.type.bytes_for(count) if block else count * PLAIN_TYPES[self.type].itemsize


def describe(contents: Contents, tokenizer: Any, allow_differences: bool, from_gguf: bool) -> dict[str, Any]:
    """The keys that do not depend on the weights. Whatever is wrong with them shows before any long work."""
    config, generation = contents.skeleton.config.get_text_config(), contents.generation
    keys = model_keys(architecture_of(config), config)[0]
    stops = getattr(generation, "eos_token_id", None)
    stops = [stops] if isinstance(stops, int) else stops or []
    written = tokenizer_keys(tokenizer, config.vocab_size, stops)
    differences = list(written.differences)
    if not from_gguf:  # llama.cpp runs a GGUF source in just the same way
        family = keys["general.architecture"]
        differences += [f"it does not read {key}" for key in passed_over(keys)]
        differences += [f"its {family} cannot have {setting}" for setting in unsupported(family, settings_of(config))]
    if differences and not allow_differences:
        way_out = "--allow-differences, or allow_differences=True in Python, writes the file all the same"
        raise InvalidValueError(f"llama.cpp would not run this model as it is: {'; '.join(differences)}; {way_out}")
    return keys | written.keys | sampling_keys(generation)


def write(contents: Contents, keys: dict[str, Any], file: Path) -> None:
    config = contents.skeleton.config.get_text_config()
    architecture = architecture_of(config)
    rope = {name: lazy(name, t.shape, t.dtype, t.clone) for name, t in model_keys(architecture, config)[1].items()}
    entries = {name: _Entry(tensor.shape, 0, tensor.read) for name, tensor in rope.items()}
    entries |= dict(_entries(contents))
    shapes = {name: lazy(name, entry.shape, torch.float32, entry.read) for name, entry in entries.items()}
    check_nothing_lost(config, keys, shapes)

    _write_header(file, keys, entries, _file_type(contents.record.get("scheme", ""), entries))
    with file.open("ab") as stream:  # the library writes tensors through numpy, whose errors name no cause
        for entry in track(list(entries.values()), f"Writing {NAME}"):
            stream.write(bytes(-stream.tell() % ALIGNMENT))
            stream.write(entry.read().contiguous().view(-1).view(torch.uint8).numpy().data)
            release_freed_memory()
        stream.write(bytes(-stream.tell() % ALIGNMENT))


def header_bytes(keys: dict[str, Any], scratch: Path) -> int:
    """Without the tensors' entries. It is written to that file, to be measured."""
    _write_header(scratch, keys, {}, 0)
    return scratch.stat().st_size + ALIGNMENT


def _file_type(scheme: str, entries: Mapping[str, _Entry]) -> int:
    """That of the mix that was asked for, or else of the type that has the most bytes."""
    gguf, sizes = require("gguf", "writing a GGUF file"), Counter[int]()
    if (mix := ALIASES.get(scheme, scheme)) in MIXES:
        return gguf.LlamaFileType[f"MOSTLY_{mix.upper()}"]
    for entry in entries.values():
        sizes[entry.type] += entry.nbytes
    commonest = gguf.GGMLQuantizationType(sizes.most_common(1)[0][0]).name
    return next((kind for kind in gguf.LlamaFileType if f"_{commonest}" in kind.name), gguf.LlamaFileType.GUESSED)


def _write_header(file: Path, keys: dict[str, Any], entries: Mapping[str, _Entry], file_type: int) -> None:
    gguf = require("gguf", "writing a GGUF file")
    writer = gguf.GGUFWriter(file, keys["general.architecture"])
    writer.add_file_type(file_type)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    for key, value in keys.items():
        if isinstance(value, array.array):  # copied from another GGUF file
            value = value.tolist()
        if type(value) is int and key != "general.sampling.top_k":
            writer.add_uint32(key, value)
        elif key != "general.architecture":
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, entry in entries.items():  # with a dtype other than bytes, the writer takes the shape as it is
        writer.add_tensor_info(name, entry.shape, "float32", entry.nbytes, gguf.GGMLQuantizationType(entry.type))
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()


def _entries(contents: Contents) -> Iterator[tuple[str, _Entry]]:
    places, (contents, stacks) = Places(contents.skeleton), taken_apart(contents, experts_in(contents))
    weights: dict[str, Any] = {**contents.packed, **stacks}
    everything = {**{f"{name}.weight": weight for name, weight in weights.items()}, **contents.dense}
    if places.has_towers:
        warn("a GGUF file holds only the language model, so this one will take only text")
    for key, source in everything.items():
        if place := places.find(key):
            name, move, exact = place
            is_dense = isinstance(source, Stored | DenseStack)
            yield name, _dense(source, move, exact) if is_dense else _packed(key, source, move, exact)


def _dense(source: Stored | DenseStack, move: Move, exact: bool) -> _Entry:
    dtype = torch.float32 if exact or len(source.shape) < 2 else source.dtype
    shape = tuple(side for side in source.shape if side > 1 or not move.shape)

    def read() -> Tensor:
        values = source.read() if isinstance(source, Stored) else _stacked(source.expert, source.shape[0])
        values = values.to(dtype) if move.rows is None else values.to(dtype)[move.rows.argsort()]
        values = values if move.columns is None else values[..., move.columns.argsort()]
        return move.values[1](values) if move.values else values

    return _Entry(shape, _TYPE_NUMBERS[dtype], read)


def _packed(key: str, stored: StoredWeight, move: Move, exact: bool) -> _Entry:
    format, count = stored.format, max(1, stored.format.experts)
    if exact or format.shape[1] % 32:
        if not exact:
            warn("rows that are not whole blocks of 32 columns have no packed form in GGUF, and are written as floats")
        values = DenseStack((count, *format.shape), torch.float32, lambda index: dequantize(matrix_of(stored, index)))
        whole = lazy(key, format.sizes, torch.float32, lambda: _stacked(values.expert, count).view(format.sizes))
        return _dense(whole, move, True)

    def zeros() -> Tensor:
        each = (untile(matrix_of(stored, index).part("zeros"), format.shape[0]) for index in range(count))
        return torch.cat([values.unique() for values in each])

    refused = functools.partial(refusing, key.removesuffix(".weight"), format, NAME, DEFAULT_SCHEME)
    with refused():
        number = block_type(format, zeros)

    def blocks(expert: int) -> Tensor:
        with refused():
            return to_blocks(_in_files_order(matrix_of(stored, expert), move), number)

    return _Entry(format.sizes, number, lambda: _stacked(blocks, count))


def _in_files_order(weight: QuantizedWeight, move: Move) -> QuantizedWeight:
    if move.rows is not None:
        weight = take_rows(weight, move.rows.argsort())
    if move.columns is None:
        return weight
    order = (move.columns[weight.part("permutation")] if weight.format.permuted else move.columns).int()
    format = dataclasses.replace(weight.format, permuted=not torch.equal(order, order.sort().values))
    return QuantizedWeight(format, {**weight.tensors, "permutation": order}, weight.dtype)


def _stacked(expert: Callable[[int], Tensor], count: int) -> Tensor:
    first = expert(0)
    if count == 1:
        return first[None]
    stack = first.new_empty(count, *first.shape)
    for index in range(count):
        stack[index] = expert(index) if index else first
    return stack
