"""Plain torch, on any device. It only decodes: the core composes the products, a slab at a time."""

import torch
from torch import Tensor

from qsdk.backend import (
    LATTICES,
    Backend,
    BackendInfo,
    CodebookFormat,
    GroupedFormat,
    QuantizedWeight,
    hookimpl,
    unpack_bits,
    untile,
)


class ReferenceBackend(Backend):
    kinds = ("grouped", "codebook")
    bits = range(2, 9)
    features = (
        "table", "zeros", "offsets", "permutation", "super_scales", "e8m0", "e4m3_scales", "float_codes", "lattice",
        "residuals", "outliers", "column_norms",
    )  # fmt: skip

    def describe(self) -> str:
        return "plain torch"

    def dequantize(self, weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
        out = torch.empty(weight.shape, dtype=dtype, device=weight.device)
        for rows, slab in weight.slabs():
            values = _decode_grouped(slab) if weight.format.kind == "grouped" else _decode_codebook(slab)
            if weight.format.permuted:
                out[rows].index_copy_(1, weight.part("permutation").long(), values.to(dtype))
            else:
                out[rows] = values
        return out


def _decode_grouped(weight: QuantizedWeight) -> Tensor:
    format = weight.format
    assert isinstance(format, GroupedFormat)
    n, k = format.shape

    def by_column(name: str, width: int) -> Tensor:
        values = untile(weight.part(name), n)
        if name == "scales" and format.scale_type == "e8m0":
            # The byte is a float32's exponent, but for 0, which stands for the subnormal 2 ** -127.
            values = (values.int() << 23).clamp(min=1 << 22).view(torch.float32)
        elif name == "scales" and format.narrow_type == "e4m3":
            values = _e4m3(values.int())
        elif name == "scales" and format.lattice:
            values = 2 * unpack_bits(values, 4, k // width) + 1
        return values.float()[:, :, None].expand(-1, -1, min(width, k)).flatten(1)[:, :k]

    def factor(name: str) -> Tensor:
        values = by_column(name, format.group_size)
        return values * by_column(f"super_{name}", format.super_size) if format.super_size else values

    words = untile(weight.part("codes"), n)
    codes = unpack_bits(LATTICES[format.lattice].expand(words) if format.lattice else words, format.bits, k)
    values = weight.part("table")[codes] if format.table else _e4m3(codes) if format.float_codes else codes.float()
    values -= by_column("zeros", format.group_size) if format.zeros else format.zero_point
    values *= factor("scales")
    if format.offsets:
        values += factor("offsets")
    return values


def _e4m3(codes: Tensor) -> Tensor:
    exponent, fraction = codes >> 3 & 15, codes & 7
    steps = torch.where(exponent > 0, (8 + fraction) << exponent, 2 * fraction)
    return torch.where(codes < 128, steps, -steps).float() / 1024


def _decode_codebook(weight: QuantizedWeight) -> Tensor:
    format = weight.format
    assert isinstance(format, CodebookFormat)

    def look_up(name: str, indices: Tensor) -> Tensor:
        """[vectors, codebooks, columns] -> [N, codebooks * columns]"""
        table = weight.part(name)
        vectors = table[torch.arange(len(table), device=table.device)[:, None], indices & (table.shape[1] - 1)]
        return vectors.float().flatten(1, 2).transpose(1, 2).flatten(0, 1)[: format.shape[0]]

    fields = unpack_bits(weight.part("indices"), format.index_bits + format.residual_bits, format.codebook_columns)
    values = look_up("centroids", fields)
    if format.residual_bits:
        values += look_up("residuals", fields >> format.index_bits)
    if format.outlier_columns:
        fields = unpack_bits(weight.part("outlier_indices"), format.outlier_bits, format.outlier_columns)
        values = torch.cat([look_up("outlier_centroids", fields[:, None]), values], dim=1)
    if format.normalized:
        own = weight.part("permutation") if format.permuted else slice(None)
        values = values * weight.part("column_scales")[own] + weight.part("column_offsets")[own]
    return values


@hookimpl
def qsdk_backends() -> list[BackendInfo]:
    return [BackendInfo(name="reference", device_type=None, api_version=1, load=ReferenceBackend)]
