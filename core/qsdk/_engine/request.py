"""One answer that is being written."""

import random
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from qsdk._engine.guide import Guide
from qsdk._engine.params import SamplingParams


@dataclass
class Logprob:
    logprob: float
    rank: int  # 1 for the likeliest token
    decoded_token: str | None = None


Logprobs = dict[int, Logprob]  # the token that stands at a place, and then the likeliest ones


class Request:
    """Once it is submitted, only the engine's thread changes it. That thread tells `listener` of each change."""

    def __init__(
        self,
        prompt: Sequence[int],
        params: SamplingParams,
        most: int,
        stops: Collection[int] = (),
        seed: object = 0,
        listener: Callable[["Request"], None] = lambda request: None,
        guide: Guide | None = None,
        salt: str = "",
    ) -> None:
        """It ends after `most` new tokens, with one of `stops`, or when `guide` allows no more."""
        self.tokens, self.prompt_length = list(prompt), len(prompt)
        self.params, self.most, self.stops, self.listener = params, most, stops, listener
        self.guide, self.salt = guide, salt
        self._draws = random.Random(str(seed))  # as an integer, its sign would be dropped
        self.draw = 1 - self._draws.random()  # for its next token. It is never 0.
        self.counts = Counter[int]()  # of the answer's tokens
        self.logprobs: list[Logprobs] = []
        self.prompt_logprobs: list[Logprobs | None] = [None]
        self.cached_tokens = 0  # of the prompt
        self.uncached: int | None = None  # tokens, as the scheduler found when it first looked at the waiting request
        self.borrows = True  # it may start from the blocks of other requests
        self.speculates = True  # its passes may hold guesses
        self.cancelled = False  # any thread may set this
        self.finish_reason: str | None = None  # "stop", "length", "abort" or "error"
        self.error: Exception | None = None

    @property
    def written(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def lacks_prompt_logprobs(self) -> bool:
        return self.params.prompt_logprobs is not None and len(self.prompt_logprobs) < self.prompt_length

    def append(self, token: int) -> None:
        self.tokens.append(token)
        self.counts[token] += 1
        self.draw = 1 - self._draws.random()
        try:
            ended = token in self.stops or (self.guide and self.guide.ends_with(token))
            self.finish_reason = "stop" if ended else "length" if self.written >= self.most else None
            self.listener(self)
        except Exception as error:
            self.end("error", error)

    def end(self, reason: str, error: Exception | None = None) -> None:
        self.finish_reason, self.error = reason, error
        self.listener(self)
