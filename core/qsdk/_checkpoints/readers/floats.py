"""What the FP8 and FP4 formats share: plain rows of codes, and a scale for each block of them."""

from collections.abc import Callable

import torch
from torch import Tensor

from qsdk._checkpoints.layer import StoredLayer, Window, grouped_layer
from qsdk._checkpoints.readers.integers import Words
from qsdk._checkpoints.settings import Settings
from qsdk._checkpoints.stored import Stored
from qsdk._spec.format import FLOAT_DTYPES, GroupedFormat, dtype_name
from qsdk._spec.packing import ceil_div, pack_bits
from qsdk._spec.schemes import scheme_format, scheme_table

FP8 = torch.float8_e4m3fn
Block = tuple[int, int]  # the rows and columns that share a scale


def block_size(settings: Settings, key: str) -> Block:
    value = settings.get(key)
    sides = [int(side) for side in value.split("x") if side.isdecimal()] if isinstance(value, str) else value
    if not (isinstance(sides, list) and len(sides) == 2 and all(type(side) is int and side > 0 for side in sides)):
        raise settings.invalid(key, value, "two positive integers")
    return sides[0], sides[1]


def grid_of(shape: tuple[int, ...], block: Block) -> Block:
    return ceil_div(shape[0], block[0]), ceil_div(shape[1], block[1])


def by_output(tensor: Stored, shape: tuple[int, ...], block: Block) -> Callable[[slice, slice], Tensor]:
    """Reads a tensor that has an entry for each block, as [outputs, groups]."""

    def read(outputs: slice, groups: slice) -> Tensor:
        if block[0] == 1 and len(tensor.shape) == 2:
            return tensor.block(outputs, groups)
        owners = torch.arange(outputs.start, outputs.stop, device="cpu") // min(block[0], shape[0])
        return tensor.read().view(grid_of(shape, block))[owners, groups]

    return read


def single(tensor: Stored) -> Stored:
    """Writers give a lone number one dimension, or none."""
    return tensor.expect((1,) if tensor.shape else (), *FLOAT_DTYPES)


def positive(tensor: Stored) -> float:
    if not 1e-38 < (value := single(tensor).read().item()) < 1e38:
        raise tensor.error(f"is {value}, not a positive number")
    return value


def fp8_layer(codes: Stored, scales: Stored, block: Block) -> StoredLayer:
    """The caller has checked both shapes."""
    n, k = codes.shape
    format = GroupedFormat(
        shape=(n, k),
        scheme="fp8",
        bits=8,
        group_size=min(block[1], k),
        scale_type=dtype_name(scales.expect(scales.shape, *FLOAT_DTYPES).dtype),
        float_codes=True,
    )
    read_scales = by_output(scales, codes.shape, block)

    def read(window: Window) -> dict[str, Tensor | Words]:
        own = read_scales(window.rows, window.entries(format.group_size))
        return {"codes": _words(codes.block(*window)), "scales": own}

    return grouped_layer(format, codes, read)


def fp4_layer(codes: Stored, scales: Stored, group_size: int, factor: float | None) -> StoredLayer:
    """NVFP4, whose `factor` multiplies the whole weight, or with none MXFP4. The low nibble comes first."""
    n, k = codes.expect((None, None), torch.uint8).shape[0], 2 * codes.shape[1]
    format = scheme_format((n, k), "mxfp4" if factor is None else "nvfp4", group_size)
    because = f"K={k} with group_size={group_size}"
    scales.expect((n, ceil_div(k, group_size)), torch.uint8 if factor is None else FP8, because=because)
    table = scheme_table(format.scheme)
    assert table is not None

    def read(window: Window) -> dict[str, Tensor | Words]:
        own = scales.block(window.rows, window.entries(format.group_size)).view(torch.uint8)
        wide = torch.full((len(own), 1), factor or 0, dtype=torch.float32, device="cpu")
        words = _words(codes.block(window.rows, window.entries(2)))
        return {"codes": words, "scales": own, "super_scales": wide, "table": table}

    return grouped_layer(format, codes, read)


def _words(data: Tensor) -> Words:
    return lambda rows: pack_bits(data[rows].view(torch.uint8), 8)
