"""A weight as the kernels take it: `w`, its tensors and sizes, and `F`, the constants that are compiled in."""

import dataclasses
import functools
import math
from collections import namedtuple
from dataclasses import dataclass
from typing import Any

import torch
from triton.language import constexpr

from qsdk.backend import LATTICES, TILE, CodebookFormat, Format, GroupedFormat, QuantizedWeight

MAX_SIDE = 2**30  # leaves a block's 32-bit row and column numbers room to run past the end
RUN = 32  # columns that one thread decodes together

# A grouped weight's permutation is applied to x, before any kernel.
_Grouped = namedtuple("_Grouped", [*GroupedFormat.part_names[:-1], "points", "n", "k"])  # type: ignore[misc]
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
    piece: int = 0  # columns of a run of 32 that always share a group
    shifted: bool = False  # `run_terms` gives a shift that may not be zero
    tiled: bool = True  # or else oneDNN's layout: codes are [N, words], and the rest [groups, N]
    nibbles: bool = False  # `nibbles.py` can decode it
    float_codes: bool = False
    float_scales: bool = False
    point_length: int = 0  # of a lattice, which also has `index_bits`
    signed: bool = False
    inside: bool = False  # no block of this launch reaches past the weight
    ptx: bool = False  # the GPU has the instructions of `ptx.py`
    codebooks: int = 0
    vector_length: int = 0
    index_bits: int = 0
    residual_bits: int = 0
    outlier_columns: int = 0
    outlier_length: int = 0
    outlier_bits: int = 0

    @property
    def fused(self) -> bool:
        """Whether the fused kernels take it."""
        return self.piece >= 4


@dataclass(frozen=True)
class Block:
    """What of a tile is compiled in, and how this GPU and call use it."""

    kernel: str
    outputs: int
    columns: int
    rows: int
    slices: int
    width: int  # of `sums.dealt`
    arranged: bool  # x has been through `kernels.arrange`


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
    shifted = not (format.table or format.float_codes) or format.zeros or format.offsets
    tiled = len(format.parts["codes"].shape) > 2
    piece = math.gcd(group, super_size, RUN)
    nibbles = (
        format.bits == 4
        and piece >= 8
        and not format.offsets
        and not (format.table and format.zeros)
        and format.zero_point < 16
    )
    lattice = LATTICES.get(format.lattice)
    return Constants(
        format.kind,
        format.scale_type,
        format.bits,
        group,
        super_size,
        format.zero_point,
        piece,
        shifted,
        tiled,
        nibbles,
        format.float_codes,
        format.narrow_type == "e4m3",
        point_length=lattice.length if lattice else 0,
        signed=bool(lattice and lattice.signed),
        index_bits=lattice.index_bits if lattice else 0,
    )


@functools.cache
def _points(lattice: str, device: torch.device) -> torch.Tensor:
    """Kept for good, since captured graphs and bound calls hold their address."""
    with torch.inference_mode(False):
        return torch.tensor(LATTICES[lattice].points, dtype=torch.int32, device=device)


@functools.lru_cache(maxsize=4096)
def compiled_in(record: Any) -> Any:
    """For a kernel, where a shape or an unrolled loop takes no plain int."""
    return dataclasses.replace(record, **{name: constexpr(value) for name, value in vars(record).items()})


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
    if fixed.point_length:
        tensors["points"] = _points(getattr(weight.format, "lattice", ""), weight.device)
    return kind(*map(tensors.get, kind._fields[:-2]), n, k), fixed
