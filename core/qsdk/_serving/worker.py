"""Answers are made on the engine's thread, and read on the server's."""

import asyncio
import contextlib
import threading
import time
from collections.abc import AsyncIterator
from typing import Any

from starlette.exceptions import HTTPException
from transformers.cli.serving.utils import Detokenizer, ToolCall, build_response_parser

from qsdk._chat.decoding import StopStrings
from qsdk._engine.request import Request
from qsdk._llm.service import Service
from qsdk._serving.request import ChatRequest

MAX_WAITING = 64
_PAUSE = 0.04  # seconds between sendings. Each wakes the server and the client, which take a core from the model.
_SAMPLING = ("top_k", "top_p", "min_p", "seed", "presence_penalty", "frequency_penalty")


class Answer:
    """Iterating gives its text, reasoning and tool calls as they come. After that its other attributes hold."""

    def __init__(self, service: Service, request: ChatRequest, prompt: list[int]) -> None:
        params = service.params(
            request.temperature,
            max_tokens=request.max_completion_tokens or request.max_tokens,
            logit_bias={int(token): bias for token, bias in request.logit_bias.items()},
            stop=request.stop,
            **{name: getattr(request, name) for name in _SAMPLING},
        )
        self.request, self.running = request, service.request(prompt, params, self._hear)
        self.finish_reason, self._stops = "length", StopStrings(params.stop or ())
        tools = request.template_options().get("tools")
        parser = build_response_parser(service.tokenizer, service.model.config, prompt, tools)
        self._decoder = Detokenizer(service.tokenizer.backend_tokenizer, self, parser)
        self._loop, self._batches = asyncio.get_running_loop(), asyncio.Queue[list[Any]]()
        self._unsent, self._sent_at = list[Any](), 0.0

    async def __aiter__(self) -> AsyncIterator[Any]:
        while True:
            for item in await self._batches.get():
                if item is None:
                    return
                if isinstance(item, Exception):
                    raise item
                yield item

    def _hear(self, running: Request) -> None:
        if running.finish_reason in ("error", "abort"):
            return self._send(running.error or HTTPException(503, "the server is stopping"))
        self._decoder.put_token(running.tokens[-1])
        if self._stops.found:
            running.finish_reason = "stop"
        if running.finish_reason:
            self.finish_reason = running.finish_reason if self.finish_reason == "length" else self.finish_reason
            self._decoder.end()
        return None

    def put_nowait(self, item: Any) -> None:
        """From the decoder, which takes this for a queue, and ends with None."""
        if type(item) is not str:
            self.finish_reason = "tool_calls" if isinstance(item, ToolCall) else self.finish_reason
            self._send(self._stops.finish(), item)
        elif not self._stops.found:
            self._send(self._stops.add(item))
            self.finish_reason = "stop" if self._stops.found else self.finish_reason

    def _send(self, *items: Any) -> None:
        self._unsent += (item for item in items if item != "")
        if self._unsent and (not isinstance(items[-1], str) or time.monotonic() - self._sent_at >= _PAUSE):
            with contextlib.suppress(RuntimeError):  # the server has stopped
                self._loop.call_soon_threadsafe(self._batches.put_nowait, self._unsent)
            self._unsent, self._sent_at = [], time.monotonic()


class Worker:
    def __init__(self, service: Service) -> None:
        self.service, self._open, self._closed = service, set[Answer](), threading.Event()

    def submit(self, answer: Answer) -> None:
        if sum(not own.running.finish_reason for own in self._open) >= self.service.at_once + MAX_WAITING:
            raise HTTPException(429, f"{MAX_WAITING} requests are waiting already; try again later")
        self._open.add(answer)
        self.service.engine.submit([answer.running])

    def cancel(self, answer: Answer) -> None:
        self._open.discard(answer)
        self.service.engine.cancel([answer.running])

    def close(self) -> None:
        self._closed.set()

    def wait(self) -> None:
        """Until it is closed or interrupted. Then the unfinished answers are told so."""
        try:
            while not self._closed.wait(0.2):
                pass
        finally:
            self.service.engine.close()
