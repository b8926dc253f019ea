"""OpenAI's API over HTTP. docs/serving.md describes it."""

import ipaddress
import socket
import threading
import time
from collections.abc import Callable, Sequence

import uvicorn

from qsdk._errors import InvalidValueError
from qsdk._llm.embedding import Embedder
from qsdk._llm.service import Service
from qsdk._serving.access import Access
from qsdk._serving.app import make_app
from qsdk._serving.jobs import Jobs

__all__ = ["Access", "Server", "is_loopback", "listening", "url_of"]

MAX_CONNECTIONS = 1000
_LOOK_UP = 0.1  # seconds. On Windows, Ctrl-C does not end a wait.
_LAST_WORDS = 2  # seconds, for the ends of the answers to go out


def listening(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise InvalidValueError(f"cannot listen on {host} at port {port}: {error.strerror}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # a token goes out as soon as it is written
    return listener


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"


class Server:
    def __init__(
        self,
        model: Service | Embedder,
        names: Sequence[str],
        access: Access,
        listener: socket.socket,
        log: Callable[[str], None],
    ) -> None:
        self.jobs, self._listener, self._deadline = Jobs(model, names), listener, float("inf")
        app = make_app(self.jobs, access, log)
        config = uvicorn.Config(
            app, log_level="error", limit_concurrency=MAX_CONNECTIONS, lifespan="off", ws="none", proxy_headers=False
        )
        self._http = uvicorn.Server(config)

    def stop(self, grace: float = 0) -> None:
        """It takes no new request, and gives the running ones this many seconds."""
        self._deadline = min(self._deadline, time.monotonic() + grace)
        self._http.should_exit = True

    def run(self) -> None:
        """Until it is stopped, or this thread is interrupted. Answers that are unfinished then are told so."""
        thread = threading.Thread(target=self._http.run, args=([self._listener],), name="qsdk server", daemon=True)
        try:
            thread.start()
            while thread.is_alive() and time.monotonic() < self._deadline:
                time.sleep(_LOOK_UP)
        finally:
            self.stop()
            self.jobs.close()
            thread.join(_LAST_WORDS)
