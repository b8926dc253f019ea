"""The cases in which every option and size class of an operator meets every other. Real slips often need two.

The sizes are those of published models, or as near as the oracle can afford. A backend may decline a weight or a dtype,
and may have one kernel for a token and another for a prompt. So the pairs are covered for each of those apart.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from qsdk._conformance.case import CORE_WEIGHTS, DTYPES, Case
from qsdk._conformance.covering import Cost, Factors, Row, covering
from qsdk._conformance.recipes import ON_LATTICES, recipe

# Between them they have each option of a format. `_spelled_weights` has the pairs of those.
_WEIGHTS = (
    "int4-asym", "int8-asym", "int2", "int3-asym", "q5_0", "int7", "q4_1", "q4_k", "q6_k", "gptq", "bnb", "table4",
    "mxfp4", "nvfp4", "fp8", "iq2_xs", "iq3_s", "vptq-everything",
)  # fmt: skip
_PRODUCT: Factors = {
    "weight": CORE_WEIGHTS,
    "n": (24, 1, 64, 200, 576, 2880),
    "k": (100, 16, 256, 576, 1152, 4304),
    "group": (None, 16, 64, 128, -1),
    "dtype": tuple(DTYPES),
    "data": ("random", "exact", "outliers", "nan-row", "zero-groups"),
    "layout": ("contiguous", "transposed", "unaligned", "fenced"),
    "bias": (False, True),
    "activations": ("", "int8"),  # not "exact", which a plugin for the first release need not know
}
_ROUTED: Factors = {
    "lead": ((1, 1), (1, 8), (5, 2), (40, 4), (150, 1)),
    "experts": (2, 8, 60, 256),
    "choice": ("spread", "one-expert", "uneven", "far"),
}
_OPERATORS: dict[str, Factors] = {
    "dequantize": {"lead": ((),), "bias": (False,), "data": ("random", "exact", "zero-groups"), "activations": ("",)},
    "embedding": {"lead": ((1,), (2, 9), (300,)), "bias": (False,), "data": ("random", "exact"), "activations": ("",)},
    "gemv": {"lead": ((1,), (2,), (3,), (5,), (8,))},
    "linear": {"lead": ((9,), (16,), (37,), (2, 65), (520,))},
    "backward": {"lead": ((1,), (7,), (40,), (300,))},
    "matmul_experts": {**_ROUTED, "inputs": ("own", "shared")},
    "experts_backward": {**_ROUTED, "n": (24, 200), "k": (100, 576), "group": (None,), "bias": (False,)},
}

_TABLES = ("", "ordered", "prefix", "reused", "grown", "far")  # `blocks.py` says what each means
_STORED = ("", "in-fp32", "in-fp16", "in-bf16", "in-int8")
_HEADS: Factors = {"sharing": (1, 4, 7, 12, 32), "keys": (1, 2, 8), "size": (16, 64, 80, 128, 256)}
# The earlier tokens with the window, or a window would often hide a long past, or never be reached.
_REACHES = ((0, 0), (15, 0), (100, 0), (600, 0), (4200, 0), (40, 1), (100, 21), (300, 128), (1300, 1024), (50, 4096))
_STEP: Factors = {
    "weight": CORE_WEIGHTS,
    "k": (32, 88, 576),
    "data": ("random", "loud", "silent"),
    "bias": (False, True),
    "activations": ("", "int8"),
    "norms": ("", "post-norm", "no-norm+post-norm"),
    "factor": ("", "scaled"),
    "wanted": ("", "few-wanted"),
}
_NETWORK: Factors = {
    **_STEP,
    "inputs": ("", "joined", "beside-int8"),
    "gate": ("", "gelu", "clamped", "limited", "sloped"),
}
_STEPS: list[tuple[str, Factors]] = [
    ("write_cache", {
        "keys": (1, 3, 8), "size": (16, 80, 128, 576), "reach": ((0, 0), (15, 0), (100, 21)), "stored": _STORED,
        "table": _TABLES, "lengths": ("", "uneven"), "data": ("random", "loud", "silent"),
    }),
    ("attend", {
        **_HEADS, "reach": _REACHES, "stored": _STORED, "table": _TABLES, "lengths": ("", "uneven"),
        "scores": ("", "peaked"), "sink": ("", "sinks"), "cap": ("", "softcap"), "data": ("random", "loud"),
    }),
    ("attention", {
        **_STEP, "sharing": (1, 3, 12), "keys": (1, 2), "size": (16, 80, 128),
        "reach": ((5, 0), (0, 0), (600, 0), (100, 21)), "stored": ("", "in-fp16", "in-int8"),
        "table": ("", "prefix", "reused", "forked"), "lengths": ("", "uneven"), "sink": ("", "sinks"),
        "cap": ("", "softcap"), "inputs": ("", "joined", "keys-as-values", "beside-int8"),
        "head norms": ("", "head-norms", "head-norms+value-norm", "whole-norms"), "gate": ("", "gated"),
        "rope": ("", "part-turned"), "long rope": ("", "long"), "gain": ("", "period16"),
    }),
    ("feed_forward", {**_NETWORK, "inner": (32, 72, 300, 1100)}),
    ("feed_forward", {
        **_NETWORK, "k": (32, 88), "inner": (32, 72), "data": ("random",), "mixture": (
            "experts4+top1", "experts8+top2", "experts60+top4", "experts128+top8", "experts16+top4+groups4+kept2",
            "experts256+top8+groups8+kept4",
        ),
        "shares": ("", "sigmoid"), "sum": ("normalized", "unnormalized"),
        "choice": ("plain-choice", "biased-choice", "biased-choice+drifted", "biased-choice+sunk"),
        "shared": ("", "shared", "own-norms"),
    }),
    ("advance", {
        "sharing": (1, 2, 3), "keys": (1, 4), "size": (16, 64, 128), "values": (24, 128), "taps": (4, 1, 2),
        "scene": ("", "guessing"), "lengths": ("", "uneven"), "table": ("", "grown"),
        "data": ("random", "loud", "silent"),
    }),
]  # fmt: skip
_ONE_TOKEN, _SEVERAL = ((1, 1), (3, 1), (18, 1)), ((1, 2), (2, 5), (3, 17), (1, 140))
_DECODER: Factors = {
    "scene": ("growing", "guessing"),
    "dtype": ("fp32", "bf16"),
    "reach": ((13, 0), (40, 5), (0, 16)),
    "windows": ("", "mixed"),
    "caches": ("", "shared-keys", "recurrent"),
    "table": ("", "prefix", "reused"),
    "ends": ("", "head", "head+tied"),
    "layer inputs": ("", "inputs8"),
    "long rope": ("", "long"),
    "stored": ("", "in-fp16"),
}
# The largest that published models have of one size. Each meets every option, while the other sizes stay small.
_LARGEST_PRODUCTS = (("n", 18944), ("k", 18944))
_LARGEST_WEIGHTS = ("int4-asym", "q4_k", "gptq", "table4")
_LARGEST_STEPS: dict[str, Sequence[tuple[str, Any]]] = {
    "write_cache": (("keys", 40),),
    "attend": (("lead", (70, 2)), ("keys", 40), ("size", 576), ("sharing", 128)),
    "attention": (("lead", (70, 2)), ("keys", 32), ("size", 512), ("k", 5376)),
    "feed_forward": (("k", 5376),),
    "advance": (("keys", 16),),
}
_SIZES = ("n", "k", "experts", "keys", "size", "sharing", "inner", "values", "mixture", "reach")
_FIELDS = ("weight", "n", "k", "lead", "dtype", "group", "data", "layout", "bias", "experts")


@functools.cache
def pair_cases() -> tuple[Case, ...]:
    return (*_products(), *_spelled_weights(), *_steps())


def _products() -> Iterator[Case]:
    for operator, own in _OPERATORS.items():
        factors, cost = {**_PRODUCT, **own}, functools.partial(_product_cost, operator)
        others = {**factors, "weight": _WEIGHTS[:: 4 if operator == "experts_backward" else 1], "group": (None,)}
        others |= {"n": (24, 200, 576), "k": (256, 100, 1280), "data": ("random", "exact", "outliers")}
        small = {**factors, "weight": _LARGEST_WEIGHTS, "n": (8,), "k": (32,), "lead": factors["lead"][:2]}
        largest = _with_largest(_LARGEST_PRODUCTS, small | {"group": (None, -1), "data": ("random",)}, lambda row: 1)
        for seed, row in enumerate((*covering(factors, cost), *covering(others, cost, about="weight"), *largest)):
            words = "+".join(filter(None, (level for name, level in row.items() if name not in _FIELDS)))
            fields = {name: level for name, level in row.items() if name in _FIELDS}
            if case := Case("pairs", operator, routing=words, seed=seed % 3, **fields).varied():
                yield case


def _with_largest(sizes: Sequence[tuple[str, Any]], factors: Factors, cost: Cost) -> Iterator[Row]:
    """`cost` only says what is possible."""
    plain = {name: levels[:1] if name in _SIZES else levels for name, levels in factors.items()}
    for name, size in sizes:
        yield from covering({**plain, name: (size,)}, lambda row: None if cost(row) is None else 1, about=name)


def _product_cost(operator: str, row: Row) -> float | None:
    if (row["weight"] in ON_LATTICES and row["k"] % 256) or (operator == "embedding" and "vptq" in row["weight"]):
        return None
    rows = functools.reduce(int.__mul__, row["lead"], 1)
    weights = max(row["n"], 64) * row["k"] * min(row.get("experts", 1), 9 + row.get("experts", 1) // 16)
    return (weights + rows * (row["n"] + row["k"])) / 2**16


def _spelled_weights() -> Iterator[Case]:
    options: dict[str, Any] = {"bits": [f"bits{bits}" for bits in range(2, 9)]}
    options |= {name: ("", name) for name in ("table", "zeros", "offsets", "permuted", "super")}
    options["scales"] = ("bfloat16", "float16", "float32", "e8m0")

    def name_of(row: Row) -> str:
        return "-".join(filter(None, row.values()))

    calls = [("dequantize", ()), ("gemv", (1,)), ("linear", (19,)), ("embedding", (5,)), ("backward", (3,))]
    for row, dtype in zip(covering(options, lambda row: 1 if recipe(name_of(row)) else None), itertools.cycle(DTYPES)):
        for operator, lead in calls:
            yield Case("pairs", operator, name_of(row), 70, 288, lead, dtype, data="random", bias=operator == "linear")


def _steps() -> Iterator[Case]:
    for (operator, factors), leads, dtypes in itertools.product(
        _STEPS, (_ONE_TOKEN, _SEVERAL), (["fp32"], ["fp16", "bf16"])
    ):
        rows = covering({**factors, "lead": leads, "dtype": dtypes}, functools.partial(_step_cost, operator))
        yield from (_step_case(operator, row) for row in rows)
    for operator, factors in _STEPS:
        options = {**factors, "lead": ((1, 1), (2, 5)), "dtype": ("fp32", "bf16")}
        largest = _with_largest(_LARGEST_STEPS[operator], options, functools.partial(_step_cost, operator))
        yield from (_step_case(operator, row) for row in largest)
    for row in covering(_DECODER, lambda row: 1 if row["reach"][1] or not row["windows"] else None):
        yield _step_case("decoder", {**row, "lead": (2, 9), "bias": True})


def _step_case(operator: str, row: Row) -> Case:
    (earlier, window), words = row.get("reach", (0, 0)), list[str]()
    sized = {"heads": row.get("sharing", 1) * row["keys"]} if "keys" in row else {}
    for name, level in (*sized.items(), *row.items(), ("window", window)):
        if level and name not in (*_FIELDS, "reach", "sharing"):
            words.append(f"{name}{level}" if isinstance(level, int) else level)
    fields: Row = {"weight": "int4", "k": 32, "data": "random", **{name: row[name] for name in _FIELDS if name in row}}
    return Case("steps", operator, n=earlier, layout="fenced", routing="+".join(words) or "plain", **fields)


def _step_cost(operator: str, row: Row) -> float | None:
    """In rough proportion to the oracle's time."""
    (sequences, tokens), earlier, table = row["lead"], row.get("reach", (0, 0))[0], row.get("table")
    if (table == "prefix" and (sequences < 2 or earlier < 40)) or (table == "forked" and tokens < 17):
        return None
    if row.get("inputs") == "joined" and row.get("head norms") == "whole-norms":
        return None
    key_width, width = row.get("keys", 0) * row.get("size", 0), row.get("k", 0)
    heads = row.get("keys", 0) * row.get("sharing", 1)
    slots = sequences * (earlier + tokens + 16) + 16000 * (table == "far")
    if operator == "advance":
        return (sequences * tokens + 8) * heads * row["size"] * row["values"] / 2**17
    if operator == "feed_forward":
        used = (
            min(sequences * tokens * int(row.get("mixture", "top1").split("top")[1][0]), 40) if "mixture" in row else 1
        )
        return used * (row["inner"] * width + 4000 + 30 * sequences * tokens * (row["inner"] + width)) / 2**18
    attended = sequences * (earlier + tokens) * heads * (row["size"] + 4 * tokens)
    if operator == "attention":
        return (9 * attended + heads * row["size"] * (20 * width + 200 * sequences * tokens)) / 2**21
    return (slots * key_width + attended * (operator == "attend")) / 2**19
