"""The cases that cross each axis with the sizes at which a kernel may change its path, or an index overflow.

The other axes stay tiny. Each rung of a ladder has every operator, and the weights and dtypes take turns.
"""

import itertools
from collections.abc import Iterator
from typing import Any

from qsdk._conformance.case import CORE_WEIGHTS, DTYPES, Case, grid, kernels
from qsdk._conformance.recipes import RECIPES

# Each power of two, for a path that needs one; a ragged size past it; and some that real models have.
LADDER = (1024, 1100, 2048, 2113, 3072, 4096, 4200, 8192, 8300, 11008, 16384, 16500, 32768, 33000, 65536)
PAST_16_BITS = 65600
EXPERT_COUNTS = (1, 2, 8, 16, 33, 64, 128, 160, 256, 384, 520, 1030)
# Three turns give each pair of a weight and a dtype once, and any one has each weight and each dtype.
_TURNS = [[(weight, [*DTYPES][(i + turn) % 3]) for i, weight in enumerate(CORE_WEIGHTS)] for turn in range(3)]
_CALLS = {"gemv": 1, "linear": 3, "matmul_4bit": 17, "backward": 2, "dequantize": 0, "embedding": 5}  # and their rows


def _along(axis: str, size: int, operator: str, **more: Any) -> Iterator[Case]:
    sizes: dict[str, Any] = {"lead": (_CALLS[operator],), "n": 8, "k": 32}
    sizes[axis] = (size,) if axis == "lead" else size
    bias = operator not in ("backward", "embedding")
    if axis != "lead" or operator in ("matmul_4bit", "backward", "embedding"):
        yield from grid("size", operator=operator, bias=bias, **sizes, **more)


def size_cases() -> Iterator[Case]:
    for axis in ("lead", "n", "k"):
        for rung, size in enumerate(LADDER):
            for index, operator in enumerate(_CALLS):
                pairs = _TURNS[(rung + index) % 3]
                for weight, dtype in pairs if size < 5000 else [pairs[rung // 3 % 3]]:
                    yield from _along(axis, size, operator, weight=weight, dtype=dtype)
        for (weight, dtype), operator in itertools.product(itertools.product(CORE_WEIGHTS, DTYPES), _CALLS):
            yield from _along(axis, PAST_16_BITS, operator, weight=weight, dtype=dtype)
        for operator in ("gemv", "matmul_4bit"):
            yield from _along(axis, 4200, operator, weight=list(RECIPES))
            yield from _along(axis, PAST_16_BITS, operator, weight=["gptq", "q4_k", "vptq"])
            yield from _along(axis, 4200, operator, weight=list(CORE_WEIGHTS), dtype=list(DTYPES), data="random")
            for size in (4200, PAST_16_BITS):
                yield from _along(axis, size, operator, weight=["nf4", "int4"], routing="int8")
    yield from kernels("size", few=1, weight="int4", group=[1, -1], n=8, k=PAST_16_BITS)
    yield from grid("size", operator="gemv", weight="int4", lead=(1030,), n=8, k=32, bias=True)

    routed = {"operator": "matmul_experts", "n": 8, "k": 32, "bias": True, "routing": "far"}
    for rung, count in enumerate(EXPERT_COUNTS):
        for (weight, dtype), lead in zip(_TURNS[rung % 3], [(1, 8), (9, 2), (27, 3)], strict=True):
            yield from grid("size", **routed, experts=count, lead=lead, weight=weight, dtype=dtype)
    for rung, tokens in enumerate((5, 17, 33, 65, 130, 260, 1030, 4200, PAST_16_BITS)):
        for (weight, dtype), routing in zip(_TURNS[rung % 3], ("one-expert", "uneven", "far+shared"), strict=True):
            lead = (tokens // 3 + 1, 3) if "shared" in routing else (tokens, 1)
            yield from grid("size", **{**routed, "routing": routing}, lead=lead, weight=weight, dtype=dtype)
    for axis, size, lead in itertools.product("nk", (2048, 4200, PAST_16_BITS), [(1, 2), (19, 1)]):
        yield from grid("size", **{**routed, axis: size}, experts=2, lead=lead, weight="int4")

    # Some paths start only when several axes are large.
    for turn, (many, sides) in enumerate([(130, (1088, 1100)), (1030, (1088, 1056)), (33, (4096, 4096))]):
        for weight, dtype in _TURNS[turn]:
            yield from kernels("large", few=1, many=many, weight=weight, dtype=dtype, size=sides, bias=True)
    # The largest that a case's id may name. With its scales it is over 64 MiB.
    yield from grid("large", operator="gemv", weight="int8", lead=(1,), size=(8192, 8192), bias=True)
    for weight, dtype in _TURNS[0]:  # the largest vocabularies
        yield from kernels("large", few=1, many=9, weight=weight, dtype=dtype, size=(2**18 + 64, 32), bias=True)
        yield from grid("large", operator="embedding", weight=weight, dtype=dtype, size=(2**18 + 64, 32), lead=(40,))
    yield from grid("size", operator="backward", weight="int4", lead=(130,), size=(1088, 1100))
