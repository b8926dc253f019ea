"""One step of generation: schedule, guess, run, sample."""

from collections.abc import Callable

import torch
from torch import Tensor

from qsdk._engine import sampler
from qsdk._engine.request import Request
from qsdk._engine.scheduler import Scheduler
from qsdk._engine.speculation import Speculator
from qsdk._spec.decoder import Batch, Span
from qsdk._spec.runner import Runner


class Batcher:
    def __init__(self, runner: Runner, scheduler: Scheduler, speculator: Speculator | None = None) -> None:
        self.runner, self.scheduler, self.speculator = runner, scheduler, speculator
        self.checks: list[Callable[[], None]] = []  # each raises if the weights are no longer the model's
        self.guessed = self.guessed_right = 0  # tokens

    def add(self, request: Request) -> None:
        self.scheduler.waiting.append(request)

    def forget_prefixes(self) -> None:
        self.scheduler.cache.forget_prefixes()
        if self.speculator and self.speculator.draft:
            self.speculator.draft.cache.forget_prefixes()

    def step(self) -> bool:
        """Whether there was anything to do."""
        spans, computed = self.scheduler.schedule(), dict[Request, int]()
        if self.speculator:
            self.speculator.keep_only(self.scheduler.running)
        if not spans:
            return bool(self.scheduler.waiting or self.scheduler.running)
        # Beside a prompt, the weights are already read for many rows.
        answering = all(request.written and span.start == len(request.tokens) - 1 for request, span in spans.items())
        speculator, guessed = self.speculator if answering else None, 0
        try:
            for check in self.checks:
                check()
            for request, guesses in speculator.propose(list(spans)).items() if speculator else ():
                spans[request] = self.scheduler.with_guesses(request, spans[request], guesses)
                guessed += len(spans[request].tokens) - 1
            self.guessed += guessed
            self._use(spans, self.runner.run(Batch(list(spans.values()))), computed)
            if speculator:
                speculator.settle(list(spans), guessed)
        except Exception as error:
            for request in (request for request in spans if not request.finish_reason):
                request.end("error", error)
                computed[request] = spans[request].start
        self.scheduler.advance(spans, computed)
        return True

    def _use(self, spans: dict[Request, Span], logits: Tensor, computed: dict[Request, int]) -> None:
        due, end = dict[Request, int](), 0  # the row for each one's next token
        guessing = {request for request, span in spans.items() if span.end > len(request.tokens)}
        for request, span in spans.items():
            end += span.wanted
            if request.lacks_prompt_logprobs and not score_prompt(request, logits[end - span.wanted : end], span.start):
                self._fail(request)
            elif span.end >= len(request.tokens):
                due[request] = end - 1 - (span.end - len(request.tokens))
        while due:
            computed.update((request, len(request.tokens)) for request in due)
            own = logits if len(due) == end else logits[list(due.values())]
            for request in sampler.advance(list(due), own):
                self._fail(request, request in guessing)
            due = {r: row + 1 for r, row in due.items() if r in guessing and _was_guessed(r, spans[r], computed[r])}
            self.guessed_right += len(due)

    def _fail(self, request: Request, guessing: bool = False) -> None:
        """A NaN spreads to the tokens just before it in its pass. So it may be a guess's, or a borrowed prefix's."""
        if guessing or (request.borrows and request.cached_tokens):
            self.scheduler.start_again(request)
        else:
            request.end("error", sampler.not_finite())


def _was_guessed(request: Request, span: Span, position: int) -> bool:
    """Whether it goes on, and the token that it has just been given at this position is the span's."""
    drew = len(request.tokens) > position and not request.finish_reason
    return drew and position < span.end and request.tokens[position] == span.tokens[position - span.start]


def score_prompt(request: Request, logits: Tensor, start: int) -> bool:
    """`logits` are of the tokens from `start` on. Each row scores the token after it. False if they have a NaN."""
    assert request.params.prompt_logprobs is not None
    done = len(request.prompt_logprobs)
    logits = logits[done - 1 - start : request.prompt_length - 1 - start]
    if not torch.isfinite(logits.amax(-1)).all():
        return False
    if len(logits):
        tokens = request.tokens[done : done + len(logits)]
        request.prompt_logprobs += sampler.logprobs_of(logits.log_softmax(-1), tokens, request.params.prompt_logprobs)
    return True
