"""Runs a decoder: each step alone, the operators of its cache, and several steps that run again and again."""

import contextlib
import dataclasses
import functools
import itertools
import math
import random
from collections.abc import Callable, Iterable, Iterator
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
from qsdk._ops.decoder import bind_decoder
from qsdk._spec.cache import Cache
from qsdk._spec.decoder import Batch, Decoder, Limits
from qsdk._spec.recurrent import State
from qsdk._spec.runner import Runner
from qsdk._spec.steps import Projection
from qsdk._spec.weight import QuantizedWeight

_CACHE_DTYPES = {f"in-{name}": dtype for name, dtype in {**DTYPES, "int8": torch.int8}.items()}
Expected = list[list[tuple[Tensor, Tensor]]]  # for each step, each of its results with its bound


class WrongCache(Failure):
    """What a pass left in the cache is wrong, as opposed to its result."""


@dataclasses.dataclass(frozen=True)
class Problem:
    """On the host. x is [sequences, tokens, width], and the embedding has each of its rows."""

    maker: Maker
    decoder: Decoder
    x: Tensor
    pasts: tuple[Tensor, ...]

    @classmethod
    def of(cls, case: Case) -> "Problem":
        maker = Maker(case)
        steps = tuple(maker.steps())
        if "head" in maker.has:
            table = maker.weight("embedding", case.weight, case.rows, case.k)
            head = Projection(table) if "tied" in maker.has else maker.projection("head", 70, case.k)
            decoder = Decoder(table, steps, head, 4.0, 2.5)
            x = 4 * torch.from_numpy(oracle.decode(table).values).to(maker.dtype).view(*case.lead, -1)
        else:
            x = maker.x(steps[0])
            decoder = Decoder(x.flatten(0, 1), steps)
        if "inputs" in maker.has:
            decoder = dataclasses.replace(decoder, layer_inputs=maker.layer_inputs())
        return cls(maker, decoder, x, tuple(itertools.starmap(maker.past, enumerate(decoder.attention))))

    @property
    def cache_dtype(self) -> torch.dtype:
        return next((kind for word, kind in _CACHE_DTYPES.items() if word in self.maker.has), self.maker.dtype)

    def tensors(self) -> dict[str, Tensor]:
        decoder = self.decoder
        return named_tensors(
            steps=decoder.steps, head=decoder.head, inputs=decoder.layer_inputs, x=self.x, cache=self.pasts
        )

    @functools.cached_property
    def expected(self) -> Expected:
        decoder, starts, pasts = self.decoder, torch.tensor(self.maker.starts()), []
        for step, past in zip(decoder.attention, self.pasts, strict=True):
            frequencies = [step.rope.for_length(self.maker.is_long(sequence)) for sequence in range(len(starts))]
            pasts.append(Past(past[0], past[1], starts, torch.stack(frequencies)))
        ends = decoder.head, decoder.softcap, decoder.layer_inputs
        return expected_and_bounds(decoder.steps, self.x, pasts, *ends, self.cache_dtype)


class Scene:
    is_own = False

    def __init__(self, case: Case, target: Target, problem: Problem | None = None) -> None:
        self.case, self.target, self.arena = case, target, Arena(target.device, case.layout)
        self.problem, self._weights = problem or Problem.of(case), dict[int, QuantizedWeight]()
        self.maker, self.placed = self.problem.maker, mapped(_fields(self.problem.decoder), self._place)
        self.counts, windows = self.maker.counts(), self.problem.decoder.windows
        self.layout = Layout(self.maker.starts(), case.lead[1], windows, case.words, case.draws)
        self.passes = Passes(self.layout, case.lead[1], self.counts, self.maker.is_long)
        self.pick = random.Random(case.draws.seed)

    def _place(self, name: str, own: Any) -> Any:
        if isinstance(own, Tensor):
            return self.arena.place("a step's tensor", own)
        if id(own) not in self._weights:  # a tied head stays tied
            self._weights[id(own)] = self.arena.place_weight(own)
        return self._weights[id(own)]

    def bind(self, which: slice = slice(None), invariant: bool = False) -> Runner:
        decoder, layout, (sequences, tokens) = Decoder(*self.placed), self.layout, self.case.lead
        decoder = dataclasses.replace(decoder, steps=decoder.steps[which])
        blocks, sequences = dict.fromkeys(layout.windows, layout.most_blocks), sequences + bool(layout.fork)
        length = self.case.n + tokens
        limits = Limits(sequences, sequences * tokens, length, blocks, invariant, layout.most_slots)
        bound = bind_decoder(decoder, self.problem.cache_dtype, limits)
        self.is_own = bound.composed is None
        if "reused" in self.case.words and bound.runner.caches:
            self.layout.fill(bound.runner, [-past for past in self.problem.pasts])
            self.run(bound.runner, self.passes.decoys())
        self.fill(bound.runner)
        if "reused" in self.case.words:
            self.run(bound.runner, self.passes.decoys())
        return bound.runner

    def fill(self, runner: Runner) -> None:
        if runner.caches:
            self.layout.fill(runner, self.problem.pasts)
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
            got, rows = self.run(runner, passes or self.passes.planned(wants_all="few-wanted" not in self.case.words))
        new_rows = torch.cat([s * self.case.lead[1] + torch.arange(c) for s, c in enumerate(self.counts)])
        attended = (results for results in expected if len(results) > 1)
        for cache, earlier, after, results in zip(
            runner.caches, before, self.layout.contents(runner), attended, strict=False
        ):
            with _about_the_cache():
                self._check_only_written(cache, earlier, after)
                new = after[:, self._new_slots(cache)]
                for name, own, bounded in zip(("keys", "values"), new, results[1:], strict=True):
                    _expect(f"the new {name}", own, *(part.flatten(0, 1)[new_rows] for part in bounded))
        _expect("the result", got, *(part.flatten(0, 1)[rows] for part in expected[-1][0]))
        return got

    def _new_slots(self, cache: Cache) -> Tensor:
        ends = enumerate(zip(self.layout.starts, self.counts, strict=True))
        return torch.cat([self.layout.slots(cache.step.window, s, start, start + count) for s, (start, count) in ends])

    def _check_only_written(self, cache: Cache, before: Tensor, after: Tensor) -> None:
        slots, start = self._new_slots(cache), self.layout.starts[0]
        if fork := self.layout.fork:
            forked = self.layout.slots(cache.step.window, len(self.counts), start + fork, start + self.counts[0])
            slots = torch.cat((slots, forked))
        check_only_written(before, after, slots)

    def once(self) -> None:
        self.check(self.bind(), self.problem.expected)

    def alone(self) -> None:
        decoder, expected = self.problem.decoder, self.problem.expected
        self.check(self.bind(slice(1)), expected[:1])
        with because("with a norm alone"):
            self.check(self.bind(slice(1, None)), expected_and_bounds(decoder.steps[1:], self.problem.x))
        with because("with a norm after it"):  # how a step rounds may depend on what it is fused with
            self.once()

    def growing(self) -> None:
        """Each sequence joins a pass after the one before it, with a prompt, and then takes a token at a time."""
        turns = [[0] * s + [min(3, count)] + [1] * (count - 3) for s, count in enumerate(self.counts)]
        plan = [{s: c for s, c in enumerate(counts) if c} for counts in itertools.zip_longest(*turns)]
        runner, expected = self.bind(), self.problem.expected
        self.check(runner, expected, self.passes.planned(list(filter(None, plan))))
        self.layout.grow(runner)
        self.fill(runner)
        with because("in a cache that was used and has grown, and with only some tokens wanted"):
            self.check(runner, expected, self.passes.planned(wants_all=False))
        self.fill(runner)
        with because("in chunks that want no logits"):
            self.check(runner, expected, self.passes.as_prompts())

    def guessing(self) -> None:
        self.check(self.bind(), self.problem.expected, self.passes.with_guesses(self.pick))

    def rewritten(self) -> None:
        runner = self.bind()
        for _ in range(3):  # a backend may change its ways once a call repeats
            self.run(runner)
        self.problem = Problem.of(dataclasses.replace(self.case, seed=self.case.seed + 1))
        values = named_tensors(decoder=_fields(self.problem.decoder))
        for name, tensor in named_tensors(decoder=self.placed).items():
            tensor.data.copy_(values[name])
        self.arena.accept_contents()
        if self.target.uploads:  # it took copies when it was bound
            runner = self.bind()
        self.fill(runner)
        with because("after new values were written to the steps' tensors, in place"):
            self.check(runner, self.problem.expected)

    def _others(self, count: int) -> list[tuple["Scene", Runner]]:
        others = (Scene(dataclasses.replace(self.case, seed=self.case.seed + n), self.target) for n in range(1, count))
        return [(scene, scene.bind()) for scene in (self, *others)]

    def twins(self) -> None:
        with because("with another decoder of the same shapes bound too"):
            for scene, runner in self._others(2) * 2:
                scene.check(runner, scene.problem.expected)

    def threads(self) -> None:
        scenes = self._others(3)
        alone = [scene.check(runner, scene.problem.expected) for scene, runner in scenes]
        works = [functools.partial(scene.run, runner) for scene, runner in scenes]
        for first, results in zip(alone, at_once(works, 1 if self.target.emulated else 6), strict=True):
            for got in (got for got, _ in results if not same_bits(first, got)):
                words = "with several threads running a decoder each, the same pass gave different bits"
                raise Failure(words, {"expected": first, "actual": got})

    def invariant(self) -> None:
        if not (runner := self.bind(invariant=True)).batch_invariant:
            raise NotRun("the backend is not batch invariant")
        whole = self.check(runner, self.problem.expected)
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
        runner, step = self.bind(slice(1)), self.problem.decoder.recurrent[0]
        state, gain = runner.states[0], 30 if self.case.data == "loud" else 1
        self.is_own = type(state) is not State
        widths = {"mixed": len(step.convolution), "strengths": step.heads, "time steps": step.heads}
        inputs = [self.maker.noise(name, *self.case.lead, n, size=gain) for name, n in widths.items()]
        if self.case.data == "silent":
            inputs[0][:, : self.case.lead[1] // 2] = 0
        elif "repeating" in self.case.words:  # each key is then like the last, and its correction undoes that one's
            inputs[0] = inputs[0][:, :1] + inputs[0] / 64

        def run(batch: Batch) -> Tensor:
            mixed, *others = (self.arena.place("an input", own.flatten(0, 1)[batch.tokens]) for own in inputs)
            with self.target.guarded(self.arena):
                got = state.advance(mixed, others[0], others[1], batch.to(self.target.device)).flatten(1)
            if "grown" in self.case.words:
                self.layout.grow(runner)
            return got

        passes = self.passes.with_guesses(self.pick) if "guessing" in self.case.words else self.passes.planned()
        got, rows = self._results(run, step.heads * step.value_size, self.maker.dtype, passes)
        _expect("the result", got, *(part.flatten(0, 1)[rows] for part in advanced(step, *inputs)))

    def write_cache(self) -> tuple[Cache, Batch, Tensor]:
        """The cache, the batch on its device, and what the cache now holds."""
        runner, step = self.bind(slice(1)), self.problem.decoder.attention[0]
        ((batch, _),), cache = self.passes.planned(), runner.caches[0]
        self.is_own, batch = type(cache) is not Cache, batch.to(self.target.device)
        # As from one projection, so their tokens lie apart. Each token and head has a size of its own.
        sizes = 2.0 ** self.maker.draws("sizes").integers(-3, 2, *self.case.lead, 2, step.key_heads, 1)
        if self.case.operator == "write_cache":
            sizes *= {"loud": 2.0**12, "silent": 2.0**-16}.get(self.case.data, 1)
        new = self._taken(self.maker.noise("new", *sizes.shape[:4], step.head_size) * sizes).to(self.maker.dtype)
        new[0, :, 0] = 0
        (before,) = self.layout.contents(runner)
        with self.target.guarded(self.arena):
            keys, values = self.arena.place("the new keys and values", new).unbind(1)
            cache.write(keys, values, batch)
        (after,), written = self.layout.contents(runner), new.transpose(0, 1)
        with _about_the_cache():
            self._check_only_written(cache, before, after)
            bound = cache_oracle.stored_bound(written, cache.dtype)
            _expect("what was read back", after[:, self._new_slots(cache)], written.double(), bound)
            self._check_earlier(cache, after)
        return cache, batch, after

    def _check_earlier(self, cache: Cache, contents: Tensor) -> None:
        for sequence, start in enumerate(self.layout.starts):
            past = self.problem.pasts[0][:, sequence, self.case.n - start :]
            if start:
                held = contents[:, self.layout.slots(cache.step.window, sequence, 0, start)]
                _expect("the earlier tokens", held, past.double(), cache_oracle.stored_bound(past, cache.dtype))

    def _taken(self, values: Tensor) -> Tensor:
        """[sequences, tokens, ...] -> the tokens that the sequences take, end to end."""
        return torch.cat([own[:count] for own, count in zip(values, self.counts, strict=True)])

    def attend(self) -> None:
        (cache, batch, contents), step = self.write_cache(), self.problem.decoder.attention[0]
        # Loud takes scores past where exp overflows. Peaked lets a few keys outweigh thousands.
        gain, parts = 30 if self.case.data == "loud" else 3 if "peaked" in self.case.words else 1, []
        queries = self._taken(self.maker.noise("queries", *self.case.lead, step.heads, step.head_size, size=gain))
        with self.target.guarded(self.arena):
            got = cache.attend(self.arena.place("the queries", queries), batch)
        if (got.shape, got.dtype) != (queries.shape, queries.dtype):
            raise Failure(f"the result is {got.dtype} {list(got.shape)}, not {queries.dtype} {list(queries.shape)}")
        for sequence, own in enumerate(queries.split(self.counts)):
            slots = self.layout.slots(step.window, sequence, 0, self.layout.starts[sequence] + len(own))
            keys, values = contents[:, slots[-(step.window + len(own)) :] if step.window else slots]
            parts.append(cache_oracle.attended(step, own, keys, values))
        _expect("the result", got.cpu(), *map(torch.cat, zip(*parts, strict=True)))


@contextlib.contextmanager
def _about_the_cache() -> Iterator[None]:
    try:
        yield
    except Failure as failure:
        raise WrongCache(str(failure), failure.tensors) from None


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
