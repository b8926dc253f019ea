"""The weights that the suite multiplies by: each scheme, and each further option of the spec."""

import dataclasses
import functools
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from qsdk._conformance.draws import Draws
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
_SPELLED = re.compile(r"bits([2-8])(-table)?(-zeros)?(-offsets)?(-permuted)?(-super)?-(float32|bfloat16|float16|e8m0)")


@functools.cache
def recipe(name: str) -> tuple[str, dict[str, Any]] | None:
    """One of RECIPES, or one that spells out its options, as `bits3-table-zeros-float16` does."""
    if not (found := _SPELLED.fullmatch(name)):
        return RECIPES.get(name)
    bits, table, zeros, offsets, permuted, wide, scale_type = found.groups()
    if scale_type == "e8m0" and (offsets or wide):
        return None
    options = {"table": bool(table), "zeros": bool(zeros), "offsets": bool(offsets), "permuted": bool(permuted)}
    zero_point = 0 if table or zeros else 2 ** (int(bits) - 1)
    sizes = {"bits": int(bits), "zero_point": zero_point, "super_size": 256 if wide else 0}
    return "int4", {**options, **sizes, "scale_type": scale_type}


def _known(name: str) -> tuple[str, dict[str, Any]]:
    found = recipe(name)
    assert found, name
    return found


def recipe_format(name: str, n: int, k: int, group: int | None = None) -> Format:
    scheme, changes = _known(name)
    if scheme == "vptq":
        options = {"codebooks": 1, **changes}
        if "outlier_columns" in options and k > 16:
            options["outlier_columns"] += (k - options["outlier_columns"]) % options["codebooks"]
        else:
            options.update(codebooks=1, outlier_columns=0, outlier_length=0, outlier_bits=0)
        return CodebookFormat(shape=(n, k), scheme="vptq", **options)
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


def make_weight(name: str, format: Format, data: str, seed: int) -> QuantizedWeight:
    """Draws codes and scales directly, so that no case leans on the quantizer."""
    if isinstance(format, GroupedFormat):
        weight = _grouped(format, scheme_table(_known(name)[0]), data, Draws(seed))
    else:
        weight = _codebook(format, data, Draws(seed))
    return _rescaled(weight, _LARGEST_REALS[data]) if data in _LARGEST_REALS else weight


def repeated(weights: Sequence[QuantizedWeight], count: int) -> QuantizedWeight:
    """A stack that has them in turn."""
    turns = torch.arange(count) % len(weights)
    tensors = {name: torch.stack([own.tensors[name] for own in weights])[turns] for name in weights[0].tensors}
    return QuantizedWeight(dataclasses.replace(weights[0].format, experts=count), tensors, weights[0].dtype)


def _rescaled(weight: QuantizedWeight, limit: float) -> QuantizedWeight:
    """Each tensor of reals is multiplied by a power of two, which brings its largest to just under `limit`."""
    tensors = dict(weight.tensors)
    for name in tensors.keys() - {"table", "column_scales"}:
        if (part := weight.part(name)).is_floating_point():
            tensors[name] = (part.float() * (limit / part.abs().max().float()).log2().floor().exp2()).to(part.dtype)
    return QuantizedWeight(weight.format, tensors, weight.dtype)


def _codebook(format: Format, data: str, draws: Draws) -> QuantizedWeight:
    def draw(name: str, part: Part) -> Tensor:
        if name == "permutation":
            return draws.of(name).order(format.shape[1]).int()
        if not part.dtype.is_floating_point:  # any bits are valid indices
            return torch.from_numpy(draws.of(name).words(*part.shape).view("int32"))
        if data in EXACT_DATA:
            return (draws.of(name).integers(-4, 5, *part.shape) / 4).to(part.dtype)
        return draws.of(name).normal(*part.shape).div(2).to(part.dtype)

    return QuantizedWeight(format, {name: draw(name, part) for name, part in format.parts.items()}, torch.float32)


_LARGEST_REALS = {"subnormal-scales": 2.0**-14, "largest-scales": 65000.0, "largest-inputs": 2.0**-17}  # for float16
# With these, every weight fits bfloat16 and every sum float32, so there is exactly one right answer.
EXACT_DATA = ("exact", "overflow", "cancelling", "long-sum", "nan-row", "inf-row", "sparse", "past-float16")


def _grouped(format: GroupedFormat, table: Tensor | None, data: str, draws: Draws) -> QuantizedWeight:
    (n, k), top, exact = format.shape, 2**format.bits, data in EXACT_DATA
    groups, encoding = ceil_div(k, format.group_size), ENCODINGS[format.scale_type]

    def integers(name: str, low: int, high: int, length: int = groups) -> Tensor:
        return draws.of(name).integers(low, high, n, length)

    def reals(name: str, length: int = groups) -> Tensor:
        """Positive, and small enough that a weight is near 1 at most."""
        values = 2.0 ** integers(f"{name} power", -2, 1, length)
        if not exact and not encoding.powers_of_two:
            values *= 0.5 + draws.of(name).uniform(n, length)
        return values / (1 if table is not None and table.max() == 1 else top)

    def floats(name: str, length: int) -> Tensor:
        """E4M3 bytes of either sign. Exact ones are 2 to 14, and the others any number, subnormal too."""
        sizes = 2 * integers(name, 32, 44, length) if exact else integers(name, 0, 127, length)
        return sizes + 128 * integers(f"{name} sign", 0, 2, length)

    if format.table and table is None:
        table = draws.of("table").order(top).float() - top // 2
        # A real lattice has whole levels, which a backend may treat apart. Only the permuted one goes without.
        whole = exact or (format.lattice and not format.permuted)
        table += 0 if whole else draws.of("fractions").uniform(top)
    if format.float_codes:
        codes = floats("codes", k)
    elif table is None or not exact:
        codes = integers("codes", 0, top, k)
    else:
        usable = (table * 2 % 1 == 0).nonzero()[:, 0]
        codes = usable[integers("codes", 0, len(usable), k)]
    parts = {"codes": codes, **({"zeros": integers("zeros", 0, top)} if format.zeros else {})}
    signs = 1 if encoding.powers_of_two else 2 * integers("signs", 0, 2) - 1
    # An exact offset is a small multiple of its scale.
    multiples = integers("multiples", -min(top, 16), 1) if format.offsets else 0
    wide = reals("super", ceil_div(k, format.super_size)) if format.super_size else torch.empty(0)
    if format.narrow_type == "e4m3":
        parts["scales"], parts["super_scales"] = floats("scales", groups), wide / (8 if exact else 128)
    elif format.lattice:
        parts["scales"], parts["super_scales"] = integers("scales", 0, 4 if exact else 16), wide / (4 if exact else 16)
    elif format.super_size:
        parts["scales"] = 2 ** integers("scales", 0, 3) * signs if exact else integers("scales", -128, 128)
        parts["offsets"] = parts["scales"] * multiples if exact else integers("offsets", -128, 128)
        parts["super_scales"] = wide / (4 if exact else 128)
        parts["super_offsets"] = wide / 2 if exact else reals("super offsets", wide.shape[1]) / 32
    else:
        parts["scales"] = reals("scales") * signs
        parts["offsets"] = (parts["scales"] if exact or not format.offsets else reals("offsets")) * multiples
    if data == "one-sign":  # as the quantizer makes for a group that is all on one side of zero
        parts["zeros"], parts["scales"] = integers("zeros", top - 1, max(top, 128)), parts["scales"] / 8
    elif data == "far-zeros":
        parts["zeros"], parts["scales"] = integers("zeros", 128, 256), parts["scales"] / 16
    elif data in ("far-scales", "uneven-scales"):  # from output to output, or from group to group
        parts["scales"] *= 2.0 ** (integers(data, -100, 70, 1) if data == "far-scales" else integers(data, -12, 9))
    elif data in ("large-table", "small-table") and table is not None:
        factor = 2.0 ** (15 if data == "large-table" else -22)
        table, parts["scales"] = table * factor, parts["scales"] / factor
    _shape_for(data, parts, format)

    tensors = {"table": table, "permutation": draws.of("permutation").order(k).int() if format.permuted else None}
    for name, part in format.parts.items():
        if format.lattice and name == "codes":  # any bits are valid
            tensors[name] = tile(torch.from_numpy(draws.of(name).words(n, part.shape[1]).view("int32")))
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
        parts["zeros"] = torch.full(scales.shape, top // 2)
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
