"""The fields of ggml's IQ1, IQ2 and IQ3 types. Each function takes blocks as bytes [..., size].

They may only move bits and add them modulo 2; see moving.py.
"""

import torch
from torch import Tensor

from qsdk._spec.packing import pack_bits, unpack_bits, unpack_bytes

Fields = tuple[Tensor, Tensor | None]  # indices, and a sign for each of the 256 columns


def _numbers(data: Tensor, size: int) -> Tensor:
    """Little-endian, of `size` bytes each."""
    return unpack_bits(pack_bits(data, 8), 8 * size, data.shape[-1] // size)


def _with_parity(fields: Tensor) -> Tensor:
    """Seven signs in each, and an eighth that makes the number of minuses even."""
    bits = [fields >> shift & 1 for shift in range(7)]
    return torch.stack([*bits, torch.stack(bits).sum(0, dtype=torch.int32) & 1], -1).flatten(-2)


def _four_signs(data: Tensor) -> Tensor:
    """From words of four times seven signs."""
    return _with_parity(unpack_bits(_numbers(data, 4)[..., None], 7, 4).flatten(-2))


def _halves(block: Tensor, which: int) -> Tensor:
    """IQ2_XXS has four bytes of indices and then four of signs and scale, eight times."""
    return block[..., 2:].unflatten(-1, (8, 2, 4))[..., which, :].flatten(-2)


def iq1_s(block: Tensor) -> Fields:
    high = _numbers(block[..., 34:], 2)[..., None]
    return block[..., 2:34] | (unpack_bits(high, 3, 4) << 8 | high >> 15 << 11).flatten(-2), None


def iq1_m(block: Tensor) -> Fields:
    return block[..., :32] | unpack_bytes(block[..., 32:48], 4).int() << 8, None


def iq2_xxs(block: Tensor) -> Fields:
    return _halves(block, 0), _four_signs(_halves(block, 1))


def iq2_xs(block: Tensor) -> Fields:
    fields = _numbers(block[..., 2:66], 2)
    return fields & 511, _with_parity(fields >> 9)


def iq2_s(block: Tensor) -> Fields:
    return block[..., 2:34] | unpack_bytes(block[..., 66:74], 2).int() << 8, unpack_bytes(block[..., 34:66], 1)


def iq3_xxs(block: Tensor) -> Fields:
    return block[..., 2:66], _four_signs(block[..., 66:])


def iq3_s(block: Tensor) -> Fields:
    return block[..., 2:66] | unpack_bytes(block[..., 66:74], 1).int() << 8, unpack_bytes(block[..., 74:106], 1)


def iq1_m_fields(block: Tensor) -> tuple[Tensor, Tensor]:
    """Its sixteen scales, and the bytes of its wide scale, which are spread over their top nibbles."""
    fields = _numbers(block[..., 48:], 2)
    nibbles = fields >> 12
    return unpack_bits(fields[..., None], 3, 4).flatten(-2), (nibbles[..., ::2] | nibbles[..., 1::2] << 4).byte()
