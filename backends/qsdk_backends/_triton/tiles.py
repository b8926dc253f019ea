"""Which kernel serves how many rows, and in what blocks: a table that ships, or one tuned on this device."""

from __future__ import annotations

import dataclasses
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import qsdk.backend

_RANGES = {"outputs": (16, 256), "columns": (32, 1024), "rows": (1, 256), "warps": (1, 16)}  # powers of two


@dataclass(frozen=True)
class Tile:
    up_to: int  # rows of x
    kernel: str  # gemv or matmul
    outputs: int
    columns: int
    rows: int
    warps: int
    stages: int
    fill: int  # K is split until there are this many programs for each multiprocessor
    registers: int = 0  # NVIDIA only: a thread may use this many. Given no limit, ptxas spills to keep under its own.
    sliced: bool = False  # each warp takes `columns` of its own, which splits K with no second launch
    arranged: bool = False  # a launch beforehand puts x in the order that the matrix units meet it

    def __post_init__(self) -> None:
        numbers = {name: value for name, value in vars(self).items() if name not in ("kernel", "sliced", "arranged")}
        if not (
            all(type(value) is int and value >= 0 for value in numbers.values())
            and all(
                low <= numbers[name] <= high and numbers[name].bit_count() == 1 for name, (low, high) in _RANGES.items()
            )
            and 1 <= self.stages <= 8
            and (self.kernel == "matmul" or (self.kernel, self.rows, self.sliced) == ("gemv", 1, False))
        ):
            raise ValueError(f"{self} is not a tile that the kernels take")

    @property
    def slices(self) -> int:
        return self.warps if self.sliced else 1


# In order of `up_to`, starting with a gemv tile, which also serves float32. More rows than the last one takes go to
# the dense product.
Table = tuple[Tile, ...]


def _table(entries: Any) -> Table:
    table = tuple(Tile(**entry) for entry in entries)
    if not table or table[0].kernel != "gemv":
        raise ValueError("a table starts with a gemv tile")
    return table


def shipped(file: Path, architecture: str) -> Table:
    """The file's keys list architectures, and "*" stands for all others."""
    tables = {name: entries for names, entries in json.loads(file.read_text()).items() for name in names.split()}
    return _table(tables.get(architecture, tables["*"]))


def tuned_file(device_name: str, family: str) -> Path:
    usual = qsdk.backend.tuned_file("tiles", f"{device_name} {family}")
    return Path(os.environ.get("QSDK_TILES") or usual.parent, usual.name)


def read_tuned(file: Path) -> Table | None:
    return qsdk.backend.read_tuned(file, _table)


def write_tuned(file: Path, table: Table) -> None:
    qsdk.backend.write_tuned(file, list(map(dataclasses.asdict, table)))
