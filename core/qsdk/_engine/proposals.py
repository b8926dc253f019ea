"""Guesses at an answer's next tokens, each with its chance of being right. This one looks them up in its own text."""

import bisect
import itertools
import operator
import sys
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

MOST_GUESSES = 15  # for one request in one pass
_REACH = 2**15  # tokens back, which bounds the time of a search
# How often a text goes on as it did before, by the least number of tokens that have matched.
_MATCHES = {1: 0.12, 2: 0.25, 3: 0.4, 4: 0.55, 6: 0.7, 10: 0.85, 16: 0.92}
_LENGTHS = list(_MATCHES)


class Guess(NamedTuple):
    token: int
    kind: Hashable  # guesses of one kind are right about equally often


class Odds:
    """How often each kind of guess has been right of late, in one answer."""

    def __init__(self, usual: Mapping[Hashable, float]) -> None:
        self.of = dict(usual)

    def chances(self, guesses: Sequence[Guess]) -> list[float]:
        """For each, that it is right and so are all before it."""
        return list(itertools.accumulate((self.of[guess.kind] for guess in guesses), operator.mul))

    def learn(self, guesses: Sequence[Guess], tokens: Sequence[int]) -> None:
        """`tokens` came in their place. After a wrong guess, the others say nothing."""
        for guess, token in zip(guesses, tokens, strict=False):
            self.of[guess.kind] += ((guess.token == token) - self.of[guess.kind]) / 12
            if guess.token != token:
                return


class Lookup:
    """Finds the longest end of a text that it has had before, and guesses that it goes on as it did then."""

    def __init__(self) -> None:
        self.odds = Odds(dict(_MATCHES.items()))
        self._text, self._read = "", 0  # a character for each token, since searching a str is quick

    def guesses(self, tokens: Sequence[int]) -> list[Guess]:
        new = (chr(token % sys.maxunicode) for token in tokens[max(self._read, len(tokens) - _REACH) :])
        self._text, self._read = (self._text + "".join(new))[-_REACH:], len(tokens)
        text, end, matched = self._text, len(self._text) - 1, 0
        for length in _LENGTHS:
            if length > end or (start := text.rfind(text[-length:], 0, end)) < 0:
                break
            end, matched = start + length, length
        first = len(tokens) - len(text) + end
        return list(_repeated(tokens[first : first + MOST_GUESSES], matched)) if matched else []


def _repeated(following: Sequence[int], matched: int) -> Iterator[Guess]:
    """If they reach the text's end, it is repeating itself."""
    for length, token in zip(range(matched, matched + MOST_GUESSES), itertools.cycle(following)):
        yield Guess(token, _LENGTHS[bisect.bisect(_LENGTHS, length) - 1])
