"""GGUF's header. Every count is held against the file's size before anything is allocated for it."""

import array
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import torch

from qsdk._checkpoints.readers.gguf.blocks import BLOCKS, UNREAD_TYPES, Record
from qsdk._checkpoints.stored import MAX_HEADER_BYTES, Stored, check_disjoint, in_file
from qsdk._checkpoints.unfinished import check_finished
from qsdk._errors import CheckpointError

_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
PLAIN_TYPES = {0: torch.float32, 1: torch.float16, 30: torch.bfloat16}


@dataclass
class _Cursor:
    file: Path
    stream: BinaryIO
    limit: int
    doing: str = "the header"

    def damaged(self, problem: str) -> CheckpointError:
        return CheckpointError(f"{self.file} is truncated or damaged: {self.doing} {problem}")

    def need(self, count: int) -> int:
        if self.stream.tell() + count > self.limit:
            raise self.damaged(f"runs past byte {self.limit}")
        return count

    def number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self.stream.read(self.need(struct.calcsize(code))))[0]

    def text(self) -> str:
        return self.stream.read(self.need(self.number("Q"))).decode(errors="replace")

    def value(self, kind: int) -> Any:
        if kind in _SCALARS:
            return self.number(_SCALARS[kind])
        if kind == _STRING:
            return self.text()
        if kind != _ARRAY:
            raise self.damaged(f"has the unknown type {kind}")
        element, count = self.number("I"), self.number("Q")
        if element in _SCALARS:
            code = _SCALARS[element].replace("?", "B")
            return array.array(code, self.stream.read(self.need(count * struct.calcsize(code))))
        if element != _STRING:
            raise self.damaged(f"is an array of type {element}")
        return self.texts(self.need(8 * count) // 8)

    def texts(self, count: int) -> list[str]:
        """As `text`, but quick enough for a vocabulary."""
        read, left, texts = self.stream.read, self.limit - self.stream.tell(), []
        for _ in range(count):
            length = int.from_bytes(read(8), "little")
            if (left := left - 8 - length) < 0:
                raise self.damaged(f"runs past byte {self.limit}")
            texts.append(read(length).decode(errors="replace"))
        return texts


def read_container(file: Path) -> tuple[dict[str, Any], dict[str, Record]]:
    size = file.stat().st_size
    with file.open("rb") as stream:
        cursor = _Cursor(file, stream, min(size, MAX_HEADER_BYTES))
        if stream.read(4) != b"GGUF":
            raise CheckpointError(f"{file} is not a GGUF file: it does not start with GGUF")
        if (version := cursor.number("I")) not in (2, 3):
            raise CheckpointError(f"{file} has GGUF version {version}, but qsdk reads little-endian 2 and 3")
        tensor_count, key_count = cursor.number("Q"), cursor.number("Q")
        cursor.need(24 * tensor_count + 13 * key_count)
        values = {}
        for _ in range(key_count):
            key = cursor.text()
            cursor.doing = f"key {key[:100]}"
            values[key] = cursor.value(cursor.number("I"))
        entries = []
        for _ in range(tensor_count):
            name = cursor.text()
            cursor.doing = f"tensor {name[:100]}"
            if not 1 <= (rank := cursor.number("I")) <= 4:
                raise cursor.damaged(f"has {rank} dimensions")
            shape = tuple(reversed([cursor.number("Q") for _ in range(rank)]))
            entries.append((name, shape, cursor.number("I"), cursor.number("Q")))
        alignment = values.get("general.alignment", 32)
        if type(alignment) is not int or alignment < 1 or alignment & (alignment - 1):
            raise CheckpointError(f"{file}: general.alignment is {alignment!r}, not a power of two")
        start = stream.tell() + -stream.tell() % alignment

    records: dict[str, Record] = {}
    for name, shape, kind, offset in entries:
        records[name] = Record(_tensor(file, name, shape, kind, start + offset, size), kind)
        if offset % alignment:
            raise records[name].tensor.error(f"starts at offset {offset}, which is not aligned to {alignment}")
    if len(records) < len(entries):
        raise CheckpointError(f"{file} names a tensor twice")
    check_disjoint([(record.tensor.offset or 0, record.tensor) for record in records.values()])
    check_finished(file, (record.tensor for record in records.values()))
    return values, records


def _tensor(file: Path, name: str, shape: tuple[int, ...], kind: int, offset: int, size: int) -> Stored:
    if kind in PLAIN_TYPES:
        return in_file(file, name, shape, PLAIN_TYPES[kind], offset, size)
    if kind not in BLOCKS:
        known = ", ".join(block.name for block in BLOCKS.values())
        raise CheckpointError(f"{file}: tensor {name} has type {UNREAD_TYPES.get(kind, kind)}, but qsdk reads {known}")
    block = BLOCKS[kind]
    if len(shape) not in (2, 3) or not all(shape) or shape[-1] % block.type.values:
        raise CheckpointError(
            f"{file}: tensor {name} has shape {list(shape)}, not a matrix of whole {block.name} blocks"
        )
    return in_file(
        file, name, (*shape[:-1], shape[-1] // block.type.values, block.type.size), torch.uint8, offset, size
    )
