"""What `LLM` gives back, by vLLM's names, and how it is put together as tokens come."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from qsdk._chat.decoding import Detokenizer, StopStrings
from qsdk._engine.params import SamplingParams
from qsdk._engine.request import Logprobs, Request
from qsdk._errors import InvalidValueError, adopted
from qsdk._llm.service import Service


@dataclass
class CompletionOutput:
    """One answer or, from `LLM.stream`, what is new in it."""

    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    cumulative_logprob: float | None = None
    logprobs: list[Logprobs] | None = None
    finish_reason: str | None = None  # "stop", "length", "abort" or "error"
    stop_reason: str | int | None = None  # the stop string, or the one of `stop_token_ids`


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    prompt_logprobs: list[Logprobs | None] | None = None
    num_cached_tokens: int = 0
    error: Exception | None = None
    finished: bool = True


class Answer:
    """Listens to a request, on the engine's thread, and passes on what is new."""

    def __init__(
        self,
        service: Service,
        prompt: Sequence[int],
        params: SamplingParams,
        index: int,
        continues: bool,
        tell: Callable[[CompletionOutput], None],
        streams: bool = False,
    ) -> None:
        """With `continues`, its text goes on from the prompt's. Unless it `streams`, only its last part is told."""
        self.request = service.request(prompt, params, self._hear, index)
        self._tell, self._streams, self._tokenizer, params = tell, streams, service.tokenizer, self.request.params
        if params.stop and not self._tokenizer:
            raise InvalidValueError("stop strings need a tokenizer, which this model lacks; use stop_token_ids")
        before = self.request.tokens if continues and not service.model.config.is_encoder_decoder else ()
        self._words = self._tokenizer and Detokenizer(self._tokenizer, params.skip_special_tokens, before)
        self._stops = StopStrings(params.stop or (), params.include_stop_str_in_output)
        self._pieces, self._heard = list[str](), 0
        self.output = CompletionOutput(index, cumulative_logprob=None if params.logprobs is None else 0.0)

    @property
    def error(self) -> Exception | None:
        return self.request.error and adopted(self.request.error)

    def _hear(self, request: Request) -> None:
        output, tokens = self.output, request.tokens[request.prompt_length + self._heard :]
        scored = request.logprobs[self._heard :]
        self._heard += len(tokens)
        self._pieces.append(text := self._text(request, tokens) if self._words else "")
        for token, place in zip(tokens, scored, strict=False):
            name_tokens(self._tokenizer, place)
            output.cumulative_logprob = (output.cumulative_logprob or 0) + place[token].logprob
        has_logprobs = request.params.logprobs is not None
        if request.finish_reason:
            asked = [token for token in tokens if token in (request.params.stop_token_ids or ())]
            output.text, output.token_ids = "".join(self._pieces), request.tokens[request.prompt_length :]
            output.logprobs = request.logprobs if has_logprobs else None
            output.stop_reason = self._stops.found or next(iter(asked), None)
            output.finish_reason = request.finish_reason
            request.listener = lambda request: None  # so that the two are freed as soon as they are dropped
        if self._streams or request.finish_reason:
            ending = output.finish_reason, output.stop_reason
            new = text, tokens, output.cumulative_logprob, scored if has_logprobs else None
            self._tell(CompletionOutput(output.index, *new, *ending))

    def _text(self, request: Request, tokens: list[int]) -> str:
        if request.error:
            return self._stops.finish()
        shown = tokens if request.finish_reason != "stop" or request.params.include_stop_str_in_output else []
        text = "".join(map(self._words.add, shown)) + (self._words.finish() if request.finish_reason else "")
        if request.written <= request.params.min_tokens:
            return text
        text = self._stops.add(text)
        if self._stops.found:
            request.finish_reason = "stop"
        return text + (self._stops.finish() if request.finish_reason else "")


def name_tokens(tokenizer: Any, place: Logprobs | None) -> None:
    for token, scored in place.items() if tokenizer and place else ():
        scored.decoded_token = tokenizer.decode([token])
