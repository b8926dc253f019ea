"""What `LLM` gives back, by vLLM's names, and how it is put together as tokens come."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from qsdk._chat.calls import Call
from qsdk._chat.decoding import Detokenizer, StopStrings
from qsdk._chat.reply import Expected, Parts, ReplyReader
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
class Reply(CompletionOutput):
    """An assistant's turn, or what is new in it. Its text is without its thought and its calls."""

    thought: str = ""
    calls: list[Call] = field(default_factory=list)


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
        tell: Callable[[Any], None],
        *,
        index: int = 0,
        continues: bool = False,
        streams: bool = False,
        expected: Expected | None = None,
        salt: str = "",
    ) -> None:
        """With `continues`, its text goes on from the prompt's. Unless it `streams`, only its last part is told.

        With `expected`, it is read as a `Reply`.
        """
        self.request = service.request(prompt, params, self._hear, index, salt)
        self._tell, self._streams, self._tokenizer, params = tell, streams, service.tokenizer, self.request.params
        if params.stop and not self._tokenizer:
            raise InvalidValueError("stop strings need a tokenizer, which this model lacks; use stop_token_ids")
        if self._tokenizer:
            hidden = service.template.hidden if expected else service.special_tokens
            goes_on = (continues or params.structured_outputs) and not service.is_encoder_decoder
            self._words = Detokenizer(
                self._tokenizer, hidden if params.skip_special_tokens else (), prompt if goes_on else ()
            )
        self._reader, self._stops = (
            expected and ReplyReader(expected),
            StopStrings(params.stop or (), params.include_stop_str_in_output),
        )
        self._said, self._heard, self.thought_tokens = list[Parts](), 0, 0
        self.output = CompletionOutput(index, cumulative_logprob=None if params.logprobs is None else 0.0)

    @property
    def error(self) -> Exception | None:
        return self.request.error and adopted(self.request.error)

    def _hear(self, request: Request) -> None:
        tokens, scored = request.tokens[request.prompt_length + self._heard :], request.logprobs[self._heard :]
        self._heard += len(tokens)
        self._said.append(self._parts(request, tokens) if self._tokenizer and not request.error else Parts())
        for token, place in zip(tokens, scored, strict=False):
            name_tokens(self._tokenizer, place)
            self.output.cumulative_logprob = (self.output.cumulative_logprob or 0) + place[token].logprob
        if request.finish_reason:
            self.output = self._output(self._said, request.tokens[request.prompt_length :], request.logprobs)
            request.listener = lambda request: None  # so that the two are freed as soon as they are dropped
        if self._streams or request.finish_reason:
            self._tell(self._output(self._said[-1:], tokens, scored))

    def _parts(self, request: Request, tokens: list[int]) -> Parts:
        params, ends = request.params, bool(request.finish_reason)
        shown = [token for token in tokens if token not in request.stops or params.include_stop_str_in_output]
        text = "".join(map(self._words.add, shown)) + (self._words.finish() if ends else "")
        parts = self._reader.add(text, last=ends) if self._reader else Parts(text=text)
        self.thought_tokens += len(tokens) * bool(self._reader and self._reader.thinking)
        if request.written > params.min_tokens:
            parts.text = self._stops.add(parts.text)
            if self._stops.found:
                request.finish_reason = "stop"
            parts.text += self._stops.finish() if request.finish_reason else ""
        return parts

    def _output(self, said: list[Parts], tokens: list[int], scored: list[Logprobs]) -> CompletionOutput:
        request, whole = self.request, Parts.joined(said)
        asked = [token for token in tokens[-1:] if token in (request.params.stop_token_ids or ())]
        scores = self.output.cumulative_logprob, None if request.params.logprobs is None else scored
        ending = request.finish_reason, self._stops.found or next(iter(asked), None)
        fields = self.output.index, whole.text, tokens, *scores, *ending
        return Reply(*fields, whole.thought, whole.calls) if self._reader else CompletionOutput(*fields)


def name_tokens(tokenizer: Any, place: Logprobs | None) -> None:
    for token, scored in place.items() if tokenizer and place else ():
        scored.decoded_token = tokenizer.decode([token])
