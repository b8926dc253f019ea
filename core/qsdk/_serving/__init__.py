"""transformers' server, around a model that qsdk has loaded, with only its routes for chat and with limits."""

import ipaddress
import socket
import threading
import time
import types
from typing import Any

import uvicorn
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.responses import JSONResponse
from transformers.cli.serving import build_server

from qsdk._errors import InvalidValueError
from qsdk._serving.completions import Completions, error_body
from qsdk._serving.worker import Worker

MAX_BODY_BYTES = 4 * 2**20
_ROUTES = ("/v1/chat/completions", "/v1/models", "/health")


def listening(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise InvalidValueError(f"cannot listen on {host} at port {port}: {error.strerror}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # a token goes out as soon as it is written
    return listener


def _host_of(listener: socket.socket) -> str:
    host = listener.getsockname()[0]
    return f"[{host}]" if ":" in host else host


def url_of(listener: socket.socket) -> str:
    return f"http://{_host_of(listener)}:{listener.getsockname()[1]}/v1"


def serve(worker: Worker, name: str, listener: socket.socket) -> None:
    """Until the worker is closed, or this thread is interrupted."""
    config = uvicorn.Config(_app(worker, name, listener), log_level="error", timeout_graceful_shutdown=1)
    server = uvicorn.Server(config)
    (thread := threading.Thread(target=server.run, args=([listener],), daemon=True)).start()
    try:
        worker.wait()
    finally:
        server.should_exit = True
        thread.join(5)


def _app(worker: Worker, name: str, listener: socket.socket) -> Any:
    listed = [{"id": name, "object": "model", "created": int(time.time()), "owned_by": "qsdk"}]
    manager = types.SimpleNamespace(list_models=lambda: listed, is_dead=False, shutdown=lambda: None)
    app = build_server(manager, Completions(worker, name), None, None, None, None)
    app.router.routes = [route for route in app.router.routes if route.path in _ROUTES]
    for kind in (HTTPException, RequestValidationError, ValueError, Exception):
        app.add_exception_handler(kind, _refuse)
    # Innermost, since the middleware that watches for a client's leaving would swallow its error.
    app.user_middleware.append(Middleware(RequestBodyLimitMiddleware, MAX_BODY_BYTES))
    if ipaddress.ip_address(listener.getsockname()[0]).is_loopback:  # a web page could point a name of its own here
        app.add_middleware(TrustedHostMiddleware, ["localhost", _host_of(listener)])
    return app


async def _refuse(_: Any, error: Exception) -> JSONResponse:
    if isinstance(error, RequestValidationError):
        error = InvalidValueError("the body must be a JSON object, sent with Content-Type: application/json")
    return JSONResponse(*error_body(error))
