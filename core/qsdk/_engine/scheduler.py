"""Which tokens of which requests go into the next pass. It is plain Python, and knows nothing of a model."""

import itertools
import math
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from qsdk._engine.cache import BlockCache, Holding
from qsdk._engine.request import Request
from qsdk._spec.decoder import Span

_SCORED_TOKENS = 64  # of prompts in a pass, for their log-probabilities. Each has a row as long as the vocabulary.
_LOOKAHEAD = 128  # waiting requests, among which a short one may overtake


@dataclass(frozen=True)
class Pace:
    sequences: int  # that run at once
    prompt_tokens: int  # in a pass
    prompt_tokens_beside: int  # in a pass that others' answers wait for


class Scheduler:
    """Each pass has a token of every answer, and then a chunk of the prompts.

    Those are read in the order of their arrival. But while a long one is read, every other pass may go to shorter ones.
    """

    def __init__(self, cache: BlockCache, pace: Pace, short_length: int = 0, share_prefixes: bool = True) -> None:
        self.cache, self._pace, self._short_length, self._shares = cache, pace, short_length, share_prefixes
        self.waiting = deque[Request]()
        self.running: dict[Request, Holding] = {}  # the oldest first
        self.preemptions = 0
        self._longest = math.inf  # the most unread tokens that a request in this pass may have

    def schedule(self) -> dict[Request, Span]:
        for request, holding in list(self.running.items()):
            if request.finish_reason or holding.long != self._is_long(request):  # it starts again, with the long rope
                self._stop(request)
        answering = any(len(request.tokens) - holding.computed == 1 for request, holding in self.running.items())
        self._left = self._pace.prompt_tokens_beside if answering else self._pace.prompt_tokens
        self._scored_left, preemptions = _SCORED_TOKENS, self.preemptions
        self._longest = self._overtaking() if self._longest == math.inf else math.inf
        spans: dict[Request, Span] = {}
        for request in list(self.running):
            if request in self.running and self._unread(request) <= self._longest and (span := self._span(request)):
                spans[request] = span
        while self.preemptions == preemptions and (admitted := self._admit()):
            if span := self._span(admitted):
                spans[admitted] = span
        return spans

    def with_guesses(self, request: Request, span: Span, guesses: Sequence[int]) -> Span:
        """`span` has its last token. Guesses take the room that is left, and preempt nobody."""
        holding, length = self.running[request], len(request.tokens)
        most = min(self._left, request.most - request.written - 1)
        if self._short_length and not holding.long:  # beyond it, the request starts again
            most = min(most, self._short_length - length)
        guesses = guesses[:most]
        if not self.cache.extend(holding, request.tokens, length + len(guesses)):
            self.cache.trim(holding, length)
            return span
        self._left -= len(guesses)
        carry = self.cache.carry(holding, request.tokens, span.start, length + len(guesses))
        return span._replace(tokens=[*span.tokens, *guesses], wanted=1 + len(guesses), carry=carry)

    def advance(self, spans: dict[Request, Span], computed: Mapping[Request, int]) -> None:
        """After their pass, and after the requests were given their tokens. `computed` leaves out wrong guesses."""
        for request, span in spans.items():
            if holding := self.running.get(request):
                self.cache.advance(holding, request.tokens, computed.get(request, span.end))
                self.cache.trim(holding, holding.computed)
                if request.finish_reason:
                    self._stop(request)

    def start_again(self, request: Request) -> None:
        """With none of the blocks that it had, and with no more guesses."""
        request.borrows = request.speculates = False
        self._stop(request, spoiled=True)

    def _is_long(self, request: Request) -> bool:
        return 0 < self._short_length < len(request.tokens)

    def _unread(self, request: Request) -> int:
        if request in self.running:
            return len(request.tokens) - self.running[request].computed
        if request.uncached is None:
            holding = self._open(request)
            request.uncached = len(request.tokens) - holding.computed
            self.cache.close(holding)
        return request.uncached

    def _ahead(self) -> list[Request]:
        """The waiting requests that could start now."""
        has_place = len(self.running) < self._pace.sequences
        return [each for each in itertools.islice(self.waiting, _LOOKAHEAD * has_place) if not each.finish_reason]

    def _overtaking(self) -> float:
        """The most tokens of a prompt that goes before the oldest in this pass. It is infinite if none does."""
        oldest, *others = [count for count in map(self._unread, self.running) if count > 1] or [0]
        if oldest <= self._left:
            return math.inf
        shortest = min([*others, *map(self._unread, self._ahead())], default=oldest)
        return max(shortest, self._left) if 2 * shortest < oldest else math.inf

    def _span(self, request: Request) -> Span | None:
        holding, tokens, scoring = self.running[request], request.tokens, request.lacks_prompt_logprobs
        start, count = holding.computed, len(tokens) - holding.computed
        if count > 1 or not request.written:
            count = min(count, self._left, self._scored_left if scoring else count)
            self._left, self._scored_left = self._left - count, self._scored_left - count * scoring
        while count and not self.cache.extend(holding, tokens, start + count):
            self.preemptions += 1
            self._stop(youngest := next(reversed(self.running)))
            if youngest is request:
                return None
        if not count:
            return None
        wanted = count if scoring else int(start + count == len(tokens))
        carry = self.cache.carry(holding, tokens, start, start + count)
        return Span(tokens[start : start + count], start, holding.blocks, wanted, holding.long, carry)

    def _admit(self) -> Request | None:
        while self.waiting and self.waiting[0].finish_reason:
            self.waiting.popleft()
        if not (self.waiting and self._left and self._scored_left and len(self.running) < self._pace.sequences):
            return None
        request = self.waiting[0]
        if self._longest < math.inf:
            request = next((each for each in self._ahead() if self._unread(each) <= self._longest), request)
            if self._unread(request) > self._longest:
                return None
        holding = self._open(request)
        has_room = self.cache.has_room(holding, len(request.tokens), self._pace.prompt_tokens)
        if self.running and (holding.early or not has_room):
            self.cache.close(holding)
            return None
        if not request.written:
            request.cached_tokens = holding.computed
        self.waiting.remove(request)
        self.running[request], request.uncached = holding, None
        return request

    def _open(self, request: Request) -> Holding:
        # The last token is always computed, for its logits. So is every one whose logits are still wanted.
        reusable = len(request.prompt_logprobs if request.lacks_prompt_logprobs else request.tokens) - 1
        reusable *= self._shares and request.borrows
        prompt_length = request.prompt_length * self._shares
        return self.cache.open(request.tokens, self._is_long(request), reusable, request.salt, prompt_length)

    def _stop(self, request: Request, spoiled: bool = False) -> None:
        """Unless it has ended, it goes back to the head of the queue, and keeps its answer so far."""
        self.cache.close(self.running.pop(request), spoiled or request.error is not None)
        if not request.finish_reason:
            self.waiting.appendleft(request)
