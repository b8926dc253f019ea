"""ggml's block types as formats of the spec, with the limits that their blocks set on a weight's parts."""

import dataclasses
from dataclasses import dataclass

from qsdk._spec.format import Format, GroupedFormat
from qsdk._spec.tables import E2M1, IQ1, IQ2, IQ3_S, IQ3_XXS, IQ4_NL

SHORT, LONG = 32, 256  # columns in a block


@dataclass(frozen=True)
class GgmlType:
    name: str
    size: int  # bytes in a block
    bits: int
    group_size: int = 32
    zero_point: int = 0
    offsets: bool = False
    table: tuple[float, ...] | None = None
    scale_type: str = "float16"
    narrow: tuple[int, int] | None = None  # in a long block, the least and the most that a group's factor may be
    lattice: str = ""
    even_signs: bool = False  # of eight signs it stores seven, and the last makes the number of minuses even
    stand_in: str = "iq4_nl"  # for rows that are no multiple of a long block; llama.cpp's choice

    @property
    def values(self) -> int:
        """Columns in a block."""
        return LONG if self.narrow else SHORT

    def format(self, shape: tuple[int, int], permuted: bool = False) -> GroupedFormat:
        return GroupedFormat(
            shape=shape,
            scheme=self.name,
            permuted=permuted,
            bits=self.bits,
            group_size=min(self.group_size, shape[1]),
            scale_type=self.scale_type,
            zero_point=self.zero_point,
            table=self.table is not None,
            offsets=self.offsets,
            super_size=LONG if self.narrow else 0,
            lattice=self.lattice,
        )

    def fitting(self, columns: int) -> "GgmlType":
        """This type, or its stand-in if rows of that length are not whole blocks."""
        return TYPES[self.stand_in] if self.narrow and columns % LONG else self

    def has_layout_of(self, format: Format) -> bool:
        """Whatever its label."""
        if format.shape[1] % self.values:
            return False
        plain = dataclasses.replace(format.as_saved(), scheme=self.name, experts=0)
        return plain == self.format(format.shape, format.permuted)

    def bytes_for(self, weights: int) -> int:
        return weights // self.values * self.size


def _on_lattice(name: str, size: int, group_size: int, table: tuple[float, ...], even_signs: bool) -> GgmlType:
    lattice, most = ("iq1", 7) if table is IQ1 else (name, 15)
    return GgmlType(name, size, 4, group_size, table=table, narrow=(0, most), lattice=lattice, even_signs=even_signs)


TYPES = {
    kind.name: kind
    for kind in (
        GgmlType("q4_0", 18, 4, zero_point=8),
        GgmlType("q4_1", 20, 4, offsets=True),
        GgmlType("q5_0", 22, 5, zero_point=16),
        GgmlType("q5_1", 24, 5, offsets=True),
        GgmlType("q8_0", 34, 8, zero_point=128),
        GgmlType("q2_k", 84, 2, 16, offsets=True, narrow=(0, 15)),
        GgmlType("q3_k", 110, 3, 16, zero_point=4, narrow=(-32, 31)),
        GgmlType("q4_k", 144, 4, offsets=True, narrow=(0, 63), stand_in="q5_0"),
        GgmlType("q5_k", 176, 5, offsets=True, narrow=(0, 63), stand_in="q5_1"),
        GgmlType("q6_k", 210, 6, 16, zero_point=32, narrow=(-128, 127), stand_in="q8_0"),
        _on_lattice("iq1_s", 50, 32, IQ1, even_signs=False),
        _on_lattice("iq1_m", 56, 16, IQ1, even_signs=False),
        _on_lattice("iq2_xxs", 66, 32, IQ2, even_signs=True),
        _on_lattice("iq2_xs", 74, 16, IQ2, even_signs=True),
        _on_lattice("iq2_s", 82, 16, IQ2, even_signs=False),
        _on_lattice("iq3_xxs", 98, 32, IQ3_XXS, even_signs=True),
        _on_lattice("iq3_s", 110, 32, IQ3_S, even_signs=False),
        GgmlType("iq4_xs", 136, 4, table=IQ4_NL, narrow=(-32, 31)),
        GgmlType("iq4_nl", 18, 4, table=IQ4_NL),
        GgmlType("mxfp4", 17, 4, table=E2M1, scale_type="e8m0"),
    )
}


def type_of(format: Format) -> GgmlType | None:
    """The one whose label and layout it has."""
    kind = TYPES.get(format.scheme)
    return kind if kind and kind.has_layout_of(format) else None
