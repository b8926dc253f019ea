"""Decodes a slab in the spec's layout to float32, in few launches and with nothing through the host."""

import torch
import torch.nn.functional as F
from torch import Tensor

from qsdk.backend import CodebookFormat, GroupedFormat, QuantizedWeight, unpack_bits, untile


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
            values = torch.where(values == 0, 1 << 22, values.int() << 23).view(torch.float32)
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
    if format.bits == 4:  # one look-up for each byte, in a table of all 256 pairs, and no shifts
        table = torch.arange(16, dtype=torch.float32, device=weight.device) if table is None else table
        table = torch.stack([table.expand(16, 16), table[:, None].expand(16, 16)], dim=-1).view(256, 2)
    if format.bits in (4, 8):
        codes = words.view(-1).view(torch.uint8)
    else:
        codes = unpack_bits(words, format.bits, format.shape[1]).flatten()
    return (codes.float() if table is None else table.index_select(0, codes.int())).view(len(words), -1)


def _codebook(weight: QuantizedWeight, format: CodebookFormat) -> Tensor:
    def vectors(name: str, indices: Tensor) -> Tensor:
        """[rows of vectors, codebooks, columns] -> [N, codebooks * columns]"""
        books, size, length = (table := weight.part(name)).shape
        starts = torch.arange(0, books * size, size, dtype=torch.int32, device=weight.device)[:, None]
        found = table.view(-1, length).index_select(0, ((indices & (size - 1)) + starts).flatten())
        return found.view(len(indices), -1, length).transpose(1, 2).flatten(0, 1)[: format.shape[0]].float()

    fields = unpack_bits(weight.part("indices"), format.index_bits + format.residual_bits, format.codebook_columns)
    values = vectors("centroids", fields)
    if format.residual_bits:
        values += vectors("residuals", fields >> format.index_bits)
    if not format.outlier_columns:
        return values
    fields = unpack_bits(weight.part("outlier_indices"), format.outlier_bits, format.outlier_columns)
    return torch.cat([vectors("outlier_centroids", fields[:, None]), values], dim=1)
