"""Describes a product to the native library. The structures that it fills are in abi.py."""

import array
import functools
import math
from pathlib import Path

import torch
from torch import Tensor

from qsdk.backend import LATTICES, Format, QuantizedWeight
from qsdk_backends.cpu import abi

TYPES = {getattr(torch, name): index for index, name in enumerate(abi.REALS[:3])}
_SIZES = (
    "bits", "group_size", "super_size", "zero_point",
    "codebooks", "vector_length", "index_bits", "residual_bits", "outlier_columns", "outlier_length", "outlier_bits",
)  # fmt: skip


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def describe(
    isa: int, operation: int, weight: QuantizedWeight, rows: int, bias: Tensor | None, dtype: torch.dtype
) -> abi.Call:
    """All but its threads and buffers."""
    template, slots = _template(isa, weight.format)
    call = abi.Call.from_buffer_copy(template)
    call.operation, call.type, call.rows, call.bias = operation, TYPES[dtype], rows, address(bias)
    tensors = call.tensors
    for slot, tensor in zip(slots, weight.tensors.values(), strict=True):
        tensors[slot] = tensor.data_ptr()
    return call


def for_format(isa: int, format: Format) -> abi.Call:
    """Only the fields that are fixed for a format."""
    return abi.Call.from_buffer_copy(_template(isa, format)[0])


def with_buffers(call: abi.Call, x: Tensor, out: Tensor) -> abi.Call:
    call.threads, call.x, call.out = threads(), x.data_ptr(), out.data_ptr()
    return call


@functools.cache
def points(lattice: str) -> "array.array[int]":
    """Kept for good, since calls hold their address."""
    return array.array("I", LATTICES[lattice].points)


@functools.lru_cache(maxsize=4096)
def _template(isa: int, format: Format) -> tuple[abi.Call, list[int]]:
    """The fields that are fixed for a format, and the place in `tensors` of each of its parts."""
    slots = [format.part_names.index(name) for name in format.parts]
    call = abi.Call(isa, *format.shape, **{name: getattr(format, name, 0) for name in _SIZES})
    call.scale_type = abi.REALS.index(getattr(format, "scale_type" if format.kind == "grouped" else "value_type"))
    call.int8_inputs = format.activations == "int8"
    call.present = sum(1 << slot for slot in slots)
    call.float_codes = "float_codes" in format.features
    call.float_scales = "e4m3_scales" in format.features
    if lattice := LATTICES.get(getattr(format, "lattice", "")):
        call.vector_length, call.index_bits, call.signs = lattice.length, lattice.index_bits, lattice.signed
        call.points = points(lattice.name).buffer_info()[0]
    return call, slots


@functools.lru_cache(maxsize=4096)
def stack_of(format: Format) -> abi.Stack:
    """The fields that are fixed for a format. It is shared, so set the others on a copy."""
    strides = {name: math.prod(shape[1:]) * dtype.itemsize for name, shape, dtype in format.stored}
    return abi.Stack(format.experts, tuple(strides.get(name, 0) for name in format.part_names))


def threads() -> int:
    """torch has one for each physical core, but knows nothing of the time that a container may have of them."""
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
