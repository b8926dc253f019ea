"""/v1/completions"""

import dataclasses
from collections.abc import AsyncIterator, Iterable, Sequence
from typing import Annotated, Any, Literal

from pydantic import Field

from qsdk._chat.decoding import Detokenizer
from qsdk._engine.request import Logprobs
from qsdk._serving.errors import ApiError, blaming, unsupported
from qsdk._serving.fields import MAX_ANSWERS, Completing, Likeliest, texts_or_tokens
from qsdk._serving.jobs import Job
from qsdk._serving.wire import Json, chunks, heading, likeliest, logprob_of, name_of, scored_tokens, usage

MAX_PROMPT_TOKENS = 2**19  # of one request: each counts for every answer, and for every log-probability that it gets


class CompletionBody(Completing):
    prompt: Any
    max_tokens: Annotated[int, Field(ge=0)] = 16
    echo: bool = False
    logprobs: Likeliest | None = None
    add_special_tokens: bool = True
    best_of: int | None = None
    suffix: Literal[""] = ""


async def completions(job: Job, body: CompletionBody) -> Json | AsyncIterator[str]:
    choices, start = await job.jobs.aside(_start, job, body), heading(job, "text_completion", "cmpl-")
    if body.stream:
        return chunks(job, body, start, _deltas(job, choices))
    await job.finish()
    whole = await job.jobs.aside(lambda: [each.of([job.answers[each.number].output]) for each in choices])
    job.record.written *= bool(body.max_tokens)
    return start | {"choices": whole, "usage": usage(job)}


def _start(job: Job, body: CompletionBody) -> list["_Choice"]:
    if body.best_of not in (None, body.n):
        raise unsupported("best_of", "it must equal n")
    if not (body.max_tokens or body.echo):
        raise ApiError("max_tokens must be at least 1, unless echo is true", "max_tokens")
    service, prompts = job.service, texts_or_tokens(body.prompt, "prompt", MAX_ANSWERS // body.n)
    scores = {"logprobs": body.logprobs, "prompt_logprobs": body.logprobs if body.echo else None}
    params = body.params(service, max_tokens=body.max_tokens or 1, **scores)
    cost, size = body.n * (1 + (params.prompt_logprobs or 0)), 0
    for prompt in prompts:
        with blaming("prompt"):
            tokens = service.encode(prompt, body.add_special_tokens) if isinstance(prompt, str) else prompt
            service.room_after(tokens)
        if (size := size + cost * len(tokens)) > MAX_PROMPT_TOKENS and size > len(tokens):
            raise ApiError(f"the prompts' tokens, times n and logprobs, are more than {MAX_PROMPT_TOKENS:,}", "prompt")
        with blaming(body.structure_field):
            params = params if job.answers else dataclasses.replace(params, structured_outputs=body.structure())
            job.add(tokens, params, body.n, body.cache_salt, continues=True)
    return [_Choice(job, body, number, prompts[number // body.n]) for number in range(len(job.answers))]


async def _deltas(job: Job, choices: list["_Choice"]) -> AsyncIterator[list[Json]]:
    async for news in job.run():
        yield [choices[number].of(deltas) for number, deltas in news.items()]


class _Choice:
    def __init__(self, job: Job, body: CompletionBody, number: int, prompt: str | list[int]) -> None:
        self._service, self._body, self.number, self._prompt = job.service, body, number, prompt
        self._request, self._echoes = job.answers[number].request, body.echo
        before = () if body.echo else self._request.tokens
        self._words = Detokenizer(self._service.tokenizer, self._service.special_tokens, before)
        self._offset = len(prompt) if isinstance(prompt, str) and not body.echo else 0

    def of(self, deltas: Sequence[Any]) -> Json:
        """The first also has the prompt, if that is echoed."""
        body, request, kept = self._body, self._request, deltas if self._body.max_tokens else []
        text = "".join(delta.text for delta in kept)
        scored: list[Any] = [] if body.logprobs is None else list(scored_tokens(kept))
        if self._echoes:
            tokens, given = request.tokens[: request.prompt_length], self._prompt
            text = (
                given
                if isinstance(given, str)
                else self._service.tokenizer.decode(
                    tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False
                )
            ) + text
            scored, self._echoes = [*zip(tokens, request.prompt_logprobs, strict=False), *scored], False
        logprobs = None if body.logprobs is None else self._logprobs(scored)
        ending = deltas[-1].finish_reason if body.max_tokens else "length"
        return {"index": self.number, "text": text, "logprobs": logprobs, "finish_reason": ending}

    def _logprobs(self, scored: Iterable[tuple[int, Logprobs | None]]) -> Json:
        """Nothing predicts a prompt's first token, so it has none."""
        columns: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for token, place in scored:
            columns["tokens"].append(name_of(self._service, token))
            columns["token_logprobs"].append(place and logprob_of(place, token))
            columns["top_logprobs"].append(place and self._named(place))
            columns["text_offset"].append(self._offset)
            self._offset += len(self._words.add(token))
        return columns

    def _named(self, place: Logprobs) -> dict[str, float]:
        """Of two tokens with one name, the likelier stands."""
        named = dict[str, float]()
        for token in likeliest(place, len(place)):
            named.setdefault(name_of(self._service, token), logprob_of(place, token))
        return named
