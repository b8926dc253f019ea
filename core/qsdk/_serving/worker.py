"""Answers are made one at a time on the model's thread, and read on the server's."""

import asyncio
import queue
import time
from collections.abc import AsyncIterator
from typing import Any

import torch
from starlette.exceptions import HTTPException
from transformers.cli.serving.utils import Detokenizer, ToolCall, build_response_parser

from qsdk._integrations.transformers.sampling import Penalties, generate_options
from qsdk._integrations.transformers.speaker import Listener, Speaker
from qsdk._serving.request import ChatRequest

MAX_WAITING = 64
_PAUSE = 0.04  # seconds between sendings. Each wakes the server and the client, which take a core from the model.


class Answer:
    """Iterating gives its text, reasoning and tool calls as they come. After that its other attributes hold."""

    def __init__(self, request: ChatRequest, prompt: list[int]) -> None:
        self.request, self.prompt, self.listener = request, prompt, Listener()
        self.finish_reason, self.cached_tokens = "length", 0
        self._stops = [request.stop] if isinstance(request.stop, str) else request.stop
        self._held = ""  # text that may turn out to begin a stop string
        self._loop, self._batches = asyncio.get_running_loop(), asyncio.Queue[list[Any]]()
        self._unsent, self._sent_at = list[Any](), 0.0

    def cancel(self) -> None:
        self.listener.stopped = True

    async def __aiter__(self) -> AsyncIterator[Any]:
        while True:
            for item in await self._batches.get():
                if item is None:
                    return
                if isinstance(item, Exception):
                    raise item
                yield item

    def make(self, speaker: Speaker) -> None:
        try:
            words, tools = speaker.tokenizer, self.request.template_options().get("tools")
            parser = build_response_parser(words, speaker.model.config, self.prompt, tools)
            decoder = Detokenizer(words.backend_tokenizer, self, parser)
            self.listener.hear = decoder.put_token
            most = self.request.max_completion_tokens or self.request.max_tokens
            self.cached_tokens = speaker.answer(self.prompt, most, self.listener, **self._options(speaker))
            if self.finish_reason == "length" and speaker.has_ended(self.listener.tokens):
                self.finish_reason = "stop"
            decoder.end()
        except Exception as error:
            self.fail(error)

    def fail(self, error: Exception) -> None:
        self._send(error)

    def _options(self, speaker: Speaker) -> dict[str, Any]:
        request = self.request
        torch.seed() if request.seed is None else torch.manual_seed(request.seed)
        filters = {"top_k": request.top_k, "top_p": request.top_p, "min_p": request.min_p}
        options = generate_options(speaker.model.generation_config, request.temperature, **filters)
        if request.presence_penalty or request.frequency_penalty:
            penalties = Penalties(len(self.prompt), request.presence_penalty, request.frequency_penalty)
            options["logits_processor"] = [penalties, *options.get("logits_processor", ())]
        biases = {(int(token),): float(bias) for token, bias in request.logit_bias.items()}
        return options | ({"sequence_bias": biases} if biases else {})

    def put_nowait(self, item: Any) -> None:
        """From the decoder, which takes this for a queue, and ends with None."""
        if type(item) is not str:
            held, self._held = self._held, ""
            self.finish_reason = "tool_calls" if isinstance(item, ToolCall) else self.finish_reason
            self._send(held, item)
        elif not self.listener.stopped:
            text = self._held + item
            if found := [text.index(stop) for stop in self._stops if stop in text]:
                self.finish_reason, self.listener.stopped, text = "stop", True, text[: min(found)]
            begun = (size for stop in self._stops for size in range(len(stop)) if text.endswith(stop[:size]))
            end = len(text) - max(begun, default=0)
            self._held = text[end:]
            self._send(text[:end])

    def _send(self, *items: Any) -> None:
        self._unsent += (item for item in items if item != "")
        if self._unsent and (not isinstance(items[-1], str) or time.monotonic() - self._sent_at >= _PAUSE):
            self._loop.call_soon_threadsafe(self._batches.put_nowait, self._unsent)
            self._unsent, self._sent_at = [], time.monotonic()


class Worker:
    def __init__(self, speaker: Speaker) -> None:
        self.speaker, self._waiting = speaker, queue.Queue[Answer | None](MAX_WAITING)
        self._last_messages: list[Any] = []

    def submit(self, answer: Answer) -> None:
        try:
            self._waiting.put_nowait(answer)
        except queue.Full:
            raise HTTPException(429, f"{MAX_WAITING} requests are waiting already; try again later") from None

    def close(self) -> None:
        self._waiting.put(None)

    def run(self) -> None:
        """Until it is closed or interrupted."""
        answer = None
        try:
            while answer := self._waiting.get():
                if not answer.listener.stopped:
                    self._make(answer)
        finally:
            for unanswered in filter(None, (answer, *self._waiting.queue.copy())):
                unanswered.fail(HTTPException(503, "the server is stopping"))

    def _make(self, answer: Answer) -> None:
        """A cache changes the order of roundings, so only the next turn of the same conversation takes one."""
        messages, last = answer.request.messages, self._last_messages
        if len(messages) <= len(last) or messages[: len(last)] != last:
            self.speaker.forget()
        self._last_messages = messages
        answer.make(self.speaker)
