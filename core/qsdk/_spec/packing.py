"""Between plain matrices and the spec's layout: bit streams along K, tiles of 64 along N."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

TILE = 64  # outputs in a tile
BLOCK = 32  # a row's codes are padded to whole blocks, which fill whole words at every width


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def pack_bits(codes: Tensor, bits: int) -> Tensor:
    """Unsigned codes [..., K] -> int32 words [..., ceil(K / 32) * bits], low bits first."""
    codes = F.pad(codes, (0, -codes.shape[-1] % BLOCK))
    if bits in (1, 2, 4, 8):  # whole codes to a byte, and some devices shift far more slowly than they multiply
        fields = codes.to(torch.uint8).unflatten(-1, (-1, 8 // bits))
        packed = fields[..., 0].clone(memory_format=torch.contiguous_format)
        for index in range(1, 8 // bits):
            packed.add_(fields[..., index], alpha=2 ** (index * bits))
        return packed.view(torch.int32)
    fields = codes.to(torch.int32).unflatten(-1, (-1, BLOCK))
    words = fields.new_zeros(*fields.shape[:-1], bits)
    for index in range(BLOCK):
        word, shift = divmod(index * bits, 32)
        words[..., word] |= fields[..., index] << shift
        if shift + bits > 32:
            words[..., word + 1] |= fields[..., index] >> (32 - shift)
    return words.flatten(-2)


def unpack_bits(words: Tensor, bits: int, count: int) -> Tensor:
    """The first `count` codes of int32 words [..., W], low bits first, as int32 [..., count]."""
    per_run = 32 // math.gcd(bits, 32)  # after this many codes the stream is back at a word's edge
    run_words = per_run * bits // 32
    runs = ceil_div(count, per_run)
    words = F.pad(words, (0, runs * run_words - words.shape[-1])).unflatten(-1, (runs, run_words))
    fields = []
    for index in range(per_run):
        word, shift = divmod(index * bits, 32)
        low = min(bits, 32 - shift)
        value = words[..., word] >> shift
        if low < 32:
            value = value & (2**low - 1)
        if low < bits:
            value = value | (words[..., word + 1] & (2 ** (bits - low) - 1)) << low
        fields.append(value)
    return torch.stack(fields, dim=-1).flatten(-2)[..., :count]


def unpack_bytes(data: Tensor, bits: int) -> Tensor:
    """Every field of 1, 2 or 4 bits in the bytes of `data` [..., L], low bits first, as uint8."""
    data = data.contiguous().view(torch.uint8)
    return torch.stack([data >> shift & (2**bits - 1) for shift in range(0, 8, bits)], dim=-1).flatten(-2)


def tile(matrix: Tensor) -> Tensor:
    """[N, L] -> [ceil(N / 64), L, 64], padded with zeros."""
    padded = F.pad(matrix, (0, 0, 0, -matrix.shape[0] % TILE))
    return padded.unflatten(0, (-1, TILE)).transpose(1, 2).contiguous()


def untile(tiles: Tensor, rows: int) -> Tensor:
    """[ceil(N / 64), L, 64] -> [N, L]."""
    return tiles.transpose(1, 2).flatten(0, 1)[:rows]
