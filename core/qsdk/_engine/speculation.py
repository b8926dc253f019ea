"""Chooses which guesses go into a pass beside the answers' own tokens.

A guess only saves time. Each token is still drawn from the model's own logits, with the request's own generator, and a
guess is kept if it is that token. So nothing here can change an answer.
"""

import itertools
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field

from qsdk._engine.costs import Costs
from qsdk._engine.draft import Draft
from qsdk._engine.proposals import MOST_GUESSES, Guess, Lookup, Odds
from qsdk._engine.request import Request

_MOST_IN_A_PASS = 64
_LEAST_GAIN = 1.03  # of the tokens a second that is expected. Less is within the error of the estimates.
_SURE = 0.7  # beside a guess from the text with this chance, the draft is not asked
_USUAL_DRAFT = 0.65  # how often a draft is right
# An account, in passes, has what guessing has saved. While it is overdrawn, nothing is guessed.
_FIRST_CREDIT, _MOST_CREDIT, _MOST_DEBT = 3.0, 16.0, 32.0
_ALLOWANCE = 0.015  # for each pass, so this is the most that guessing can lose in the long run


@dataclass
class _Answer:
    lookup: Lookup = field(default_factory=Lookup)
    draft_odds: Odds = field(default_factory=Draft.new_odds)
    draft_right: float = _USUAL_DRAFT
    length: int = 0  # of its text, when it had these guesses:
    looked_up: list[Guess] = field(default_factory=list)
    drafted: list[Guess] = field(default_factory=list)

    def best(self) -> tuple[list[Guess], list[float]]:
        """Guesses, and their chances."""
        own, drafted = self.lookup.odds.chances(self.looked_up), self.draft_odds.chances(self.drafted)
        return (self.drafted, drafted) if drafted and sum(drafted) > sum(own[: len(drafted)]) else (self.looked_up, own)

    def learn(self, tokens: Sequence[int]) -> None:
        """Also from a guess that went into no pass, so that the odds can rise again."""
        self.lookup.odds.learn(self.looked_up, tokens)
        self.draft_odds.learn(self.drafted, tokens)
        right = self.drafted[0].token == tokens[0] if self.drafted else _USUAL_DRAFT
        self.draft_right += (right - self.draft_right) / (16 if self.drafted else 64)
        self.looked_up, self.drafted = [], []


class Speculator:
    def __init__(self, draft: Draft | None = None, clock: Callable[[], float] = time.perf_counter) -> None:
        self.draft, self._clock = draft, clock
        self._answers: dict[Request, _Answer] = {}
        self._costs, self._draft_costs, self._credit = Costs(), Costs(), _FIRST_CREDIT
        self._began = self._proposed = 0.0

    def keep_only(self, running: Collection[Request]) -> None:
        for request in self._answers.keys() - running:
            del self._answers[request]
            if self.draft:
                self.draft.forget(request)

    def propose(self, requests: Sequence[Request]) -> dict[Request, list[int]]:
        """For a pass that has the last token of each. `settle` must follow that pass."""
        self._began = self._clock()
        for request in requests:
            if request not in self._answers:
                self._answers[request] = _Answer()
            self._answers[request].length = len(request.tokens)
        proposals = self._choose(requests) if self._credit > 0 and self._costs.plain(len(requests)) else {}
        self._proposed = self._clock()
        return proposals

    def settle(self, requests: Sequence[Request], guesses: int) -> None:
        """After the pass, which had so many guesses in all."""
        now, written = self._clock(), 0
        for request in requests:
            answer = self._answers[request]
            if tokens := request.tokens[answer.length :]:
                answer.learn(tokens)
                written += len(tokens)
        if plain := self._costs.plain(len(requests)):
            spent = (now - self._began if guesses else plain + self._proposed - self._began) / plain
            saved = (written / len(requests) if guesses else 1) - spent
            self._credit = min(max(self._credit + saved + _ALLOWANCE, -_MOST_DEBT), _MOST_CREDIT)
        self._costs.add(len(requests), guesses, now - self._proposed)

    def _choose(self, requests: Sequence[Request]) -> dict[Request, list[int]]:
        answers = {request: self._answers[request] for request in requests if request.speculates}
        for request, answer in answers.items():
            answer.looked_up = answer.lookup.guesses(request.tokens)
        curve = self._costs.curve(len(requests), min(_MOST_IN_A_PASS, MOST_GUESSES * len(requests)))
        if self.draft:
            self._ask_draft(self.draft, answers, len(requests), curve)
        best = {request: answer.best() for request, answer in answers.items()}
        _, count = _best_rate((chances for _, chances in best.values()), len(requests), curve)
        ranked = sorted(((c, r) for r, (_, chances) in best.items() for c in chances), key=lambda each: -each[0])
        proposals: dict[Request, list[int]] = {}
        for _, request in ranked[:count]:
            own = proposals.setdefault(request, [])
            own.append(best[request][0][len(own)].token)
        return proposals

    def _ask_draft(self, draft: Draft, answers: dict[Request, _Answer], count: int, curve: list[float]) -> None:
        """For one more token of each, for as long as that is expected to pay for its time."""
        asked = [request for request, answer in answers.items() if sum(answer.best()[1][:1]) < _SURE]
        spent = 0.0
        for depth in range(MOST_GUESSES):
            chances = {request: answer.best()[1] for request, answer in answers.items()}
            hoped = chances | {request: _with_one_more(answers[request]) for request in asked}
            step = self._draft_costs.plain(len(asked)) or 0.0
            rate, _ = _best_rate(chances.values(), count, curve, spent)
            if _best_rate(hoped.values(), count, curve, spent + step)[0] <= rate:
                return
            started = self._clock()
            if not depth:  # reading a prompt is paid for by the whole answer, and not by this pass
                asked = draft.catch_up(asked, 2 * MOST_GUESSES)
                self._began += self._clock() - started
                started = self._clock()
            if not (guesses := draft.guess({request: answers[request].drafted for request in asked})):
                return
            self._draft_costs.add(len(guesses), 0, seconds := self._clock() - started)
            asked, spent = list(guesses), spent + seconds
            for request, guess in guesses.items():
                answers[request].drafted.append(guess)


def _with_one_more(answer: _Answer) -> list[float]:
    chances = answer.draft_odds.chances(answer.drafted)
    return [*chances, answer.draft_right * (chances[-1] if chances else 1)]


def _best_rate(
    chances: Iterable[Sequence[float]], requests: int, curve: Sequence[float], spent: float = 0.0
) -> tuple[float, int]:
    """The most tokens a second that can be expected, and how many of the likeliest guesses give that."""
    expected = itertools.accumulate(sorted(itertools.chain(*chances), reverse=True), initial=float(requests))
    rates = [tokens / (spent + seconds) for tokens, seconds in zip(expected, curve, strict=False)]
    count = max(range(len(rates)), key=lambda count: rates[count] * (1 if count else _LEAST_GAIN))
    return rates[count], count
