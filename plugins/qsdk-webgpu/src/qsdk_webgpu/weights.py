"""A weight on the device, and the launches that read it.

Each tile of 64 outputs has the spec's parts end to end, and a stack has each tile's experts end to end. The tiles fill
as many buffers as they need. One more buffer has each expert's table, permutation and lattice points.
"""

import copy
import math
from typing import Any

import torch
from torch import Tensor

from qsdk.backend import LATTICES, TILE, GroupedFormat, QuantizedWeight, Resident, tile
from qsdk_webgpu.device import THREADS, Buffer, Device, Launch, ceil_div

KINDS = {"float32": 0, "bfloat16": 1, "float16": 2, "e8m0": 3, "int8": 3}  # as numbers.wgsl has them
MANY_ROWS = 8  # that share one decoding of a weight
_TILED = ("codes", "scales", "zeros", "offsets", "super_scales", "super_offsets")


class DeviceWeight(Resident):
    def __init__(self, device: Device, weight: QuantizedWeight | Tensor) -> None:
        self._device = device
        self._expert: int | None = None  # of a stack, the one that it stands for
        self.n, self.k = weight.shape[-2:]
        self._lead, experts = weight.shape[:-2], weight.shape[:-2].numel()
        tensors, self._settings = _dense(weight) if isinstance(weight, Tensor) else _packed(weight)
        self._forms = {name: (tensor.shape[len(self._lead) :], tensor.dtype) for name, tensor in tensors.items()}

        words = {name: _words(tensor).view(experts, -1) for name, tensor in tensors.items()}
        tiled = {name: words.pop(name).unflatten(1, (ceil_div(self.n, TILE), -1)) for name in _TILED if name in words}
        if lattice := LATTICES.get(getattr(getattr(weight, "format", None), "lattice", "")):
            words["points"] = torch.tensor(lattice.points).int().expand(experts, -1)
        self._sizes = [{name: part.shape[-1] for name, part in parts.items()} for parts in (tiled, words)]
        self._settings |= dict.fromkeys((*_TILED, "table", "permutation", "points"), 0)
        for sizes, total in zip(self._sizes, ("tile_words", "table_words"), strict=True):
            self._settings[total] = 0
            for name, size in sizes.items():
                self._settings[name] = self._settings[total]
                self._settings[total] += size

        self._tiles_in_a_buffer = device.largest // (4 * experts * self._settings["tile_words"])
        runs = zip(*(part.transpose(0, 1).split(self._tiles_in_a_buffer) for part in tiled.values()), strict=True)
        self._buffers = [device.holding(torch.cat(run, -1)) for run in runs]
        self._tables = device.holding(torch.cat(list(words.values()), -1)) if words else None
        self._settings |= {"n": self.n, "k": self.k, "experts": experts}
        self.nbytes = sum(buffer.size for buffer in (*self._buffers, self._tables) if buffer)

    def expert(self, index: int) -> "DeviceWeight":
        one = copy.copy(self)
        one._expert, one._lead, one.nbytes = index, torch.Size(), self.nbytes // self._settings["experts"]
        return one

    def download(self) -> dict[str, Tensor]:
        parts, experts = dict[str, Tensor](), self._settings["experts"]
        for buffers, sizes in zip((self._buffers, [self._tables]), self._sizes, strict=True):
            if sizes:
                whole = torch.cat([self._device.read([], [(own, own.size // 4)]) for own in buffers if own])
                by_expert = whole.view(torch.int32).view(-1, experts, sum(sizes.values())).transpose(0, 1)
                own = by_expert if self._expert is None else by_expert[self._expert]
                parts |= zip(sizes, own.split(list(sizes.values()), -1), strict=True)
        return {
            name: parts[name].flatten().clone().view(dtype).view(*self._lead, *shape)
            for name, (shape, dtype) in self._forms.items()
        }

    def product(self, rows: int, slices: int, **arguments: Any) -> list[Launch]:
        """product.wgsl has the arguments."""
        together = MANY_ROWS if rows > 2 and not arguments.get("chosen") else 1
        slices = slices if together == 1 else 1
        arguments = {"top": 1, "first_input": 0, "scale": 1.0, "cap": 0.0, **arguments}
        arguments |= {"ROWS": together, "SLICES": slices, "THREADS": TILE * slices}
        return [
            self._device.launch(
                "weight+product",
                ceil_div(own["outputs"], TILE) * ceil_div(rows, together),
                rows=rows,
                **own,
                **arguments,
            )
            for own in self._each_buffer()
        ]

    def by_columns(self, kernel: str, rows: int, **arguments: Any) -> list[Launch]:
        """`rows` or `backward`, in which a thread has four columns."""
        groups = ceil_div(rows * ceil_div(self.k, 4), THREADS)
        return [
            self._device.launch(f"weight+{kernel}", groups, rows=rows, **own, **arguments)
            for own in self._each_buffer()
        ]

    def _each_buffer(self) -> list[dict[str, Any]]:
        height = self._tiles_in_a_buffer * TILE
        common: dict[str, Buffer | int | None] = {**self._settings, "tables": self._tables, "expert": self._expert or 0}
        return [
            {**common, "tiles": buffer, "first_output": first, "outputs": min(height, self.n - first)}
            for buffer, first in zip(self._buffers, range(0, self.n, height), strict=True)
        ]


def _words(tensor: Tensor) -> Tensor:
    flat = tensor.detach().flatten()
    return (flat.clone() if flat.storage_offset() else flat).view(torch.int32)


def _packed(weight: QuantizedWeight) -> tuple[dict[str, Tensor], dict[str, Any]]:
    assert isinstance(weight.format, GroupedFormat)
    return weight.tensors, _settings(weight.format)


def _dense(weight: Tensor) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Each value is the scale of a group of one, whose code has no bits and stands for 1."""
    scales = torch.stack([tile(matrix) for matrix in weight.detach().reshape(-1, *weight.shape[-2:])])
    kind = str(weight.dtype).removeprefix("torch.")
    format = GroupedFormat(shape=(weight.shape[-2], weight.shape[-1]), scheme="", bits=8, group_size=1, scale_type=kind)
    return {"scales": scales}, _settings(format) | {"BITS": 0, "zero_point": -1.0}


def _settings(format: GroupedFormat) -> dict[str, Any]:
    """Only what changes a kernel's code is a constant, so that few kernels are compiled."""
    lattice = LATTICES.get(format.lattice)
    return {
        "BITS": format.bits,
        "REAL": KINDS[format.scale_type],
        "RUN": 32 if format.group_size == format.shape[1] else math.gcd(format.group_size, 32),  # columns of one group
        "TABLE": format.table,
        "ZEROS": format.zeros,
        "OFFSETS": format.offsets,
        "PERMUTED": format.permuted,
        "SUPER": bool(format.super_size),
        "E4M3_SCALES": format.narrow_type == "e4m3",
        "FLOAT_CODES": format.float_codes,
        "POINT": lattice.length if lattice else 0,
        "INDEX_BITS": lattice.index_bits if lattice else 0,
        "LATTICE_WORDS": lattice.words if lattice else 0,
        "SIGNED": bool(lattice and lattice.signed),
        "group_size": format.group_size,
        "super_size": format.super_size,
        "zero_point": float(format.zero_point),
    }
