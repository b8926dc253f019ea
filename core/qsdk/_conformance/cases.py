"""The case list."""

import functools
import random
from collections.abc import Iterator, Sequence

from qsdk._conformance import state
from qsdk._conformance.case import CORE_WEIGHTS, DTYPES, LAYOUTS, Case, grid, kernels, rows
from qsdk._conformance.lifecycle import LIFECYCLE
from qsdk._conformance.operands import BAD_INDICES
from qsdk._conformance.pairs import pair_cases
from qsdk._conformance.recipes import ANY_DEPTH, ON_LATTICES, RECIPES
from qsdk._conformance.sizes import size_cases
from qsdk._spec.schemes import SCHEMES

PRODUCTS = ("gemv", "matmul_4bit")


def _edges(*sizes: int) -> list[int]:
    return [size + step for size in sizes for step in (-1, 0, 1)]


def _standard() -> Iterator[Case]:
    core, products, dtypes, halves = list(CORE_WEIGHTS), list(PRODUCTS), list(DTYPES), ["fp16", "bf16"]
    both = ["exact", "random"]

    yield from kernels("dtype", weight=list(SCHEMES), dtype=dtypes, data=both, bias=[False, True], k=288)
    yield from kernels("dtype", few=1, many=5, weight=core, dtype=dtypes, data=both, size=(128, 128))

    # Every small row count, and both sides of each at which kernels tend to change.
    yield from grid("shape", operator="gemv", weight=core, dtype=dtypes, lead=rows(*range(1, 10), 16, 17, 33))
    counts = rows(*range(1, 35), *_edges(48, 64, 128, 256), 512, 577)
    yield from grid("shape", operator="matmul_4bit", weight=core, dtype=dtypes, lead=counts, bias=True)
    leads = [(), (0,), (2, 0), *((1, t) for t in range(1, 8)), (4, 1), (2, 3), (2, 2, 3), (3, 11)]
    yield from grid("shape", operator=products, weight=core, dtype=halves, lead=leads, size=(64, 256))
    # Both sides of every edge of a word, a block, a group and a tile.
    widths = [(n, 96) for n in (1, 2, *_edges(8, 16, 32, 64, 128, 256))]
    depths = [(40, k) for k in (1, 2, 100, *_edges(8, 16, 32, 64, 128, 256, 512), 1025)]
    yield from kernels("shape", weight=core, dtype=halves, size=widths + depths, bias=True)
    yield from kernels("shape", few=1, weight="nf4", dtype="fp32", size=widths + depths)

    yield from kernels("layout", weight=core, dtype=dtypes, layout=list(LAYOUTS[5:]), size=(70, 100), bias=True)
    yield from kernels("layout", weight=core, dtype=halves, layout=list(LAYOUTS[5:]), size=(64, 128))
    strided = {"layout": list(LAYOUTS[:5]), "lead": rows(1, 4, 35), "bias": True}
    yield from grid("layout", operator=products, weight=core, dtype=dtypes, **strided)

    yield from kernels("numerics", weight=[*core, "int4-asym"], dtype=dtypes, data=["zero-groups", "tiny"])
    for data, chosen, k in (
        (["overflow", "cancelling", "huge-weights"], ["fp16"], 1024),
        (["long-sum"], halves, 4128),
        (["huge-inputs", "tiny-inputs"], ["bf16", "fp32"], 256),
        (["nan-row", "inf-row", "outliers", "positive"], dtypes, 288),
        (["random"], dtypes, 2048),
    ):
        for operator, count in (("gemv", 3), ("matmul_4bit", 35)):
            weights = [*core, "int4-asym"]
            yield from grid("numerics", operator=operator, weight=weights, dtype=chosen, data=data, k=k, lead=(count,))

    # Every option of the spec, and every kind of group.
    others = [name for name in ANY_DEPTH if name not in SCHEMES]
    yield from kernels("format", weight=others, dtype=dtypes, data=both, size=(70, 544), bias=True)
    yield from kernels("format", few=1, weight=ANY_DEPTH, size=[(129, 77), (64, 256)], layout="fenced")
    far = ["int2-asym", "int3-asym", "int4-asym", "gptq"]
    yield from kernels("format", weight=far, dtype=dtypes, data="one-sign", size=(64, 256))
    yield from kernels("format", weight=core, dtype=["bf16", "fp32"], data="faint-inputs")
    groups = [8, 16, 32, 64, 128, 256, -1]
    yield from kernels("format", weight=[*core, "int4-asym"], group=groups, dtype=dtypes, size=(66, 576))
    yield from kernels("format", few=1, weight=["nf4", "int3", "int8-asym"], group=[1, 4, 7, 24, 48, 96, 100], k=300)
    yield from grid("format", operator="embedding", weight=[*core, "q4_k", "gptq"], dtype=dtypes, lead=(2, 9), n=200)
    looked_up = functools.partial(grid, "format", operator="embedding", n=70, k=77)
    yield from looked_up(weight=ANY_DEPTH, data="random", lead=(80,), layout="fenced")
    yield from looked_up(weight=core, dtype=dtypes, data="random", lead=[(), (1,), (0,)], group=[16, -1])
    yield from looked_up(routing=list(BAD_INDICES), lead=rows(1, 40))

    # Inputs far apart in size must each keep their own precision.
    linear = functools.partial(grid, "format", operator="linear", k=544)
    yield from linear(weight=ANY_DEPTH, data="spread", lead=rows(1, 7, 19))
    yield from linear(
        weight=["int4", "q4_k", "q6_k"], data=["tiny-inputs", "huge-inputs", "outliers"], dtype="fp32", lead=(1,)
    )
    yield from linear(weight=ANY_DEPTH, data=both, dtype="fp32", lead=(1,), bias=True)
    yield from linear(weight="nf4", data="sparse", dtype=["bf16", "fp32"], lead=rows(1, 7, 19))

    int8 = functools.partial(grid, "int8", operator="linear")  # activations="int8"
    rounded = [*core, "int4-asym", "int8-asym", "mxfp4", "gptq", "q4_k", "q6_k", "table4", "everything"]
    rounded += ["int3", "q2_k", "q5_0", "int7", "int4-zero3"]
    yield from int8(weight=rounded, data=both, lead=rows(1, 4, 7, 19, 37), k=544, bias=True)
    yield from int8(weight=core, dtype=dtypes, group=[16, 64, -1], size=[(65, 77), (3, 1)], layout="fenced")
    extremes = ["outliers", "positive", "zero-groups", "nan-row", "inf-row", "huge-inputs", "tiny-inputs"]
    yield from int8(weight=core, data=extremes, lead=rows(3, 37))
    yield from int8(weight=core, data="faint-inputs", lead=rows(1, 3, 37))
    yield from int8(weight=core, data=["zero-inputs", "nan-inside"], lead=rows(1, 3, 37), bias=True)
    yield from int8(weight=[*core, "int8-asym"], data="extreme-codes", group=[None, -1], n=8, k=4128, lead=rows(1, 19))
    yield from int8(weight=core, data="overflow", dtype="fp16", lead=rows(3, 37))

    leads = [(1,), (2, 5), (37,)]
    yield from grid("gradient", operator="backward", weight=core, dtype=dtypes, lead=leads, data=both, bias=True)
    yield from grid("gradient", operator="backward", weight=ANY_DEPTH, size=[(300, 77), (64, 512)], lead=(7,))
    yield from grid("gradient", operator="backward", weight=core, layout=list(LAYOUTS), lead=rows(1, 35), n=70, k=100)
    hard = ["nan-row", "outliers", "positive", "zero-groups", "huge-weights", "tiny", "past-float16"]
    yield from grid("gradient", operator="backward", weight=["nf4", "int4"], dtype=halves, data=hard, n=520, k=72)

    routed = functools.partial(grid, "experts", operator="matmul_experts", size=(70, 96), routing="spread")
    routings = ["spread", "one-expert", "idle-experts"]
    yield from routed(weight=["nf4", "int4"], routing=routings, lead=[(1, 2), (1, 8), (19, 3)], bias=True)
    yield from routed(weight=["int8", "mxfp4", "gptq", "q4_k", "everything", "vptq"], lead=(3, 2), dtype=halves)
    yield from routed(dtype=dtypes, data="random", lead=(2, 3, 2), layout=["transposed", "fenced"], bias=True)
    yield from routed(lead=[(0, 2), (2,), (40, 2)])
    yield from routed(weight=["nf4", "table4", "gptq"], size=(130, 1100), lead=(1, 2), bias=True)
    yield from routed(operator="experts_backward", weight=["nf4", "gptq"], routing=routings, lead=(4, 2))
    yield from routed(weight=[*core, "q4_k"], dtype=dtypes, data="random", routing=["spread", "spread+int8"], bias=True)
    yield from routed(weight=core, routing=["uneven", "uneven+shared"], lead=[(1, 1), (70, 1), (9, 10)], bias=True)
    yield from routed(weight=ANY_DEPTH, routing="uneven+shared", lead=(4, 3), size=(33, 288), bias=True)
    yield from routed(routing=list(BAD_INDICES), lead=[(1, 1), (3, 3), (40, 3)], bias=True)

    yield from size_cases()
    yield from _paths()
    yield from _values()
    yield from _encodings()
    yield from _state()
    yield from _steps()
    yield from _other_steps()
    yield from _cache()
    yield from pair_cases()
    for name in LIFECYCLE:
        weights = ["nf4", "int4"] if name in ("compile", "export") else [*SCHEMES, "gptq", "vptq"]
        yield from grid("lifecycle", operator=name, weight=weights, size=(128, 256), bias=True)

    # GPT-2, SmolLM2, gpt-oss and SigLIP, then Llama's depth and width. Whole Llama layers are under --full.
    sizes = [(2304, 768), (1536, 576), (576, 1536), (192, 576), (320, 2880), (200, 4304), (128, 14336), (14336, 64)]
    for size in sizes:
        yield from kernels("model", few=1, weight=["nf4", "int4-asym"], size=size, data="random")


def _paths() -> Iterator[Case]:
    """The edges and the overflows of the required cases again, on the paths that other calls take."""
    paths = functools.partial(grid, "paths", weight="int4", bias=True)
    sizes = [(1, 129), (63, 127), (64, 128), (65, 33), (127, 1), (128, 257), (129, 255)]
    yield from paths(operator="linear", lead=rows(70, 300, 600), size=sizes)
    yield from paths(operator=["backward", "embedding"], lead=(5,), size=sizes, bias=False)
    yield from paths(operator="matmul_experts", lead=[(1, 2), (23, 3)], size=sizes, routing="spread", experts=3)
    yield from paths(operator="linear", weight=["gptq", "vptq-everything"], lead=rows(1, 70), size=sizes)

    # A kernel unrolls over a few rows, and has a tail for each remainder.
    few = functools.partial(paths, lead=rows(*range(1, 18), 31, 32, 33), size=(24, 64))
    yield from few(operator="linear", weight="nf4", dtype="fp16")
    yield from few(operator="linear", routing="int8")
    yield from few(operator=["backward", "embedding"], bias=False)
    yield from few(
        operator="matmul_experts", lead=[(count, 1) for count in range(1, 18)], routing="one-expert", experts=2
    )

    halves = functools.partial(paths, dtype="fp16", size=(8, 162))
    hard = ["overflow", "cancelling", "huge-weights", "nan-row"]
    yield from halves(operator="linear", data=hard, lead=rows(1, 601))
    yield from halves(operator="matmul_experts", data=hard, lead=(2, 3), routing="spread", experts=3)
    yield from halves(operator="linear", weight=["q4_0", "gptq", "vptq"], data="largest-scales", lead=rows(1, 3))


def _values() -> Iterator[Case]:
    """Rare values, in every kernel and in each format that can hold them."""
    core, halves, wide = list(CORE_WEIGHTS), ["fp16", "bf16"], ["bf16", "fp32"]
    float16_reals = ["q4_0", "q4_1", "q5_0", "gptq", "gptq8", "q2_k", "q4_k", "q6_k", "everything", "vptq"]
    tables = ["table2", "table4", "table8"]
    for data, weights, dtypes in (
        ("subnormal-scales", [*float16_reals, "nf4", "bnb"], ["fp16", "fp32"]),
        ("largest-scales", float16_reals, ["bf16"]),
        ("far-scales", [*core, "bnb", "mxfp4", "int4-wide", "int8-e8m0"], wide),
        ("uneven-scales", [*core, "mxfp4", "q4_0"], halves),
        ("far-zeros", ["int2-asym", "int4-asym", "gptq"], halves),
        (["large-table", "small-table"], tables, halves),
        ("extreme-codes", [*core, "int3", "int8-asym"], ["bf16"]),
        (["subnormal-inputs", "largest-inputs", "past-float16"], [*core, "q4_k"], ["fp16"]),
        (["zero-inputs", "nan-inside", "large-bias"], core, wide),
    ):
        axes = {"weight": weights, "dtype": dtypes, "data": data, "size": (24, 288), "bias": "inputs" not in data}
        yield from kernels("values", few=1, many=19, **axes)
        axes.update(weight=weights[::3], dtype=dtypes[0])
        yield from grid("values", operator=["embedding", "backward"], lead=(5,), **{**axes, "bias": False})
        yield from grid("values", operator="matmul_experts", lead=(2, 3), routing="spread", experts=3, **axes)
        # With one group a row, a kernel may move the scale out of its sum, or into its input.
        axes.update(weight=weights[:3])
        yield from grid("values", operator="linear", lead=rows(1, 19), group=-1, **axes)
        yield from grid("values", operator="backward", lead=(5,), group=-1, **{**axes, "bias": False})


def _encodings() -> Iterator[Case]:
    """Lattices, which need whole blocks, and the corners of FP8 and NVFP4."""
    lattices, floats, some = list(ON_LATTICES), ["fp8", "fp8-block", "nvfp4"], ["iq1_m", "iq2_xxs", "iq3_s"]
    coded = functools.partial(grid, "format", weight=lattices, size=(70, 512), data="random", layout="fenced")
    yield from kernels("format", few=1, many=19, weight=lattices, size=(70, 768), data=["exact", "random"], bias=True)
    yield from coded(operator="linear", lead=rows(1, 3), dtype="fp32", data="spread")
    yield from coded(operator="linear", lead=rows(1, 19), routing="int8")
    yield from coded(operator=["embedding", "backward"], lead=(5,), dtype="fp16")
    yield from coded(operator="matmul_experts", lead=(2, 3), routing="spread", experts=3, size=(33, 256), bias=True)
    hard = ["outliers", "nan-inside", "huge-inputs", "tiny-inputs"]
    yield from coded(operator="linear", weight=[*floats[1:], *some[:2]], lead=(1,), data=hard, dtype=["bf16", "fp32"])
    yield from coded(operator="linear", weight=floats, lead=rows(1, 19), routing="int8")
    yield from coded(operator="gemv", weight=["fp8", "nvfp4"], lead=(1,), group=[7, 16, 32, 64], size=(65, 300))
    steps = functools.partial(grid, "steps", data="random", lead=(1, 1), dtype="fp32", n=37, k=256)
    yield from steps(operator="feed_forward", weight=[*floats, *some], routing=["inner256", "inner256+beside-iq2_s"])


def _state() -> Iterator[Case]:
    calls = [("dequantize", ()), ("embedding", (5,)), ("gemv", (1,)), ("matmul_4bit", (19,)), ("backward", (5,))]
    calls += [("bound", (1, 1)), ("bound", (19,)), ("matmul_experts", (2, 3))]
    for operator, lead in calls:
        scene = functools.partial(grid, "state", operator=operator, lead=lead, size=(40, 96), bias=True)
        scene = functools.partial(scene, experts=3) if operator == "matmul_experts" else scene
        yield from scene(routing=list(state.SCENES), data="random")
        yield from scene(
            routing=["rewritten", "twins", "threads"], weight=["table4", "gptq"], data="random", dtype="fp16"
        )
        yield from scene(routing=["rewritten", "twins"], weight=["int8", "q4_k", "vptq"], data="random", dtype="fp32")
        yield from scene(routing=["kept", "threads", "thread-counts"], weight="int4", size=(520, 544), dtype="fp32")
        yield from scene(routing=["kept", "threads"], weight="int4", size=(8, 4128))
        if operator == "bound":  # a backend may bind only some dtypes
            yield from scene(routing=list(state.SCENES), data="random", dtype=["fp16", "fp32"])
        if operator not in ("dequantize", "embedding", "backward"):
            yield from scene(routing=["rewritten+int8", "twins+int8", "threads+int8"], weight="int4", data="random")


def _steps() -> Iterator[Case]:
    steps = functools.partial(grid, "steps", weight="int4", k=88, data="random", layout="fenced")
    attention, feed_forward = (functools.partial(steps, operator=name, n=37) for name in ("attention", "feed_forward"))
    leads = [(1, 1), (3, 2), (2, 27)]
    kinds = ["plain", "joined+wide+part-turned", "uneven+window+sinks", "uneven+long+head-norms+softcap+post-norm"]
    yield from attention(routing=kinds, lead=leads, dtype=list(DTYPES), bias=True)
    yield from attention(
        routing=["plain", "window"], lead=[(8, 1), (1, 8), (1, 9)], n=[0, 15, 127, 128, 300], dtype="fp32"
    )
    yield from attention(routing=["uneven", "uneven+long+window+sinks"], lead=leads, n=[0, 300], dtype=["fp16", "fp32"])
    kinds = ["plain", "wide+joined+gelu+post-norm", "wide+clamped", "experts", "experts+clamped", "experts+shared"]
    yield from feed_forward(routing=kinds, lead=leads, dtype=["bf16", "fp32"], bias=True)
    yield from feed_forward(routing="plain", lead=(1, 600), dtype="fp16")
    weights = ["nf4", "int8", "gptq", "q4_k", "q6_k", "vptq"]
    for step in (attention, feed_forward):
        yield from step(routing=["plain", "int8"], weight=weights, lead=(1, 1), dtype="fp32", k=288)
        others = ("q6_k", "int4-asym", "int4-zero3", "q4_0", "bnb", "gptq", "dense")
        yield from step(routing=[f"beside-{name}" for name in others], lead=(1, 1), dtype="fp32")
        yield from step(routing=["plain", "beside-int4", "beside-nf4"], weight="table4", lead=(1, 1), dtype="fp32")
        yield from step(routing=["plain", "post-norm"], data=["loud", "silent"], lead=(2, 3), dtype=["fp16", "fp32"])
    yield from feed_forward(routing=["gelu", "clamped", "experts"], data="loud", lead=(2, 3), dtype="fp32")
    yield from attention(routing=["softcap", "sinks", "head-norms"], data="loud", lead=(2, 3), dtype="fp32")

    # A number after a part's name is its size.
    for step in (attention, feed_forward):
        yield from step(routing="plain", lead=[(17, 1), (70, 1), (300, 1), (1, 130)], n=5, k=32, dtype="fp32")
        yield from step(routing="inner8", lead=[(1, 1), (1, 9)], k=[1024, 4100, 16416], dtype="fp32")
    yield from attention(routing="heads1+keys1", lead=(1, 530), n=5, k=32, dtype="fp32")
    yield from feed_forward(routing="inner8", lead=(1, 4200), k=32, dtype="fp32")
    yield from attention(routing=["plain", "uneven", "window1030"], lead=[(1, 1), (2, 9)], n=1100, dtype="fp32")
    yield from attention(routing="plain", lead=(1, 1), n=4200, dtype="fp32")
    yield from attention(routing="heads1+keys1", lead=(1, 1), n=[17000, 66000], dtype="fp32")
    shapes = ["heads1+keys1", "heads7+keys1", "heads40+keys8", "heads260+keys130"]
    shapes += [f"heads2+keys1+size{size}" for size in (8, 40, 64, 96, 128, 256, 512)]
    yield from attention(routing=shapes, lead=[(1, 1), (1, 9)], k=32, dtype="fp32")
    shapes = ["inner4100", "inner16416", "experts+top1", "experts70+top8+inner8", "experts384+top10+inner8"]
    yield from feed_forward(routing=shapes, lead=[(1, 1), (1, 9)], k=32, dtype="fp32", bias=True)

    # Several steps are bound once, and run again and again.
    decoder = functools.partial(steps, operator="decoder", k=32, bias=True)
    scenes = ["growing", "growing+window5+uneven", "growing+head+long"]
    yield from decoder(routing=scenes, n=13, lead=(3, 7), dtype=["bf16", "fp32"])
    yield from decoder(routing=["rewritten", "twins", "threads"], n=9, lead=(1, 1), dtype=["bf16", "fp32"])
    invariant = functools.partial(decoder, n=5, lead=(2, 21), dtype=["bf16", "fp32"], k=288)
    weights += ["int4", "int3", "int4-asym", "q2_k", "mxfp4", "nvfp4", "fp8", "iq2_xs", "iq3_xxs"]
    yield from invariant(routing=["invariant+head", "invariant+head+int8"], weight=weights[:5], k=256)
    yield from invariant(
        routing=["invariant+inner256+size128+heads2", "invariant+inner256+size128+heads2+int8"],
        weight=weights[5:],
        k=512,
    )
    yield from invariant(routing=["invariant+experts+shared", "invariant+beside-dense+clamped+int8"])
    scenes = ["invariant+uneven", "invariant+uneven+window300+sinks+softcap", "invariant+heads7+keys1+size40+window21"]
    yield from invariant(routing=scenes, n=[245, 760], lead=(3, 21), k=32)


def _other_steps() -> Iterator[Case]:
    steps = functools.partial(grid, "steps", weight="int4", k=88, n=37, data="random", layout="fenced")
    both = functools.partial(steps, lead=[(1, 1), (2, 27)], dtype=["bf16", "fp32"], bias=True)
    kinds = ["gated+head-norms+part-turned", "gated+joined+uneven", "keys-as-values+head-norms+value-norm+window"]
    kinds += [
        "no-norm+whole-norms+post-norm",
        "scaled+period16+uneven",
        "latent24+uneven",
        "latent40+low32+interleaved",
    ]
    kinds += ["latent72+packed+heads5"]
    yield from both(operator="attention", routing=kinds)
    yield from steps(operator="attention", routing="latent512+size64+heads3", lead=[(2, 1), (1, 9)], k=32, dtype="fp32")
    kinds = ["no-norm+post-norm+scaled", "experts+own-norms+scaled", "experts+beside-dense", "experts+sigmoid"]
    kinds += ["experts12+groups4+kept2+top3+inner8", "experts12+groups3+kept2+top3+sigmoid+shared+inner8"]
    yield from both(operator="feed_forward", routing=kinds)
    yield from steps(
        operator="feed_forward",
        routing="experts+inner320",
        lead=[(1, 1), (1, 9)],
        k=200,
        weight=["gptq", "dense"],
        dtype="fp32",
        bias=True,
    )

    yield from both(operator="delta_rule", routing=["plain", "uneven+post-norm+beside-dense"])
    yield from steps(operator="delta_rule", routing=["growing", "guessing"], lead=(3, 21), dtype=["fp16", "fp32"])
    advance = functools.partial(steps, operator="advance", k=32)
    yield from advance(routing=["plain", "uneven+guessing"], lead=[(3, 1), (2, 30)], dtype=list(DTYPES))
    yield from advance(routing=["plain", "guessing", "repeating"], lead=[(1, 150), (20, 2)], dtype="fp32")
    yield from advance(routing="guessing+heads2+keys1", lead=[(1, 14), (2, 7)], dtype=["bf16", "fp32"])
    yield from advance(routing="plain", data=["loud", "silent"], lead=(2, 9), dtype=["fp16", "fp32"])
    shapes = [
        "heads1+keys1+taps1",
        "heads6+keys2+taps2",
        "heads18+keys1+size8+values8",
        "heads3+keys3+size40+values72+taps7",
    ]
    shapes += ["heads2+keys1+size128+values128", "heads1+keys1+size256+values256"]
    yield from advance(routing=[f"{shape}+guessing" for shape in shapes], lead=(2, 7), dtype="fp32")

    decoder = functools.partial(steps, operator="decoder", k=32, n=13, bias=True, dtype=["bf16", "fp32"])
    kinds = ["shared-keys+uneven", "shared-keys+window5+head-norms+gated+inputs40+head", "recurrent+uneven+inputs8"]
    yield from decoder(routing=[f"growing+{kind}" for kind in kinds], lead=(3, 7))
    yield from decoder(routing="growing+inputs40", weight="dense", lead=(3, 2))
    yield from decoder(routing=["guessing+recurrent", "guessing+shared-keys+window5"], lead=(2, 21))
    scenes = ["rewritten", "twins", "threads"]
    yield from decoder(
        routing=[f"{scene}+recurrent+shared-keys+inputs8" for scene in scenes], lead=(1, 2), dtype="fp32"
    )
    kinds = ["recurrent+int8", "recurrent+size40+taps2", "shared-keys+inputs40+gated", "latent24+low32"]
    yield from decoder(routing=[f"invariant+{kind}" for kind in (*kinds, "experts+sigmoid+own-norms")], lead=(2, 45))


def _cache() -> Iterator[Case]:
    cache = functools.partial(grid, "steps", weight="int4", k=32, n=37, data="random", layout="fenced")
    stored, leads = ["in-fp32", "in-fp16", "in-bf16", "in-int8"], [(1, 1), (3, 1), (2, 27)]
    yield from cache(operator="write_cache", routing=stored, lead=leads, dtype=list(DTYPES))
    yield from cache(operator="attend", routing=[f"uneven+{kind}" for kind in stored], lead=leads, dtype=list(DTYPES))
    shapes = ["heads1+keys1", "heads9+keys1", "heads32+keys2", "heads5+keys5"]
    shapes += [f"heads2+keys1+size{size}{kind}" for size in (8, 40, 128, 256, 512) for kind in ("", "+in-int8")]
    yield from cache(operator="attend", routing=shapes, lead=[(2, 1), (1, 19)], dtype=["fp16", "fp32"])
    yield from cache(operator="attend", routing="heads1+keys1+size8+farthest", lead=[(2, 1), (1, 19)], dtype="fp16")
    kinds = ["uneven", "uneven+window16", "window1+sinks", "uneven+window270+softcap", "sinks+in-int8"]
    yield from cache(
        operator="attend", routing=kinds, lead=[(3, 1), (2, 35)], n=[0, 16, 255, 600], dtype=["bf16", "fp32"]
    )
    yield from cache(operator="attend", routing=["plain", "sinks", "softcap"], lead=(2, 3), data="loud", dtype="fp32")
    yield from cache(
        operator="attend", routing=["sinks", "window1030+in-fp16"], lead=[(1, 1), (1, 600)], n=4200, dtype="fp32"
    )


def _full() -> Iterator[Case]:
    sizes = [(2880, 2880), (4096, 4096), (14336, 4096), (4096, 14336)]
    for size in sizes:
        yield from kernels("model", few=1, many=64, weight=["nf4", "int4-asym"], size=size, data="random")
    # More than 2**31 elements in the weight, then in the result.
    yield from kernels("huge", few=1, many=17, weight=["int4", "int8"], size=(65728, 32768))
    yield from grid("huge", operator="embedding", weight=["int4", "int8"], size=(65728, 32768), lead=(40,))
    yield from grid("huge", operator="matmul_4bit", weight="int4", size=(65728, 32), lead=(32768,))


def random_case(seed: int, index: int) -> Case:
    pick = random.Random(f"{seed}/{index}")
    operator = pick.choice(("dequantize", "gemv", "matmul_4bit", "linear", "backward"))

    def side(top: int) -> int:
        near_edge = pick.choice((8, 32, 64, 128)) * pick.randint(1, 4) + pick.choice((-1, 0, 0, 1))
        return pick.choice((pick.randint(1, top), near_edge))

    weight = pick.choice(list(RECIPES))
    lead: tuple[int, ...] = pick.choice(((pick.randint(1, 9),), (side(70),), (pick.randint(1, 3), pick.randint(1, 8))))
    (case,) = grid(
        "random",
        operator=operator,
        weight=weight,
        size=(side(300), 256 * pick.randint(1, 3) if weight in ON_LATTICES else side(700)),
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
    extra = (random_case(seed, index) for index in range(random_count))
    return list({case.id: case for case in (*_standard(), *(_full() if full else ()), *extra)}.values())
