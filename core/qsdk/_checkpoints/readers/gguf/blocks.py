"""ggml's block types. Each function takes blocks as bytes [..., size] and takes some of the spec's parts from them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from qsdk._checkpoints.layer import StoredLayer, StoredStack, StoredWeight, Window
from qsdk._checkpoints.readers.gguf import lattices
from qsdk._checkpoints.readers.gguf.moving import write_codes
from qsdk._checkpoints.stored import Stored
from qsdk._spec.ggml import TYPES, GgmlType
from qsdk._spec.lattices import LATTICES
from qsdk._spec.packing import pack_bits, tile, unpack_bytes
from qsdk._spec.weight import empty_weight, slab_of, slab_rows

Parts = dict[str, Tensor]
_SLAB_WEIGHTS = 2**22


def _planes(data: Tensor, bits: int, run: int) -> Tensor:
    """ggml's usual order: the lowest field of each of `run` bytes, then their next field, and so on."""
    runs = data.unflatten(-1, (-1, run))
    return torch.stack([runs >> shift & (2**bits - 1) for shift in range(0, 8, bits)], dim=-2).flatten(-3)


def _half(data: Tensor, at: int) -> Tensor:
    return data[..., at : at + 2].clone(memory_format=torch.contiguous_format).view(torch.float16)


def _plain_factors(offsets: bool, b: Tensor) -> Parts:
    """The first types: a scale, perhaps an offset, with five bits each code's top one, and then the codes."""
    return {"scales": _half(b, 0)} | ({"offsets": _half(b, 2)} if offsets else {})


def _nibbles(b: Tensor) -> Tensor:
    return _planes(b[..., -16:], 4, 16)


def _five_bits(b: Tensor) -> Tensor:
    return _nibbles(b) | unpack_bytes(b[..., -20:-16], 1) << 4


def _q2_k_factors(b: Tensor) -> Parts:
    wide = {"super_scales": _half(b, 80), "super_offsets": -_half(b, 82)}
    return {"scales": b[..., :16] & 15, "offsets": b[..., :16] >> 4, **wide}


def _q3_k_factors(b: Tensor) -> Parts:
    scales = _planes(b[..., 96:104], 4, 8) | _planes(b[..., 104:108], 2, 4) << 4
    return {"scales": scales.view(torch.int8) - 32, "super_scales": _half(b, 108)}


def _six_bit_factors(b: Tensor) -> Parts:
    """Q4_K's and Q5_K's first 16 bytes. The last four scales and minima borrow the top bits of the first four."""
    words = b[..., 4:16].contiguous().view(torch.int32)  # four at a time
    scales, minima, rest = words.movedim(-1, 0).contiguous()

    def all_eight(first: Tensor, low: Tensor) -> Tensor:
        return torch.stack([first & 0x3F3F3F3F, low & 0x0F0F0F0F | first >> 2 & 0x30303030], -1).view(torch.uint8)

    return {
        "scales": all_eight(scales, rest),
        "offsets": all_eight(minima, rest >> 4),
        "super_scales": _half(b, 0),
        "super_offsets": -_half(b, 2),
    }


def _q6_k_factors(b: Tensor) -> Parts:
    return {"scales": b[..., 192:208].view(torch.int8), "super_scales": _half(b, 208)}


def _iq4_xs_factors(b: Tensor) -> Parts:
    scales = unpack_bytes(b[..., 4:8], 4) | unpack_bytes(b[..., 2:4], 2) << 4
    return {"scales": scales.view(torch.int8) - 32, "super_scales": _half(b, 0)}


def _odd_factors(fields: Tensor, wide: Tensor) -> Parts:
    """A lattice's scales [N, blocks, groups], eight to a word, and blocks that start with the wide one."""
    return {"scales": pack_bits(fields.flatten(1), 4)[:, : fields[0].numel() // 8], "super_scales": _half(wide, 0)}


_SCALE, _SCALE_AND_OFFSET = partial(_plain_factors, False), partial(_plain_factors, True)


@dataclass(frozen=True, eq=False)
class Block:
    type: GgmlType
    factors: Callable[[Tensor], Parts]
    codes: Callable[[Tensor], Any]  # or a lattice's fields; it may only move bits, flip them and add them modulo 2

    @property
    def name(self) -> str:
        return self.type.name.upper()

    def words(self, blocks: Tensor) -> Tensor:
        """Bytes [N, blocks, size] -> the spec's codes, [N, words]."""
        if self.type.lattice:
            return LATTICES[self.type.lattice].pack(*self.codes(blocks))
        return pack_bits(self.codes(blocks).flatten(1), self.type.bits)


def _on_lattice(name: str, fields: Callable[[Tensor], Tensor] | None) -> Block:
    def factors(b: Tensor) -> Parts:
        return _odd_factors(fields(b), b) if fields else _odd_factors(*lattices.iq1_m_fields(b))

    return Block(TYPES[name], factors, getattr(lattices, name))


BLOCKS = {
    2: Block(TYPES["q4_0"], _SCALE, _nibbles),
    3: Block(TYPES["q4_1"], _SCALE_AND_OFFSET, _nibbles),
    6: Block(TYPES["q5_0"], _SCALE, _five_bits),
    7: Block(TYPES["q5_1"], _SCALE_AND_OFFSET, _five_bits),
    8: Block(TYPES["q8_0"], _SCALE, lambda b: b[..., 2:] ^ 0x80),
    10: Block(TYPES["q2_k"], _q2_k_factors, lambda b: _planes(b[..., 16:80], 2, 32)),
    11: Block(TYPES["q3_k"], _q3_k_factors, lambda b: _planes(b[..., 32:96], 2, 32) | _planes(b[..., :32], 1, 32) << 2),
    12: Block(TYPES["q4_k"], _six_bit_factors, lambda b: _planes(b[..., 16:], 4, 32)),
    13: Block(
        TYPES["q5_k"], _six_bit_factors, lambda b: _planes(b[..., 48:], 4, 32) | _planes(b[..., 16:48], 1, 32) << 4
    ),
    14: Block(
        TYPES["q6_k"], _q6_k_factors, lambda b: _planes(b[..., :128], 4, 64) | _planes(b[..., 128:192], 2, 32) << 4
    ),
    16: _on_lattice("iq2_xxs", lambda b: b[..., 9::8] >> 4),
    17: _on_lattice("iq2_xs", lambda b: unpack_bytes(b[..., 66:], 4)),
    18: _on_lattice("iq3_xxs", lambda b: b[..., 69::4] >> 4),
    19: _on_lattice("iq1_s", lambda b: b[..., 35::2] >> 4 & 7),
    20: Block(TYPES["iq4_nl"], _SCALE, _nibbles),
    21: _on_lattice("iq3_s", lambda b: unpack_bytes(b[..., 106:], 4)),
    22: _on_lattice("iq2_s", lambda b: unpack_bytes(b[..., 74:], 4)),
    23: Block(TYPES["iq4_xs"], _iq4_xs_factors, lambda b: _planes(b[..., 8:], 4, 16)),
    29: _on_lattice("iq1_m", None),
    39: Block(TYPES["mxfp4"], lambda b: {"scales": b[..., :1]}, _nibbles),
}
UNREAD_TYPES = {9: "Q8_1", 15: "Q8_K", 34: "TQ1_0", 35: "TQ2_0", 40: "NVFP4", 41: "Q1_0"}


@dataclass(frozen=True)
class Record:
    tensor: Stored  # a quantized one is bytes: [N, blocks, bytes in a block], and experts come before that
    type: int


def block_weight(record: Record, order: Tensor | None = None, columns: Tensor | None = None) -> StoredWeight:
    if len(record.tensor.shape) == 3:
        return block_layer(record, order, columns)

    def expert(index: int) -> StoredLayer:
        return block_layer(Record(record.tensor.entry(index), record.type), order, columns)

    return StoredStack(replace(expert(0).format, experts=record.tensor.shape[0]), expert, record.tensor)


def block_layer(record: Record, order: Tensor | None, columns: Tensor | None = None) -> StoredLayer:
    """Output i is the file's row `order[i]`, and column j its column `columns[j]`."""
    block, tensor = BLOCKS[record.type], record.tensor
    n, blocks, _ = tensor.shape
    format = block.type.format((n, blocks * block.type.values), columns is not None)

    def read(window: Window) -> Mapping[str, Tensor]:
        own, along = window.of(format), window.entries(block.type.values)
        weight = empty_weight(own, torch.float32, "cpu")
        for slab in slab_rows(own, _SLAB_WEIGHTS):
            rows = slice(window.rows.start + slab.start, window.rows.start + slab.stop)
            if order is None:
                data = tensor.block(rows, along)
            else:  # it moves rows only a short way
                low, high = map(int, order[rows].aminmax())
                data = tensor.block(slice(low, high + 1), along).index_select(0, order[rows] - low)
            write_codes(data, block.words, slab_of(own, "codes", weight.part("codes"), slab))
            for name, values in block.factors(data).items():
                slab_of(own, name, weight.part(name), slab).copy_(tile(values.flatten(1)))
        if block.type.table:
            weight.part("table").copy_(torch.tensor(block.type.table, device="cpu"))
        if columns is not None:
            weight.part("permutation").copy_(columns.argsort())
        return weight.tensors

    return StoredLayer(format, read, tensor)
