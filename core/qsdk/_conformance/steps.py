"""Checks a decoder: each step alone, the operators of its cache, and several steps that run again and again."""

import dataclasses
import functools
import itertools
import math
import random
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from qsdk._conformance import cache_oracle, oracle
from qsdk._conformance.blocks import Layout, check_only_written
from qsdk._conformance.case import DTYPES, Case
from qsdk._conformance.memory import Arena
from qsdk._conformance.outcome import Failure, NotRun
from qsdk._conformance.passes import WRONG_GUESS, Pass, Passes
from qsdk._conformance.state import Kept, at_once, because, same_bits
from qsdk._conformance.step_operands import Maker, mapped, named_tensors
from qsdk._conformance.step_oracle import Past, advanced, expected_and_bounds
from qsdk._conformance.target import Target
from qsdk._dispatch.interface import implements
from qsdk._dispatch.registry import REFERENCE
from qsdk._dispatch.selection import current
from qsdk._ops.decoder import bind_decoder
from qsdk._spec.cache import Cache
from qsdk._spec.decoder import Batch, Decoder, Limits
from qsdk._spec.recurrent import State
from qsdk._spec.runner import Runner

_KEEPING = {"write_cache": "cache", "attend": "cache", "advance": "state"}  # the operators of each
STEP_OPERATORS = ("attention", "delta_rule", "feed_forward", "decoder", *_KEEPING)
_SCENES = ("growing", "guessing", "rewritten", "twins", "threads", "invariant")
_CACHE_DTYPES = {f"in-{name}": dtype for name, dtype in {**DTYPES, "int8": torch.int8}.items()}


def step_tensors(case: Case) -> dict[str, Tensor]:
    return _Operands(case).tensors()


def check_steps(case: Case, target: Target) -> str:
    """Gives who served it."""
    entry, kept = current().requested[0], _KEEPING.get(case.operator)
    methods = [f"new_{kept}"] if kept else ["new_cache", "new_state", "bind_decoder"]
    if entry.name != REFERENCE and not any(implements(entry.backend, method) for method in methods):
        raise NotRun(f"the backend has no {kept or 'decoder'} of its own")
    scene = _Scene(case, target)
    try:
        getattr(scene, case.operator if kept else min(case.words.intersection(_SCENES), default="alone"))()
    except Failure as failure:
        failure.tensors.update(scene.operands.tensors())
        raise
    return "own" if scene.is_own else "composed"


class _Operands:
    """On the host. x is [sequences, tokens, width], and the embedding has each of its rows."""

    def __init__(self, case: Case) -> None:
        self.maker = maker = Maker(case)
        steps = (*maker.steps(), maker.norm(case.k))
        if "head" in maker.has:
            table = maker.weight(case.weight, case.rows, case.k)
            self.decoder = Decoder(table, steps, maker.projection(70, case.k), 4.0, 2.5)
            self.x = 4 * torch.from_numpy(oracle.decode(table).values).to(maker.dtype).view(*case.lead, -1)
        else:
            self.x = maker.x(steps[0])
            self.decoder = Decoder(self.x.flatten(0, 1), steps)
        if "inputs" in maker.has:
            self.decoder = dataclasses.replace(self.decoder, layer_inputs=maker.layer_inputs())
        self.pasts = tuple(map(maker.past, self.decoder.attention))

    def tensors(self) -> dict[str, Tensor]:
        decoder = self.decoder
        return named_tensors(
            steps=decoder.steps, head=decoder.head, inputs=decoder.layer_inputs, x=self.x, cache=self.pasts
        )

    def expected(self, decoder: Decoder) -> list[list[tuple[Tensor, Tensor]]]:
        starts, pasts = torch.tensor(self.maker.starts()), []
        for step, past in zip(decoder.attention, self.pasts, strict=False):
            frequencies = [step.rope.for_length(self.maker.is_long(sequence)) for sequence in range(len(starts))]
            pasts.append(Past(past[0], past[1], starts, torch.stack(frequencies)))
        return expected_and_bounds(decoder.steps, self.x, pasts, decoder.head, decoder.softcap, decoder.layer_inputs)


class _Scene:
    is_own = False

    def __init__(self, case: Case, target: Target) -> None:
        self.case, self.target, self.arena = case, target, Arena(target.device, case.layout)
        self.operands = _Operands(case)
        self.maker, self.placed = self.operands.maker, mapped(_fields(self.operands.decoder), self._place)
        self.counts = self.maker.counts()
        self.layout = Layout(self.maker.starts(), case.lead[1], self.operands.decoder.windows, self.maker.draws)
        self.passes, self.pick = (
            Passes(self.layout, case.lead[1], self.counts, self.maker.is_long),
            random.Random(case.id),
        )
        self.cache_dtype = next((kind for word, kind in _CACHE_DTYPES.items() if word in case.words), self.maker.dtype)

    def _place(self, name: str, own: Any) -> Any:
        return self.arena.place("a step's tensor", own) if isinstance(own, Tensor) else self.arena.place_weight(own)

    def bind(self, which: slice = slice(None), invariant: bool = False) -> Runner:
        decoder = Decoder(*self.placed)
        decoder = dataclasses.replace(decoder, steps=decoder.steps[which])
        blocks, length = dict.fromkeys(self.layout.windows, self.layout.count), self.case.n + self.case.lead[1]
        limits = Limits(self.case.lead[0], self.case.rows, length, blocks, invariant, self.layout.slot_count)
        bound = bind_decoder(decoder, self.cache_dtype, limits)
        self.is_own = bound.composed is None
        self.fill(bound.runner)
        return bound.runner

    def fill(self, runner: Runner) -> None:
        if runner.caches:
            self.layout.fill(runner, self.operands.pasts)
        if runner.states:
            self.layout.spoil_states(runner)

    def run(self, runner: Runner, passes: Iterable[Pass] | None = None) -> tuple[Tensor, Tensor]:
        return self._results(runner.run, runner.decoder.outputs, torch.float32, passes or self.passes.planned())

    def _results(
        self, run: Callable[[Batch], Tensor], width: int, dtype: torch.dtype, passes: Iterable[Pass]
    ) -> tuple[Tensor, Tensor]:
        """With their rows, and in the order of those."""
        kept, results, rows = Kept(), [], []
        for batch, own in passes:
            got = kept.add(run(batch))
            if (got.shape, got.dtype) != (wanted := ((len(own), width), dtype)):
                raise Failure(f"the result is {got.dtype} {list(got.shape)}, not {wanted[1]} {list(wanted[0])}")
            results.append(got.cpu())
            rows += own
        kept.verify()
        places, order = torch.tensor(rows, dtype=torch.int64).sort()
        return torch.cat(results)[order[places != WRONG_GUESS]], places[places != WRONG_GUESS]

    def check(self, runner: Runner, expected: Any, passes: Iterable[Pass] | None = None) -> Tensor:
        before = self.layout.contents(runner)
        with self.target.guarded(self.arena):
            got, rows = self.run(runner, passes)
        slots, new_rows = (
            self.new_slots(),
            torch.cat([s * self.case.lead[1] + torch.arange(c) for s, c in enumerate(self.counts)]),
        )
        attended = (results for results in expected if len(results) > 1)
        for earlier, after, results in zip(before, self.layout.contents(runner), attended, strict=False):
            check_only_written(earlier, after, slots)
            for name, own, bounded in zip(("keys", "values"), after[:, slots], results[1:], strict=True):
                _expect(f"the new {name}", own, *(part.flatten(0, 1)[new_rows] for part in bounded))
        _expect("the result", got, *(part.flatten(0, 1)[rows] for part in expected[-1][0]))
        return got

    def new_slots(self) -> Tensor:
        ends = zip(self.layout.starts, self.counts, strict=True)
        return torch.cat([self.layout.slots(s, start, start + count) for s, (start, count) in enumerate(ends)])

    def alone(self) -> None:
        decoder = self.operands.decoder
        expected = self.operands.expected(decoder)
        self.check(self.bind(slice(1)), expected[:1])
        with because("with a norm alone"):
            self.check(self.bind(slice(1, None)), expected_and_bounds(decoder.steps[1:], self.operands.x))
        with because("with a norm after it"):  # how a step rounds may depend on what it is fused with
            self.check(self.bind(), expected)

    def growing(self) -> None:
        """Each sequence joins a pass after the one before it, with a prompt, and then takes a token at a time."""
        turns = [[0] * s + [min(3, count)] + [1] * (count - 3) for s, count in enumerate(self.counts)]
        plan = [{s: c for s, c in enumerate(counts) if c} for counts in itertools.zip_longest(*turns)]
        runner, expected = self.bind(), self.operands.expected(self.operands.decoder)
        self.check(runner, expected, self.passes.planned(list(filter(None, plan))))
        self.fill(runner)
        with because("in blocks that were used before, and with only some tokens wanted"):
            self.check(runner, expected, self.passes.planned(wants_all=False))

    def guessing(self) -> None:
        self.check(self.bind(), self.operands.expected(self.operands.decoder), self.passes.with_guesses(self.pick))

    def rewritten(self) -> None:
        runner = self.bind()
        for _ in range(3):  # a backend may change its ways once a call repeats
            self.run(runner)
        self.operands = _Operands(dataclasses.replace(self.case, seed=self.case.seed + 1))
        values = named_tensors(decoder=_fields(self.operands.decoder))
        for name, tensor in named_tensors(decoder=self.placed).items():
            tensor.data.copy_(values[name])
        self.arena.accept_contents()
        self.fill(runner)
        with because("after new values were written to the steps' tensors, in place"):
            self.check(runner, self.operands.expected(self.operands.decoder))

    def _others(self, count: int) -> list[tuple["_Scene", Runner]]:
        others = (_Scene(dataclasses.replace(self.case, seed=self.case.seed + n), self.target) for n in range(1, count))
        return [(scene, scene.bind()) for scene in (self, *others)]

    def twins(self) -> None:
        with because("with another decoder of the same shapes bound too"):
            for scene, runner in self._others(2) * 2:
                scene.check(runner, scene.operands.expected(scene.operands.decoder))

    def threads(self) -> None:
        scenes = self._others(3)
        alone = [scene.check(runner, scene.operands.expected(scene.operands.decoder)) for scene, runner in scenes]
        works = [functools.partial(scene.run, runner) for scene, runner in scenes]
        for first, results in zip(alone, at_once(works, 1 if self.target.emulated else 6), strict=True):
            for got in (got for got, _ in results if not same_bits(first, got)):
                words = "with several threads running a decoder each, the same pass gave different bits"
                raise Failure(words, {"expected": first, "actual": got})

    def invariant(self) -> None:
        if not (runner := self.bind(invariant=True)).batch_invariant:
            raise NotRun("the backend is not batch invariant")
        whole = self.check(runner, self.operands.expected(self.operands.decoder))
        singly = [{sequence: 1} for sequence, count in enumerate(self.counts) for _ in range(count)]
        ways = {"one at a time": self.passes.planned(singly), "in uneven chunks": self.passes.in_chunks(self.pick)}
        ways["beside guesses, or from a snapshot"] = self.passes.with_guesses(self.pick)
        for words, passes in ways.items():
            self.fill(runner)
            got, rows = self.run(runner, passes)
            if not same_bits(expected := whole[rows.unique(return_inverse=True)[1]], got):
                message = f"it says that it is batch invariant, but the tokens gave other bits {words}"
                raise Failure(message, {"expected": expected, "actual": got})

    def advance(self) -> None:
        runner, step = self.bind(slice(1)), self.operands.decoder.recurrent[0]
        state, gain = runner.states[0], 30 if self.case.data == "loud" else 1
        self.is_own = type(state) is not State
        inputs = [
            self.maker.noise(*self.case.lead, n, size=gain) for n in (len(step.convolution), step.heads, step.heads)
        ]
        if self.case.data == "silent":
            inputs[0][:, : self.case.lead[1] // 2] = 0
        elif "repeating" in self.case.words:  # each key is then like the last, and its correction undoes that one's
            inputs[0] = inputs[0][:, :1] + inputs[0] / 64

        def run(batch: Batch) -> Tensor:
            mixed, *others = (self.arena.place("an input", own.flatten(0, 1)[batch.tokens]) for own in inputs)
            with self.target.guarded(self.arena):
                return state.advance(mixed, others[0], others[1], batch.to(self.target.device)).flatten(1)

        passes = self.passes.with_guesses(self.pick) if "guessing" in self.case.words else self.passes.planned()
        got, rows = self._results(run, step.heads * step.value_size, self.maker.dtype, passes)
        _expect("the result", got, *(part.flatten(0, 1)[rows] for part in advanced(step, *inputs)))

    def write_cache(self) -> tuple[Cache, Batch, Tensor]:
        """The cache, the batch on its device, and what the cache now holds."""
        runner, step = self.bind(slice(1)), self.operands.decoder.attention[0]
        ((batch, _),), cache = self.passes.planned(), runner.caches[0]
        self.is_own, batch = type(cache) is not Cache, batch.to(self.target.device)
        # As from one projection, so their tokens lie apart. Each token and head has a size of its own.
        sizes = 2.0 ** torch.randint(-3, 2, (sum(self.counts), 2, step.key_heads, 1), generator=self.maker.draws)
        new = (self.maker.noise(*sizes.shape[:3], step.head_size) * sizes).to(self.maker.dtype)
        new[0, :, 0] = 0
        (before,), slots = self.layout.contents(runner), self.new_slots()
        with self.target.guarded(self.arena):
            keys, values = self.arena.place("the new keys and values", new).unbind(1)
            cache.write(keys, values, batch)
        (after,) = self.layout.contents(runner)
        check_only_written(before, after, slots)
        written = new.transpose(0, 1)
        _expect(
            "what was read back", after[:, slots], written.double(), cache_oracle.stored_bound(written, cache.dtype)
        )
        return cache, batch, after

    def attend(self) -> None:
        (cache, batch, contents), step = self.write_cache(), self.operands.decoder.attention[0]
        gain = 30 if self.case.data == "loud" else 1  # which takes scores past where exp overflows
        queries, parts = self.maker.noise(sum(self.counts), step.heads, step.head_size, size=gain), []
        with self.target.guarded(self.arena):
            got = cache.attend(self.arena.place("the queries", queries), batch)
        if (got.shape, got.dtype) != (queries.shape, queries.dtype):
            raise Failure(f"the result is {got.dtype} {list(got.shape)}, not {queries.dtype} {list(queries.shape)}")
        for sequence, own in enumerate(queries.split(self.counts)):
            keys, values = contents[:, self.layout.slots(sequence, 0, self.layout.starts[sequence] + len(own))]
            parts.append(cache_oracle.attended(step, own, keys, values))
        _expect("the result", got.cpu(), *map(torch.cat, zip(*parts, strict=True)))


def _fields(decoder: Decoder) -> tuple[Any, ...]:
    return tuple(getattr(decoder, field.name) for field in dataclasses.fields(decoder))


def _expect(name: str, got: Tensor, expected: Tensor, bound: Tensor) -> None:
    excess = ((got - expected).abs() - bound).nan_to_num(math.inf)
    if wrong := int((excess > 0).sum()):
        worst = tuple(map(int, torch.unravel_index(excess.argmax(), excess.shape)))
        raise Failure(
            f"{wrong} of {got.numel()} elements of {name} are wrong; the worst is {list(worst)}: "
            f"expected {expected[worst]:.9g}, got {got[worst]:.9g} (allowed error {bound[worst]:.3g})",
            {"expected": expected, "actual": got},
        )
