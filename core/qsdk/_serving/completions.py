"""The route for chat completions. transformers' handler reads OpenAI's messages, and writes its replies."""

import asyncio
import functools
import json
import time
import uuid
from collections.abc import AsyncIterator
from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from transformers.cli.serving.chat_completion import ChatCompletionHandler
from transformers.cli.serving.utils import EventStream, Modality, ReasoningText, ToolCall

from qsdk._chat.template import chat_prompt
from qsdk._compat.transformers import chat_formatters
from qsdk._errors import InvalidValueError, describe, plain
from qsdk._serving.request import ChatRequest, read_request
from qsdk._serving.worker import Answer, Worker


def error_body(error: Exception) -> tuple[dict[str, Any], int]:
    """As OpenAI writes one, and its status."""
    if isinstance(error, HTTPException):
        words, status = error.detail, error.status_code
    else:
        words, status = describe(error), 400 if isinstance(error, ValueError) else 500
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return {"error": {"message": plain(words), "type": kind, "param": None, "code": None}}, status


class Completions:
    def __init__(self, worker: Worker, name: str) -> None:
        self._worker, self._name, self._handler = worker, name, ChatCompletionHandler(None, None)
        self._whole, self._event = chat_formatters(self._handler)
        self._longest_token = max(map(len, worker.service.tokenizer.get_vocab()))

    async def handle_request(self, body: dict[str, Any], _: str) -> Any:
        answer = Answer(self._worker.service, *await self._handler.run_in_thread(self._read, body))
        task, reply_id = asyncio.current_task(), f"chatcmpl-{uuid.uuid4().hex}"
        assert task
        task.add_done_callback(lambda _: self._worker.cancel(answer))  # it ends early if the client leaves
        self._worker.submit(answer)
        if answer.request.stream:
            return EventStream(self._events(answer, reply_id), media_type="text/event-stream")
        items = [item async for item in answer]
        text, reasoning = ("".join(item for item in items if type(item) is kind) for kind in (str, ReasoningText))
        calls = [_call(item) for item in items if isinstance(item, ToolCall)]
        ending = answer.finish_reason, _usage(answer), calls or None, reasoning or None
        return JSONResponse(self._whole(reply_id, text, self._name, *ending))

    def _read(self, body: dict[str, Any]) -> tuple[ChatRequest, list[int]]:
        request, service = read_request(body), self._worker.service
        if request.model not in (None, self._name):
            raise HTTPException(404, f"this server has only the model {self._name!r}")
        given = [message.model_dump(exclude_none=True) for message in request.messages]
        messages = self._handler.get_processor_inputs_from_messages(given, Modality.LLM)
        if sum(len(message["content"]) for message in messages) > service.context * self._longest_token:
            raise InvalidValueError(f"the messages are far longer than the model's {service.context} tokens")
        prompt = chat_prompt(service.tokenizer, messages, **request.template_options())
        return request, prompt

    async def _events(self, answer: Answer, reply_id: str) -> AsyncIterator[str]:
        event, calls = functools.partial(self._event, reply_id, model=self._name, created=int(time.time())), 0
        yield event(role="assistant", content="")
        try:
            async for item in answer:
                if isinstance(item, ToolCall):
                    yield event(tool_calls=[{"index": calls, **_call(item)}])
                    calls += 1
                else:
                    yield event(**{"reasoning_content" if isinstance(item, ReasoningText) else "content": str(item)})
        except Exception as error:  # the status has gone out already
            yield f"data: {json.dumps(error_body(error)[0])}\n\n"
            return
        yield event(finish_reason=answer.finish_reason)
        if answer.request.stream_options.include_usage:
            yield event(usage=_usage(answer))
        yield "data: [DONE]\n\n"


def _call(call: Any) -> dict[str, Any]:
    return {"id": f"call_{uuid.uuid4().hex}", "type": "function", "function": vars(call)}


def _usage(answer: Answer) -> dict[str, Any]:
    read, written = answer.running.prompt_length, answer.running.written
    counts = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
    return counts | {"prompt_tokens_details": {"cached_tokens": answer.running.cached_tokens}}
