"""The log and the metrics. Neither has any text of a request."""

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import prometheus_client as prometheus
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from qsdk._engine.batcher import Batcher
from qsdk._llm.service import Service

LEFT = 499  # nginx's status for a client that went away
_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)
_PROBES = ("/health", "/metrics")  # logged only if they fail
_METHODS = ("GET", "POST", "HEAD", "OPTIONS")


@dataclass
class Record:
    """Of one request."""

    started: float = field(default_factory=time.monotonic)
    status: int = 0  # the last word: a stream that fails has begun with 200
    read: int = 0  # tokens
    cached: int = 0
    written: int = 0
    thought: int = 0
    first_token: float | None = None  # seconds after the start


class Metrics:
    def __init__(self, model: object, open_requests: Callable[[], int]) -> None:
        self.registry = registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=registry)

        def counter(name: str, words: str, *labels: str) -> prometheus.Counter:
            return prometheus.Counter(f"qsdk_{name}", words, labels, registry=registry)

        def seconds(name: str, words: str) -> prometheus.Histogram:
            return prometheus.Histogram(f"qsdk_{name}_seconds", words, buckets=_SECONDS, registry=registry)

        def gauge(name: str, words: str, value: Callable[[], float]) -> None:
            prometheus.Gauge(f"qsdk_{name}", words, registry=registry).set_function(value)

        self._requests = counter("requests", "Requests that have ended.", "route", "status")
        self._read = counter("prompt_tokens", "Tokens of prompts.")
        self._cached = counter("cached_tokens", "Tokens of prompts that came from the prefix cache.")
        self._written = counter("generation_tokens", "Tokens of answers.")
        self._first = seconds("time_to_first_token", "From a request's arrival to its first token.")
        self._whole = seconds("request_duration", "Of the requests that ran the model.")
        gauge("requests_open", "Requests that hold a place.", open_requests)
        if isinstance(model, Service) and isinstance(batcher := model.engine.stepper, Batcher):
            scheduler = batcher.scheduler
            gauge("answers_running", "Answers in the batch.", lambda: len(scheduler.running))
            gauge("answers_waiting", "Answers that wait for a place in it.", lambda: len(scheduler.waiting))
            gauge("guessed_tokens", "Tokens that were guessed, so far.", lambda: batcher.guessed)
            gauge("guessed_tokens_accepted", "Those of them that were right.", lambda: batcher.guessed_right)
            gauge("preemptions", "Times that the cache was full, so far.", lambda: scheduler.preemptions)
            gauge(
                "kv_cache_used_bytes", "Of the blocks that running answers hold.", lambda: scheduler.cache.bytes_in_use
            )
            gauge("kv_cache_taken_bytes", "Of all blocks that have memory.", lambda: scheduler.cache.bytes_taken)

    def count(self, route: str, record: Record, seconds: float) -> None:
        self._requests.labels(route, record.status).inc()
        self._read.inc(record.read)
        self._cached.inc(record.cached)
        self._written.inc(record.written)
        if record.read:
            self._whole.observe(seconds)
        if record.first_token is not None:
            self._first.observe(record.first_token)


class Recorder:
    """Middleware. It names a route only by one of `paths`, since any other is the client's text."""

    def __init__(self, app: ASGIApp, paths: set[str], metrics: Metrics, log: Callable[[str], None]) -> None:
        self._app, self._paths, self._metrics, self._log = app, paths, metrics, log

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope.setdefault("state", {})["record"] = record = Record()

        async def noting(message: Message) -> None:
            record.status = record.status or message.get("status", 0)
            await send(message)

        try:
            await self._app(scope, receive, noting)
        finally:
            route, seconds = (
                scope["path"] if scope["path"] in self._paths else "other",
                time.monotonic() - record.started,
            )
            record.status = record.status or 500
            self._metrics.count(route, record, seconds)
            if route not in _PROBES or record.status != 200:
                with contextlib.suppress(OSError):  # nobody reads the log any more
                    self._log(_line(scope, route, record, seconds))


def _line(scope: Scope, route: str, record: Record, seconds: float) -> str:
    method, client = scope["method"] if scope["method"] in _METHODS else "OTHER", (scope.get("client") or "-")[0]
    words = [time.strftime("%Y-%m-%dT%H:%M:%S%z"), client, method, route, str(record.status), f"seconds={seconds:.2f}"]
    if record.read:
        words.append(f"prompt={record.read} cached={record.cached} answer={record.written}")
    if record.first_token is not None:
        words.append(f"first_token={record.first_token:.2f}")
    return " ".join(words)
