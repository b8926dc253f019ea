"""From a block type's codes to the spec's tiles: in the cpu backend's library if there is one, and else in torch."""

import functools
from collections import defaultdict
from collections.abc import Callable

import torch
from torch import Tensor

from qsdk._dispatch.registry import native
from qsdk._spec.packing import tile, unpack_bytes

Words = Callable[[Tensor], Tensor]


def write_codes(blocks: Tensor, to_words: Words, out: Tensor) -> None:
    """`blocks` is bytes [N, blocks in a row, size]."""
    if move_bits := native("move_bits"):
        move_bits(blocks.contiguous(), *_moves(to_words, blocks.shape[2]), out)
    else:
        out.copy_(tile(to_words(blocks)))


@functools.cache
def _moves(to_words: Words, size: int) -> tuple[Tensor, Tensor]:
    """Where each bit of a block goes, found by setting one at a time, and the words that a block of zeros gives."""
    single = torch.zeros(8 * size + 1, size, dtype=torch.uint8, device="cpu")
    sources = torch.arange(8 * size, device="cpu")
    single[sources, sources // 8] = (1 << sources % 8).to(torch.uint8)
    words = to_words(single[:, None])
    masks: dict[tuple[int, int, int], int] = defaultdict(int)
    for source, target in unpack_bytes(words[:-1] ^ words[-1], 1).nonzero().tolist():
        word = (size - 1 - source // 8) // 4  # counted from the end
        place = source - 8 * max(0, size - 4 * (word + 1))
        masks[target // 32, word, target % 32 - place] |= 1 << target % 32
    return torch.tensor([(*move, mask) for move, mask in sorted(masks.items())], device="cpu").int(), words[-1].clone()
