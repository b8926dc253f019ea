"""A job is the work for one request. Its answers are made on the engine's thread, and read on the server's."""

import asyncio
import contextlib
import functools
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from qsdk._engine.params import SamplingParams
from qsdk._errors import InvalidValueError
from qsdk._llm.embedding import Embedder
from qsdk._llm.outputs import Answer
from qsdk._llm.service import Service
from qsdk._serving.errors import ApiError, failure, stopping
from qsdk._serving.records import Record

MAX_WAITING = 64
# Seconds between sendings: the least, for each open request, and the most. Each sending wakes the server and a client,
# which take a core from the model.
_PAUSES = 0.04, 0.01, 0.2
Result = TypeVar("Result")


class Jobs:
    def __init__(self, model: Service | Embedder, names: Sequence[str]) -> None:
        self.model, self.names, self.closed, self._open = model, names, False, set["Job"]()
        self._readers = ThreadPoolExecutor(4, "qsdk reading")  # more would only take turns, and memory
        self.embedding = ThreadPoolExecutor(1, "qsdk embedding")
        if isinstance(model, Service):  # now, so that no request waits for them
            with contextlib.suppress(InvalidValueError):
                _ = model.spelling
            with contextlib.suppress(InvalidValueError):
                _ = model.template.hidden

    def __len__(self) -> int:
        return sum(not job.done for job in list(self._open))

    @property
    def pause(self) -> float:
        least, each, most = _PAUSES
        return min(max(least, each * len(self._open)), most)

    def named(self, name: str | None) -> str:
        if name and name not in self.names:
            raise ApiError(f"this server has only the model {self.names[0]!r}", "model", "model_not_found", 404)
        return name or self.names[0]

    def check_room(self) -> None:
        if len(self) >= getattr(self.model, "at_once", 1) + MAX_WAITING:
            raise ApiError(
                f"{MAX_WAITING} requests are waiting already; try again later", None, "rate_limit_exceeded", 429
            )

    @contextlib.contextmanager
    def opened(self, record: Record, client: int) -> Iterator["Job"]:
        self.check_room()
        self._open.add(job := Job(self, record, client))
        try:
            yield job
        finally:
            self._open.discard(job)
            job.close()

    async def aside(self, work: Callable[..., Result], *arguments: Any) -> Result:
        """On another thread, so that the streams go on meanwhile."""
        return await asyncio.wrap_future(self._readers.submit(work, *arguments))

    def close(self) -> None:
        self.closed = True
        if isinstance(self.model, Service):
            self.model.engine.close()


class Job:
    def __init__(self, jobs: Jobs, record: Record, client: int) -> None:
        self.jobs, self.record, self._client, self.name = jobs, record, client, jobs.names[0]
        self.answers, self._firsts = list[Answer](), list[Answer]()  # the second has one for each prompt
        self._loop, self._sent = asyncio.get_running_loop(), asyncio.Queue[list[tuple[int, Any]]]()
        self._unsent, self._tick, self._streams = list[tuple[int, Any]](), 0.0, False

    @property
    def service(self) -> Service:
        if not isinstance(self.jobs.model, Service):
            raise ApiError("this model makes embeddings, and writes no text", "model", "unsupported_model")
        return self.jobs.model

    @property
    def done(self) -> bool:
        return bool(self.answers) and all(answer.request.finish_reason for answer in reversed(self.answers))

    def add(self, prompt: Sequence[int], params: SamplingParams, count: int, salt: str, **how: Any) -> None:
        """`count` answers to it. Clients with different keys never share a prefix."""
        for index in range(count):
            tell = functools.partial(self._hear, len(self.answers))
            salted = f"{self._client} {salt}"
            self.answers.append(
                Answer(self.service, prompt, params, tell, index=index, streams=True, salt=salted, **how)
            )
        self._firsts.append(self.answers[-count])

    async def run(self, streams: bool = True) -> AsyncIterator[dict[int, list[Any]]]:
        """What is new, by the number of its answer."""
        self._streams = streams
        if self.jobs.closed:
            raise stopping()
        self.service.engine.submit([answer.request for answer in self.answers])
        left = len(self.answers)
        while left:
            news = dict[int, list[Any]]()
            for number, delta in await self._sent.get():
                if delta.finish_reason in ("error", "abort"):
                    raise failure(error) if (error := self.answers[number].error) else stopping()
                news.setdefault(number, []).append(delta)
                left -= bool(delta.finish_reason)
            self._count()
            yield news

    async def finish(self) -> None:
        async for _ in self.run(streams=False):
            pass

    def close(self) -> None:
        if self.answers:
            self.service.engine.cancel([answer.request for answer in self.answers])
            self._count()
        self.answers, self._firsts = [], []  # they refer back to it, and would wait for the garbage collector

    def _count(self) -> None:
        started = [answer.request for answer in self._firsts if answer.request.written]
        self.record.read = sum(request.prompt_length for request in started)
        self.record.cached = sum(request.cached_tokens for request in started)
        self.record.written = sum(answer.request.written for answer in self.answers)
        self.record.thought = sum(answer.thought_tokens for answer in self.answers)

    def _hear(self, number: int, delta: Any) -> None:
        """All streams go by one clock, so that they send together. A first token and a last go at once."""
        if self._streams or delta.finish_reason:
            self._unsent.append((number, delta))
        now, pause = time.monotonic(), self.jobs.pause
        if self.record.first_token is None and delta.token_ids:
            self.record.first_token = now - self.record.started
        if delta.finish_reason or (
            self._streams and now >= self._tick and (delta.text or getattr(delta, "thought", ""))
        ):
            with contextlib.suppress(RuntimeError):  # the server has stopped
                self._loop.call_soon_threadsafe(self._sent.put_nowait, self._unsent)
            self._unsent, self._tick = [], (now // pause + 1) * pause
