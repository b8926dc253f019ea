"""The operands of the decoder's cases. A case's `n` counts the earlier tokens, and its `routing` names the parts."""

import dataclasses
import functools
import itertools
import math
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from qsdk._conformance import oracle
from qsdk._conformance.blocks import shared_tokens
from qsdk._conformance.case import DTYPES, USUAL_EXPERTS, Case
from qsdk._conformance.draws import Draws
from qsdk._conformance.recipes import make_weight, recipe_format, repeated
from qsdk._conformance.step_oracle import Run, choice
from qsdk._spec.decoder import LayerInputs
from qsdk._spec.steps import (
    Attention,
    DeltaRule,
    FeedForward,
    Gate,
    Latent,
    Network,
    Norm,
    Projection,
    Rope,
    Routing,
    Scale,
    Step,
)
from qsdk._spec.weight import QuantizedWeight

_CANDIDATES = 16
_GATES = {"gelu": Gate(1.6, 0.07), "clamped": Gate(1.7, limit=0.8, offset=1.0, interleaved=True)}
_GATES |= {"limited": Gate(limit=0.8), "sloped": Gate(1.7)}  # each is SiLU's but for one field


@functools.lru_cache(maxsize=512)
def _weight(recipe: str, n: int, k: int, seed: int) -> QuantizedWeight:
    """It keeps its result about as large as its input, so that no softmax or gate is saturated."""
    weight = make_weight(recipe, recipe_format(recipe, n, k), "random", seed)
    some = next(weight.slabs(1))[1]
    shrink = 2.0 ** -round(math.log2((oracle.decode(some).values ** 2).mean() * k) / 2)
    reals = {name: weight.part(name) for name in weight.tensors if name not in ("table", "column_scales")}
    scaled = {name: part * shrink for name, part in reals.items() if part.is_floating_point()}
    return QuantizedWeight(weight.format, {**weight.tensors, **scaled}, weight.dtype)


def sizes_in(case: Case) -> dict[str, int]:
    """A number after a part's name is its size."""
    return {name: int(size) for name, size in re.findall(r"(?:^|\+)([a-z]+)(\d+)", case.routing) if name != "int"}


def is_possible(case: Case) -> bool:
    """Whether a model could have these parts."""
    sizes, has_key_heads = sizes_in(case), not any(word.startswith("latent") for word in case.words)
    recurrent = case.operator in ("advance", "delta_rule")
    heads = sizes.get("heads", 4 if recurrent else 2 if "wide" in case.words else 6)
    experts, groups = sizes.get("experts", 5), sizes.get("groups", 1)
    return (
        all(sizes.values())
        and (heads % sizes.get("keys", 2) == 0 or not has_key_heads)
        and sizes.get("size", 8) % 8 == 0
        and experts % groups == 0
        and experts // groups >= 2
        and sizes.get("top", 2) <= experts // groups * sizes.get("kept", 1) <= experts
    )


class Maker:
    """Each tensor is drawn by its name, so that a part can come or go and leave the others as they are."""

    def __init__(self, case: Case) -> None:
        self.case, self.dtype, self.sizes = case, DTYPES[case.dtype], sizes_in(case)
        self.has = case.words | self.sizes.keys()
        # As in a real file, one projection may differ from its neighbours: `beside-q6_k` makes every second one so.
        other = next((word.removeprefix("beside-") for word in case.words if word.startswith("beside-")), None)
        self._kinds = itertools.cycle([(case.weight, case.bias), *([(other, not case.bias)] if other else [])])
        self._place = 0  # of the step that is being made

    def draws(self, name: str) -> Draws:
        return self.case.draws.of(self._place, name)

    def noise(self, name: str, *shape: int, size: float = 1.0) -> Tensor:
        return (size * self.draws(name).normal(*shape)).to(self.dtype)

    def norm(self, name: str, width: int, feature: str = "") -> Any:
        if feature not in {"", *self.has}:
            return None
        offset = float("post-norm" in self.has)
        gain = 8 if self.case.data == "loud" else 1  # which takes scores and gates past where exp overflows
        return Norm((self.noise(f"{name} norm", width, size=0.2) + 1) * gain - offset, 0.05, offset)

    def weight(self, name: str, recipe: str, n: int, k: int) -> QuantizedWeight:
        weight = _weight(recipe, n, k, self.draws(name).seed)
        format = dataclasses.replace(weight.format, activations="int8" if "int8" in self.has else "float")
        return QuantizedWeight(format, weight.tensors, self.dtype)

    def projection(self, name: str, n: int, k: int, experts: int = 0) -> Projection:
        recipe, biased = next(self._kinds)
        scale, outputs = 0.6 if "scaled" in self.has else 1.0, (experts, n) if experts else (n,)
        bias = self.noise(f"{name} bias", *outputs, size=0.3) if biased else None
        if recipe == "dense":
            return Projection(self.noise(name, *outputs, k, size=k**-0.5), bias, scale)
        some = [self.weight(f"{name} {index}", recipe, n, k) for index in range(min(experts, USUAL_EXPERTS) or 1)]
        return Projection(repeated(some, experts) if experts else some[0], bias, scale)

    def inputs(self, name: str, widths: list[int], experts: int = 0) -> tuple[Projection, ...]:
        heights = enumerate([sum(widths)] if self.has & {"joined", "clamped"} else widths)
        return tuple(self.projection(f"{name} {index}", n, self.case.k, experts) for index, n in heights)

    def network(self, name: str, inner: int, experts: int = 0) -> Network:
        gate = next((gate for word, gate in _GATES.items() if word in self.has), Gate())
        inputs = self.inputs(name, [inner, inner], experts)
        return Network(inputs, self.projection(f"{name} output", self.case.k, inner, experts), gate)

    def normed(self, name: str, projection: Projection, feature: str = "") -> Projection:
        return dataclasses.replace(projection, norm=self.norm(name, projection.weight.shape[-2], feature))

    def step_norm(self) -> Norm | None:
        return None if "no-norm" in self.has else self.norm("step", self.case.k)

    def post_norm(self) -> Norm | None:
        return self.norm("post", self.case.k, "post-norm")

    def feed_forward(self) -> FeedForward:
        count = self.sizes.get("experts", 5) if "experts" in self.has else 0
        routing = self.routing(count) if count else None
        network = self.network("network", self.sizes.get("inner", 1100 if "wide" in self.has else 72), count)
        return FeedForward(self.step_norm(), network, routing, self.post_norm())

    def routing(self, count: int) -> Routing:
        width, has = self.case.k, self.has
        router, gate = (
            Projection(self.noise(name, n, width, size=width**-0.5), self.noise(f"{name} bias", n))
            for name, n in (("router", count), ("shared gate", 1))
        )
        if "sigmoid" in has:  # such a model keeps its router in float32
            router = Projection(self.draws("router").normal(count, width) * width**-0.5)
        shared = self.network("shared", 48) if has & {"shared", "own-norms"} else None
        biased = "biased-choice" in has or ("sigmoid" in has and "plain-choice" not in has)
        # A trained bias may drift, so that only its low bits tell the experts apart, or so that no rank is positive.
        bias = self.draws("choice").normal(count) / (4 if "sigmoid" in has else count)
        bias += 100 * ("drifted" in has) - 4 * ("sunk" in has)
        return Routing(
            router, self.sizes.get("top", 2), "normalized" in has or not has & {"shared", "unnormalized"},
            shared and dataclasses.replace(shared, output=self.normed("shared", shared.output, "own-norms")),
            gate if "shared" in has else None, "sigmoid" in has,
            bias if biased else None,
            self.sizes.get("groups", 1), self.sizes.get("kept", 1),
            self.noise("gains", count, size=0.3) + 1 if "own-norms" in has else None,
            *(self.norm(name, width, "own-norms") for name in ("router", "shared input", "experts")),
        )  # fmt: skip

    def layer_inputs(self) -> LayerInputs:
        """Three of them."""
        size, recipe, rows = self.sizes.get("inputs", 40), self.case.weight, self.case.rows
        table = (
            self.noise("table", rows, 3 * size) if recipe == "dense" else self.weight("table", recipe, rows, 3 * size)
        )
        return LayerInputs(table, 4.0, self.projection("inputs", 3 * size, self.case.k), self.norm("inputs", size))

    def layer_input_step(self, number: int) -> FeedForward:
        size, width = self.sizes.get("inputs", 40), self.case.k
        gate, output = self.projection("input gate", size, width), self.projection("input output", width, size)
        return FeedForward(None, Network((gate,), output, _GATES["gelu"]), None, self.norm("input", width), number)

    def delta_rule(self) -> DeltaRule:
        """Its heads forget within a token, over tens of tokens, or hardly at all."""
        names, usual = ("heads", "keys", "size", "values", "taps"), (4, 2, 16, 24, 4)
        heads, key_heads, key_size, size, taps = map(self.sizes.get, names, usual)
        channels, width = 2 * key_heads * key_size + heads * size, self.case.k
        heights = enumerate((channels, heads, heads, heads * size))
        inputs: Any = tuple(self.projection(f"input {index}", n, width) for index, n in heights)
        log_rates = torch.linspace(-6, 1.5, heads)[self.draws("rates").order(heads)].to(self.dtype)
        return DeltaRule(
            self.norm("step", width), inputs, self.projection("output", width, heads * size), key_heads,
            self.noise("convolution", channels, taps, size=taps**-0.5), log_rates, self.noise("times", heads, size=2),
            self.norm("head", size), self.post_norm(),
        )  # fmt: skip

    def steps(self) -> list[Step]:
        """Those of the case's operator, and then a norm."""
        makers: dict[str, Callable[[], Step]] = dict.fromkeys(("delta_rule", "advance"), self.delta_rule)
        makers["feed_forward"] = self.feed_forward
        steps = (
            self._blocks() if self.case.operator == "decoder" else [makers.get(self.case.operator, self.attention)()]
        )
        self._place = -1
        return [*steps, self.norm("last", self.case.k)]

    def _blocks(self) -> list[Step]:
        steps = list[Step]()
        for block in range(2 + ("shared-keys" in self.has)):
            self._place = 2 * block
            if block == 2:  # it goes back past a cache that is nearer
                steps.append(self.sharing(next(step for step in steps if isinstance(step, Attention))))
            elif block and "recurrent" in self.has:
                steps.append(self.delta_rule())
            else:  # with `mixed`, only the first has the window
                steps.append(self.attention(windowed=not (block and "mixed" in self.has)))
            self._place += 1
            steps.append(self.feed_forward())
            if "inputs" in self.has:
                steps += [self.layer_input_step(2 - block), Scale(self.noise("scale", 1, size=0.1) + 0.7)]
        return steps

    def sharing(self, source: Attention) -> Attention:
        own = self.attention()
        queries = self.projection("queries", own.heads * own.head_size * (1 + own.gated), self.case.k)
        settings: dict[str, Any] = {"rope": source.rope, "sinks": source.sinks, "key_norm": None, "value_norm": None}
        return dataclasses.replace(own, inputs=(queries,), shares=0, **settings)

    def rope(self, pairs: int) -> Rope:
        short, long = self.draws("rope").uniform(2, pairs) ** 3
        return Rope(short, 1.1, long if "long" in self.has else None)

    def attention(self, windowed: bool = True) -> Attention:
        usual = (2, 2, 80) if "wide" in self.has else (6, 2, 16)
        heads, key_heads, size = map(self.sizes.get, ("heads", "keys", "size"), usual)
        counts = [heads * (1 + ("gated" in self.has)), key_heads, key_heads][: 3 - ("keys-as-values" in self.has)]
        inputs, width, latent = self.inputs("input", [count * size for count in counts]), self.case.k, None
        inputs = tuple(self.normed(f"input {index}", own, "whole-norms") for index, own in enumerate(inputs))
        pairs = size // (4 if "part-turned" in self.has else 2)
        if "latent" in self.has:
            inputs, latent = self.latent(heads, size, 2 * pairs)
        window = self.sizes.get("window", 21 * ("window" in self.has)) * windowed
        weighty = 2 + math.log1p(min(self.case.n, window or self.case.n) / 20)  # or many keys would drown a sink
        return Attention(
            self.step_norm(), inputs, self.projection("output", width, heads * size), heads, 1 if latent else key_heads,
            1.5 / size**0.5, self.rope(pairs), window=window, softcap=1.5 * ("softcap" in self.has),
            sinks=self.noise("sinks", heads) + weighty if "sinks" in self.has else None,
            query_norm=self.norm("query", size, "head-norms"), key_norm=self.norm("key", size, "head-norms"),
            value_norm=self.norm("value", size, "value-norm"), post_norm=self.post_norm(), gated="gated" in self.has,
            query_gain=0.4 * ("period" in self.has), query_period=self.sizes.get("period", 1), latent=latent,
        )  # fmt: skip

    def latent(self, heads: int, size: int, turning: int) -> tuple[tuple[Projection, ...], Latent]:
        """With the step's inputs. `size` is that of a head's result."""
        width, rank, low, plain = self.case.k, self.sizes["latent"], self.sizes.get("low"), size + 8
        first, second = self.projection("queries", low or heads * (plain + turning), width), None
        if low:
            first, second = self.normed("low", first), self.projection("low", heads * (plain + turning), low)

        def stack_of(name: str, n: int, k: int) -> Projection:
            packed = "packed" in self.has
            return Projection(
                self.projection(name, n, k, heads).weight if packed else self.noise(name, heads, n, k, size=k**-0.5)
            )

        keys, values = stack_of("keys", rank, plain), stack_of("values", size, rank)
        latent = Latent(self.norm("latent", rank), keys, values, second, "interleaved" in self.has)
        return (first, self.projection("latent", rank + turning, width)), latent

    def x(self, step: Step) -> Tensor:
        """For experts, each token is the one of several whose choice is clearest, so that no rounding changes it."""
        routing, case = step.routing if isinstance(step, FeedForward) else None, self.case
        x = self.noise("x", *case.lead, _CANDIDATES if routing else 1, case.k, size=0.5)
        if case.data == "loud":  # its square is past float16
            x[..., 3] = 300
        elif case.data == "silent":
            x.flatten(0, 1)[::2] = 0
        if routing and isinstance(step, FeedForward):
            run = Run(self.dtype)
            scores = run.scores(x.double(), run.norm(x.double(), step.norm), routing)
            return x.take_along_dim(choice(scores, routing)[1].argmax(-1)[..., None, None], 2)[:, :, 0]
        return x[:, :, 0]

    def past(self, number: int, step: Attention) -> Tensor:
        """The keys and the values of the earlier tokens: [2, sequences, n, key_heads, head_size]."""
        starts, count = self.starts(), self.case.n
        past = self.noise(f"past {number}", 2, len(starts), count, step.key_heads, step.head_size).flip(2)
        shared = shared_tokens(starts, self.has)
        for sequence, start in enumerate(starts[1:], 1):
            past[:, sequence, count - start :][:, :shared] = past[:, 0, :shared]
        return past

    def starts(self) -> list[int]:
        """How many of those each sequence has. They are its last."""
        count, uneven = self.case.n, "uneven" in self.has
        reach = count // 2 if "prefix" in self.has else count
        return [
            count - uneven * (sequence * max(23, count // 3) % (reach + 1)) for sequence in range(self.case.lead[0])
        ]

    def counts(self) -> list[int]:
        """How many of x's tokens each sequence takes. They are its first."""
        sequences, tokens = self.case.lead
        return [tokens - ("uneven" in self.has) * ((sequence % 2) * (tokens - 1)) for sequence in range(sequences)]

    def is_long(self, sequence: int) -> bool:
        return "long" in self.has and sequence % 2 == 0


def mapped(part: Any, change: Callable[[str, Any], Any], name: str = "") -> Any:
    """With each tensor and weight changed, which `change` gets with its path."""
    if isinstance(part, Tensor | QuantizedWeight):
        return change(name, part)
    if isinstance(part, tuple):
        return tuple(mapped(each, change, f"{name}.{index}") for index, each in enumerate(part))
    fields = vars(part).items() if dataclasses.is_dataclass(part) else ()
    return type(part)(**{key: mapped(value, change, f"{name}.{key}") for key, value in fields}) if fields else part


def named_tensors(**parts: Any) -> dict[str, Tensor]:
    found: dict[str, Tensor] = {}

    def note(name: str, part: Any) -> None:
        found.update({name: part} if isinstance(part, Tensor) else {f"{name}.{n}": t for n, t in part.tensors.items()})

    for name, part in parts.items():
        mapped(part, note, name)
    return found
