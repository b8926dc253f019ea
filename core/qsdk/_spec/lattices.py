"""Lattices hold 4-bit codes in fewer bits: an index picks the codes of several columns from a fixed list of points."""

import configparser
import functools
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from qsdk._spec.packing import pack_bits, unpack_bits

LATTICE_BLOCK = 256  # columns whose indices fill whole words


@dataclass(frozen=True)
class Lattice:
    """A block is the bit stream of its indices, and then, if `signed`, a word of signs for each 32 columns.

    A sign is the top bit of a code. That of column c is bit `4 * (c % 8) + c // 8` of its word, so that one shift
    brings the signs of eight columns to their codes.
    """

    name: str
    length: int  # columns in a point
    index_bits: int
    signed: bool = True

    @property
    def index_words(self) -> int:
        return LATTICE_BLOCK // self.length * self.index_bits // 32

    @property
    def words(self) -> int:
        """In a block."""
        return self.index_words + self.signed * LATTICE_BLOCK // 32

    @functools.cached_property
    def points(self) -> tuple[int, ...]:
        """Each is `length` codes, low bits first."""
        listed = configparser.ConfigParser()
        listed.read_string(Path(__file__).with_suffix(".ini").read_text(encoding="ascii"))
        points = [int(digits[::-1], 16) for digits in listed[self.name]["points"].split()]
        return tuple(points if self.signed else points + [point + 0x44444444 for point in points])

    def pack(self, indices: Tensor, signs: Tensor | None) -> Tensor:
        """Indices [..., blocks, 256 / length] and signs [..., blocks, 256], each 0 or 1 -> words [..., W]."""
        words = [pack_bits(indices, self.index_bits)]
        if signs is not None:
            words.append(pack_bits(signs.unflatten(-1, (-1, 4, 8)).mT.flatten(-3), 1))
        return torch.cat(words, -1).flatten(-2)

    def expand(self, words: Tensor) -> Tensor:
        """Words [..., W] -> the plain bit stream of the same codes, [..., K / 8]."""
        blocks = words.unflatten(-1, (-1, self.words))
        indices = unpack_bits(blocks[..., : self.index_words], self.index_bits, LATTICE_BLOCK // self.length)
        codes = torch.tensor(self.points, dtype=torch.int32, device=words.device)[indices]
        if self.length == 4:
            codes = codes[..., ::2] | codes[..., 1::2] << 16
        if self.signed:
            signs = [(blocks[..., self.index_words :] >> shift & 0x11111111) << 3 for shift in range(4)]
            codes |= torch.stack(signs, -1).flatten(-2)
        return codes.flatten(-2)


LATTICES = {
    lattice.name: lattice
    for lattice in (
        Lattice("iq1", 8, 12, signed=False),  # an index's top bit adds 4 to each code
        Lattice("iq2_xxs", 8, 8),
        Lattice("iq2_xs", 8, 9),
        Lattice("iq2_s", 8, 10),
        Lattice("iq3_xxs", 4, 8),
        Lattice("iq3_s", 4, 9),
    )
}
