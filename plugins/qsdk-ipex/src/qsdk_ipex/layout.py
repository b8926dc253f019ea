"""Between the spec's layout and IPEX's.

IPEX's packer takes row-major codes, the low nibble first, and blocks them as this processor's kernel wants. N stays
padded to whole tiles and K is padded to whole groups, so that no kernel of IPEX's meets a ragged edge.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qsdk.backend import TILE, GroupedFormat, QuantizedWeight, tile, untile

FULL_PRECISION = 0  # IPEX's lowp_mode NONE: compute in the input's dtype


class Plan(NamedTuple):
    """A weight, in the terms of IPEX's operators."""

    kind: str
    shape: tuple[int, int]
    group_size: int  # -1: one group a row


def plan(format: GroupedFormat) -> Plan:
    n, k = format.shape
    whole_row = format.group_size == k
    step = 32 if whole_row else max(32, format.group_size)
    kind = "nf4" if format.table else f"int{format.bits}"
    return Plan(kind, (n + -n % TILE, k + -k % step), -1 if whole_row else format.group_size)


def to_vendor(weight: QuantizedWeight) -> dict[str, Tensor]:
    format = weight.format
    assert isinstance(format, GroupedFormat)
    kind, (n, k), group_size = plan(format)

    def matrix(name: str, length: int) -> Tensor:
        values = untile(weight.part(name), n)
        return F.pad(values, (0, length - values.shape[1])).contiguous()

    def by_group(name: str) -> Tensor:
        return (matrix(name, k // group_size) if group_size > 0 else matrix(name, 1).flatten()).float()

    codes, scales = matrix("codes", k * format.bits // 32).view(torch.uint8), by_group("scales")
    zeros = None  # which to IPEX means the middle of the range
    if format.zeros:
        zeros = by_group("zeros")
    elif not format.table and format.zero_point != 2 ** (format.bits - 1):
        zeros = torch.full_like(scales, format.zero_point)
    if kind == "int8":  # these codes are signed, and so are their zeros
        codes, zeros = (codes ^ 128).view(torch.int8), None if zeros is None else zeros - 128
    packed, all_scales, all_zeros, _, _ = torch.ops.ipex_prepack.woq_linear_pack_weight(
        codes, kind, [n, k], scales, zeros, None, None, group_size, FULL_PRECISION
    )
    # Scales and zeros come back in several dtypes, float32 first.
    parts = {"codes": packed, "scales": all_scales[0]} | ({} if zeros is None else {"zeros": all_zeros[0]})
    return parts | {name: weight.part(name) for name in ("table", "permutation") if name in weight.tensors}


def from_vendor(weight: QuantizedWeight) -> dict[str, Tensor]:
    format = weight.format
    assert isinstance(format, GroupedFormat)
    kind, (n, k), _ = plan(format)
    codes = torch.ops.ipex_prepack.woq_linear_unpack_weight(weight.part("codes"), kind, [n, k], FULL_PRECISION)
    if kind == "int8":
        codes = codes.view(torch.uint8) ^ 128

    def restored(name: str) -> Tensor:
        values = weight.part(name)
        if name == "codes":
            return codes.view(torch.int32)
        matrix = untile(values, n) if values.dim() == 3 else values.view(n, -1)  # blocked along N, as tiles are
        return matrix + 128 if (name, kind) == ("zeros", "int8") else matrix

    return {
        name: tile(restored(name)[:, : part.shape[1]].to(part.dtype)) if part.rows else weight.part(name)
        for name, part in format.as_saved().parts.items()
    }
