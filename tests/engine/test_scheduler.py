"""The scheduler and the blocks, with no model. A slot holds the whole text up to its token, so a mix-up shows."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from qsdk import SamplingParams
from qsdk._engine.cache import BlockCache, blocks_for
from qsdk._engine.request import Request
from qsdk._engine.scheduler import Pace, Scheduler
from qsdk._engine.states import StateSlots
from qsdk.backend import BLOCK, MOST_PENDING, NO_SLOT

LONGEST = 160


def following(tokens):
    return (sum(tokens) + len(tokens)) % 3


class Machine:
    def __init__(
        self, windows=(0,), spare=1000, sequences=8, chunk=32, idle_tokens=10**6, short_length=0, guesses=0, states=0
    ):
        assured = {window: blocks_for(window, LONGEST, chunk) for window in windows}
        self.budget, self.pace = sum(assured.values()) + spare, Pace(sequences, chunk, chunk)
        slots = StateSlots(1, states, idle_tokens and 20) if states else None
        self.cache = BlockCache(dict.fromkeys(windows, 1), assured, self.budget, idle_tokens, slots)
        self.budget += states
        self.scheduler, self.slots, self.windows = Scheduler(self.cache, self.pace, short_length), {}, windows
        self.guesses, self.states = min(guesses, MOST_PENDING) if states else guesses, {}

    def add(self, prompt, most=4):
        self.scheduler.waiting.append(request := Request(prompt, SamplingParams(), most))
        return request

    def step(self):
        spans, computed = self.scheduler.schedule(), {}
        for request, span in spans.items():
            assert list(span.tokens) == request.tokens[span.start : span.end]
            if self.guesses and request.written and span.start == len(request.tokens) - 1:
                spans[request] = span = self.scheduler.with_guesses(request, span, self.guessed(request))
            self.slots.update(self.contents(request, span, lambda window, start=span.start: start))
        self.advance_states({request: span for request, span in spans.items() if span.carry})
        for request, span in spans.items():
            seen = self.contents(request, span, lambda window, s=span.start: max(0, s + 1 - window) if window else 0)
            assert all(self.slots[slot] == text for slot, text in seen)
            for guess in [*span.tokens[len(request.tokens) - span.start :], None] if span.wanted else ():
                computed[request] = len(request.tokens)
                request.append(following(request.tokens))
                if request.tokens[-1] != guess:
                    break
        assert len(spans) <= self.pace.sequences and self.cache.bytes_taken <= self.budget
        assert (
            sum(len(span.tokens) - (span.wanted > 1) for span in spans.values() if span.tokens[1:])
            <= self.pace.prompt_tokens
        )
        self.scheduler.advance(spans, computed)
        return spans

    def advance_states(self, spans):
        """A state is the text that it has settled, and its pending tokens."""
        written = [slot for s in spans.values() for slot in (s.carry.target, *dict(s.carry.snapshots).values())]
        assert len(set(written)) == len(written)
        for request, span in spans.items():
            source, target, replayed, pending, snapshots = span.carry
            assert (source == target or source not in written) and 0 <= pending <= MOST_PENDING
            settled, kept = ([span.long], []) if source == NO_SLOT else self.states[source]
            assert settled + kept[:replayed] == [span.long, *request.tokens[: span.start]] and replayed <= len(kept)
            text = [span.long, *request.tokens[: span.start], *span.tokens]
            self.states[target] = text[: len(text) - pending], text[len(text) - pending :]
            self.states.update({slot: (text[: span.start + at + 2], []) for at, slot in snapshots})

    def guessed(self, request):
        """Right, but for one."""
        tokens = list(request.tokens)
        for index in range(self.guesses):
            tokens.append(following(tokens) + (index == len(request.tokens) % 23))
        return tokens[len(request.tokens) :]

    def contents(self, request, span, first):
        for window in self.windows:
            for place in range(first(window), span.end):
                block = span.blocks[window][place // BLOCK]
                assert block < self.cache.most_blocks[window]
                yield (
                    (window, block, place % BLOCK),
                    (span.long, *[*request.tokens[: span.start], *span.tokens][: place + 1]),
                )

    def finish(self):
        for _ in range(5000):
            if not (self.step() or self.scheduler.waiting or self.scheduler.running):
                return
        pytest.fail("it makes no progress")


texts = st.builds(
    lambda shared, own: [0] * shared + own, st.integers(0, 90), st.lists(st.integers(0, 2), min_size=1, max_size=30)
)
arrivals = st.lists(st.tuples(texts, st.integers(1, 40), st.integers(0, 3), st.booleans()), min_size=1, max_size=10)


@settings(max_examples=200)
@given(
    arrivals=arrivals,
    windows=st.sampled_from([(0,), (20,), (0, 1), (0, 17), (0, 16, 40)]),
    spare=st.sampled_from([0, 3, 1000]),
    sequences=st.sampled_from([1, 3, 8]),
    chunk=st.sampled_from([5, 16, 50]),
    idle_tokens=st.sampled_from([0, 10**6]),
    short_length=st.sampled_from([0, 60]),
    guesses=st.sampled_from([0, 3, 20]),
    states=st.sampled_from([0, 0, 1, 2, 5, 100]),
)
def test_every_token_sees_its_own_text_and_every_request_ends_and_frees_its_blocks(arrivals, **options):
    machine, requests = Machine(**options), []
    for prompt, most, steps, cancels in arrivals:
        requests.append(machine.add(prompt, most))
        for _ in range(steps):
            machine.step()
        if cancels and not (victim := requests[len(prompt) % len(requests)]).finish_reason:
            victim.end("abort")
    machine.finish()
    assert all(request.finish_reason == "abort" or request.written == request.most for request in requests)
    assert machine.cache.bytes_in_use == 0 and not machine.scheduler.running


def test_a_long_prompt_never_stalls_the_running_answers():
    machine = Machine(chunk=16)
    running = [machine.add([token], 30) for token in (1, 2)]
    machine.step()
    long = machine.add([0] * 150)
    for written in range(2, 12):
        assert not long.written and len(machine.step()[long].tokens) <= 16
        assert [request.written for request in running] == [written] * 2


def test_requests_that_arrive_together_compute_their_shared_start_once():
    machine = Machine(chunk=200)
    requests = [machine.add([0] * 100 + [token]) for token in range(5)]
    assert sum(len(span.tokens) for span in machine.step().values()) == 101 + 4 * 5
    assert [request.cached_tokens for request in requests] == [0, 96, 96, 96, 96]


def test_a_window_gives_back_its_old_blocks():
    machine, held = Machine(windows=(20,)), []
    machine.add([1], 150)
    while machine.step():
        held.append(machine.cache.bytes_in_use)
    assert max(held) == 3


def test_memory_stops_growing_and_a_prefix_in_use_outlasts_the_others():
    machine, taken = Machine(idle_tokens=10 * BLOCK), []
    for number in range(300):
        request = machine.add([7] * 32 + [number] * 40)
        machine.finish()
        taken.append(machine.cache.bytes_taken)
        assert request.cached_tokens == 32 * bool(number)
    assert taken[10] == taken[-1] < 20


def test_the_youngest_request_is_preempted_and_keeps_its_answer():
    machine = Machine(spare=0, chunk=200)
    older, younger = (machine.add([token] * 70, 60) for token in (1, 2))
    while not machine.scheduler.preemptions:
        machine.step()
    assert list(machine.scheduler.running) == [older] and younger.written == 11
    machine.finish()
    assert younger.written == 60


def test_a_short_prompt_overtakes_a_long_one_which_still_has_every_other_pass():
    machine = Machine(chunk=16)
    long = machine.add([1] * 150)
    machine.step()
    for turn in range(9):
        short = machine.add([2, turn % 3, 2], most=1)
        assert {*machine.step(), *machine.step()} >= {short, long} and short.finish_reason
    assert long.written


def cached_after(machine, *prompts):
    """For each of these, which arrive one after another."""
    return [(request := machine.add(prompt), machine.finish(), request.cached_tokens)[2] for prompt in prompts]


def test_a_recurrent_state_is_found_near_where_two_prompts_part_and_right_there_by_a_third():
    questions = ([0] * 100 + [ending] * 40 for ending in (1, 2, 3, 3))
    assert cached_after(Machine(states=20), *questions) == [0, 64, 96, 128]


def test_a_next_turn_starts_from_a_recurrent_state_within_the_last_answer():
    first = (machine := Machine(states=20)).add([1] * 20, 120)
    machine.finish()
    assert cached_after(machine, [*first.tokens, 2]) == [128]


def test_answers_to_one_prompt_wait_a_pass_for_its_recurrent_state():
    machine = Machine(states=20, chunk=200)
    requests = [machine.add([0] * 100) for _ in range(3)]
    assert [len(machine.step()) for _ in range(2)] == [1, 3] and [r.cached_tokens for r in requests] == [0, 96, 96]
