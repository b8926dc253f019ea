"""A weight's format: what its tensors mean. docs/format.md is the long form."""

from __future__ import annotations

import dataclasses
import functools
import json
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import torch

from qsdk._errors import InvalidTypeError, InvalidValueError
from qsdk._spec.handling import VendorLayout, check_activations
from qsdk._spec.lattices import LATTICE_BLOCK, LATTICES
from qsdk._spec.packing import BLOCK, TILE, ceil_div
from qsdk._spec.resident import HANDLE_PARTS
from qsdk._spec.scales import ENCODINGS, NARROW

VERSION = 1
MAX_SIDE = 2**31 - 1
FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def check_float(name: str, dtype: object) -> None:
    if dtype not in FLOAT_DTYPES:
        raise InvalidTypeError(
            f"{name} has dtype {dtype}; convert it to torch.float32, torch.bfloat16 or torch.float16"
        )


class Part(NamedTuple):
    """One tensor of a weight."""

    shape: tuple[int, ...]
    dtype: torch.dtype  # what its bits mean
    rows: int = 0  # outputs covered by each index of its first dimension; 0 if all outputs share it

    @property
    def stored(self) -> tuple[tuple[int, ...], torch.dtype]:
        """Integers with the same bytes, which no cast of a model can round. Not int16: NCCL and gloo refuse it."""
        if self.dtype.itemsize != 2:
            return self.shape, torch.int32 if self.dtype == torch.float32 else self.dtype
        *lead, last = self.shape or (1,)
        return ((*lead, last * 2), torch.uint8) if last % 2 else ((*lead, last // 2), torch.int32)


@dataclass(frozen=True, kw_only=True)
class Format:
    """All that there is to know of a quantized weight, but for its values."""

    kind: ClassVar[str]
    part_names: ClassVar[tuple[str, ...]]  # every part that a weight of this kind may have, in the order of `parts`

    # How it is run. These two are never saved.
    layout: VendorLayout | None = None
    # "int8": the caller allows a product to quantize its input. "exact": it refuses even a declared rounding.
    activations: str = "float"

    shape: tuple[int, int]
    scheme: str  # a label: who chose the codes
    permuted: bool = False
    experts: int = 0  # if set, a stack of this many weights of `shape`, and every tensor has that first dimension

    # Derived once, because every call reads them.
    text: str = field(init=False, repr=False, compare=False)
    parts: dict[str, Part] = field(init=False, repr=False, compare=False)
    stored: tuple[tuple[str, tuple[int, ...], torch.dtype], ...] = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if len(self.shape) != 2:
            raise InvalidValueError(f"a weight's shape is [N, K], not {list(self.shape)}")
        object.__setattr__(self, "shape", tuple(self.shape))
        for name, side in zip("NK", self.shape, strict=True):
            _check_range(name, side, 1, MAX_SIDE)
        _check_range("experts", self.experts, 0, MAX_SIDE)
        check_activations(self.activations)
        self._check()
        if self.layout:
            parts = {name: Part(shape, getattr(torch, dtype)) for name, shape, dtype in self.layout.parts}
        else:
            own = self._parts() | ({"permutation": Part((self.shape[1],), torch.int32)} if self.permuted else {})
            parts = {name: own[name] for name in self.part_names if name in own}
            if self.experts:
                parts = {name: part._replace(shape=(self.experts, *part.shape)) for name, part in parts.items()}
        settings = {
            f.name: getattr(self, f.name)
            for f in dataclasses.fields(self)
            if f.init and getattr(self, f.name) != f.default
        }
        text = json.dumps({"version": VERSION, "kind": self.kind, **settings}, separators=(",", ":"))
        object.__setattr__(self, "text", text)
        object.__setattr__(self, "parts", parts)
        object.__setattr__(self, "stored", tuple((name, *p.stored) for name, p in parts.items()))

    def __reduce__(self) -> tuple[Any, ...]:
        return parse_format, (self.text,)

    @property
    def sizes(self) -> tuple[int, ...]:
        """[N, K], or for a stack [E, N, K]."""
        return (self.experts, *self.shape) if self.experts else self.shape

    @property
    def is_resident(self) -> bool:
        """Whether the weight is in a device's own memory."""
        return self.layout is not None and self.layout.parts == HANDLE_PARTS

    def as_saved(self) -> Format:
        plain = self.layout is None and self.activations == "float"
        return self if plain else dataclasses.replace(self, layout=None, activations="float")

    def _check(self) -> None:
        raise NotImplementedError

    def _parts(self) -> dict[str, Part]:
        raise NotImplementedError

    @property
    def features(self) -> frozenset[str]:
        """The options in use. A backend is offered the weight only if it declares them all."""
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class GroupedFormat(Format):
    """W[n, k] = scale[n, g] * (table[code[n, k]] - zero[n, g]) + offset[n, g], with g = k // group_size."""

    kind = "grouped"
    part_names = ("codes", "scales", "zeros", "offsets", "super_scales", "super_offsets", "table", "permutation")

    bits: int
    group_size: int
    scale_type: str
    zero_point: int = 0  # the zero of every group, when there is no `zeros` tensor
    table: bool = False
    zeros: bool = False
    offsets: bool = False
    super_size: int = 0  # if set, scales and offsets are of `narrow_type`, times a float shared by this many columns
    narrow_type: str = "int8"
    float_codes: bool = False  # with no table, a code stands for its value as an E4M3 float, and not as an integer
    lattice: str = ""  # if set, codes are stored by this one of LATTICES, and a scale is 2 * (a 4-bit field) + 1

    def _check(self) -> None:
        _check_range("bits", self.bits, 2, 8)
        _check_range("group_size", self.group_size, 1, self.shape[1])
        _check_range("zero_point", self.zero_point, 0, 0 if self.table or self.zeros else 2**self.bits - 1)
        _check_range("super_size", self.super_size, 0, MAX_SIDE)
        if self.scale_type not in ENCODINGS:
            raise InvalidValueError(f"scale_type {self.scale_type!r} is not one of {', '.join(ENCODINGS)}")
        if ENCODINGS[self.scale_type].powers_of_two and (self.offsets or self.super_size):
            raise InvalidValueError(f"{self.scale_type} scales go with neither offsets nor super-groups")
        if self.super_size % self.group_size:
            raise InvalidValueError(f"super_size={self.super_size} is not a multiple of group_size={self.group_size}")
        if self.narrow_type not in NARROW:
            raise InvalidValueError(f"narrow_type {self.narrow_type!r} is not one of {', '.join(NARROW)}")
        shifted, narrow = self.zeros or self.zero_point or self.offsets, self.narrow_type != "int8"
        if narrow and (shifted or not self.super_size):
            raise InvalidValueError(f"{self.narrow_type} scales need super-groups, and take neither zeros nor offsets")
        if self.float_codes and (shifted or self.table or self.bits != 8):
            raise InvalidValueError("float codes have 8 bits, and take no table, zeros or offsets")
        if self.lattice:
            self._check_lattice(plain=not (shifted or narrow))

    def _check_lattice(self, plain: bool) -> None:
        if self.lattice not in LATTICES:
            raise InvalidValueError(f"lattice {self.lattice!r} is not one of {', '.join(LATTICES)}")
        whole = self.super_size == LATTICE_BLOCK and self.shape[1] % LATTICE_BLOCK == 0
        if not (plain and whole and self.table and self.bits == 4 and self.group_size in (16, 32)):
            raise InvalidValueError(
                f"a lattice needs a table of 4 bits, groups of 16 or 32, whole super-groups of {LATTICE_BLOCK}, "
                "and neither zeros nor offsets"
            )

    def stretch(self, name: str) -> tuple[int, int]:
        """A part has, for every so many columns, so many entries."""
        if name == "codes":
            return (LATTICE_BLOCK, LATTICES[self.lattice].words) if self.lattice else (BLOCK, self.bits)
        return self.super_size if name.startswith("super_") else self.group_size * (8 if self.lattice else 1), 1

    def _parts(self) -> dict[str, Part]:
        n, k = self.shape

        def tiled(name: str, dtype: torch.dtype) -> Part:
            columns, entries = self.stretch(name)
            return Part((ceil_div(n, TILE), ceil_div(k, columns) * entries, TILE), dtype, TILE)

        real = ENCODINGS[self.scale_type].dtype
        narrow = torch.int32 if self.lattice else NARROW[self.narrow_type].dtype
        parts = {"codes": tiled("codes", torch.int32), "scales": tiled("scales", narrow if self.super_size else real)}
        if self.zeros:
            parts["zeros"] = tiled("zeros", torch.uint8)
        if self.offsets:
            parts["offsets"] = parts["scales"]
        if self.super_size:
            parts["super_scales"] = tiled("super_scales", real)
            if self.offsets:
                parts["super_offsets"] = parts["super_scales"]
        if self.table:
            parts["table"] = Part((2**self.bits,), torch.float32)
        return parts

    @property
    def features(self) -> frozenset[str]:
        used = {
            "table": self.table,
            "zeros": self.zeros,
            "offsets": self.offsets,
            "permutation": self.permuted,
            "super_scales": self.super_size,
            self.scale_type: ENCODINGS[self.scale_type].optional,
            f"{self.narrow_type}_scales": NARROW[self.narrow_type].optional,
            "float_codes": self.float_codes,
            "lattice": self.lattice,
        }
        return frozenset(name for name, present in used.items() if present)

    def __str__(self) -> str:
        details = [*[f"{self.bits} bits"] * (not self.lattice), f"groups of {self.group_size}", *sorted(self.features)]
        return f"{self.scheme} {list(self.sizes)} ({', '.join(details)}, {self.scale_type} scales)"


@dataclass(frozen=True, kw_only=True)
class CodebookFormat(Format):
    """W[n, k] = (centroid + residual)[n % vector_length] * column_scale[k] + column_offset[k].

    Each index picks the vectors for `vector_length` outputs of one column. The first `outlier_columns` stored
    columns have a table of their own, and the rest are shared out evenly among the codebooks.
    """

    kind = "codebook"
    part_names = (
        "indices", "centroids", "residuals", "outlier_indices", "outlier_centroids", "column_scales",
        "column_offsets", "permutation",
    )  # fmt: skip

    value_type: str
    codebooks: int
    vector_length: int
    index_bits: int
    residual_bits: int = 0
    outlier_columns: int = 0
    outlier_length: int = 0
    outlier_bits: int = 0
    normalized: bool = False  # there are column scales and offsets

    @property
    def codebook_columns(self) -> int:
        return (self.shape[1] - self.outlier_columns) // self.codebooks

    def _check(self) -> None:
        k = self.shape[1]
        _check_range("outlier_columns", self.outlier_columns, 0, k - 1)
        _check_range("codebooks", self.codebooks, 1, k)
        _check_range("vector_length", self.vector_length, 1, TILE)
        _check_range("index_bits", self.index_bits, 1, 16)
        _check_range("residual_bits", self.residual_bits, 0, 16)
        _check_range("outlier_length", self.outlier_length, *((1, TILE) if self.outlier_columns else (0, 0)))
        _check_range("outlier_bits", self.outlier_bits, *((1, 16) if self.outlier_columns else (0, 0)))
        if self.value_type not in map(dtype_name, FLOAT_DTYPES):
            raise InvalidValueError(f"value_type {self.value_type!r} is not float32, bfloat16 or float16")
        if (k - self.outlier_columns) % self.codebooks:
            raise InvalidValueError(f"{self.codebooks} codebooks cannot share {k - self.outlier_columns} columns")

    def _parts(self) -> dict[str, Part]:
        (n, k), real, length = self.shape, getattr(torch, self.value_type), self.vector_length
        words = ceil_div(self.codebook_columns * (self.index_bits + self.residual_bits), 32)
        parts = {"indices": Part((ceil_div(n, length), self.codebooks, words), torch.int32, length)}
        parts["centroids"] = Part((self.codebooks, 2**self.index_bits, length), real)
        if self.residual_bits:
            parts["residuals"] = Part((self.codebooks, 2**self.residual_bits, length), real)
        if self.outlier_columns:
            length, words = self.outlier_length, ceil_div(self.outlier_columns * self.outlier_bits, 32)
            parts["outlier_indices"] = Part((ceil_div(n, length), words), torch.int32, length)
            parts["outlier_centroids"] = Part((1, 2**self.outlier_bits, length), real)
        if self.normalized:
            parts["column_scales"] = parts["column_offsets"] = Part((k,), real)
        return parts

    @property
    def features(self) -> frozenset[str]:
        used = {
            "residuals": self.residual_bits,
            "outliers": self.outlier_columns,
            "column_norms": self.normalized,
            "permutation": self.permuted,
        }
        return frozenset(name for name, present in used.items() if present)

    def __str__(self) -> str:
        details = [f"{2**self.index_bits} vectors of {self.vector_length}", *sorted(self.features)]
        return f"{self.scheme} {list(self.sizes)} ({', '.join(details)}, {self.value_type} values)"


@functools.lru_cache(maxsize=1024)
def one_expert(format: Format) -> Format:
    return dataclasses.replace(format, experts=0)


def _check_range(name: str, value: object, low: int, high: int) -> None:
    if type(value) is not int or not low <= value <= high:
        raise InvalidValueError(f"{name}={value!r} must be an integer from {low} to {high}")


_KINDS: dict[str, type[Format]] = {kind.kind: kind for kind in (GroupedFormat, CodebookFormat)}


@functools.lru_cache(maxsize=4096)
def parse_format(text: str) -> Format:
    """The inverse of `Format.text`. What this release does not understand is refused by name."""
    try:
        settings = json.loads(text)
        version, kind = settings.pop("version"), settings.pop("kind")
        if version != VERSION or kind not in _KINDS:
            raise InvalidValueError(
                f"weight format version {version!r} of kind {kind!r} is unknown to this release, which reads "
                f"version {VERSION} of {', '.join(_KINDS)}; upgrade qsdk"
            )
        if "layout" in settings:
            backend, parts = settings["layout"]
            settings["layout"] = VendorLayout(backend, tuple((n, tuple(s), d) for n, s, d in parts))
        return _KINDS[kind](**settings)
    except InvalidValueError:
        raise
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise InvalidValueError(f"unreadable weight format {text[:200]!r}: {error}") from error
