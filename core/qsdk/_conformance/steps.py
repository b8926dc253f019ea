"""The cases of the fused steps. A case's `n` counts the earlier tokens, and its `routing` names the step's parts."""

import dataclasses
import math
import zlib
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qsdk._conformance import oracle
from qsdk._conformance.cases import DTYPES, Case
from qsdk._conformance.memory import Arena
from qsdk._conformance.outcome import Failure, NotRun
from qsdk._conformance.recipes import make_weight, recipe_format
from qsdk._conformance.step_oracle import Run, expected_and_bounds
from qsdk._conformance.target import Target
from qsdk._dispatch.interface import implements
from qsdk._dispatch.registry import REFERENCE
from qsdk._dispatch.selection import current
from qsdk._ops.steps import NATIVE, bind_steps, explain_step
from qsdk._spec.stacks import stack
from qsdk._spec.steps import Attention, FeedForward, Gate, Network, Norm, Past, Projection, Routing, Step
from qsdk._spec.weight import QuantizedWeight

EXPERTS, INNER = 5, 1100
_GATES = {"gelu": Gate(1.6, 0.07), "clamped": Gate(1.7, limit=0.8, offset=1.0, interleaved=True)}


class _Maker:
    def __init__(self, case: Case) -> None:
        self.case, self.dtype, self.has = case, DTYPES[case.dtype], set(case.routing.split("+"))
        self.draws = torch.Generator().manual_seed(zlib.crc32(case.id.encode()))

    def noise(self, *shape: int, size: float = 1.0) -> Tensor:
        return (size * torch.randn(shape, generator=self.draws)).to(self.dtype)

    def norm(self, width: int, feature: str = "") -> Any:
        offset = float("post-norm" in self.has)
        return Norm(self.noise(width, size=0.2) + 1 - offset, 0.05, offset) if feature in {"", *self.has} else None

    def weight(self, n: int, k: int) -> QuantizedWeight:
        """It keeps its result about as large as its input, so that no softmax or gate is saturated."""
        weight = make_weight(self.case.weight, recipe_format(self.case.weight, n, k), "random", self.draws)
        shrink = 2.0 ** -round(math.log2((oracle.decode(weight).values ** 2).mean() * k) / 2)
        reals = {name: weight.part(name) for name in weight.tensors if name not in ("table", "column_scales")}
        scaled = {name: part * shrink for name, part in reals.items() if part.is_floating_point()}
        format = dataclasses.replace(weight.format, activations="int8" if "int8" in self.has else "float")
        return QuantizedWeight(format, {**weight.tensors, **scaled}, self.dtype)

    def projection(self, n: int, k: int, experts: int = 0) -> Projection:
        weight = stack([self.weight(n, k) for _ in range(experts)], experts) if experts else self.weight(n, k)
        return Projection(weight, self.noise(*weight.shape[:-1], size=0.3) if self.case.bias else None)

    def inputs(self, widths: list[int], experts: int = 0) -> tuple[Projection, ...]:
        joined = self.has & {"joined", "clamped"}
        return tuple(self.projection(n, self.case.k, experts) for n in ([sum(widths)] if joined else widths))

    def network(self, inner: int, experts: int = 0) -> Network:
        gate = next((gate for name, gate in _GATES.items() if name in self.has), Gate())
        return Network(self.inputs([inner, inner], experts), self.projection(self.case.k, inner, experts), gate)

    def feed_forward(self) -> FeedForward:
        width, routing = self.case.k, None
        if "experts" in self.has:
            router, gate = (Projection(self.noise(n, width, size=width**-0.5), self.noise(n)) for n in (EXPERTS, 1))
            shared = (self.network(48), gate) if "shared" in self.has else ()
            routing = Routing(router, 2, not shared, *shared)
        network = self.network(72, EXPERTS) if routing else self.network(INNER if "wide" in self.has else 72)
        return FeedForward(self.norm(width), network, routing, self.norm(width, "post-norm"))

    def attention(self) -> Attention:
        heads, key_heads, size = (2, 2, 80) if "wide" in self.has else (6, 2, 16)
        inputs, width = self.inputs([count * size for count in (heads, key_heads, key_heads)]), self.case.k
        return Attention(
            self.norm(width), inputs, self.projection(width, heads * size), heads, key_heads, 1.5 / size**0.5,
            window=21 * ("window" in self.has), softcap=1.5 * ("softcap" in self.has),
            sinks=self.noise(heads) + 2 if "sinks" in self.has else None,
            query_norm=self.norm(size, "head-norms"), key_norm=self.norm(size, "head-norms"),
            post_norm=self.norm(width, "post-norm"),
        )  # fmt: skip

    def x(self, step: Step) -> Tensor:
        """For experts, of many tokens those whose choice is so clear that no rounding changes it."""
        x = self.noise(8 * math.prod(self.case.lead), self.case.k, size=0.5)
        if isinstance(step, FeedForward) and step.routing:
            run = Run(self.dtype, {})
            best = run.project(run.norm(x.double(), step.norm), step.routing.router).topk(3).values
            x = x[(best[:, 2] - best[:, 1]).argsort()]
        return x[: math.prod(self.case.lead)].view(*self.case.lead, -1)

    def past(self, step: Attention) -> tuple[Tensor, Tensor, Tensor | None]:
        """Keys and values with room on both sides, cosines and sines, and which keys are visible."""
        (batch, tokens), length, padded = self.case.lead, self.case.n + self.case.lead[1], "padded" in self.has
        angles = self.noise(batch if padded else 1, tokens, step.head_size // (2 if "part-turned" in self.has else 1))
        visible = torch.rand(batch, length + 3, generator=self.draws) > 0.3
        visible[0, : -(tokens // 2)] = False  # so that some tokens see nothing
        cache = self.noise(2, batch, step.key_heads, length + 4, step.head_size)
        return cache, torch.stack((angles.cos(), angles.sin())), visible if padded else None


def _placed(part: Any, place: Callable[[Any], Any]) -> Any:
    if isinstance(part, Tensor | QuantizedWeight):
        return place(part)
    if isinstance(part, tuple):
        return tuple(_placed(each, place) for each in part)
    fields = vars(part).items() if dataclasses.is_dataclass(part) else ()
    return type(part)(**{name: _placed(value, place) for name, value in fields}) if fields else part


def _past(cache: Tensor, angles: Tensor) -> Past:
    return Past(cache[0, :, :, 1:-3], cache[1, :, :, 1:-3], angles[0], angles[1])


def check_steps(case: Case, target: Target) -> str:
    """Gives who served it. The step runs alone, and then with a norm after it, as a decoder's last has."""
    entry = current().requested[0]
    if not implements(entry.backend, NATIVE) and entry.name != REFERENCE:
        raise NotRun("the backend has no fused steps")
    maker, arena = _Maker(case), Arena(target.device, case.layout)
    step = maker.attention() if case.operator == "attention" else maker.feed_forward()
    x, last = maker.x(step), maker.norm(case.k)
    cache, angles, visible = maker.past(step) if isinstance(step, Attention) else (None, None, None)
    past = None if cache is None or angles is None else _past(cache, angles)
    *wanted, wanted_normed = expected_and_bounds(step, x, past, visible, then=last)

    def place(part: Any) -> Any:
        return arena.place("a step's tensor", part) if isinstance(part, Tensor) else arena.place_weight(part)

    own_step, own_last, own_x, own_angles, own_visible = _placed((step, last, x, angles, visible), place)
    written = None if cache is None else cache.to(target.device, copy=True)
    pasts = [] if written is None else [_past(written, own_angles)]
    if written is not None and "fixed" in maker.has:  # the cache goes on past the new tokens
        places = place(torch.arange(case.n, case.n + case.lead[1]))
        pasts = [Past(written[0, :, :, 1:], written[1, :, :, 1:], own_angles[0], own_angles[1], places)]
        own_visible = None if visible is None else place(F.pad(visible, (0, 3), value=True))
    with target.guarded(arena):
        got = bind_steps([own_step], x.dtype)(own_x, pasts, own_visible).cpu()
        normed = bind_steps([own_step, own_last], x.dtype)(own_x, pasts, own_visible).cpu()
        only_normed = bind_steps([own_last], x.dtype)(own_x, [], None).cpu()
    results = {"the result": got}
    if written is not None and cache is not None:
        new = slice(1 + case.n, -3)
        results["the new keys"], results["the new values"] = written.cpu()[:, :, :, new]
        if not torch.equal(written.cpu().slice_scatter(cache[:, :, :, new], 3, new.start, new.stop), cache):
            raise Failure("it wrote to the cache outside the places of the new tokens")
    for (name, result), (expected, bound) in zip(results.items(), wanted, strict=True):
        _expect(name, result, expected, bound, x.dtype)
    _expect("the result of a norm alone", only_normed, *expected_and_bounds(last, x)[0], x.dtype)
    # This need not be the norm of `got`: how a step rounds may depend on what it is fused with.
    _expect("the result of a norm after it", normed, *wanted_normed, x.dtype)
    return "own" if explain_step(own_step, x.dtype).kernel == NATIVE else "composed"


def _expect(name: str, got: Tensor, expected: Tensor, bound: Tensor, dtype: torch.dtype) -> None:
    if (got.shape, got.dtype) != (expected.shape, dtype):
        raise Failure(f"{name} is {got.dtype} {list(got.shape)}, not {dtype} {list(expected.shape)}")
    excess = ((got - expected).abs() - bound).nan_to_num(math.inf)
    if wrong := int((excess > 0).sum()):
        worst = tuple(map(int, torch.unravel_index(excess.argmax(), excess.shape)))
        raise Failure(
            f"{wrong} of {got.numel()} elements of {name} are wrong; the worst is {list(worst)}: "
            f"expected {expected[worst]:.9g}, got {got[worst]:.9g} (allowed error {bound[worst]:.3g})"
        )
