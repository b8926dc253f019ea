"""Between the spec's layout and Ascend's, on the device.

Ascend's codes are signed, and run along N: int8 [K, N], or int32 [K, N / 8] with the low nibble first. Scales and
offsets are [groups, N]. That is the untransposed form, which CANN recommends for grouped weights. N stays padded to
whole tiles. A weight too wide for one product is cut into pieces: scales and offsets have one more dimension in front,
and each piece's codes are a tensor of their own, because CANN misreads packed nibbles at an offset in their storage.
"""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from qsdk.backend import TILE, GroupedFormat, QuantizedWeight
from qsdk_npu.limits import MAX_SIDE

# The top bit of every code, as an int32. Flipping it turns an unsigned code u into the signed u - 2 ** (bits - 1).
_SIGNS = {4: 0x88888888 - 2**32, 8: 0x80808080 - 2**32}


def to_vendor(weight: QuantizedWeight, dtype: torch.dtype) -> dict[str, Tensor]:
    format = weight.format
    assert isinstance(format, GroupedFormat)
    middle = 2 ** (format.bits - 1)
    words = weight.part("codes") ^ _SIGNS[format.bits]
    if format.bits == 4:  # [tile, word, pair of outputs, k % 2, k // 2 % 4] -> [tile, K, pair of outputs]
        rows = _swap_nibbles(words).view(torch.int8).unflatten(2, (-1, 2, 4)).permute(0, 1, 4, 3, 2).flatten(1, 3)
    else:
        rows = words.view(torch.int8).unflatten(2, (-1, 4)).transpose(2, 3).flatten(1, 2)
    codes = _to_pieces(rows[:, : format.shape[1]])
    codes = codes.view(torch.int32) if format.bits == 4 else codes
    parts = {f"codes{index}": piece.clone() if len(codes) > 1 else piece for index, piece in enumerate(codes)}
    parts["scales"] = _to_pieces(weight.part("scales").to(dtype))
    # Ascend adds its offset where the spec subtracts a zero. It is an integer up to 128, so exact in either dtype.
    if format.zeros:
        parts["offsets"] = _to_pieces(middle - weight.part("zeros").to(dtype))
    elif format.zero_point != middle:
        parts["offsets"] = torch.full_like(parts["scales"], middle - format.zero_point)
    if format.permuted:
        parts["permutation"] = weight.part("permutation")
    return parts


def from_vendor(format: GroupedFormat, held: Mapping[str, Tensor]) -> dict[str, Tensor]:
    spec = format.as_saved().parts
    tiles, length, _ = spec["codes"].shape
    codes = torch.stack([held[f"codes{index}"] for index in range(len(held["scales"]))])
    unsigned = (codes.view(torch.int32) ^ _SIGNS[format.bits]).view(torch.int8)
    rows = _from_pieces(unsigned, tiles, TILE * format.bits // 8)
    rows = F.pad(rows, (0, 0, 0, length * 32 // format.bits - format.shape[1]))
    if format.bits == 4:
        words = _swap_nibbles(_as_words(rows.unflatten(1, (-1, 4, 2)).permute(0, 1, 4, 3, 2)))
    else:
        words = _as_words(rows.unflatten(1, (-1, 4)).transpose(2, 3))
    parts = {"codes": words, "scales": _from_pieces(held["scales"], tiles).to(spec["scales"].dtype)}
    if format.zeros:
        parts["zeros"] = (2 ** (format.bits - 1) - _from_pieces(held["offsets"], tiles)).to(torch.uint8)
    if format.permuted:
        parts["permutation"] = held["permutation"]
    return parts


def _swap_nibbles(words: Tensor) -> Tensor:
    """Bytes that each hold two columns of one output become bytes that hold two outputs of one column, and back."""
    even, odd = words[..., 0::2], words[..., 1::2]
    high, low = (even & ~0x0F0F0F0F).contiguous(), (odd & 0x0F0F0F0F).contiguous()
    # Ascend leaves shifts to its slow AI CPU.
    lowered, raised = high.view(torch.uint8).half().mul_(1 / 16).to(torch.uint8), low.view(torch.uint8) * 16
    moved = even ^ high ^ raised.view(torch.int32), odd ^ low ^ lowered.view(torch.int32)
    return torch.stack(moved, dim=-1).flatten(-2)


def _as_words(data: Tensor) -> Tensor:
    return data.contiguous().flatten(2).view(torch.int32)


def _to_pieces(tiles: Tensor) -> Tensor:
    """[tiles, L, lanes] -> [pieces, L, tiles a piece * lanes]"""
    pieces = -(-len(tiles) // (MAX_SIDE // TILE))
    if missing := -len(tiles) % pieces:
        tiles = F.pad(tiles, (0, 0, 0, 0, 0, missing))
    return tiles.unflatten(0, (pieces, -1)).transpose(1, 2).contiguous().flatten(2)


def _from_pieces(pieces: Tensor, tiles: int, lanes: int = TILE) -> Tensor:
    return pieces.unflatten(2, (-1, lanes)).transpose(1, 2).flatten(0, 1)[:tiles]
