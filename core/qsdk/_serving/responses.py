"""/v1/responses. Nothing is stored, so each request brings the whole conversation."""

import itertools
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from qsdk._chat.messages import parsed_arguments
from qsdk._chat.reply import Parts
from qsdk._serving.conversation import Conversation, Effort, Messages, Tools, functions_of
from qsdk._serving.errors import ApiError, as_api_error, unsupported
from qsdk._serving.fields import Count, Likeliest, Part, Sampling, format_of
from qsdk._serving.jobs import Job
from qsdk._serving.wire import Json, content_logprobs, event, function_of, new_id

_LOGPROBS = "message.output_text.logprobs"
_Included = Literal["message.output_text.logprobs", "reasoning.encrypted_content"]  # a thought comes back as it is


class _Reasoning(Part):
    effort: Effort | None = None
    summary: Literal["auto"] = "auto"


class _Text(Part):
    format: dict[str, Any] = {"type": "text"}
    verbosity: Literal["medium"] = "medium"


class ResponseBody(Sampling):
    ignored = tuple(name for name in Sampling.ignored if name != "metadata")
    input: Messages
    instructions: str | None = None
    max_output_tokens: Count | None = None
    tools: Tools = []
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    reasoning: _Reasoning = _Reasoning()
    text: _Text = _Text()
    include: Annotated[list[_Included], Field(fail_fast=True)] = []
    top_logprobs: Likeliest = 0
    metadata: Annotated[dict[str, Any], Field(max_length=16)] = {}
    # These are served only as nothing is kept.
    store: Literal[False] = False
    background: Literal[False] = False
    truncation: Literal["disabled"] = "disabled"
    prompt_cache_retention: Literal["in_memory"] = "in_memory"

    @field_validator("input", mode="before")
    @classmethod
    def _as_list(cls, given: Any) -> Any:
        return [{"role": "user", "content": given}] if isinstance(given, str) else given

    @property
    def scores(self) -> bool:
        return bool(self.top_logprobs) or _LOGPROBS in self.include


async def responses(job: Job, body: ResponseBody) -> Json | AsyncIterator[str]:
    await job.jobs.aside(_start, job, body)
    response = _Response(job, body)
    if body.stream:
        return response.events()
    await job.finish()
    await job.jobs.aside(lambda: list(response.take([job.answers[0].output])))
    return response.fields


def _start(job: Job, body: ResponseBody) -> None:
    opening = [{"role": "system", "content": body.instructions}] if body.instructions else []
    tools = functions_of(body.tools, nested=False), body.tool_choice, body.parallel_tool_calls
    structure = format_of(body.text.format.get("type"), body.text.format, "text.format")
    conversation = Conversation(
        opening + _messages(body.input), *tools, body.reasoning.effort, {}, structure, "text.format", "input"
    )
    params = body.params(
        job.service, max_tokens=body.max_output_tokens, logprobs=body.top_logprobs if body.scores else None
    )
    conversation.start(job, params, 1, body.cache_salt)


def _messages(items: list[Json]) -> list[Json]:
    """A thought, a text and calls that follow each other are one turn."""
    messages = list[Json]()

    def turn(goes_on: bool = True) -> Json:
        if not (goes_on and messages and messages[-1]["role"] == "assistant"):
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    for number, item in enumerate(items):
        kind, place = item.get("type") or "message", f"input[{number}]"
        if kind == "message" and item.get("role") == "assistant":
            turn(not (messages and messages[-1]["content"]))["content"] = _text(item.get("content"), f"{place}.content")
        elif kind == "message" and item.get("role") in ("system", "developer", "user"):
            messages.append({"role": item["role"], "content": _text(item.get("content"), f"{place}.content")})
        elif kind == "reasoning":
            turn(False)["reasoning_content"] = _text(
                item.get("content") or item.get("summary") or "", f"{place}.content"
            )
        elif kind == "function_call" and all(isinstance(item.get(key), str) for key in ("name", "call_id")):
            function = {
                "name": item["name"],
                "arguments": parsed_arguments(item.get("arguments"), f"{place}.arguments"),
            }
            turn().setdefault("tool_calls", []).append({"id": item["call_id"], "function": function})
        elif kind == "function_call_output" and isinstance(item.get("call_id"), str):
            result = _text(item.get("output"), f"{place}.output")
            messages.append({"role": "tool", "tool_call_id": item["call_id"], "content": result})
        else:
            raise unsupported(
                place, "an item is a message with a role, a thought, or a call or an output with a call_id"
            )
    return messages


def _text(content: Any, place: str) -> str:
    if isinstance(content, str):
        return content
    for part in content if isinstance(content, list) else [None]:
        if not (isinstance(part, dict) and isinstance(part.get("text", part.get("refusal")), str)):
            raise ApiError(f"{place} must be a text, or a list of texts; this server takes no files or images", place)
    return "\n".join(part.get("text", part.get("refusal")) for part in content)


class _Response:
    """It grows as the reply comes, and says how, in events."""

    def __init__(self, job: Job, body: ResponseBody) -> None:
        self._job, self._body, self._output, self._scored = job, body, list[Json](), list[Json]()
        self._open: Json | None = None  # the item that is being written
        asked = "instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "tool_choice", "tools"
        params = job.answers[0].request.params
        self.fields: Json = {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "model": job.name,
            **{name: getattr(body, name) for name in (*asked, "store", "truncation", "top_logprobs")},
            "reasoning": {"effort": body.reasoning.effort},
            "text": {"format": body.text.format},
            "temperature": params.temperature,
            "top_p": params.top_p,
            "status": "in_progress",
            "output": self._output,
            "error": None,
            "incomplete_details": None,
            "usage": None,
        }

    async def events(self) -> AsyncIterator[str]:
        numbers = itertools.count()

        def written(kind: str, fields: Json) -> str:
            return event({"type": f"response.{kind}", "sequence_number": next(numbers), **fields}, f"response.{kind}")

        yield "".join(written(kind, {"response": self.fields}) for kind in ("created", "in_progress"))
        try:
            async for news in self._job.run():
                yield "".join(itertools.starmap(written, self.take(news[0])))
        except Exception as error:  # the status has gone out already
            self._job.record.status = (known := as_api_error(error)).status
            self.fields |= {"status": "failed", "error": {"code": "server_error", "message": known.fields["message"]}}
            yield written("failed", {"response": self.fields})

    def take(self, deltas: Sequence[Any]) -> Iterator[tuple[str, Json]]:
        parts, ending = Parts.joined(deltas), deltas[-1].finish_reason
        if self._body.scores:
            self._scored += content_logprobs(self._job.service, deltas, self._body.top_logprobs)
        if parts.thought:
            yield from self._write("reasoning", parts.thought)
        if parts.text or (ending and not parts.calls and not self._output):
            yield from self._write("message", parts.text)
        if not ending:
            return
        status = "completed" if ending == "stop" else "incomplete"
        yield from self._close(status)
        for call in parts.calls:
            yield from self._call(function_of(call))
        details = {"reason": "max_output_tokens"} if ending == "length" else None
        self.fields |= {"status": status, "incomplete_details": details, "usage": self._usage()}
        yield status, {"response": self.fields}

    def _write(self, kind: str, text: str) -> Iterator[tuple[str, Json]]:
        thinks = kind == "reasoning"
        if not (self._open and self._open["type"] == kind):
            yield from self._close("completed")
            own = {"id": new_id("rs_"), "summary": []} if thinks else {"id": new_id("msg_"), "role": "assistant"}
            self._open = own | {"type": kind, "status": "in_progress", "content": []}
            yield self._added(self._open)
            part = {"type": "reasoning_text"} if thinks else {"type": "output_text", "annotations": [], "logprobs": []}
            self._open["content"].append(part := part | {"text": ""})
            yield "content_part.added", self._place | {"part": part}
        part = self._open["content"][0]
        part["text"] += text
        scored, self._scored = self._scored, []
        if not thinks:
            part["logprobs"] += scored
        yield f"{part['type']}.delta", self._place | {"delta": text} | ({} if thinks else {"logprobs": scored})

    def _close(self, status: str) -> Iterator[tuple[str, Json]]:
        if item := self._open:
            part, item["status"], self._open = item["content"][0], status, None
            yield (
                f"{part['type']}.done",
                self._place | {name: part[name] for name in ("text", "logprobs") if name in part},
            )
            yield "content_part.done", self._place | {"part": part}
            yield "output_item.done", {"output_index": len(self._output) - 1, "item": item}

    def _call(self, function: Json) -> Iterator[tuple[str, Json]]:
        item = {"type": "function_call", "id": new_id("fc_"), "call_id": new_id("call_"), "name": function["name"]}
        item |= {"arguments": "", "status": "in_progress"}
        yield self._added(item)
        item |= function | {"status": "completed"}
        place = {"item_id": item["id"], "output_index": len(self._output) - 1}
        yield "function_call_arguments.delta", place | {"delta": item["arguments"]}
        yield "function_call_arguments.done", place | function
        yield "output_item.done", {"output_index": place["output_index"], "item": item}

    def _added(self, item: Json) -> tuple[str, Json]:
        self._output.append(item)
        return "output_item.added", {"output_index": len(self._output) - 1, "item": item}

    @property
    def _place(self) -> Json:
        return {"item_id": self._output[-1]["id"], "output_index": len(self._output) - 1, "content_index": 0}

    def _usage(self) -> Json:
        record = self._job.record
        return {
            "input_tokens": record.read,
            "input_tokens_details": {"cached_tokens": record.cached, "cache_write_tokens": 0},
            "output_tokens": record.written,
            "output_tokens_details": {"reasoning_tokens": record.thought},
            "total_tokens": record.read + record.written,
        }
