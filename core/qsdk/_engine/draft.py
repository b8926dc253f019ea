"""A small model that guesses a large one's tokens. It has a cache of its own, and reads only when it is asked."""

from collections.abc import Hashable, Mapping, Sequence

from qsdk._engine.cache import BlockCache, Holding
from qsdk._engine.proposals import Guess, Odds
from qsdk._engine.request import Request
from qsdk._spec.decoder import Batch, Limits, Span
from qsdk._spec.runner import Runner

# A guess's kind is the fifth into which the draft's own probability falls. Each is about that often right.
_USUAL: Mapping[Hashable, float] = {0: 0.25, 1: 0.4, 2: 0.6, 3: 0.75, 4: 0.9}


class Draft:
    def __init__(self, runner: Runner, cache: BlockCache, limits: Limits, vocabulary: int, shares: bool) -> None:
        """`vocabulary` is the large model's. With `shares`, requests share their prefixes."""
        self._runner, self.cache, self._limits, self._shares = runner, cache, limits, shares
        self._vocabulary, self._own_vocabulary = vocabulary, runner.decoder.embedding.shape[0]
        self._holdings: dict[Request, Holding] = {}

    @staticmethod
    def new_odds() -> Odds:
        return Odds(_USUAL)

    def forget(self, request: Request) -> None:
        if holding := self._holdings.pop(request, None):
            self.cache.close(holding)

    def catch_up(self, requests: Sequence[Request], slack: int) -> list[Request]:
        """Reads a chunk of those that it is more than `slack` tokens behind. Gives those that it then is not."""
        spans, left = {}, self._limits.tokens
        for request in (request for request in requests if len(request.tokens) < self._limits.length):
            if request not in self._holdings:
                reusable, length = (len(request.tokens) - 1) * self._shares, request.prompt_length * self._shares
                self._holdings[request] = self.cache.open(request.tokens, False, reusable, request.salt, length)
            count = min(self._unread(request) - 1, left)
            if self._unread(request) > slack and (span := self._span(request, count, (), wanted=0)):
                spans[request], left = span, left - count
        if spans:
            self._runner.run(Batch(list(spans.values())))
            self._advance(spans)
        return [request for request in requests if request in self._holdings and self._unread(request) <= slack]

    def guess(self, before: Mapping[Request, Sequence[Guess]]) -> dict[Request, Guess]:
        """The token after each one's guesses so far. One that there is no room for is left out."""
        spans, left = {}, self._limits.tokens
        for request, guesses in before.items():
            count = 0 if guesses else self._unread(request)
            if max(1, count) <= left and (span := self._span(request, count, guesses, wanted=1)):
                spans[request], left = span, left - len(span.tokens)
        if not spans:
            return {}
        logits = self._runner.run(Batch(list(spans.values())))
        self._advance(spans)
        chances, tokens = logits[:, : self._vocabulary].softmax(1).nan_to_num_(0).max(1)
        fifths = (min(int(5 * chance), 4) for chance in chances.tolist())
        return dict(zip(spans, map(Guess, tokens.tolist(), fifths), strict=True))

    def _unread(self, request: Request) -> int:
        return len(request.tokens) - self._holdings[request].computed

    def _span(self, request: Request, count: int, guesses: Sequence[Guess], wanted: int) -> Span | None:
        """Of the last guess, or with none, of the next `count` tokens of its text."""
        holding = self._holdings[request]
        start = holding.computed + max(0, len(guesses) - 1)
        tokens = [guesses[-1].token] if guesses else request.tokens[start : start + count]
        end = start + len(tokens)
        if not (start < end <= self._limits.length and self.cache.extend(holding, request.tokens, end)):
            return None
        carry = self.cache.carry(holding, request.tokens, start, end)
        # The large model may have more rows of padding. Any token does for those, since this is only a guess.
        return Span([token % self._own_vocabulary for token in tokens], start, holding.blocks, wanted, carry=carry)

    def _advance(self, spans: Mapping[Request, Span]) -> None:
        """Guesses never count as read. Those that were right are read again, with the token after them."""
        for request, span in spans.items():
            self.cache.advance(self._holdings[request], request.tokens, min(span.end, len(request.tokens)))
