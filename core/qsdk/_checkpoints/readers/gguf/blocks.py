"""ggml's block types. Each function takes blocks as bytes [..., size] and splits them into the spec's parts."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from qsdk._checkpoints.layer import StoredLayer, Window, grouped_layer
from qsdk._checkpoints.stored import Stored
from qsdk._spec.format import GroupedFormat
from qsdk._spec.packing import pack_bits, unpack_bytes
from qsdk._spec.schemes import E2M1

Parts = dict[str, Tensor]
_IQ4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


def _planes(data: Tensor, bits: int, run: int) -> Tensor:
    """ggml's usual order: the lowest field of each of `run` bytes, then their next field, and so on."""
    runs = data.unflatten(-1, (-1, run))
    return torch.stack([runs >> shift & (2**bits - 1) for shift in range(0, 8, bits)], dim=-2).flatten(-3)


def _half(data: Tensor, at: int) -> Tensor:
    return data[..., at : at + 2].clone(memory_format=torch.contiguous_format).view(torch.float16)


def _plain(bits: int, offsets: bool, b: Tensor) -> Parts:
    """The first types: a scale, perhaps an offset, with five bits each code's top one, and then the codes."""
    rest = b[..., 2 + 2 * offsets :]
    codes = rest ^ 0x80 if bits == 8 else _planes(rest[..., -16:], 4, 16)
    top = unpack_bytes(rest[..., :4], 1) << 4 if bits == 5 else 0
    return {"scales": _half(b, 0), "codes": codes | top} | ({"offsets": _half(b, 2)} if offsets else {})


def _mxfp4(b: Tensor) -> Parts:
    return {"scales": b[..., :1], "codes": _planes(b[..., 1:], 4, 16)}


def _q2_k(b: Tensor) -> Parts:
    factors = {"scales": b[..., :16] & 15, "offsets": b[..., :16] >> 4}
    wide = {"super_scales": _half(b, 80), "super_offsets": -_half(b, 82)}
    return {**factors, **wide, "codes": _planes(b[..., 16:80], 2, 32)}


def _q3_k(b: Tensor) -> Parts:
    scales = _planes(b[..., 96:104], 4, 8) | _planes(b[..., 104:108], 2, 4) << 4
    codes = _planes(b[..., 32:96], 2, 32) | _planes(b[..., :32], 1, 32) << 2
    return {"codes": codes, "scales": scales.view(torch.int8) - 32, "super_scales": _half(b, 108)}


def _six_bit_factors(b: Tensor) -> Parts:
    """Q4_K's and Q5_K's first 16 bytes. The last four scales and minima borrow the top bits of the first four."""
    scales, minima, rest = b[..., 4:8], b[..., 8:12], b[..., 12:16]
    return {
        "scales": torch.cat([scales & 63, rest & 15 | scales >> 6 << 4], dim=-1),
        "offsets": torch.cat([minima & 63, rest >> 4 | minima >> 6 << 4], dim=-1),
        "super_scales": _half(b, 0),
        "super_offsets": -_half(b, 2),
    }


def _q4_k(b: Tensor) -> Parts:
    return {**_six_bit_factors(b), "codes": _planes(b[..., 16:], 4, 32)}


def _q5_k(b: Tensor) -> Parts:
    return {**_six_bit_factors(b), "codes": _planes(b[..., 48:], 4, 32) | _planes(b[..., 16:48], 1, 32) << 4}


def _q6_k(b: Tensor) -> Parts:
    codes = _planes(b[..., :128], 4, 64) | _planes(b[..., 128:192], 2, 32) << 4
    return {"codes": codes, "scales": b[..., 192:208].view(torch.int8), "super_scales": _half(b, 208)}


def _iq4_xs(b: Tensor) -> Parts:
    scales = unpack_bytes(b[..., 4:8], 4) | unpack_bytes(b[..., 2:4], 2) << 4
    return {"codes": _planes(b[..., 8:], 4, 16), "scales": scales.view(torch.int8) - 32, "super_scales": _half(b, 0)}


@dataclass(frozen=True)
class Block:
    name: str
    values: int
    size: int  # in bytes
    split: Callable[[Tensor], Parts]
    format: dict[str, Any]
    table: tuple[float, ...] | None = None


BLOCKS = {
    2: Block("Q4_0", 32, 18, partial(_plain, 4, False), {"bits": 4, "zero_point": 8}),
    3: Block("Q4_1", 32, 20, partial(_plain, 4, True), {"bits": 4, "offsets": True}),
    6: Block("Q5_0", 32, 22, partial(_plain, 5, False), {"bits": 5, "zero_point": 16}),
    7: Block("Q5_1", 32, 24, partial(_plain, 5, True), {"bits": 5, "offsets": True}),
    8: Block("Q8_0", 32, 34, partial(_plain, 8, False), {"bits": 8, "zero_point": 128}),
    10: Block("Q2_K", 256, 84, _q2_k, {"bits": 2, "group_size": 16, "offsets": True}),
    11: Block("Q3_K", 256, 110, _q3_k, {"bits": 3, "group_size": 16, "zero_point": 4}),
    12: Block("Q4_K", 256, 144, _q4_k, {"bits": 4, "offsets": True}),
    13: Block("Q5_K", 256, 176, _q5_k, {"bits": 5, "offsets": True}),
    14: Block("Q6_K", 256, 210, _q6_k, {"bits": 6, "group_size": 16, "zero_point": 32}),
    20: Block("IQ4_NL", 32, 18, partial(_plain, 4, False), {"bits": 4}, _IQ4),
    23: Block("IQ4_XS", 256, 136, _iq4_xs, {"bits": 4}, _IQ4),
    39: Block("MXFP4", 32, 17, _mxfp4, {"bits": 4, "scale_type": "e8m0"}, E2M1),
}
UNREAD_TYPES = {
    9: "Q8_1", 15: "Q8_K", 16: "IQ2_XXS", 17: "IQ2_XS", 18: "IQ3_XXS", 19: "IQ1_S", 21: "IQ3_S", 22: "IQ2_S",
    29: "IQ1_M", 34: "TQ1_0", 35: "TQ2_0",
}  # fmt: skip


@dataclass(frozen=True)
class Record:
    tensor: Stored  # a quantized one is bytes: [N, blocks, bytes in a block]
    type: int


def block_layer(record: Record, order: Tensor | None) -> StoredLayer:
    """Output i is the file's row `order[i]`."""
    block, tensor = BLOCKS[record.type], record.tensor
    n, blocks, _ = tensor.shape
    format = GroupedFormat(
        shape=(n, blocks * block.values),
        scheme=block.name.lower(),
        super_size=256 if block.values == 256 else 0,
        table=block.table is not None,
        **{"group_size": 32, "scale_type": "float16", **block.format},
    )

    def read(window: Window) -> dict[str, Any]:
        @lru_cache(maxsize=1)  # a slab is split once for all of its parts
        def split(start: int, stop: int) -> Parts:
            rows, along = slice(window.rows.start + start, window.rows.start + stop), window.entries(block.values)
            if order is None:
                data = tensor.block(rows, along)
            else:  # it moves rows only within a head
                low, high = map(int, order[rows].aminmax())
                data = tensor.block(slice(low, high + 1), along)[order[rows] - low]
            parts = {name: values.flatten(1) for name, values in block.split(data).items()}
            return {**parts, "codes": pack_bits(parts["codes"], format.bits)}

        parts = {name: lambda rows, name=name: split(rows.start, rows.stop)[name] for name in format.parts}
        return {**parts, "table": torch.tensor(block.table or (), dtype=torch.float32, device="cpu")}

    return grouped_layer(format, tensor, read)
