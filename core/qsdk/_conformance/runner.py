"""Feeds cases to a worker process, and starts another whenever a backend kills, hangs or poisons it."""

import contextlib
import dataclasses
import json
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any

from qsdk._conformance.cases import Case
from qsdk._conformance.outcome import FAILED, NOT_RUN, PASSED, Result
from qsdk._errors import BackendError

START_SECONDS = 300
# A new worker takes seconds to start, so an operator that kills one case after case is given up on.
DEATHS_IN_A_ROW = 12
_SLOW = {"huge": 20, "model": 4, "lifecycle": 4}


class _Worker:
    def __init__(self) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the process)
        self._log_start = 0
        # Not `-m`, which would let a folder in the working directory shadow a package.
        start = "import sys; sys.path[:] = filter(None, sys.path); from qsdk._conformance.worker import main; main()"
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self._log}
        self._process = subprocess.Popen([sys.executable, "-c", start], text=True, **pipes)
        self._replies: queue.Queue[str | None] = queue.Queue()
        threading.Thread(target=self._listen, args=(self._process.stdout,), daemon=True).start()

    def _listen(self, stream: IO[str]) -> None:
        with stream:
            for line in stream:
                if line.startswith("{"):
                    self._replies.put(line)
        self._replies.put(None)

    def ask(self, request: dict[str, Any], timeout: float) -> dict[str, Any] | str:
        """The reply, or how the worker died."""
        assert self._process.stdin is not None
        self._log_start = os.fstat(self._log.fileno()).st_size
        with contextlib.suppress(OSError):
            print(json.dumps(request), file=self._process.stdin, flush=True)
        try:
            if line := self._replies.get(timeout=timeout + 1):
                return json.loads(line)
            code = self._process.wait(timeout=10)
            how = f"crashed ({signal.strsignal(-code)})" if code < 0 else f"exited with status {code}"
        except (queue.Empty, subprocess.TimeoutExpired):
            how = f"hung: no answer in {timeout:g} seconds"
        self._process.kill()
        self._log.seek(self._log_start)
        lines = self._log.read(20_000).decode(errors="replace").strip().splitlines()
        return "\n".join([f"the backend's process {how}", *filter(None, lines[:12])])

    def close(self) -> None:
        assert self._process.stdin is not None
        self._process.kill()
        self._process.wait()
        with contextlib.suppress(OSError):
            self._process.stdin.close()
        self._log.close()


class Runner:
    def __init__(self, backend: str, emulate: bool = False, device: str | None = None, timeout: float | None = None):
        self._request = {"name": backend, "emulate": emulate, "device": device}
        self._timeout = timeout or (300 if emulate else 30)
        self._deaths: Counter[str] = Counter()
        self._worker: _Worker | None = None
        self.target = self._start()

    def _start(self) -> dict[str, Any]:
        self._worker = _Worker()
        reply = self._worker.ask(self._request, START_SECONDS)
        if isinstance(reply, str) or "error" in reply:
            self.close()
            raise BackendError(reply if isinstance(reply, str) else reply["error"])
        return reply

    def run(self, case: Case) -> Result:
        if self._deaths[case.operator] >= DEATHS_IN_A_ROW:
            return Result(case.id, NOT_RUN, f"{case.operator} keeps killing its process", required=case.required)
        if not self._worker:
            try:
                self._start()
            except BackendError as error:
                self._deaths[case.operator] = DEATHS_IN_A_ROW
                return Result(case.id, FAILED, f"the backend would not start again: {error}", required=case.required)
        assert self._worker is not None
        timeout = self._timeout * _SLOW.get(case.category, 1)
        reply = self._worker.ask({"case": dataclasses.asdict(case), "timeout": timeout}, timeout)
        if isinstance(reply, str):
            reply = {"result": {"id": case.id, "status": FAILED, "message": reply, "required": case.required}}
        result = Result(**reply["result"])
        if reply.get("poisoned", True):
            self._deaths[case.operator] += 1
            self.close()
        elif result.status == PASSED and result.kernel != "core":
            self._deaths[case.operator] = 0
        return result

    def close(self) -> None:
        if self._worker:
            self._worker.close()
            self._worker = None


@contextlib.contextmanager
def running(cases: Sequence[Case], jobs: int, *options: Any) -> Iterator[tuple[dict[str, Any], Iterator[Result]]]:
    """The target, and each case's result in order, from `jobs` runners with these options."""
    idle: queue.SimpleQueue[Runner] = queue.SimpleQueue()

    def run(case: Case) -> Result:
        runner = idle.get()
        try:
            return runner.run(case)
        finally:
            idle.put(runner)

    with contextlib.ExitStack() as stack, ThreadPoolExecutor(jobs) as pool:
        for runner in pool.map(lambda _: stack.enter_context(contextlib.closing(Runner(*options))), range(jobs)):
            idle.put(runner)
        try:
            # One runner needs no thread, and then nothing runs ahead of a caller that stops early.
            yield runner.target, (map if jobs == 1 else pool.map)(run, cases)
        finally:
            pool.shutdown(cancel_futures=True)
