"""The weights that the suite multiplies by: each scheme, and each further option of the spec."""

import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor

from qsdk._spec.format import CodebookFormat, Format, GroupedFormat, Part
from qsdk._spec.lattices import LATTICE_BLOCK
from qsdk._spec.packing import ceil_div, pack_bits, tile
from qsdk._spec.scales import ENCODINGS
from qsdk._spec.schemes import SCHEMES, scheme_format, scheme_table
from qsdk._spec.weight import QuantizedWeight

_HALF = {"scale_type": "float16"}
_ASYMMETRIC = {"zeros": True, "zero_point": 0}
_OFFSETS = {"offsets": True, "zero_point": 0, **_HALF}
_SUPER = {"super_size": 256, **_HALF}

# name -> the scheme that it starts from, and what it changes in that scheme's format
RECIPES: dict[str, tuple[str, dict[str, Any]]] = {
    **{name: (name, {}) for name in SCHEMES},
    **{f"{name}-asym": (name, _ASYMMETRIC) for name in ("int2", "int3", "int4", "int8")},
    "bnb": ("nf4", {"group_size": 64, "scale_type": "float32"}),
    "gptq": ("int4", {"group_size": 64, "permuted": True, **_ASYMMETRIC, **_HALF}),
    "gptq8": ("int8", {"permuted": True, **_ASYMMETRIC, **_HALF}),
    "q4_0": ("int4", _HALF),
    "q4_1": ("int4", _OFFSETS),
    "q5_0": ("int4", {"bits": 5, "zero_point": 16, **_HALF}),
    "q2_k": ("int2", {"group_size": 16, **_OFFSETS, **_SUPER}),
    "q3_k": ("int3", {"group_size": 16, **_SUPER}),
    "q4_k": ("int4", {**_OFFSETS, **_SUPER}),
    "q5_k": ("int4", {"bits": 5, **_OFFSETS, **_SUPER}),
    "q6_k": ("int4", {"bits": 6, "zero_point": 32, "group_size": 16, **_SUPER}),
    "int7": ("int4", {"bits": 7, "zero_point": 50}),
    "int4-zero3": ("int4", {"zero_point": 3}),
    "table3": ("int3", {"table": True, "zero_point": 0}),
    "table4": ("int4", {"table": True, "zero_point": 0}),
    "table2": ("int2", {"table": True, "zero_point": 0}),
    "table8": ("int8", {"table": True, "zero_point": 0}),
    "int4-wide": ("int4", {"scale_type": "float32", **_ASYMMETRIC}),
    "int8-e8m0": ("int8", {"scale_type": "e8m0", "group_size": 32}),
    "fp8-block": ("fp8", {"group_size": 128, "scale_type": "float32"}),
    "mlx6": ("int4", {"bits": 6, "group_size": 64, **_OFFSETS}),
    "everything": ("int4", {"table": True, "permuted": True, **_ASYMMETRIC, **_OFFSETS, **_SUPER}),
    "vptq": ("vptq", {"vector_length": 8, "index_bits": 8, "value_type": "float16"}),
    "vptq-65536": ("vptq", {"vector_length": 2, "index_bits": 16, "residual_bits": 16, "value_type": "bfloat16"}),
    "vptq-everything": (
        "vptq",
        {"vector_length": 6, "index_bits": 9, "residual_bits": 4, "codebooks": 3, "value_type": "float32"}
        | {"outlier_columns": 5, "outlier_length": 20, "outlier_bits": 5, "normalized": True, "permuted": True},
    ),
}

ANY_DEPTH = list(RECIPES)
# With a K that is not whole blocks, these come out as plain codes.
ON_LATTICES = {
    name: ("int4", {"table": True, "zero_point": 0, "lattice": lattice, "group_size": group, **_SUPER})
    for name, lattice, group in (
        ("iq1_s", "iq1", 32), ("iq1_m", "iq1", 16), ("iq2_xxs", "iq2_xxs", 32), ("iq2_xs", "iq2_xs", 16),
        ("iq2_s", "iq2_s", 16), ("iq3_xxs", "iq3_xxs", 32), ("iq3_s", "iq3_s", 32), ("iq3-permuted", "iq3_s", 16),
    )
}  # fmt: skip
ON_LATTICES["iq3-permuted"][1]["permuted"] = True
RECIPES.update(ON_LATTICES)


def recipe_format(name: str, n: int, k: int, group: int | None = None) -> Format:
    if RECIPES[name][0] == "vptq":
        options = {"codebooks": 1, **RECIPES[name][1]}
        if "outlier_columns" in options and k > 16:
            options["outlier_columns"] += (k - options["outlier_columns"]) % options["codebooks"]
        else:
            options.update(codebooks=1, outlier_columns=0, outlier_length=0, outlier_bits=0)
        return CodebookFormat(shape=(n, k), scheme="vptq", **options)
    scheme, changes = RECIPES[name]
    base = scheme_format((n, k), scheme, group or changes.get("group_size"))
    changes = {**changes, "group_size": base.group_size}
    if changes.get("super_size", 0) % base.group_size:  # K is shorter than one group
        changes["super_size"] = base.group_size
    if k % LATTICE_BLOCK or base.group_size not in (16, 32):
        changes.pop("lattice", None)
    return dataclasses.replace(base, scheme=name if changes.keys() - {"group_size", "zeros"} else scheme, **changes)


@functools.cache
def bits_of(name: str) -> int | None:
    return getattr(recipe_format(name, 64, 256), "bits", None)


def make_weight(name: str, format: Format, data: str, generator: torch.Generator) -> QuantizedWeight:
    """Draws codes and scales directly, so that no case leans on the quantizer."""
    if isinstance(format, GroupedFormat):
        weight = _grouped(format, scheme_table(RECIPES[name][0]), data, generator)
    else:
        weight = _codebook(format, data, generator)
    return _rescaled(weight, _LARGEST_REALS[data]) if data in _LARGEST_REALS else weight


def _rescaled(weight: QuantizedWeight, limit: float) -> QuantizedWeight:
    """Each tensor of reals is multiplied by a power of two, which brings its largest to just under `limit`."""
    tensors = dict(weight.tensors)
    for name in tensors.keys() - {"table", "column_scales"}:
        if (part := weight.part(name)).is_floating_point():
            tensors[name] = (part.float() * (limit / part.abs().max().float()).log2().floor().exp2()).to(part.dtype)
    return QuantizedWeight(weight.format, tensors, weight.dtype)


def _codebook(format: Format, data: str, generator: torch.Generator) -> QuantizedWeight:
    def draw(name: str, part: Part) -> Tensor:
        if name == "permutation":
            return torch.randperm(format.shape[1], generator=generator).int()
        if not part.dtype.is_floating_point:  # any bits are valid indices
            return torch.randint(-(2**31), 2**31, part.shape, generator=generator).int()
        if data in EXACT_DATA:
            return (torch.randint(-4, 5, part.shape, generator=generator) / 4).to(part.dtype)
        return torch.randn(part.shape, generator=generator).div(2).to(part.dtype)

    return QuantizedWeight(format, {name: draw(name, part) for name, part in format.parts.items()}, torch.float32)


_LARGEST_REALS = {"subnormal-scales": 2.0**-14, "largest-scales": 65000.0, "largest-inputs": 2.0**-17}  # for float16
# With these, every weight fits bfloat16 and every sum float32, so there is exactly one right answer.
EXACT_DATA = ("exact", "overflow", "cancelling", "long-sum", "nan-row", "inf-row", "sparse", "past-float16")


def _grouped(format: GroupedFormat, table: Tensor | None, data: str, generator: torch.Generator) -> QuantizedWeight:
    (n, k), top, exact = format.shape, 2**format.bits, data in EXACT_DATA
    groups, encoding = ceil_div(k, format.group_size), ENCODINGS[format.scale_type]

    def integers(low: int, high: int, length: int = groups) -> Tensor:
        return torch.randint(low, high, (n, length), generator=generator)

    def reals(length: int) -> Tensor:
        """Positive, and small enough that a weight is near 1 at most."""
        values = 2.0 ** integers(-2, 1, length)
        if not exact and not encoding.powers_of_two:
            values *= 0.5 + torch.rand(n, length, generator=generator)
        return values / (1 if table is not None and table.max() == 1 else top)

    def floats(length: int) -> Tensor:
        """E4M3 bytes of either sign. Exact ones are 2 to 14, and the others any number, subnormal too."""
        sizes = 2 * integers(32, 44, length) if exact else integers(0, 127, length)
        return sizes + 128 * integers(0, 2, length)

    if format.table and table is None:
        table = torch.randperm(top, generator=generator).float() - top // 2
        # A real lattice has whole levels, which a backend may treat apart. Only the permuted one goes without.
        whole = exact or (format.lattice and not format.permuted)
        table += 0 if whole else torch.rand(top, generator=generator)
    usable = torch.arange(top) if table is None or not exact else (table * 2 % 1 == 0).nonzero()[:, 0]
    parts = {"codes": usable[integers(0, len(usable), k)], "zeros": integers(0, top)}
    signs = 1 if encoding.powers_of_two else 2 * integers(0, 2) - 1
    multiples = integers(-min(top, 16), 1)  # an exact offset is a small multiple of its scale
    if format.float_codes:
        parts["codes"] = floats(k)
    if format.narrow_type == "e4m3":
        parts["scales"], parts["super_scales"] = (
            floats(groups),
            reals(ceil_div(k, format.super_size)) / (8 if exact else 128),
        )
    elif format.lattice:
        parts["scales"], parts["super_scales"] = (
            integers(0, 4 if exact else 16),
            reals(k // LATTICE_BLOCK) / (4 if exact else 16),
        )
    elif format.super_size:
        wide = reals(ceil_div(k, format.super_size)) / (4 if exact else 128)
        parts["scales"] = 2 ** integers(0, 3) * signs if exact else integers(-128, 128)
        parts["offsets"] = parts["scales"] * multiples if exact else integers(-128, 128)
        parts["super_scales"], parts["super_offsets"] = wide, 2 * wide if exact else reals(wide.shape[1]) / 32
    else:
        parts["scales"] = reals(groups) * signs
        parts["offsets"] = (parts["scales"] if exact else reals(groups)) * multiples
    if data == "one-sign":  # as the quantizer makes for a group that is all on one side of zero
        parts["zeros"], parts["scales"] = integers(top - 1, max(top, 128)), parts["scales"] / 8
    elif data == "far-zeros":
        parts["zeros"], parts["scales"] = integers(128, 256), parts["scales"] / 16
    elif data in ("far-scales", "uneven-scales"):  # from output to output, or from group to group
        parts["scales"] *= 2.0 ** (integers(-100, 70, 1) if data == "far-scales" else integers(-12, 9))
    elif data in ("large-table", "small-table") and table is not None:
        factor = 2.0 ** (15 if data == "large-table" else -22)
        table, parts["scales"] = table * factor, parts["scales"] / factor
    _shape_for(data, parts, format)

    tensors = {"table": table, "permutation": torch.randperm(k, generator=generator).int()}
    for name, part in format.parts.items():
        if format.lattice and name == "codes":  # any bits are valid
            tensors[name] = tile(integers(-(2**31), 2**31, part.shape[1]).int())
        elif format.lattice and name == "scales":
            tensors[name] = tile(pack_bits(parts[name], 4)[:, : part.shape[1]])
        elif name == "codes":
            tensors[name] = tile(pack_bits(parts[name], format.bits))
        elif name in parts:
            encoded = name != "zeros" and part.dtype == encoding.dtype
            tensors[name] = tile(encoding.encode(parts[name]) if encoded else parts[name].to(part.dtype))
    return QuantizedWeight(format, tensors, torch.float32)


def _shape_for(data: str, parts: dict[str, Tensor], format: GroupedFormat) -> None:
    """The weights of the numerics cases."""
    scales, top = parts["scales"], 2**format.bits
    if data in ("overflow", "cancelling", "long-sum"):
        # The two ends of the range, in step with the input's signs, so that every term adds to the sum.
        parts["codes"][:, 0::2], parts["codes"][:, 1::2] = top - 1, 0
        parts["zeros"][:] = top // 2
        scales[:] = 2.0 ** (-9 if data == "overflow" else 0) / (1 if format.table else top // 2)
    elif data == "extreme-codes":
        parts["codes"][0::2], parts["codes"][1::2] = top - 1, 0
    elif data == "sparse":
        kept = parts["codes"][:, 5::32].clone()
        parts["codes"][:] = 7  # NF4's zero
        parts["codes"][:, 5::32] = kept
    elif data == "zero-groups":
        scales[::2], scales[:, ::3] = 0, 0
    elif data in ("tiny", "huge-weights", "faint-inputs"):
        scales *= 2.0 ** (-21 if data == "tiny" else 19)
