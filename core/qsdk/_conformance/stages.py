"""Names the first stage of a decoder that is wrong, with no sight of what happens inside it.

It finds the first step that fails alone, on the oracle's input. It strips that step of all that a step may lack, and
puts the stages back in turn. The one with which the step begins to fail is named. The data stay the same throughout.
"""

import contextlib
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from qsdk._conformance import oracle
from qsdk._conformance.outcome import Failure
from qsdk._conformance.step_oracle import Run
from qsdk._conformance.step_scenes import Problem, Scene, WrongCache
from qsdk._spec.decoder import Decoder
from qsdk._spec.slicing import take_rows
from qsdk._spec.steps import Attention, DeltaRule, FeedForward, Norm, Projection, Rope, Scale, Step, replaced

PROJECTION, NORM, ROTATION, CACHE_WRITE = "projection", "norm", "rotation", "cache write"
SCORES, ROUTING, GATE, DELTA_RULE = "scores", "routing", "gate", "delta rule"
_DENSE_DECLINED = "packed"  # among the stages that are on: the backend takes no dense weights, so they stay packed


class _NoTelling(Exception):
    """The backend declined a stripped step, or raised for it."""


def first_wrong_stage(scene: Scene, name: str, failure: Failure) -> str | None:
    """`name` is that of the scene's method that failed."""
    if "grown" in scene.case.words and _passes_ungrown(scene, name):
        return "cache growth"
    if name in ("write_cache", "attend", "advance"):
        return DELTA_RULE if name == "advance" else _in_cache(failure)
    try:
        return _Search(scene, name if name in ("growing", "guessing") else "once").in_decoder()
    except _NoTelling:
        return None


def _passes_ungrown(scene: Scene, name: str) -> bool:
    case = replace(scene.case, routing="+".join(word for word in scene.case.routing.split("+") if word != "grown"))
    try:
        getattr(Scene(case, scene.target), name)()
    except Exception:
        return False
    return True


def _in_cache(failure: Failure) -> str:
    return CACHE_WRITE if isinstance(failure, WrongCache) else SCORES


class _Search:
    def __init__(self, scene: Scene, name: str) -> None:
        self._scene, self._name, self._problem = scene, name, scene.problem

    def failure(self, decoder: Decoder, x: Tensor, pasts: tuple[Tensor, ...] = (), name: str = "") -> Failure | None:
        scene = Scene(self._scene.case, self._scene.target, Problem(self._problem.maker, decoder, x, pasts))
        found = None
        try:
            getattr(scene, name or self._name)()
        except Failure as failure:
            found = failure
        except Exception as error:
            raise _NoTelling from error
        if self._scene.is_own and not scene.is_own and not name:
            raise _NoTelling
        return found

    def of_steps(self, steps: tuple[Step, ...], x: Tensor, pasts: tuple[Tensor, ...] = ()) -> Failure | None:
        return self.failure(Decoder(x.flatten(0, 1), steps), x, pasts)

    def in_decoder(self) -> str | None:
        problem, decoder = self._problem, self._problem.decoder
        inputs = [problem.x, *(results[0][0].to(problem.x.dtype) for results in problem.expected)]
        with contextlib.suppress(_NoTelling):
            if self.of_steps((Scale(problem.x.new_ones(1)),), problem.x):
                return "the batch, since even a pass that only copies its tokens is wrong"
        alone = list(self._separable(inputs))
        for number, step, x, pasts in alone:
            if self.of_steps((step,), x, pasts):
                stage = self.in_step(step, x, pasts)
                return f"{stage}, in step {number}" if stage and len(decoder.steps) > 2 else stage
        if not self.failure(decoder, problem.x, problem.pasts):
            return None  # it takes what came before, or another thread
        last = decoder.steps[-1:]
        if any(self.of_steps((step, *last), x, pasts) for _, step, x, pasts in alone[:2]):
            return f"{NORM}, where it is fused with the sum before it"
        if decoder.head:
            if self.failure(Decoder(decoder.embedding, last, embedding_scale=decoder.embedding_scale), problem.x):
                return "embedding"
            x = inputs[len(decoder.steps) - 1]
            if self.failure(Decoder(x.flatten(0, 1), last, decoder.head, softcap=decoder.softcap), x):
                return "head"
        for stage, needs_it in (("layer inputs", _has_layer_input), ("shared cache", _shares)):
            others = tuple(step for step in decoder.steps if not needs_it(step))
            rest = replace(decoder, steps=others, layer_inputs=decoder.layer_inputs if needs_it is _shares else None)
            if len(others) < len(decoder.steps) and not self.failure(rest, problem.x, problem.pasts):
                return stage
        return None

    def _separable(self, inputs: list[Tensor]) -> Iterator[tuple[int, Step, Tensor, tuple[Tensor, ...]]]:
        pasts = iter(self._problem.pasts)
        for number, (step, x) in enumerate(zip(self._problem.decoder.steps, inputs, strict=False)):
            if not (_shares(step) or _has_layer_input(step)):
                yield number, step, x, (next(pasts),) if isinstance(step, Attention) else ()

    def in_step(self, step: Step, x: Tensor, pasts: tuple[Tensor, ...]) -> str | None:
        if isinstance(step, Norm | Scale):
            return NORM if isinstance(step, Norm) else "scale"
        normed = Run(x.dtype).norm(x.double(), step.norm).to(x.dtype)

        def failure(on: Collection[str]) -> Failure | None:
            keeps_norm = NORM in on or isinstance(step, DeltaRule)
            return self.of_steps((_stripped(step, on),), x if keeps_norm else normed, pasts)

        if step.norm and self.of_steps((step.norm,), x):
            return NORM
        if isinstance(step, Attention) and (
            written := self.failure(Decoder(x.flatten(0, 1), (step,)), x, pasts, "write_cache")
        ):
            return _in_cache(written)
        try:
            on, bare = set[str](), failure(())
        except _NoTelling:
            on, bare = {_DENSE_DECLINED}, failure({_DENSE_DECLINED})
        if bare:
            if isinstance(step, Attention):
                return "latent attention" if step.latent else _in_cache(bare)
            return GATE if isinstance(step, FeedForward) else DELTA_RULE
        later = [ROTATION, SCORES, GATE] if isinstance(step, Attention) else [ROUTING]
        for stage in (PROJECTION, NORM, *later):
            if not failure(on := on | {stage}):
                continue
            # Queries count for nothing until there are scores, nor stacks until there is routing.
            hidden = {SCORES: (PROJECTION, NORM, ROTATION), ROUTING: (PROJECTION,)}.get(stage, ())
            cured = [earlier for earlier in hidden if not failure(on - {earlier})]
            return cured[0] if len(cured) == 1 else stage
        return None


def _shares(step: Step) -> bool:
    return isinstance(step, Attention) and step.shares is not None


def _has_layer_input(step: Step) -> bool:
    return isinstance(step, FeedForward) and step.layer_input is not None


def _stripped(step: Attention | DeltaRule | FeedForward, on: Collection[str]) -> Step:
    """With only these stages."""
    own: Any = step
    if isinstance(step, FeedForward) and step.routing and ROUTING not in on:
        own = replace(step, routing=None, network=replaced(step.network, Projection, _first_expert))
    if PROJECTION not in on:
        own = _with_plain_projections(own, dense=_DENSE_DECLINED not in on)
    if NORM not in on:
        own = replace(own, post_norm=None, norm=own.norm if isinstance(step, DeltaRule) else None)
    return _stripped_attention(own, on) if isinstance(step, Attention) else own


def _first_expert(projection: Projection) -> Projection:
    weight, bias = projection.weight, projection.bias
    one = weight[0] if isinstance(weight, Tensor) else weight.expert(0)
    return replace(projection, weight=one, bias=None if bias is None else bias[0])


def _with_plain_projections(step: Any, dense: bool) -> Any:
    """With no bias or scale, and dense and apart if they may be. A router stays as it is."""
    router = getattr(getattr(step, "routing", None), "router", None)

    def plain(projection: Projection) -> Projection:
        weight = projection.weight
        if dense and not isinstance(weight, Tensor):
            each = map(weight.expert, range(weight.format.experts)) if weight.format.experts else [weight]
            values = torch.stack([torch.from_numpy(oracle.decode(own).values) for own in each])
            weight = values.view(weight.shape).to(weight.dtype)
        return projection if projection is router else Projection(weight, norm=projection.norm)

    step = replaced(step, Projection, plain)
    if dense and isinstance(step, Attention) and len(step.inputs) == 1 and not step.inputs[0].norm:
        counts, whole = (step.heads * (1 + step.gated), step.key_heads, step.key_heads), step.inputs[0].weight
        assert isinstance(whole, Tensor)
        return replace(step, inputs=tuple(map(Projection, whole.split([count * step.head_size for count in counts]))))
    return step


def _stripped_attention(step: Attention, on: Collection[str]) -> Attention:
    if NORM not in on:  # the scores stay as large as those norms made them
        norms = filter(
            None, (step.query_norm, step.key_norm, *(own.norm for own in step.inputs[:2] if not step.latent))
        )
        gains = torch.tensor([(norm.weight.float() + norm.offset).abs().mean() for norm in norms])
        inputs = tuple(replace(own, norm=None) for own in step.inputs)
        step = replace(step, inputs=inputs, query_norm=None, key_norm=None, value_norm=None)
        step = replace(step, scale=step.scale * float(gains.prod()))
    if ROTATION not in on:
        step = replace(step, rope=Rope(torch.zeros_like(step.rope.frequencies)))
    if SCORES not in on:  # every key then has the same weight
        step = replace(step, scale=2.0**-40, softcap=0.0, sinks=None, query_gain=0.0)
    if GATE not in on and step.gated and len(step.inputs) > 1:
        step = replace(step, gated=False, inputs=(_without_gates(step.inputs[0], step.head_size), *step.inputs[1:]))
    return step


def _without_gates(queries: Projection, size: int) -> Projection:
    rows = torch.arange(queries.weight.shape[0]).view(-1, 2, size)[:, 0].flatten()
    weight = queries.weight[rows] if isinstance(queries.weight, Tensor) else take_rows(queries.weight, rows)
    norm = queries.norm and replace(queries.norm, weight=queries.norm.weight[rows])
    return Projection(weight, None if queries.bias is None else queries.bias[rows], queries.scale, norm)
