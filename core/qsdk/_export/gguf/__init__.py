"""A GGUF file, by the same description of its architecture that reading uses."""

import array
import dataclasses
import functools
import re
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qsdk._checkpoints.layer import StoredWeight
from qsdk._checkpoints.readers.gguf.architecture import BLOCK_NAMES, TOP_NAMES, Move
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
from qsdk._export.gguf.tokenizer import sampling_keys, tokenizer_keys
from qsdk._export.plain import refusing
from qsdk._memory import release_freed_memory
from qsdk._models.plan import Plan
from qsdk._ops import dequantize
from qsdk._progress import track
from qsdk._spec.format import Format
from qsdk._spec.packing import untile
from qsdk._spec.schemes import scheme_like
from qsdk._spec.slicing import take_rows
from qsdk._spec.weight import QuantizedWeight

NAME, DEFAULT_SCHEME = "GGUF", "iq4_nl"
_TYPE_NUMBERS = {dtype: number for number, dtype in PLAIN_TYPES.items()}
_SCHEMES = {"Q4_0": "int4", "Q5_0": "int5", "Q8_0": "int8", "IQ4_NL": "iq4_nl", "MXFP4": "mxfp4"}  # that fill each type
_IN_BLOCK = re.compile(r"model\.layers\.(\d+)\.(.+)")


@dataclasses.dataclass(frozen=True)
class _Entry:
    shape: tuple[int, ...]
    type: int
    read: Callable[[], Tensor]

    @property
    def nbytes(self) -> int:
        block, count = BLOCKS.get(self.type), torch.Size(self.shape).numel()
        return count // block.values * block.size if block else count * PLAIN_TYPES[self.type].itemsize


def check_format(format: Format) -> None:
    _widest_type(format)


def _widest_type(format: Format) -> int:
    """Whatever its zero points turn out to be."""
    return block_type(format, lambda: torch.tensor([0, 2 ** getattr(format, "bits", 0) - 1], device="cpu"))


def fit_plan(model: Any, plan: Plan) -> Plan:
    """A layer takes its block type's bytes whatever its scheme, so it is quantized as finely as that type allows."""
    steps, places, widened = [], _Places(model), {}
    for step in plan.steps:
        place = places.find(f"{step.layers[0]}.weight") if not step.format.experts else None
        if step.format.shape[1] % 32 or (place and place.exact):  # it is written as floats
            continue
        block = BLOCKS[_widest_type(step.format)].name
        scheme = _SCHEMES[block]
        if scheme != step.format.scheme:
            widened[step.format.scheme] = f"{step.format.scheme} would take the bytes of {block}, so {scheme} is used"
        steps.append(dataclasses.replace(step, format=scheme_like(step.format, scheme, 32), recipe=None))
    for message in widened.values():
        warn(f"in a GGUF file {message}")
    return dataclasses.replace(plan, steps=tuple(steps))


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
    gguf, config = require("gguf", "writing a GGUF file"), contents.skeleton.config.get_text_config()
    architecture = architecture_of(config)
    rope = {name: lazy(name, t.shape, t.dtype, t.clone) for name, t in model_keys(architecture, config)[1].items()}
    entries = {name: _Entry(tensor.shape, 0, tensor.read) for name, tensor in rope.items()}
    entries |= dict(_entries(contents))
    shapes = {name: lazy(name, entry.shape, torch.float32, entry.read) for name, entry in entries.items()}
    check_nothing_lost(config, keys, shapes)

    sizes = Counter[int]()
    for entry in entries.values():
        sizes[entry.type] += entry.nbytes
    commonest = gguf.GGMLQuantizationType(sizes.most_common(1)[0][0]).name
    file_type = next((kind for kind in gguf.LlamaFileType if f"_{commonest}" in kind.name), gguf.LlamaFileType.GUESSED)
    writer = gguf.GGUFWriter(file, architecture.family)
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
    with file.open("ab") as stream:  # the library writes tensors through numpy, whose errors name no cause
        for entry in track(list(entries.values()), f"Writing {NAME}"):
            stream.write(bytes(-stream.tell() % writer.data_alignment))
            stream.write(entry.read().contiguous().view(-1).view(torch.uint8).numpy().data)
            release_freed_memory()
        stream.write(bytes(-stream.tell() % writer.data_alignment))


class _Place(NamedTuple):
    name: str
    move: Move
    exact: bool  # llama.cpp wants routers, and all that is no plain matrix, in float32


class _Places:
    """Where a model's tensors go in the file."""

    def __init__(self, model: Any) -> None:
        self._architecture = architecture = architecture_of(model.config.get_text_config())
        self._config = settings_of(model.config.get_text_config())
        self._tops = {own: name for name, own in {**TOP_NAMES, **architecture.top_names}.items()}
        self._blocks = {own: name for name, own in {**BLOCK_NAMES, **architecture.names}.items()}
        self.has_towers = model.config.get_text_config() is not model.config

    def find(self, key: str) -> _Place | None:
        """None for a tensor of a tower."""
        if self.has_towers and not key.startswith(("model.language_model.", "lm_head.")):
            return None
        match = _IN_BLOCK.fullmatch(key := key.replace("model.language_model.", "model."))
        own, names = (match[2], self._blocks) if match else (key, self._tops)
        stem, _, leaf = own.rpartition(".")
        if own not in names and stem not in names:
            raise InvalidValueError(f"{key} has no place in a GGUF file of {self._architecture.family}")
        name = names.get(own) or f"{names[stem]}.{leaf}"
        move = self._architecture.moves(name, self._config)
        exact = not name.endswith(".weight") or "ffn_gate_inp" in name or any(move[2:])
        return _Place(f"blk.{match[1]}.{name}" if match else name, move, exact)


def _entries(contents: Contents) -> Iterator[tuple[str, _Entry]]:
    places, (contents, stacks) = _Places(contents.skeleton), taken_apart(contents, experts_in(contents))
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
