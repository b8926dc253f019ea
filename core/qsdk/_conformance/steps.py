"""Checks the fused steps: each alone, and several that are bound once and called again and again."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qsdk._conformance.case import Case
from qsdk._conformance.memory import Arena
from qsdk._conformance.outcome import Failure, NotRun
from qsdk._conformance.state import Kept, at_once, because, same_bits
from qsdk._conformance.step_operands import Maker, mapped, named_tensors
from qsdk._conformance.step_oracle import expected_and_bounds
from qsdk._conformance.target import Target
from qsdk._dispatch.interface import implements
from qsdk._dispatch.registry import REFERENCE
from qsdk._dispatch.selection import current
from qsdk._ops.steps import NATIVE, bind_steps, explain_step
from qsdk._spec.steps import Attention, Past, Step, Steps

STEP_OPERATORS = ("attention", "feed_forward", "decoder")
Bounded = tuple[Tensor, Tensor]  # what is expected, and how far from it each element may be


def _placed(part: Any, arena: Arena) -> Any:
    def place(name: str, own: Any) -> Any:
        return arena.place("a step's tensor", own) if isinstance(own, Tensor) else arena.place_weight(own)

    return mapped(part, place)


class _Call:
    """The inputs of one call, on the host and on the device."""

    def __init__(self, maker: Maker, steps: Sequence[Step], arena: Arena, after: "_Call | None" = None) -> None:
        """With `after`, it adds to that call's cache, in place."""
        case, attention = maker.case, [step for step in steps if isinstance(step, Attention)]
        self.new, self.x = slice(1 + case.n, 1 + case.n + case.lead[1]), maker.x(steps[0])
        drawn = [maker.past(step) for step in attention]
        self.angles, self.visible = tuple(each[1] for each in drawn), drawn[0][2] if drawn else None
        self.written: list[Tensor] = after.written if after else [each[0].to(arena.device, copy=True) for each in drawn]
        self.caches = tuple(cache.to("cpu", copy=True) for cache in self.written)

        x, angles, visible = _placed((self.x, self.angles, self.visible), arena)
        pasts = self._pasts(self.written, angles)
        if "fixed" in maker.has:  # the cache goes on past the new tokens
            places = _placed(torch.arange(case.n, case.n + case.lead[1]), arena)
            pasts = [past._replace(places=places) for past in self._pasts(self.written, angles, whole=True)]
            later = self.written[0].shape[3] - self.new.stop
            visible = None if self.visible is None else _placed(F.pad(self.visible, (0, later), value=True), arena)
        self.arguments = x, pasts, visible

    def _pasts(self, caches: Sequence[Tensor], angles: Sequence[Tensor], whole: bool = False) -> list[Past]:
        held = slice(1, None if whole else self.new.stop)
        return [Past(*cache[..., held, :], *turns) for cache, turns in zip(caches, angles, strict=True)]

    def wanted(self, steps: Sequence[Step]) -> list[list[Bounded]]:
        return expected_and_bounds(steps, self.x, self._pasts(self.caches, self.angles), self.visible)

    def check(self, steps: Sequence[Step], got: Tensor, wanted: Sequence[Sequence[Bounded]] = ()) -> None:
        wanted = wanted or self.wanted(steps)
        try:
            attended = (results for results in wanted if len(results) > 1)
            for cache, written, results in zip(self.caches, self.written, attended, strict=True):
                written, new = written.cpu(), self.new
                if not torch.equal(written.slice_scatter(cache[..., new, :], 3, new.start, new.stop), cache):
                    raise Failure("it wrote to the cache outside the places of the new tokens")
                for name, own, bounded in zip(("keys", "values"), written[..., new, :], results[1:], strict=True):
                    _expect(f"the new {name}", own, *bounded, self.x.dtype)
            _expect("the result", got, *wanted[-1][0], self.x.dtype)
        except Failure as failure:
            failure.tensors.update(self.tensors(steps))
            raise

    def tensors(self, steps: Sequence[Step]) -> dict[str, Tensor]:
        return named_tensors(steps=tuple(steps), x=self.x, cache=self.caches, angles=self.angles, visible=self.visible)


def _steps_of(maker: Maker) -> tuple[Step, ...]:
    """They end with a norm, as a decoder's do."""
    makers: dict[str, list[Callable[[], Step]]] = {"attention": [maker.attention], "feed_forward": [maker.feed_forward]}
    makers["decoder"] = [maker.attention, maker.feed_forward] * 2
    return (*(make() for make in makers[maker.case.operator]), maker.norm(maker.case.k))


def step_tensors(case: Case) -> dict[str, Tensor]:
    steps = _steps_of(maker := Maker(case))
    return _Call(maker, steps, Arena(torch.device("cpu"))).tensors(steps)


def check_steps(case: Case, target: Target) -> str:
    """Gives who served it."""
    entry = current().requested[0]
    if not implements(entry.backend, NATIVE) and entry.name != REFERENCE:
        raise NotRun("the backend has no fused steps")
    scene = _Scene(case, target)
    getattr(scene, min(case.words & {"growing", "rewritten", "twins", "threads"}, default="alone"))()
    return "own" if explain_step(scene.own_steps[0], scene.maker.dtype).kernel == NATIVE else "composed"


class _Scene:
    def __init__(self, case: Case, target: Target) -> None:
        self.case, self.target, self.maker, self.arena = case, target, Maker(case), Arena(target.device, case.layout)
        self.steps = _steps_of(self.maker)
        self.own_steps = _placed(self.steps, self.arena)

    def bound(self, which: slice = slice(None)) -> Steps:
        return bind_steps(self.own_steps[which], self.maker.dtype)

    def call(self, after: _Call | None = None, **changes: Any) -> _Call:
        return _Call(Maker(dataclasses.replace(self.case, **changes)), self.steps, self.arena, after)

    def run(self, bound: Steps, call: _Call) -> Tensor:
        with self.target.guarded(self.arena):
            got = bound(*call.arguments)
        call.check(self.steps, got)
        return got

    def alone(self) -> None:
        call, (step, last) = _Call(self.maker, self.steps, self.arena), self.steps
        wanted = call.wanted(self.steps)
        with self.target.guarded(self.arena):
            got, normed = (self.bound(slice(count))(*call.arguments) for count in (1, 2))
            only_normed = self.bound(slice(1, None))(call.arguments[0], [], None)
        call.check([step], got, wanted[:1])
        with because("with a norm alone"):
            _expect("the result", only_normed, *expected_and_bounds([last], call.x)[0][0], call.x.dtype)
        with because("with a norm after it"):  # how a step rounds may depend on what it is fused with
            call.check(self.steps, normed, wanted)

    def growing(self) -> None:
        """A prompt, and tokens after it. Then the same for another batch, in another cache."""
        bound, kept = self.bound(), Kept()
        for batch, counts in ((1, (3, 1, 1, 1, 1)), (2, (1, 1, 1))):
            call, held = self.call(lead=(batch, sum(counts))), self.case.n
            for tokens in counts:
                call = self.call(call, lead=(batch, tokens), n=held)
                with because(f"with {tokens} new tokens after {held}, in a batch of {batch}"):
                    kept.add(self.run(bound, call))
                held += tokens
        kept.verify()

    def rewritten(self) -> None:
        bound, call = self.bound(), self.call()
        for _ in range(3):  # a backend may change its ways once a call repeats
            bound(*call.arguments)
        self.steps = _steps_of(Maker(dataclasses.replace(self.case, seed=self.case.seed + 1)))
        values = named_tensors(steps=self.steps)
        for name, tensor in named_tensors(steps=self.own_steps).items():
            tensor.data.copy_(values[name])
        self.arena.accept_contents()
        with because("after new values were written to the steps' tensors, in place"):
            self.run(bound, call)

    def twins(self) -> None:
        scenes = [self, _Scene(dataclasses.replace(self.case, seed=self.case.seed + 1), self.target)]
        with because("with other steps of the same shapes bound too"):
            for scene, bound in [(scene, scene.bound()) for scene in scenes] * 2:
                scene.run(bound, scene.call())

    def threads(self) -> None:
        bound, calls = self.bound(), [self.call(seed=self.case.seed + seed) for seed in range(3)]
        alone = [self.run(bound, call).clone() for call in calls]
        works = [functools.partial(bound, *call.arguments) for call in calls]
        with because("with several threads calling at once"):
            for call, first, results in zip(
                calls, alone, at_once(works, 1 if self.target.emulated else 6), strict=True
            ):
                for got in (got for got in results if not same_bits(first, got)):
                    call.check(self.steps, got)
                    raise Failure("the same call gave different bits", {"expected": first, "actual": got})


def _expect(name: str, got: Tensor, expected: Tensor, bound: Tensor, dtype: torch.dtype) -> None:
    if (got.shape, got.dtype) != (expected.shape, dtype):
        raise Failure(f"{name} is {got.dtype} {list(got.shape)}, not {dtype} {list(expected.shape)}")
    got = got.cpu()
    excess = ((got - expected).abs() - bound).nan_to_num(math.inf)
    if wrong := int((excess > 0).sum()):
        worst = tuple(map(int, torch.unravel_index(excess.argmax(), excess.shape)))
        raise Failure(
            f"{wrong} of {got.numel()} elements of {name} are wrong; the worst is {list(worst)}: "
            f"expected {expected[worst]:.9g}, got {got[worst]:.9g} (allowed error {bound[worst]:.3g})",
            {"expected": expected, "actual": got},
        )
