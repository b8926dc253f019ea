"""Decodes a slab in the spec's layout to float32, in few launches and with nothing through the host.

Nothing is shifted: Ascend leaves shifts to its slow AI CPU.
"""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from qsdk.backend import LATTICES, CodebookFormat, GroupedFormat, QuantizedWeight, untile


def decode(weight: QuantizedWeight) -> Tensor:
    format = weight.format
    if isinstance(format, GroupedFormat):
        values = _grouped(weight, format)
    else:
        assert isinstance(format, CodebookFormat)
        values = _codebook(weight, format)
    if format.permuted:
        values = torch.empty_like(values).index_copy_(1, weight.part("permutation").long(), values)
    if "column_scales" in weight.tensors:
        values = values * weight.part("column_scales").float() + weight.part("column_offsets").float()
    return values


def _grouped(weight: QuantizedWeight, format: GroupedFormat) -> Tensor:
    n, k = format.shape
    groups = -(-k // format.group_size)

    def by_group(name: str) -> Tensor:
        """[N, groups, 1]"""
        values = untile(weight.part(name), n)
        if name == "scales" and format.scale_type == "e8m0":
            # The byte is a float32's exponent, but for 0, which stands for the subnormal 2 ** -127.
            values = torch.where(values == 0, 1 << 22, values.int() * 2**23).view(torch.float32)
        elif name == "scales" and format.narrow_type == "e4m3":
            values = _e4m3(values.float())
        elif name == "scales" and format.lattice:
            values = 2 * _fields(_runs(values, 4), 0, 4) + 1
        values = values.float()
        if f"super_{name}" in weight.tensors:
            wide = untile(weight.part(f"super_{name}"), n).float()
            share = min(format.super_size // format.group_size, groups)
            values = values * wide[:, :, None].expand(-1, -1, share).flatten(1)[:, :groups]
        return values[:, :, None]

    levels = _levels(weight, format)
    if extra := groups * format.group_size - levels.shape[1]:
        levels = F.pad(levels, (0, extra)) if extra > 0 else levels[:, :extra]
    values = levels.unflatten(1, (groups, -1))
    if format.zeros or format.zero_point:
        values -= by_group("zeros") if format.zeros else format.zero_point
    values *= by_group("scales")
    if format.offsets:
        values += by_group("offsets")
    return values.flatten(1)[:, :k]


def _levels(weight: QuantizedWeight, format: GroupedFormat) -> Tensor:
    """A new [N, K or more] tensor of `table[code]`."""
    words = untile(weight.part("codes"), format.shape[0]).contiguous()
    table = weight.part("table") if format.table else None
    if format.lattice:
        return weight.part("table").index_select(0, _lattice_codes(words, format.lattice)).view(len(words), -1)
    if format.float_codes:
        table = _e4m3(torch.arange(256, dtype=torch.float32, device=weight.device))
    if format.bits == 4:  # one look-up for each byte, in a table of all 256 pairs
        table = torch.arange(16, dtype=torch.float32, device=weight.device) if table is None else table
        table = pairs(table)
    if format.bits in (4, 8):
        codes = words.view(-1).view(torch.uint8)
    else:
        codes = _fields(_runs(words, format.bits), 0, format.bits).flatten()
    return (codes.float() if table is None else table.index_select(0, codes.int())).view(len(words), -1)


def _e4m3(byte: Tensor) -> Tensor:
    """The value that each byte, given as a float32, has as an E4M3 float."""
    sign, high = (byte / 128).floor(), (byte / 8).floor()
    exponent, fraction = high - 16 * sign, byte - 8 * high
    power = ((exponent.clamp(min=1) + 117).int() * 2**23).view(torch.float32)  # 2 ** (exponent - 10)
    return (1 - 2 * sign) * (fraction + 8 * exponent.clamp(max=1)) * power


@functools.cache
def _points(name: str, device: torch.device) -> Tensor:
    """The codes of each point. They come from the host, but only once."""
    lattice = LATTICES[name]
    codes = [[point >> 4 * column & 15 for column in range(lattice.length)] for point in lattice.points]
    return torch.tensor(codes, dtype=torch.int32, device=device)


def _lattice_codes(words: Tensor, name: str) -> Tensor:
    lattice = LATTICES[name]
    blocks, bits = words.unflatten(1, (-1, lattice.words)), lattice.index_bits
    indices = _fields(_runs(blocks[..., : lattice.index_words], bits), 0, bits)
    codes = _points(name, words.device).index_select(0, indices.int().flatten()).flatten()
    if not lattice.signed:
        return codes
    signs = _fields(_runs(blocks[..., lattice.index_words :], 1), 0, 1).unflatten(-1, (-1, 8, 4)).mT
    return codes + (8 * signs).int().flatten()


def pairs(table: Tensor) -> Tensor:
    """[16] -> [256, 2]: the two entries that each byte of codes stands for."""
    return torch.stack([table.expand(16, 16), table[:, None].expand(16, 16)], dim=-1).view(256, 2)


def _runs(words: Tensor, bits: int) -> Tensor:
    """int32 [..., W] -> float32 [..., runs, bits]: the bytes of each run of eight fields."""
    # `contiguous` leaves any stride on a side of 1.
    words = words.contiguous() if words.shape[-1] > 1 else words.clone(memory_format=torch.contiguous_format)
    data = words.view(torch.uint8).float()
    return (F.pad(data, (0, short)) if (short := -data.shape[-1] % bits) else data).unflatten(-1, (-1, bits))


def _fields(runs: Tensor, start: int, bits: int) -> Tensor:
    """Of each field, `bits` bits from `start` on. Up to 16 lie within three bytes, which float32 holds exactly."""
    found = []
    for index in range(8):
        byte, skipped = divmod(index * runs.shape[-1] + start, 8)
        found.append(runs[..., byte] * 2.0**-skipped)
        for later in range(1, (skipped + bits + 7) // 8):
            found[-1].add_(runs[..., byte + later], alpha=2.0 ** (8 * later - skipped))
    wide = torch.stack(found, dim=-1).flatten(-2).floor_()
    return wide.sub_((wide * 2.0**-bits).floor_(), alpha=2**bits)


def _codebook(weight: QuantizedWeight, format: CodebookFormat) -> Tensor:
    def vectors(name: str, indices: Tensor, columns: int = format.codebook_columns) -> Tensor:
        """[rows of vectors, codebooks, columns or more] -> [N, codebooks * columns]"""
        books, size, length = (table := weight.part(name)).shape
        starts = torch.arange(0, books * size, size, dtype=torch.int32, device=weight.device)[:, None]
        found = table.view(-1, length).index_select(0, (indices[..., :columns].int() + starts).flatten())
        return found.view(len(indices), -1, length).transpose(1, 2).flatten(0, 1)[: format.shape[0]].float()

    runs = _runs(weight.part("indices"), format.index_bits + format.residual_bits)
    values = vectors("centroids", _fields(runs, 0, format.index_bits))
    if format.residual_bits:
        values += vectors("residuals", _fields(runs, format.index_bits, format.residual_bits))
    if not format.outlier_columns:
        return values
    fields = _fields(_runs(weight.part("outlier_indices"), format.outlier_bits), 0, format.outlier_bits)
    return torch.cat([vectors("outlier_centroids", fields[:, None], format.outlier_columns), values], dim=1)
