"""Tensors that are still in their files.

Files are read, not mapped: a mapped source would stay resident beside its converted form. mapping.py is for those
that need no converting.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import math
import operator
import pickle
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qsdk._errors import CheckpointError, NotFoundError, concerning
from qsdk._files import read_text

MAX_HEADER_BYTES = 100 * 2**20
MAX_DIMENSIONS = 8
MAX_NESTING = 32
DTYPE_NAMES = {
    "BOOL": "bool", "U8": "uint8", "I8": "int8", "U16": "uint16", "I16": "int16", "U32": "uint32", "I32": "int32",
    "U64": "uint64", "I64": "int64", "F16": "float16", "BF16": "bfloat16", "F32": "float32", "F64": "float64",
    "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2",
}  # fmt: skip


@dataclass(frozen=True)
class Stored:
    file: Path
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Callable[[], Tensor]
    offset: int | None = None  # where `read` finds it in the file, if it lies there as it is

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def error(self, problem: str) -> CheckpointError:
        return CheckpointError(f"{self.file}: tensor {self.name} {problem}")

    def expect(self, shape: tuple[int | None, ...], *dtypes: torch.dtype, because: str = "") -> Stored:
        """None in `shape` stands for any size but zero."""
        if dtypes and self.dtype not in dtypes:
            raise self.error(f"has dtype {self.dtype}, not {' or '.join(map(str, dtypes))}")
        fits = (size and wanted in (None, size) for size, wanted in zip(self.shape, shape, strict=True))
        if len(shape) != len(self.shape) or not all(fits):
            wanted = ", ".join("any" if size is None else str(size) for size in shape)
            raise self.error(f"has shape {list(self.shape)}, but {because or 'its format'} needs [{wanted}]")
        return self

    def checked(self, dtype: torch.dtype) -> Stored:
        """Reading it raises if it would spoil a model that holds it in this dtype."""

        def read() -> Tensor:
            values = self.read()
            if not (values.is_floating_point() and dtype.is_floating_point and values.numel()):
                return values
            low, high = values.aminmax()
            peak = torch.maximum(-low, high)
            # Other parameters may be unused, and a bias may rule a token out by an infinity.
            if peak.isnan() and self.name.endswith(("weight", "bias", "_proj")):
                raise self.error("holds NaN")
            if peak.isinf() and self.name.endswith(("weight", "_proj")):
                raise self.error("holds an infinity")
            if peak.isfinite() and peak.to(dtype).isinf():
                raise self.error(f"holds {peak.item():.6g}, which is too large for {dtype}; use bfloat16 or float32")
            return values

        return replace(self, read=read) if dtype.itemsize > 1 else self

    def block(self, *spans: slice) -> Tensor:
        """`read()[spans]`, without reading the rest where that can be helped. Each span has a start and a stop."""
        if self.offset is None:
            return self.read()[spans].clone()
        ranges = [range(side)[span] for side, span in zip(self.shape, spans, strict=False)]
        shape = (*map(len, ranges), *self.shape[len(ranges) :])
        while ranges and len(ranges[-1]) == self.shape[len(ranges) - 1]:
            ranges.pop()
        strides = [math.prod(self.shape[dim + 1 :]) * self.dtype.itemsize for dim in range(len(ranges))]
        corners = itertools.product(*ranges[:-1], *(last[:1] for last in ranges[-1:]))
        starts = [self.offset + sum(map(operator.mul, corner, strides)) for corner in corners]
        size = len(ranges[-1]) * strides[-1] if ranges else self.nbytes
        return read_bytes(self.file, starts, size).view(self.dtype).view(shape)

    def narrowed(self, span: range, dim: int) -> Stored:
        spans = (*(slice(0, side) for side in self.shape[:dim]), slice(span.start, span.stop))
        shape = (*self.shape[:dim], len(span), *self.shape[dim + 1 :])
        return Stored(self.file, self.name, shape, self.dtype, lambda: self.block(*spans))

    def entry(self, index: int) -> Stored:
        """One index of the first dimension."""
        offset = None if self.offset is None else self.offset + index * self.nbytes // self.shape[0]
        return replace(self, shape=self.shape[1:], read=lambda: self.block(slice(index, index + 1))[0], offset=offset)

    def rows(self, span: range) -> Stored:
        """A run of the first dimension."""
        offset = None if self.offset is None else self.offset + span.start * self.nbytes // self.shape[0]
        return replace(self.narrowed(span, 0), offset=offset)

    def transposed(self) -> Stored:
        """With its last two dimensions swapped."""
        shape = (*self.shape[:-2], *self.shape[-2:][::-1])
        return replace(self, shape=shape, read=lambda: self.read().mT.contiguous(), offset=None)

    def as_bytes(self, *shape: int) -> Stored:
        return replace(
            self, shape=shape, dtype=torch.uint8, read=lambda: self.read().reshape(-1).view(torch.uint8).view(shape)
        )

    def __getitem__(self, index: Any) -> Tensor:
        """transformers reads a value of a state dict with `value[...]`."""
        return self.read()[index]

    def is_floating_point(self) -> bool:
        return self.dtype.is_floating_point


def read_bytes(file: Path, starts: Sequence[int], size: int) -> Tensor:
    """`size` bytes from each start, end to end."""
    data = torch.empty(len(starts) * size, dtype=torch.uint8, device="cpu")
    rest = memoryview(data.numpy().data)
    with file.open("rb", buffering=0) as stream:  # a buffer would read ahead, into other ranks' pieces
        for start in starts:
            stream.seek(start)
            run, rest = rest[:size], rest[size:]
            while run:
                if not (count := stream.readinto(run)):
                    raise CheckpointError(f"{file} became shorter while it was being read")
                run = run[count:]
    return data


def in_file(file: Path, name: str, shape: tuple[int, ...], dtype: torch.dtype, offset: int, file_size: int) -> Stored:
    size = math.prod(shape) * dtype.itemsize
    stored = Stored(file, name, shape, dtype, lambda: read_bytes(file, [offset], size).view(dtype).view(shape), offset)
    if offset + size > file_size or max(shape, default=0) > file_size:
        raise stored.error(
            f"of shape {list(shape)} would end at byte {offset + size}, but the file has {file_size}; "
            "it is truncated or its header is damaged"
        )
    return stored


def blaming(where: object) -> contextlib.AbstractContextManager[None]:
    """Says where in a checkpoint a problem was found, unless the error already does."""
    return concerning(where, CheckpointError)


def parse_json(text: str | bytes, where: object, kind: type = dict) -> Any:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{where} is not valid JSON: {error}") from None
    if not isinstance(value, kind):
        raise CheckpointError(
            f"{where} must hold a JSON {'object' if kind is dict else 'list'}, not {type(value).__name__}"
        )
    level: list[Any] = [value]
    for _ in range(MAX_NESTING):
        children = (item.values() if isinstance(item, dict) else item for item in level)
        level = [child for group in children for child in group if isinstance(child, dict | list)]
    if level:
        raise CheckpointError(f"{where} nests more than {MAX_NESTING} levels deep")
    return value


def check_whole(file: Path) -> None:
    """Names what a copy or a download has left in place of the file."""
    if file.is_symlink() and not file.exists():
        raise NotFoundError(f"{file} links to {file.readlink()}, which is missing; copy the folder with cp -L")
    if file.with_name(f"{file.name}.aria2").exists():  # the file has its full size, and holes
        raise CheckpointError(f"{file} is a download that has not finished; resume it with aria2c")
    if not file.is_file():  # reading a pipe would use it up
        return
    with file.open("rb") as stream:
        start = stream.read(64).lstrip().lower()
    if start.startswith(b"version https://git-lfs"):
        raise CheckpointError(f"{file} is a Git LFS pointer, not the file itself; run git lfs pull")
    if start.startswith((b"<!doctype html", b"<html")):
        raise CheckpointError(f"{file} is a web page; download the file itself, from /resolve/ and not /blob/")


def read_json(file: Path, kind: type = dict) -> Any:
    check_whole(file)
    return parse_json(read_text(file), file, kind)


def open_safetensors(file: Path) -> tuple[dict[str, Stored], dict[str, Any]]:
    """The tensors and the metadata. The header is read here, because the library's errors name no tensor."""
    size = file.stat().st_size
    with file.open("rb") as stream:
        length = int.from_bytes(stream.read(8), "little")
        if size < 8 + length or length > MAX_HEADER_BYTES:
            raise CheckpointError(
                f"{file} is truncated or not a safetensors file: it has {size} bytes, and claims a header of {length}"
            )
        header = parse_json(stream.read(length), f"the header of {file}")
    metadata = header.pop("__metadata__", None)
    tensors, spans = {}, []
    for name, entry in header.items():
        fields = entry if isinstance(entry, dict) else {}
        shape, span, dtype = fields.get("shape"), fields.get("data_offsets"), DTYPE_NAMES.get(str(fields.get("dtype")))
        if not (dtype and _sizes(shape, range(MAX_DIMENSIONS + 1)) and _sizes(span, [2])):
            raise CheckpointError(f"{file}: tensor {name} has a header entry that makes no sense: {str(entry)[:200]}")
        assert shape is not None and span is not None
        tensors[name] = tensor = in_file(file, name, tuple(shape), getattr(torch, dtype), 8 + length + span[0], size)
        if span[1] - span[0] != tensor.nbytes:
            raise tensor.error(f"of shape {shape} needs {tensor.nbytes} bytes, but has {span[1] - span[0]}")
        spans.append((span[0], tensor))
    check_disjoint(spans)
    return tensors, metadata if isinstance(metadata, dict) else {}


def _sizes(values: object, lengths: Any) -> bool:
    return type(values) is list and len(values) in lengths and all(type(v) is int and 0 <= v < 2**63 for v in values)


def check_disjoint(spans: list[tuple[int, Stored]]) -> None:
    """Tensors that overlap are damaged, and could make a small file ask for any amount of memory."""
    end, last = 0, None
    for start, tensor in sorted((span for span in spans if span[1].nbytes), key=lambda span: span[0]):
        if last and start < end:
            raise tensor.error(f"overlaps tensor {last.name}; the header is damaged")
        end, last = start + tensor.nbytes, tensor


def open_pickle(file: Path) -> dict[str, Stored]:
    """A `torch.save` file. `weights_only` keeps it from running code."""
    try:
        state = torch.load(file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    except pickle.UnpicklingError:
        raise CheckpointError(
            f"{file} is damaged or holds more than tensors; qsdk never runs code from a checkpoint"
        ) from None
    except Exception as error:
        raise CheckpointError(f"{file} is truncated or not a torch file: {str(error)[:200]}") from None
    if not isinstance(state, dict) or not all(isinstance(k, str) and isinstance(v, Tensor) for k, v in state.items()):
        raise CheckpointError(f"{file} does not hold a state dict of tensors")
    tensors = {name: Stored(file, name, tuple(t.shape), t.dtype, t.detach().clone) for name, t in state.items()}
    for tensor in tensors.values():
        if tensor.nbytes > file.stat().st_size or state[tensor.name].layout != torch.strided:
            raise tensor.error(f"of shape {list(tensor.shape)} is sparse, or larger than the whole file")
    return tensors
