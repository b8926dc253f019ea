"""The routes, and the way of a request from its body to its reply."""

import asyncio
import functools
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import prometheus_client as prometheus
from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse, StreamingResponse
from starlette.types import Receive, Scope, Send

from qsdk._serving.access import Access, Gate
from qsdk._serving.chat import ChatBody, chat
from qsdk._serving.completions import CompletionBody, completions
from qsdk._serving.embeddings import EmbeddingBody, embeddings
from qsdk._serving.errors import ApiError, as_api_error
from qsdk._serving.fields import Body, read_body
from qsdk._serving.jobs import Job, Jobs
from qsdk._serving.records import LEFT, Metrics, Recorder
from qsdk._serving.responses import ResponseBody, responses
from qsdk._serving.tokens import DetokenizeBody, TokenizeBody, detokenize, tokenize
from qsdk._serving.wire import Json

MAX_BODY_BYTES = 4 * 2**20
BODY_SECONDS = 60
Handler = Callable[[Job, Any], Awaitable[Json | AsyncIterator[str]]]
POSTS: dict[str, tuple[type[Body], Handler]] = {
    "/v1/chat/completions": (ChatBody, chat),
    "/v1/completions": (CompletionBody, completions),
    "/v1/responses": (ResponseBody, responses),
    "/v1/embeddings": (EmbeddingBody, embeddings),
    "/tokenize": (TokenizeBody, tokenize),
    "/detokenize": (DetokenizeBody, detokenize),
}
_UNBUFFERED = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}  # for proxies


def make_app(jobs: Jobs, access: Access, log: Callable[[str], None]) -> FastAPI:
    app, metrics = FastAPI(openapi_url=None, redirect_slashes=False), Metrics(jobs.model, jobs.__len__)
    about = {"object": "model", "created": int(time.time()), "owned_by": "qsdk", "max_model_len": jobs.model.context}

    async def post(request: Request) -> Response:
        return _Exchange(jobs, *POSTS[request.scope["path"]])

    for path in POSTS:
        app.post(path)(post)

    @app.get("/v1/models")
    async def models() -> Json:
        return {"object": "list", "data": [{"id": name, **about} for name in jobs.names]}

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Json:
        return {"id": jobs.named(name), **about}

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Json:
        return {"status": "ok"}

    @app.get("/metrics")
    async def exposed() -> Response:
        return Response(prometheus.generate_latest(metrics.registry), media_type=prometheus.CONTENT_TYPE_LATEST)

    async def refuse(_: Request, error: Exception) -> Response:
        return as_api_error(error).response()

    for kind in (ApiError, HTTPException):
        app.add_exception_handler(kind, refuse)
    # The last is the outermost. A browser's preflight has no key, so it is answered before the gate.
    app.add_middleware(Gate, access=access)
    if access.origins:
        app.add_middleware(
            CORSMiddleware, allow_origins=access.origins, allow_methods=["GET", "POST"], allow_headers=["*"]
        )
    app.add_middleware(Recorder, paths={*POSTS, "/v1/models", "/health", "/metrics"}, metrics=metrics, log=log)
    return app


class _Exchange(Response):
    """A response that is still to be worked out. The work stops as soon as the client leaves."""

    def __init__(self, jobs: Jobs, kind: type[Body], handler: Handler) -> None:
        super().__init__()
        self._jobs, self._kind, self._handler = jobs, kind, handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        try:
            self._jobs.check_room()  # before the body takes any memory
            data = await asyncio.wait_for(_body(request), BODY_SECONDS)
            with self._jobs.opened(request.state.record, request.state.client) as job:
                await _unless_left(self._answer(job, data, scope, receive, send), receive)
        except ClientDisconnect:
            request.state.record.status = LEFT
        except TimeoutError:
            raise ApiError(f"the body did not arrive in {BODY_SECONDS} seconds", None, "timeout", 408) from None
        except Exception as error:
            raise as_api_error(error) from None

    async def _answer(self, job: Job, data: bytes, scope: Scope, receive: Receive, send: Send) -> None:
        body = await self._jobs.aside(read_body, self._kind, data)
        job.name = self._jobs.named(body.model)
        if isinstance(reply := await self._handler(job, body), dict):
            await (await self._jobs.aside(JSONResponse, reply))(scope, receive, send)
        else:
            await StreamingResponse(reply, headers=_UNBUFFERED, media_type="text/event-stream").stream_response(send)


async def _body(request: Request) -> bytes:
    # A web page can send the other types to any address without asking.
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise ApiError("the body must be a JSON object, sent with Content-Type: application/json", None, "invalid_json")
    too_large = functools.partial(ApiError, f"the body is larger than {MAX_BODY_BYTES:,} bytes", None, "too_large", 413)
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large()
    data = bytearray()
    async for piece in request.stream():
        data += piece
        if len(data) > MAX_BODY_BYTES:
            raise too_large()
    return bytes(data)


async def _unless_left(work: Awaitable[None], receive: Receive) -> None:
    """After the body, all that can be received is that the client has left."""
    working, leaving = asyncio.ensure_future(work), asyncio.ensure_future(receive())
    try:
        await asyncio.wait((working, leaving), return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientDisconnect
        working.result()
    finally:
        working.cancel()
        leaving.cancel()
