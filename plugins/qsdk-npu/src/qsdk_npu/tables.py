"""Two routes for 4-bit codes with a table, such as NF4, which Ascend's product cannot look up.

By rows: a slab is decoded straight to x's dtype, and multiplied there. That rounds each table entry and each weight.
As bytes: with activations="int8" the table may go onto a grid, and then the weight is an int8 one, which is fused.
"""

import dataclasses
from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from qsdk.backend import Format, GroupedFormat, QuantizedWeight, tile, untile
from qsdk_npu.decode import pairs
from qsdk_npu.layout import from_vendor, to_vendor


def suits(format: Format) -> bool:
    plain = isinstance(format, GroupedFormat) and format.bits == 4 and not format.zero_point
    return plain and format.features - {"permutation"} == {"table"}


def in_range(weight: QuantizedWeight, dtype: torch.dtype) -> bool:
    """Whether every level and weight can be rounded to `dtype`. It reads an answer back, so it is for `prepare`."""
    sizes, kind = weight.part("table").abs(), torch.finfo(dtype)
    largest = sizes.max() * weight.part("scales").float().abs().max().clamp(min=1)
    return bool((largest * (1 + kind.eps) <= kind.max) & ((sizes == 0) | (sizes >= kind.tiny)).all())


def _kept(parts: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: parts[name] for name in ("table", "permutation") if name in parts}


def to_rows(weight: QuantizedWeight) -> dict[str, Tensor]:
    """Codes as bytes [N, K / 2], and scales [N, groups]. N stays padded to whole tiles."""
    codes, scales = (weight.part(name).mT.contiguous().flatten(0, 1) for name in ("codes", "scales"))
    parts = {name: weight.part(name) for name in weight.tensors}
    return {"rows": codes.view(torch.uint8), "scales": scales, **_kept(parts)}


def from_rows(held: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {"codes": tile(held["rows"].view(torch.int32)), "scales": tile(held["scales"]), **_kept(held)}


def by_rows(x: Tensor, format: GroupedFormat, held: Mapping[str, Tensor], bias: Tensor | None, slab: int) -> Tensor:
    (n, k), levels = format.shape, pairs(held["table"].to(x.dtype))
    step, width = max(1, slab // k), held["scales"].shape[1] * format.group_size
    results = []
    for start in range(0, n, step):
        rows = slice(start, min(n, start + step))
        values = levels.index_select(0, held["rows"][rows].int().flatten()).view(rows.stop - start, -1)
        if extra := width - values.shape[1]:
            values = F.pad(values, (0, extra)) if extra > 0 else values[:, :width]
        values.unflatten(1, (-1, format.group_size)).mul_(held["scales"][rows, :, None])
        results.append(F.linear(x, values[:, :k], None if bias is None else bias[rows]))
    return torch.cat(results, dim=1) if len(results) > 1 else results[0]


def byte_format(format: GroupedFormat) -> GroupedFormat:
    plain = dataclasses.replace(format, layout=None, scale_type="float32")
    return dataclasses.replace(plain, scheme="int8", bits=8, table=False, zero_point=128)


def to_bytes(weight: QuantizedWeight, dtype: torch.dtype) -> dict[str, Tensor] | None:
    """None where two entries would become one byte, or a scale would leave `dtype`'s normal range. It reads back."""
    format, table = weight.format, weight.part("table").cpu()
    assert isinstance(format, GroupedFormat)
    unit = 2.0 ** table.abs().max().log2().ceil().item() / 128  # a power of two leaves the scales' bits alone
    levels = (table / unit).round().clamp(max=127) + 128
    scales, kind = weight.part("scales").float() * unit, torch.finfo(dtype)
    sizes = scales.abs()
    usable = (sizes <= kind.max / 256) & ((sizes >= kind.tiny) | (scales.to(dtype).float() == scales))
    if not levels.isfinite().all() or len(levels.unique()) < 16 or not usable.all():
        return None
    rows, codes = to_rows(weight), torch.zeros(256, dtype=torch.uint8, device="cpu")
    codes[levels.long()] = torch.arange(16, dtype=torch.uint8, device="cpu")
    wide = pairs(levels.to(weight.device, torch.uint8)).index_select(0, rows["rows"].int().flatten())
    parts = {"codes": tile(wide.view(len(rows["rows"]), -1).view(torch.int32)), "scales": scales, **_kept(rows)}
    del parts["table"]
    held = to_vendor(QuantizedWeight(byte_format(format), parts, dtype), dtype)
    # The way back: the code of each byte, the scales before they were rounded, and any codes beyond K.
    tail = {"tail": rows["rows"][:, -16:].clone()} if format.shape[1] % 32 else {}
    return {**held, "code_of": codes.to(weight.device), "own_scales": weight.part("scales"), **tail, **_kept(rows)}


def from_bytes(format: GroupedFormat, held: Mapping[str, Tensor]) -> dict[str, Tensor]:
    words = from_vendor(byte_format(format), held)["codes"]
    wide = untile(words, words.shape[0] * words.shape[2]).contiguous().view(torch.uint8)
    codes = held["code_of"].index_select(0, wide.int().flatten()).view(len(wide), -1, 2)
    rows = codes[..., 0] + codes[..., 1] * 16
    if "tail" in held:
        rows[:, -16:] = held["tail"]
    return {"codes": tile(rows.view(torch.int32)), "scales": held["own_scales"], **_kept(held)}
