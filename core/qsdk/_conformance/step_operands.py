"""The operands of the decoder's cases. A case's `n` counts the earlier tokens, and its `routing` names the parts."""

import dataclasses
import functools
import itertools
import math
import re
import zlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from qsdk._conformance import oracle
from qsdk._conformance.case import DTYPES, USUAL_EXPERTS, Case
from qsdk._conformance.recipes import make_weight, recipe_format
from qsdk._conformance.step_oracle import Run, choice
from qsdk._spec.decoder import LayerInputs
from qsdk._spec.stacks import stack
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

_GATES = {"gelu": Gate(1.6, 0.07), "clamped": Gate(1.7, limit=0.8, offset=1.0, interleaved=True)}


@functools.lru_cache(maxsize=64)
def _weight(recipe: str, n: int, k: int, seed: int) -> QuantizedWeight:
    """It keeps its result about as large as its input, so that no softmax or gate is saturated."""
    weight = make_weight(recipe, recipe_format(recipe, n, k), "random", torch.Generator().manual_seed(seed % 2**63))
    shrink = 2.0 ** -round(math.log2((oracle.decode(weight).values ** 2).mean() * k) / 2)
    reals = {name: weight.part(name) for name in weight.tensors if name not in ("table", "column_scales")}
    scaled = {name: part * shrink for name, part in reals.items() if part.is_floating_point()}
    return QuantizedWeight(weight.format, {**weight.tensors, **scaled}, weight.dtype)


class Maker:
    def __init__(self, case: Case) -> None:
        self.case, self.dtype = case, DTYPES[case.dtype]
        self.sizes = {name: int(size) for name, size in re.findall(r"(?:^|\+)([a-z]+)(\d+)", case.routing)}
        self.has = case.words | self.sizes.keys()
        # As in a real file, one projection may differ from its neighbours: `beside-q6_k` makes every second one so.
        other = next((word.removeprefix("beside-") for word in case.words if word.startswith("beside-")), None)
        self._kinds = itertools.cycle([(case.weight, case.bias), *([(other, not case.bias)] if other else [])])
        self._count = itertools.count()
        self.draws = torch.Generator().manual_seed(zlib.crc32(case.id.encode()))

    def noise(self, *shape: int, size: float = 1.0) -> Tensor:
        return (size * torch.randn(shape, generator=self.draws)).to(self.dtype)

    def norm(self, width: int, feature: str = "") -> Any:
        offset = float("post-norm" in self.has)
        gain = 8 if self.case.data == "loud" else 1  # which takes scores and gates past where exp overflows
        weight = (self.noise(width, size=0.2) + 1) * gain - offset
        return Norm(weight, 0.05, offset) if feature in {"", *self.has} else None

    def weight(self, recipe: str, n: int, k: int) -> QuantizedWeight:
        weight = _weight(recipe, n, k, 1000 * self.case.seed + next(self._count))
        format = dataclasses.replace(weight.format, activations="int8" if "int8" in self.has else "float")
        return QuantizedWeight(format, weight.tensors, self.dtype)

    def projection(self, n: int, k: int, experts: int = 0) -> Projection:
        recipe, biased = next(self._kinds)
        scale, outputs = 0.6 if "scaled" in self.has else 1.0, (experts, n) if experts else (n,)
        if recipe == "dense":
            return Projection(
                self.noise(*outputs, k, size=k**-0.5), self.noise(*outputs, size=0.3) if biased else None, scale
            )
        some = [self.weight(recipe, n, k) for _ in range(min(experts, USUAL_EXPERTS) or 1)]
        weight = stack((some[index % len(some)] for index in range(experts)), experts) if experts else some[0]
        return Projection(weight, self.noise(*outputs, size=0.3) if biased else None, scale)

    def inputs(self, widths: list[int], experts: int = 0) -> tuple[Projection, ...]:
        joined = self.has & {"joined", "clamped"}
        return tuple(self.projection(n, self.case.k, experts) for n in ([sum(widths)] if joined else widths))

    def network(self, inner: int, experts: int = 0) -> Network:
        gate = next((gate for name, gate in _GATES.items() if name in self.has), Gate())
        return Network(self.inputs([inner, inner], experts), self.projection(self.case.k, inner, experts), gate)

    def normed(self, projection: Projection, feature: str = "") -> Projection:
        return dataclasses.replace(projection, norm=self.norm(projection.weight.shape[-2], feature))

    def step_norm(self) -> Norm | None:
        return None if "no-norm" in self.has else self.norm(self.case.k)

    def feed_forward(self) -> FeedForward:
        count = self.sizes.get("experts", 5) if "experts" in self.has else 0
        routing = self.routing(count) if count else None
        network = self.network(self.sizes.get("inner", 1100 if "wide" in self.has else 72), count)
        return FeedForward(self.step_norm(), network, routing, self.norm(self.case.k, "post-norm"))

    def routing(self, count: int) -> Routing:
        width, has = self.case.k, self.has
        router, gate = (Projection(self.noise(n, width, size=width**-0.5), self.noise(n)) for n in (count, 1))
        if "sigmoid" in has:  # such a model keeps its router in float32
            router = Projection(torch.randn(count, width, generator=self.draws) * width**-0.5)
        shared = self.network(48) if has & {"shared", "own-norms"} else None
        return Routing(
            router, self.sizes.get("top", 2), "shared" not in has,
            shared and dataclasses.replace(shared, output=self.normed(shared.output, "own-norms")),
            gate if "shared" in has else None, "sigmoid" in has,
            torch.randn(count, generator=self.draws) / 4 if "sigmoid" in has else None,
            self.sizes.get("groups", 1), self.sizes.get("kept", 1),
            self.noise(count, size=0.3) + 1 if "own-norms" in has else None,
            *(self.norm(width, "own-norms") for _ in range(3)),
        )  # fmt: skip

    def layer_inputs(self) -> LayerInputs:
        """Three of them."""
        size, recipe = self.sizes.get("inputs", 40), self.case.weight
        table = (
            self.noise(self.case.rows, 3 * size) if recipe == "dense" else self.weight(recipe, self.case.rows, 3 * size)
        )
        return LayerInputs(table, 4.0, self.projection(3 * size, self.case.k), self.norm(size))

    def layer_input_step(self, number: int) -> FeedForward:
        size, width = self.sizes.get("inputs", 40), self.case.k
        network = Network((self.projection(size, width),), self.projection(width, size), _GATES["gelu"])
        return FeedForward(None, network, None, self.norm(width), number)

    def delta_rule(self) -> DeltaRule:
        """Its heads forget within a token, over tens of tokens, or hardly at all."""
        names, usual = ("heads", "keys", "size", "values", "taps"), (4, 2, 16, 24, 4)
        heads, key_heads, key_size, size, taps = map(self.sizes.get, names, usual)
        channels, width = 2 * key_heads * key_size + heads * size, self.case.k
        inputs: Any = tuple(self.projection(n, width) for n in (channels, heads, heads, heads * size))
        log_rates = torch.linspace(-6, 1.5, heads)[torch.randperm(heads, generator=self.draws)].to(self.dtype)
        return DeltaRule(
            self.norm(width), inputs, self.projection(width, heads * size), key_heads,
            self.noise(channels, taps, size=taps**-0.5), log_rates, self.noise(heads, size=2), self.norm(size),
            self.norm(width, "post-norm"),
        )  # fmt: skip

    def steps(self) -> list[Step]:
        """Those of the case's operator."""
        if self.case.operator != "decoder":
            makers: dict[str, Callable[[], Step]] = {
                "feed_forward": self.feed_forward,
                "delta_rule": self.delta_rule,
                "advance": self.delta_rule,
            }
            return [makers.get(self.case.operator, self.attention)()]
        steps = list[Step]()
        for block in range(2 + ("shared-keys" in self.has)):
            if block == 2:  # it goes back past a cache that is nearer
                steps.append(self.sharing(next(step for step in steps if isinstance(step, Attention))))
            else:
                steps.append(self.delta_rule() if "recurrent" in self.has and block else self.attention())
            steps.append(self.feed_forward())
            if "inputs" in self.has:
                steps += [self.layer_input_step(2 - block), Scale(self.noise(1, size=0.1) + 0.7)]
        return steps

    def sharing(self, source: Attention) -> Attention:
        own = self.attention()
        queries = self.projection(own.heads * own.head_size * (1 + own.gated), self.case.k)
        settings: dict[str, Any] = {"rope": source.rope, "sinks": source.sinks, "key_norm": None, "value_norm": None}
        return dataclasses.replace(own, inputs=(queries,), shares=0, **settings)

    def rope(self, pairs: int) -> Rope:
        short, long = torch.rand(2, pairs, generator=self.draws) ** 3
        return Rope(short, 1.1, long if "long" in self.has else None)

    def attention(self) -> Attention:
        usual = (2, 2, 80) if "wide" in self.has else (6, 2, 16)
        heads, key_heads, size = map(self.sizes.get, ("heads", "keys", "size"), usual)
        counts = [heads * (1 + ("gated" in self.has)), key_heads, key_heads][: 3 - ("keys-as-values" in self.has)]
        inputs, width, latent = self.inputs([count * size for count in counts]), self.case.k, None
        inputs = tuple(self.normed(projection, "whole-norms") for projection in inputs)
        pairs = size // (4 if "part-turned" in self.has else 2)
        if "latent" in self.has:
            inputs, latent = self.latent(heads, size, 2 * pairs)
        return Attention(
            self.step_norm(), inputs, self.projection(width, heads * size), heads, 1 if latent else key_heads,
            1.5 / size**0.5, self.rope(pairs),
            window=self.sizes.get("window", 21 * ("window" in self.has)), softcap=1.5 * ("softcap" in self.has),
            sinks=self.noise(heads) + 2 if "sinks" in self.has else None,
            query_norm=self.norm(size, "head-norms"), key_norm=self.norm(size, "head-norms"),
            value_norm=self.norm(size, "value-norm"), post_norm=self.norm(width, "post-norm"),
            gated="gated" in self.has,
            query_gain=0.4 * ("period" in self.has), query_period=self.sizes.get("period", 1), latent=latent,
        )  # fmt: skip

    def latent(self, heads: int, size: int, turning: int) -> tuple[tuple[Projection, ...], Latent]:
        """With the step's inputs. `size` is that of a head's result."""
        width, rank, low, plain = self.case.k, self.sizes["latent"], self.sizes.get("low"), size + 8
        first, second = self.projection(low or heads * (plain + turning), width), None
        if low:
            first, second = self.normed(first), self.projection(heads * (plain + turning), low)
        stacks = (
            Projection(
                self.projection(n, k, heads).weight if "packed" in self.has else self.noise(heads, n, k, size=k**-0.5)
            )
            for n, k in ((rank, plain), (size, rank))
        )
        latent = Latent(self.norm(rank), next(stacks), next(stacks), second, "interleaved" in self.has)
        return (first, self.projection(rank + turning, width)), latent

    def x(self, step: Step) -> Tensor:
        """For experts, of many tokens those whose choice is so clear that no rounding changes it."""
        routing, case = step.routing if isinstance(step, FeedForward) else None, self.case
        x = self.noise(case.rows * (8 if routing else 1), case.k, size=0.5)
        if case.data == "loud":  # its square is past float16
            x[:, 3] = 300
        elif case.data == "silent":
            x[::2] = 0
        if routing and isinstance(step, FeedForward):
            run = Run(self.dtype)
            scores = run.scores(x.double(), run.norm(x.double(), step.norm), routing)
            x = x[choice(scores, routing)[1].argsort(descending=True)]
        return x[: case.rows].view(*case.lead, -1)

    def past(self, step: Attention) -> Tensor:
        """The keys and the values of the earlier tokens: [2, sequences, n, key_heads, head_size]."""
        return self.noise(2, self.case.lead[0], self.case.n, step.key_heads, step.head_size)

    def starts(self) -> list[int]:
        """How many of those each sequence has. They are its last."""
        count, uneven = self.case.n, "uneven" in self.has
        return [count - uneven * (sequence * 23 % (count + 1)) for sequence in range(self.case.lead[0])]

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
