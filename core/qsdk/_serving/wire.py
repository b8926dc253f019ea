"""What the replies of several routes are made of."""

import contextlib
import json
import secrets
import time
from collections.abc import AsyncIterator, Iterable, Sequence
from typing import Any

from qsdk._chat.calls import Call
from qsdk._engine.request import Logprobs
from qsdk._errors import InvalidValueError
from qsdk._llm.service import Service
from qsdk._serving.errors import as_api_error
from qsdk._serving.fields import Sampling
from qsdk._serving.jobs import Job

Json = dict[str, Any]
_NEVER = -9999.0  # OpenAI's log-probability for a token that has no chance


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def event(data: Json, name: str = "") -> str:
    return f"event: {name}\n" * bool(name) + f"data: {json.dumps(data, separators=(',', ':'))}\n\n"


def heading(job: Job, kind: str, prefix: str) -> Json:
    return {"id": new_id(prefix), "object": kind, "created": int(time.time()), "model": job.name}


def usage(job: Job) -> Json:
    record = job.record
    return {
        "prompt_tokens": record.read,
        "completion_tokens": record.written,
        "total_tokens": record.read + record.written,
        "prompt_tokens_details": {"cached_tokens": record.cached},
        "completion_tokens_details": {"reasoning_tokens": record.thought},
    }


async def chunks(job: Job, body: Sampling, start: Json, choices: AsyncIterator[list[Json]]) -> AsyncIterator[str]:
    """A stream of completions, with a chunk for each choice."""
    try:
        async for listed in choices:
            yield "".join(event(start | {"choices": [choice]}) for choice in listed)
        if body.stream_options.include_usage:
            yield event(start | {"choices": [], "usage": usage(job)})
    except Exception as error:  # the status has gone out already
        job.record.status = (known := as_api_error(error)).status
        yield event({"error": known.fields})
    yield "data: [DONE]\n\n"


def function_of(call: Call) -> Json:
    return {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}


def bytes_of(service: Service, token: int) -> bytes:
    with contextlib.suppress(InvalidValueError):
        return service.spelling.bytes_of(token)
    return service.tokenizer.decode([token]).encode()


def name_of(service: Service, token: int) -> str:
    """As OpenAI names a token that is only a part of a character."""
    try:
        return (spelt := bytes_of(service, token)).decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelt)


def logprob_of(place: Logprobs, token: int) -> float:
    return max(place[token].logprob, _NEVER)


def likeliest(place: Logprobs, count: int) -> list[int]:
    return sorted(place, key=lambda token: place[token].rank)[:count]


def content_logprobs(service: Service, deltas: Sequence[Any], count: int) -> list[Json]:
    """Of every token but the one that ends the turn."""

    def scored(place: Logprobs, token: int) -> Json:
        return {
            "token": name_of(service, token),
            "logprob": logprob_of(place, token),
            "bytes": [*bytes_of(service, token)],
        }

    return [
        scored(place, token) | {"top_logprobs": [scored(place, other) for other in likeliest(place, count)]}
        for token, place in scored_tokens(deltas)
        if token not in service.stops
    ]


def scored_tokens(deltas: Sequence[Any]) -> Iterable[tuple[int, Logprobs]]:
    return (pair for delta in deltas for pair in zip(delta.token_ids, delta.logprobs, strict=True))
