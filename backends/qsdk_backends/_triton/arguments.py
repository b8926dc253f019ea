"""A weight as the kernels take it: `w`, its tensors and sizes, and `F`, the constants that are compiled in."""

import functools
from collections import namedtuple
from dataclasses import dataclass
from typing import Any

import torch

from qsdk.backend import TILE, CodebookFormat, Format, GroupedFormat, QuantizedWeight

MAX_SIDE = 2**30  # leaves a block's 32-bit row and column numbers room to run past the end

# A grouped weight's permutation is applied to x, before any kernel.
_Grouped = namedtuple("_Grouped", [*GroupedFormat.part_names[:-1], "n", "k"])  # type: ignore[misc]
_Codebook = namedtuple("_Codebook", [*CodebookFormat.part_names, "n", "k"])  # type: ignore[misc]


@dataclass(frozen=True)
class Constants:
    """Nothing here depends on N or K, so the layers of a model share their compiled kernels."""

    kind: str
    reals: str
    bits: int = 0
    group: int = 0
    super_size: int = 0
    zero_point: int = 0
    shifted: bool = False  # `word_terms` gives a shift that may not be zero
    tiled: bool = True  # or else oneDNN's layout: codes are [N, words], and the rest [groups, N]
    codebooks: int = 0
    vector_length: int = 0
    index_bits: int = 0
    residual_bits: int = 0
    outlier_columns: int = 0
    outlier_length: int = 0
    outlier_bits: int = 0

    @property
    def whole_words(self) -> bool:
        """Whether the fused kernels take it: no code crosses a word, and no group ends inside one."""
        return self.bits in (2, 4, 8) and self.group % (32 // self.bits) == 0


@functools.lru_cache(maxsize=4096)
def constants(format: Format) -> Constants:
    if isinstance(format, CodebookFormat):
        names = ("codebooks", "vector_length", "index_bits", "residual_bits")
        sizes = {name: getattr(format, name) for name in (*names, "outlier_columns", "outlier_length", "outlier_bits")}
        return Constants(format.kind, format.value_type, **sizes)
    assert isinstance(format, GroupedFormat)
    group, super_size = (
        MAX_SIDE if size >= format.shape[1] else size for size in (format.group_size, format.super_size)
    )
    shifted = not format.table or format.zeros or format.offsets
    tiled = len(format.parts["codes"].shape) > 2
    return Constants(format.kind, format.scale_type, format.bits, group, super_size, format.zero_point, shifted, tiled)


def tiled_outputs(format: Format) -> int:
    """With the padding. A stack's tiles follow one another as those of one tall weight would."""
    return max(1, format.experts) * (format.shape[0] + -format.shape[0] % TILE)


def describe(weight: QuantizedWeight) -> tuple[Any, Constants]:
    fixed, (n, k) = constants(weight.format), weight.format.shape
    kind: Any = _Grouped if fixed.kind == "grouped" else _Codebook
    if kind is _Grouped and fixed.tiled:
        n = tiled_outputs(weight.format)  # padding may be read, and a mask in whole tiles lets loads be vectors
    parts = weight.format.parts
    tensors = {
        name: t.view(torch.int16) if parts[name].dtype.itemsize == 2 else t for name, t in weight.tensors.items()
    }
    return kind(*map(tensors.get, kind._fields[:-2]), n, k), fixed
