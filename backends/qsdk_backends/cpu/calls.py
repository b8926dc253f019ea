"""Describes a product to the native library. The structures that it fills are in native/abi.h."""

import array
import functools
import math
import struct
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from qsdk.backend import LATTICES, Format, QuantizedWeight

DEQUANTIZE, PRODUCT, BACKWARD, EXPERTS, STEPS, ROWS, MOVES, FIT = range(8)
REALS = ("float32", "bfloat16", "float16", "e8m0")  # `Type`, in order
TYPES = {getattr(torch, name): index for index, name in enumerate(REALS[:3])}
CALL_BYTES, STACK_BYTES = 8 * 36, 8 * 11
_SIZES = (
    "bits", "group_size", "super_size", "zero_point",
    "codebooks", "vector_length", "index_bits", "residual_bits", "outlier_columns", "outlier_length", "outlier_bits",
)  # fmt: skip

pack_buffers = struct.Struct("=qQQ").pack
pack_moves = struct.Struct("=5q96xq8xqQQ88x").pack  # as moves.h reads a `Call`, up to its last three fields
pack_fit = struct.Struct("=5q8xq80x3qQ8xQ32xQ40x").pack  # as fit.h does
pack_pass = struct.Struct("=q8xq112x3q104x").pack  # a `Call` with no weight, up to its last three fields


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def describe(
    isa: int, operation: int, weight: QuantizedWeight, rows: int, bias: Tensor | None, dtype: torch.dtype
) -> bytes:
    """The bytes of a `Call`, up to its last three fields."""
    addresses = map(Tensor.data_ptr, weight.tensors.values())
    pack, encodings = _packer(isa, weight.format)
    return pack(operation, TYPES[dtype], rows, address(bias), *addresses) + encodings


@functools.cache
def points(lattice: str) -> "array.array[int]":
    """Kept for good, since calls hold their address."""
    return array.array("I", LATTICES[lattice].points)


@functools.lru_cache(maxsize=4096)
def _packer(isa: int, format: Format) -> tuple[Callable[..., bytes], bytes]:
    slots = format.part_names
    real = REALS.index(getattr(format, "scale_type" if format.kind == "grouped" else "value_type"))
    sizes = {name: getattr(format, name, 0) for name in _SIZES}
    encodings = ["float_codes" in format.features, "e4m3_scales" in format.features, 0, 0]
    if lattice := LATTICES.get(getattr(format, "lattice", "")):
        sizes.update(vector_length=lattice.length, index_bits=lattice.index_bits)
        encodings[2:] = lattice.signed, points(lattice.name).buffer_info()[0]
    present = sum(1 << slots.index(name) for name in format.parts)
    fixed = (isa, *format.shape, *sizes.values(), real, format.activations == "int8", present)
    pointers = "".join("Q" if name in format.parts else "8x" for name in slots)
    pack = struct.Struct(f"={len(fixed) + 3}qQ{pointers}").pack
    return functools.partial(pack, *fixed), struct.pack("=3qQ", *encodings)


@functools.lru_cache(maxsize=4096)
def stack_packer(format: Format) -> Callable[[int, int], bytes]:
    strides = {name: math.prod(shape[1:]) * dtype.itemsize for name, shape, dtype in format.stored}
    fixed = (format.experts, *(strides.get(name, 0) for name in format.part_names))
    return functools.partial(struct.Struct("=10qQ").pack, *fixed)


def threads() -> int:
    """torch counts a container's cores, and not the time that it may have of them."""
    return min(torch.get_num_threads(), cpu_quota())


@functools.cache
def cpu_quota(groups: Path = Path("/sys/fs/cgroup"), own: Path = Path("/proc/self/cgroup")) -> int:
    """In cores, rounded up: the least that this process's control group, or one around it, allows."""
    paths = [Path(line.split(":", 2)[2].lstrip("/")) for line in own.read_text().splitlines()] if own.exists() else []
    cores = [2**31]
    for path in {each for inner in (*paths, Path()) for each in (inner, *inner.parents)}:
        for files in (
            [groups / path / "cpu.max"],
            [groups / "cpu" / path / f"cpu.cfs_{n}_us" for n in ("quota", "period")],
        ):
            numbers = [word for file in files if file.exists() for word in file.read_text().split()]
            if len(numbers) == 2 and numbers[0].isdigit():
                cores.append(math.ceil(int(numbers[0]) / int(numbers[1])))
    return min(cores)
