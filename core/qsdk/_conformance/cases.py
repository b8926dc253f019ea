"""The case list. A case describes work; `operands` makes its data and `checks` runs it."""

import functools
import itertools
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from qsdk._conformance.recipes import RECIPES, bits_of
from qsdk._spec.schemes import SCHEMES

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}
PRODUCTS = ("gemv", "matmul_4bit")
CORE_WEIGHTS = ("nf4", "int4", "int8")
LAYOUTS = ("transposed", "stepped", "padded", "last-token", "expanded", "unaligned", "fenced", "fenced-front")
LIFECYCLE = (
    "repeat", "refill", "move", "cast", "save", "copy", "meta", "prepare", "free", "inference-mode", "autocast",
    "threads", "compile", "export", "offload", "stream", "graph", "second-device",
)  # fmt: skip


@dataclass(frozen=True)
class Case:
    category: str
    operator: str  # as `checks.py` and `experts.py` name them, or one of LIFECYCLE in that category
    weight: str = "nf4"  # a key of RECIPES
    n: int = 72
    k: int = 160
    lead: tuple[int, ...] = (3,)  # the input's shape without its last dimension
    dtype: str = "bf16"
    group: int | None = None
    data: str = "exact"
    layout: str = "contiguous"
    bias: bool = False
    seed: int = 0
    routing: str = ""  # which experts the tokens choose; `lead` is then (tokens, experts for each)

    @functools.cached_property
    def id(self) -> str:
        group = {None: "", -1: "-row"}.get(self.group, f"-g{self.group}")
        rows = "" if self.operator == "dequantize" else f"m{'x'.join(map(str, self.lead)) or 'none'}-"
        options = [self.dtype, self.data, self.layout, self.routing, "bias" * self.bias]
        options.append(f"seed{self.seed}" * bool(self.seed))
        tail = "-".join(option for option in options if option not in ("", "contiguous"))
        return f"{self.category}/{self.operator}/{self.weight}{group}/{rows}n{self.n}-k{self.k}/{tail}"

    @property
    def required(self) -> bool:
        """Whether a backend may not decline it. A test pins this set for each API version."""
        return (
            self.category in ("shape", "layout", "dtype", "numerics")
            and self.operator in ("dequantize", "gemv", "matmul_4bit", "linear")
            and self.weight in CORE_WEIGHTS
            and self.dtype != "fp32"
        )


def _grid(category: str, **axes: Any) -> Iterator[Case]:
    """Every combination of the axes given as lists. `size` stands for (n, k)."""
    lists = {name: values if isinstance(values, list) else [values] for name, values in axes.items()}
    for values in itertools.product(*lists.values()):
        fields = dict(zip(lists, values, strict=True))
        if "size" in fields:
            fields["n"], fields["k"] = fields.pop("size")
        if fields["operator"] == "dequantize":
            fields.update(lead=(), bias=False)
        if fields["operator"] == "matmul_4bit" and bits_of(fields["weight"]) != 4:
            fields["operator"] = "linear"
        yield Case(category, **fields)


def _rows(*counts: int) -> list[tuple[int, ...]]:
    return [(count,) for count in counts]


def _edges(*sizes: int) -> list[int]:
    return [size + step for size in sizes for step in (-1, 0, 1)]


def _kernels(category: str, few: int = 2, many: int = 37, **axes: Any) -> Iterator[Case]:
    """The three operators, each at a row count that reaches the kernel it stands for."""
    yield from _grid(category, operator="dequantize", **axes)
    yield from _grid(category, operator="gemv", lead=(few,), **axes)
    yield from _grid(category, operator="matmul_4bit", lead=(many,), **axes)


def _standard() -> Iterator[Case]:
    core, products, dtypes, halves = list(CORE_WEIGHTS), list(PRODUCTS), list(DTYPES), ["fp16", "bf16"]
    both = ["exact", "random"]

    yield from _kernels("dtype", weight=list(SCHEMES), dtype=dtypes, data=both, bias=[False, True], k=288)
    yield from _kernels("dtype", few=1, many=5, weight=core, dtype=dtypes, data=both, size=(128, 128))

    # Every small row count, and both sides of each at which kernels tend to change.
    yield from _grid("shape", operator="gemv", weight=core, dtype=dtypes, lead=_rows(*range(1, 10), 16, 17, 33))
    counts = _rows(*range(1, 35), *_edges(48, 64, 128, 256), 512, 577)
    yield from _grid("shape", operator="matmul_4bit", weight=core, dtype=dtypes, lead=counts, bias=True)
    leads = [(), (0,), (2, 0), *((1, t) for t in range(1, 8)), (4, 1), (2, 3), (2, 2, 3), (3, 11)]
    yield from _grid("shape", operator=products, weight=core, dtype=halves, lead=leads, size=(64, 256))
    # Both sides of every edge of a word, a block, a group and a tile.
    widths = [(n, 96) for n in (1, 2, *_edges(8, 16, 32, 64, 128, 256))]
    depths = [(40, k) for k in (1, 2, 100, *_edges(8, 16, 32, 64, 128, 256, 512), 1025)]
    yield from _kernels("shape", weight=core, dtype=halves, size=widths + depths, bias=True)
    yield from _kernels("shape", few=1, weight="nf4", dtype="fp32", size=widths + depths)

    yield from _kernels("layout", weight=core, dtype=dtypes, layout=list(LAYOUTS[5:]), size=(70, 100), bias=True)
    yield from _kernels("layout", weight=core, dtype=halves, layout=list(LAYOUTS[5:]), size=(64, 128))
    strided = {"layout": list(LAYOUTS[:5]), "lead": _rows(1, 4, 35), "bias": True}
    yield from _grid("layout", operator=products, weight=core, dtype=dtypes, **strided)

    yield from _kernels("numerics", weight=[*core, "int4-asym"], dtype=dtypes, data=["zero-groups", "tiny"])
    for data, chosen, k in (
        (["overflow", "cancelling", "huge-weights"], ["fp16"], 1024),
        (["long-sum"], halves, 4128),
        (["huge-inputs", "tiny-inputs"], ["bf16", "fp32"], 256),
        (["nan-row", "inf-row", "outliers", "positive"], dtypes, 288),
        (["random"], dtypes, 2048),
    ):
        for operator, rows in (("gemv", 3), ("matmul_4bit", 35)):
            weights = [*core, "int4-asym"]
            yield from _grid("numerics", operator=operator, weight=weights, dtype=chosen, data=data, k=k, lead=(rows,))

    # Every option of the spec, and every kind of group.
    others = [name for name in RECIPES if name not in SCHEMES]
    yield from _kernels("format", weight=others, dtype=dtypes, data=both, size=(70, 544), bias=True)
    yield from _kernels("format", few=1, weight=list(RECIPES), size=[(129, 77), (64, 256)], layout="fenced")
    far = ["int2-asym", "int3-asym", "int4-asym", "gptq"]
    yield from _kernels("format", weight=far, dtype=dtypes, data="one-sign", size=(64, 256))
    yield from _kernels("format", weight=core, dtype=["bf16", "fp32"], data="faint-inputs")
    groups = [8, 16, 32, 64, 128, 256, -1]
    yield from _kernels("format", weight=[*core, "int4-asym"], group=groups, dtype=dtypes, size=(66, 576))
    yield from _kernels("format", few=1, weight=["nf4", "int3", "int8-asym"], group=[1, 4, 7, 24, 48, 96, 100], k=300)
    yield from _grid("format", operator="embedding", weight=[*core, "q4_k", "gptq"], dtype=dtypes, lead=(2, 9), n=200)

    # Inputs far apart in size must each keep their own precision.
    linear = functools.partial(_grid, "format", operator="linear", k=544)
    yield from linear(weight=list(RECIPES), data="spread", lead=_rows(1, 7, 19))
    yield from linear(
        weight=["int4", "q4_k", "q6_k"], data=["tiny-inputs", "huge-inputs", "outliers"], dtype="fp32", lead=(1,)
    )
    yield from linear(weight=list(RECIPES), data=both, dtype="fp32", lead=(1,), bias=True)
    yield from linear(weight="nf4", data="sparse", dtype=["bf16", "fp32"], lead=_rows(1, 7, 19))

    int8 = functools.partial(_grid, "int8", operator="linear")  # activations="int8"
    rounded = [*core, "int4-asym", "int8-asym", "mxfp4", "gptq", "q4_k", "q6_k", "table4", "everything"]
    rounded += ["int3", "q2_k", "q5_0", "int7", "int4-zero3"]
    yield from int8(weight=rounded, data=both, lead=_rows(1, 4, 7, 19, 37), k=544, bias=True)
    yield from int8(weight=core, dtype=dtypes, group=[16, 64, -1], size=[(65, 77), (3, 1)], layout="fenced")
    extremes = ["outliers", "positive", "zero-groups", "nan-row", "inf-row", "huge-inputs", "tiny-inputs"]
    yield from int8(weight=core, data=extremes, lead=_rows(3, 37))
    yield from int8(weight=core, data="faint-inputs", lead=_rows(1, 3, 37))
    yield from int8(weight=core, data="overflow", dtype="fp16", lead=_rows(3, 37))

    leads = [(1,), (2, 5), (37,)]
    yield from _grid("gradient", operator="backward", weight=core, dtype=dtypes, lead=leads, data=both, bias=True)
    yield from _grid("gradient", operator="backward", weight=list(RECIPES), size=[(300, 77), (64, 512)], lead=(7,))

    routed = functools.partial(_grid, "experts", operator="matmul_experts", size=(70, 96), routing="spread")
    routings = ["spread", "one-expert", "idle-experts"]
    yield from routed(weight=["nf4", "int4"], routing=routings, lead=[(1, 2), (1, 8), (19, 3)], bias=True)
    yield from routed(weight=["int8", "mxfp4", "gptq", "q4_k", "everything", "vptq"], lead=(3, 2), dtype=halves)
    yield from routed(dtype=dtypes, data="random", lead=(2, 3, 2), layout=["transposed", "fenced"], bias=True)
    yield from routed(lead=[(0, 2), (2,), (40, 2)])
    yield from routed(weight=["nf4", "table4", "gptq"], size=(130, 1100), lead=(1, 2), bias=True)
    yield from routed(operator="experts_backward", weight=["nf4", "gptq"], routing=routings, lead=(4, 2))

    yield from _steps()
    for name in LIFECYCLE:
        weights = ["nf4", "int4"] if name in ("compile", "export") else [*SCHEMES, "gptq", "vptq"]
        yield from _grid("lifecycle", operator=name, weight=weights, size=(128, 256), bias=True)

    # GPT-2, SmolLM2, gpt-oss and SigLIP, then Llama's depth and width. Whole Llama layers are under --full.
    sizes = [(2304, 768), (1536, 576), (576, 1536), (192, 576), (320, 2880), (200, 4304), (128, 14336), (14336, 64)]
    for size in sizes:
        yield from _kernels("model", few=1, weight=["nf4", "int4-asym"], size=size, data="random")


def _steps() -> Iterator[Case]:
    steps = functools.partial(_grid, "steps", weight="int4", k=88, data="random", layout="fenced")
    attention, feed_forward = (functools.partial(steps, operator=name, n=37) for name in ("attention", "feed_forward"))
    leads = [(1, 1), (3, 2), (2, 27)]
    kinds = ["plain", "joined+wide+part-turned", "padded+window+sinks", "padded+head-norms+softcap+post-norm"]
    yield from attention(routing=kinds, lead=leads, dtype=list(DTYPES), bias=True)
    yield from attention(
        routing=["plain", "window"], lead=[(8, 1), (1, 8), (1, 9)], n=[0, 15, 127, 128, 300], dtype="fp32"
    )
    yield from attention(routing=["fixed", "fixed+padded+window+sinks"], lead=leads, n=[0, 300], dtype=["fp16", "fp32"])
    kinds = ["plain", "wide+joined+gelu+post-norm", "wide+clamped", "experts", "experts+clamped", "experts+shared"]
    yield from feed_forward(routing=kinds, lead=leads, dtype=["bf16", "fp32"], bias=True)
    yield from feed_forward(routing="plain", lead=(1, 600), dtype="fp16")
    weights = ["nf4", "int8", "gptq", "q4_k", "q6_k", "vptq"]
    for step in (attention, feed_forward):
        yield from step(routing=["plain", "int8"], weight=weights, lead=(1, 1), dtype="fp32", k=288)


def _full() -> Iterator[Case]:
    sizes = [(2880, 2880), (4096, 4096), (14336, 4096), (4096, 14336)]
    for size in sizes:
        yield from _kernels("model", few=1, many=64, weight=["nf4", "int4-asym"], size=size, data="random")
    # More than 2**31 elements in the weight, then in the result.
    yield from _kernels("huge", few=1, many=17, weight=["int4", "int8"], size=(65728, 32768))
    yield from _grid("huge", operator="matmul_4bit", weight="int4", size=(65728, 32), lead=(32768,))


def _random(seed: int, index: int) -> Case:
    pick = random.Random(f"{seed}/{index}")
    operator = pick.choice(("dequantize", "gemv", "matmul_4bit", "linear", "backward"))

    def side(top: int) -> int:
        near_edge = pick.choice((8, 32, 64, 128)) * pick.randint(1, 4) + pick.choice((-1, 0, 0, 1))
        return pick.choice((pick.randint(1, top), near_edge))

    weight = pick.choice(list(RECIPES))
    lead: tuple[int, ...] = pick.choice(((pick.randint(1, 9),), (side(70),), (pick.randint(1, 3), pick.randint(1, 8))))
    (case,) = _grid(
        "random",
        operator=operator,
        weight=weight,
        size=(side(300), side(700)),
        lead=lead,
        dtype=pick.choice(list(DTYPES)),
        group=pick.choice((None, None, 8, 16, 32, 64, 128, -1, pick.randint(1, 100))) if weight in SCHEMES else None,
        data=pick.choice(("exact", "random", "random", "outliers", "positive")),
        layout=pick.choice(("contiguous", "contiguous", *LAYOUTS)),
        bias=pick.random() < 0.5,
        seed=seed * 100_000 + index + 1,
    )
    return case


def all_cases(full: bool = False, seed: int = 0, random_count: int = 0) -> Sequence[Case]:
    """The fixed cases never depend on `seed`, so a file of known failures holds from run to run."""
    extra = (_random(seed, index) for index in range(random_count))
    return list({case.id: case for case in (*_standard(), *(_full() if full else ()), *extra)}.values())
