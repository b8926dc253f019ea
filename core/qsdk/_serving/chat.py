"""/v1/chat/completions"""

from collections.abc import AsyncIterator, Sequence
from typing import Annotated, Any, Literal

from pydantic import Field

from qsdk._chat.reply import Parts
from qsdk._serving.conversation import Conversation, Effort, Messages, Tools, functions_of
from qsdk._serving.errors import ApiError
from qsdk._serving.fields import Completing, Count, Likeliest
from qsdk._serving.jobs import Job
from qsdk._serving.wire import Json, chunks, content_logprobs, function_of, heading, new_id, usage

Variables = Annotated[dict[str, Any], Field(max_length=64)]


class ChatBody(Completing):
    ignored = (*Completing.ignored, "store", "prediction")
    messages: Messages
    max_completion_tokens: Count | None = None
    max_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Likeliest = 0
    tools: Tools = []
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    chat_template_kwargs: Variables = {}
    # These are served only as their defaults.
    modalities: Annotated[list[Literal["text"]], Field(fail_fast=True)] = []
    verbosity: Literal["medium"] = "medium"
    prompt_cache_retention: Literal["in_memory"] = "in_memory"


async def chat(job: Job, body: ChatBody) -> Json | AsyncIterator[str]:
    await job.jobs.aside(_start, job, body)
    if body.stream:
        return chunks(job, body, heading(job, "chat.completion.chunk", "chatcmpl-"), _deltas(job, body))
    await job.finish()
    choices = await job.jobs.aside(lambda: [_whole(job, body, number) for number in range(body.n)])
    return heading(job, "chat.completion", "chatcmpl-") | {"choices": choices, "usage": usage(job)}


def _start(job: Job, body: ChatBody) -> None:
    if body.top_logprobs and not body.logprobs:
        raise ApiError("top_logprobs needs logprobs to be true", "top_logprobs")
    tools = functions_of(body.tools, nested=True), body.tool_choice, body.parallel_tool_calls
    template = body.reasoning_effort, body.chat_template_kwargs
    conversation = Conversation(body.messages, *tools, *template, body.structure(), body.structure_field)
    most, scored = body.max_completion_tokens or body.max_tokens, body.top_logprobs if body.logprobs else None
    conversation.start(job, body.params(job.service, max_tokens=most, logprobs=scored), body.n, body.cache_salt)


def _whole(job: Job, body: ChatBody, number: int) -> Json:
    outputs: list[Any] = [job.answers[number].output]
    said = _said(outputs)
    for call in said.get("tool_calls", ()):
        del call["index"]
    message = {"role": "assistant", "content": None if "tool_calls" in said else "", "refusal": None} | said
    return _choice(job, body, number, outputs) | {"message": message, "finish_reason": _ending(outputs[-1])}


async def _deltas(job: Job, body: ChatBody) -> AsyncIterator[list[Json]]:
    def bare(number: int, delta: Json, ending: str | None = None) -> Json:
        return {"index": number, "delta": delta, "logprobs": None, "finish_reason": ending}

    yield [bare(number, {"role": "assistant", "content": ""}) for number in range(body.n)]
    async for news in job.run():
        listed = []
        for number, deltas in news.items():
            if (said := _said(deltas)) or body.logprobs:
                listed.append(bare(number, said) | _choice(job, body, number, deltas))
            if deltas[-1].finish_reason:
                listed.append(bare(number, {}, _ending(deltas[-1])))
        yield listed


def _said(deltas: Sequence[Any]) -> Json:
    parts = Parts.joined(deltas)
    calls = [
        {"index": index, "id": new_id("call_"), "type": "function", "function": function_of(call)}
        for index, call in enumerate(parts.calls)
    ]
    fields = {"reasoning_content": parts.thought, "content": parts.text, "tool_calls": calls}
    return {name: value for name, value in fields.items() if value}


def _choice(job: Job, body: ChatBody, number: int, deltas: Sequence[Any]) -> Json:
    scored = body.logprobs and {"content": content_logprobs(job.service, deltas, body.top_logprobs), "refusal": None}
    return {"index": number, "logprobs": scored or None}


def _ending(last: Any) -> str:
    return "tool_calls" if last.calls and last.finish_reason == "stop" else last.finish_reason
