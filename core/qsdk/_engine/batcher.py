"""One step of generation: schedule, run, sample."""

import torch
from torch import Tensor

from qsdk._engine import sampler
from qsdk._engine.request import Request
from qsdk._engine.scheduler import Scheduler
from qsdk._spec.decoder import Batch, Span
from qsdk._spec.runner import Runner


class Batcher:
    def __init__(self, runner: Runner, scheduler: Scheduler) -> None:
        self.runner, self.scheduler = runner, scheduler

    def add(self, request: Request) -> None:
        self.scheduler.waiting.append(request)

    def forget_prefixes(self) -> None:
        self.scheduler.cache.forget_prefixes()

    def step(self) -> bool:
        """Whether there was anything to do."""
        if not (spans := self.scheduler.schedule()):
            return bool(self.scheduler.waiting or self.scheduler.running)
        try:
            self._use(spans, self.runner.run(Batch(list(spans.values()))))
        except Exception as error:
            for request in (request for request in spans if not request.finish_reason):
                request.end("error", error)
        self.scheduler.advance(spans)
        return True

    def _use(self, spans: dict[Request, Span], logits: Tensor) -> None:
        due, end = dict[Request, int](), 0  # the row for each one's next token
        for request, span in spans.items():
            end += span.wanted
            if request.lacks_prompt_logprobs and not score_prompt(request, logits[end - span.wanted : end], span.start):
                self._fail(request)
            elif span.end == len(request.tokens):
                due[request] = end - 1
        if due:
            for request in sampler.advance(list(due), logits if len(due) == end else logits[list(due.values())]):
                self._fail(request)

    def _fail(self, request: Request) -> None:
        """A NaN spreads to the tokens just before it in its pass, and so perhaps to a prefix that this one borrowed."""
        if request.borrows and request.cached_tokens:
            self.scheduler.start_again(request)
        else:
            request.end("error", sampler.not_finite())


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
