"""What Ascend's weight-quantized product takes, and where it keeps qsdk's numeric contract.

It computes `x @ ((q + offset) * scale) + bias`, with the scale, the offset and each weight in x's dtype. Rounding
the weight is the one rounding that the contract allows. So the scales must be exact in that dtype, and no weight
may overflow it. For few rows, an A2 or A3 multiplies integers instead, and rounds x to a few digits.
"""

import re

import torch
from torch import Tensor

from qsdk.backend import Format, GroupedFormat, InputRounding

HALVES = (torch.float16, torch.bfloat16)
MAX_SIDE = 65535
MAX_ROWS = 2**31 - 1
_A2_OR_LATER = re.compile(r"Ascend(910B\d|910_9|950)")  # a plain 910B is a first-generation chip
_A2_OR_A3 = re.compile(r"Ascend910(B\d|_9)")
_INFERENCE_CARD = re.compile(r"Ascend310P")


def why_not_weight(format: Format, chip: str) -> str | None:
    if not isinstance(format, GroupedFormat) or format.table:
        return "Ascend's product takes no lookup table"
    if format.bits not in (4, 8):
        return f"Ascend's product takes 4-bit and 8-bit codes, not {format.bits}-bit"
    if extra := format.features - {"zeros", "permutation"}:
        return f"Ascend's product has no exact form of {', '.join(sorted(extra))}"
    k = format.shape[1]
    if k > MAX_SIDE:
        return f"Ascend's product takes K up to {MAX_SIDE}, not {k}"
    if format.group_size % 32 and format.group_size != k:
        return f"Ascend's product takes groups of a multiple of 32, or one a row, not of {format.group_size}"
    if _INFERENCE_CARD.match(chip):
        return None if format.bits == 8 else f"4-bit codes need an Atlas A2 or later, and this is an {chip}"
    return None if _A2_OR_LATER.match(chip) else f"an {chip} has no weight-quantized product"


def why_not_input(dtype: torch.dtype, rows: int, chip: str) -> str | None:
    if dtype not in HALVES:
        return f"Ascend's product takes float16 and bfloat16, not {dtype}"
    if dtype == torch.bfloat16 and _INFERENCE_CARD.match(chip):
        return f"bfloat16 needs an Atlas A2 or later, and this is an {chip}"
    return f"Ascend's product takes up to {MAX_ROWS} rows, not {rows}" if rows > MAX_ROWS else None


def few_rows(format: GroupedFormat, chip: str) -> tuple[int, InputRounding | None]:
    """Up to how many rows CANN's "MSD" kernels take the product, and what they do to x."""
    k, group = format.shape[1], format.group_size
    # Three digits of 4 bits, with factors of 7.49, 14.98 and 14.98; or two of 8 bits, with 127 and 254 or more.
    rounding = InputRounding(group, 1 / 3360 if format.bits == 4 else 1 / 64500)
    if _A2_OR_A3.match(chip):
        if group == k and format.bits == 8 and not k % 32:
            return 64, rounding
        if group != k and group in (64, 128 if format.bits == 4 else 64) and not k % group:
            return group // 8, rounding
    return 0, None


def has_16_bit_product(chip: str) -> bool:
    """Whether `F.linear` sums in float32, and adds the bias before it rounds."""
    return bool(_A2_OR_LATER.match(chip))


def always_fits(format: GroupedFormat, dtype: torch.dtype) -> bool:
    """Whether the format alone tells that the scales fit, for any weight that the contract covers."""
    return dtype == torch.bfloat16 and (format.table or format.scale_type == "bfloat16")


def fits(scales: Tensor, bits: int, dtype: torch.dtype) -> bool:
    """This reads an answer back from the device, so it is for `prepare` and never for a call."""
    wide = scales.float()
    exact = scales.to(dtype).float() == wide
    return bool((exact & (wide.abs() <= torch.finfo(dtype).max / 2**bits)).all())
