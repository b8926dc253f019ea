"""Takes requests from any thread, and runs them on a thread of its own, which lives while there is work.

So the callers' requests share batches, a slow reader holds nobody up, and Ctrl-C never lands in the middle of a step.
"""

import atexit
import contextlib
import contextvars
import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Protocol

import torch

from qsdk._engine.request import Request

_THREAD_NAME = "qsdk engine"


class Stepper(Protocol):
    def add(self, request: Request) -> None: ...

    def step(self) -> bool:
        """Whether there was anything to do. It drops the requests that have ended."""

    def forget_prefixes(self) -> None: ...


class Engine:
    def __init__(self, stepper: Stepper) -> None:
        self.stepper, self._context = stepper, contextvars.copy_context()  # which holds the choice of backend
        self._lock, self._errands = threading.RLock(), list[Callable[[], None]]()
        self._thread: threading.Thread | None = None
        self._open = weakref.WeakSet[Request]()
        _engines.add(self)

    def submit(self, requests: Sequence[Request]) -> None:
        """They arrive together."""
        self._ask(functools.partial(self._add, requests))

    def cancel(self, requests: Sequence[Request]) -> None:
        if unfinished := [request for request in requests if not request.finish_reason]:
            for request in unfinished:
                request.cancelled = True
            self._ask(functools.partial(_end, unfinished, "abort"))

    def forget_prefixes(self) -> None:
        self._ask(self.stepper.forget_prefixes)

    def close(self) -> None:
        """Cancels every request, and waits for the thread."""
        thread = self._thread
        if thread:
            self._ask(lambda: _end(list(self._open), "abort"))
            self.cancel(list(self._open))
            thread.join()

    def _add(self, requests: Sequence[Request]) -> None:
        self._open.update(requests)
        for request in requests:
            self.stepper.add(request)

    def _ask(self, errand: Callable[[], None]) -> None:
        with self._lock:
            self._errands.append(errand)
            if not (self._thread and self._thread.is_alive()):
                work = functools.partial(self._context.copy().run, self._work, torch.get_num_threads())
                self._thread = threading.Thread(target=work, name=_THREAD_NAME, daemon=True)
                self._thread.start()

    @torch.inference_mode()
    def _work(self, threads: int) -> None:
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)
        busy = True
        while True:
            with self._lock:
                errands, self._errands = self._errands, []
                if not (errands or busy or self._errands):
                    self._thread = None
                    return
            try:
                for errand in errands:
                    errand()
                busy = self.stepper.step()
            except Exception as error:  # nobody may be left waiting
                _end(list(self._open), "error", error)
                busy = False


def _end(requests: Sequence[Request], reason: str, error: Exception | None = None) -> None:
    for request in (request for request in requests if not request.finish_reason):
        with contextlib.suppress(Exception):  # a listener's own failure
            request.end(reason, error)


_engines = weakref.WeakSet[Engine]()


@atexit.register
def _close_all() -> None:
    """A thread that is inside torch when the interpreter ends would crash it."""
    for engine in list(_engines):
        engine.close()
    for thread in threading.enumerate():
        if thread.name == _THREAD_NAME:  # it has run out of work, and is on its way out
            thread.join()
