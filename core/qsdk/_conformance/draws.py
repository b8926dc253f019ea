"""Random numbers that depend only on their name and their place in a tensor.

So a smaller case has a corner of a larger one's data, and leaving out one operand changes no other. That is what lets
the search around a failure change one thing at a time.
"""

import functools
import zlib

import numpy as np
import torch
from torch import Tensor


class Draws:
    def __init__(self, *key: object) -> None:
        self._key = key

    def of(self, *name: object) -> "Draws":
        return Draws(*self._key, *name)

    @property
    def seed(self) -> int:
        return zlib.crc32(repr(self._key).encode())

    def words(self, *shape: int) -> np.ndarray:
        """uint32"""
        words = np.array([self.seed], np.uint32)
        for size in shape:
            words = _mixed(words[..., None] ^ _places(max(size - 1, 255).bit_length())[:size])
        return words[0]

    def integers(self, low: int, high: int, *shape: int) -> Tensor:
        """int32, from `low` to `high - 1`, of which there are at most 2**16."""
        return torch.from_numpy(
            ((self.words(*shape) >> 16) * np.uint32(high - low) >> 16).view(np.int32) + np.int32(low)
        )

    def uniform(self, *shape: int) -> Tensor:
        """Between 0 and 1, and neither."""
        return torch.from_numpy(((self.words(*shape) >> 9).astype(np.float32) + 0.5) * np.float32(2.0**-23))

    def normal(self, *shape: int) -> Tensor:
        return self.uniform(*shape).mul_(2).sub_(1).erfinv_().mul_(2**0.5)

    def order(self, count: int) -> Tensor:
        return torch.from_numpy(self.words(count).argsort(kind="stable"))


@functools.cache
def _places(bits: int) -> np.ndarray:
    return _mixed(np.arange(1, 1 + 2**bits, dtype=np.uint32) * np.uint32(0x9E3779B9))


def _mixed(words: np.ndarray) -> np.ndarray:
    """MurmurHash3's finalizer, in place: each bit comes to depend on all the others."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        words ^= words >> shift
        words *= np.uint32(factor)
    words ^= words >> 16
    return words
