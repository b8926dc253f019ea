"""Feeds cases to a worker process, and starts another whenever a backend kills, hangs or poisons it."""

import contextlib
import dataclasses
import itertools
import json
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any

from qsdk._conformance.case import Case
from qsdk._conformance.evidence import file_name
from qsdk._conformance.outcome import FAILED, NOT_RUN, PASSED, Result
from qsdk._conformance.real_model import Part
from qsdk._errors import BackendError

START_SECONDS = 300
# A new worker takes seconds to start, so an operator that kills one case after case is given up on.
DEATHS_IN_A_ROW = 12
# glibc would hand the oracle's arrays back to the system after each case, and fault them in again for the next.
_HEAP = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**29)}
# Threads that spin between jobs would take the cores from the other workers.
_SLEEPING = {"OMP_WAIT_POLICY": "passive"}
_NEIGHBOURS = 32  # cases that go to one worker together, since they often share a weight
MAX_SAVED = 100  # failures, for each worker; one fault can fail thousands of cases
_SLOW = {"huge": 20, "layer": 20, **dict.fromkeys(("model", "lifecycle", "size", "large", "state", "steps"), 4)}


def _how_it_ended(status: int) -> str:
    if status >= 0xC0000000:  # on Windows
        return f"crashed (exception {status:#x})"
    return f"crashed ({signal.strsignal(-status)})" if status < 0 else f"exited with status {status}"


class _Worker:
    def __init__(self, alone: bool) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the process)
        self._log_start = 0
        # Not `-m`, which would let a folder in the working directory shadow a package.
        start = "import sys; sys.path[:] = filter(None, sys.path); from qsdk._conformance.worker import main; main()"
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self._log}
        environment = _HEAP | ({} if alone else _SLEEPING) | os.environ
        self._process = subprocess.Popen([sys.executable, "-c", start], text=True, env=environment, **pipes)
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
            how = _how_it_ended(self._process.wait(timeout=10))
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


@dataclasses.dataclass(frozen=True)
class Setup:
    backend: str
    emulate: bool = False
    device: str | None = None
    timeout: float | None = None
    full: bool = False  # an emulator runs the longest cases too
    save: Path | None = None  # a folder for failures
    model: tuple[Any, ...] | None = None  # as `worker.py` takes it
    alone: bool = True  # no other worker runs beside it


class Runner:
    def __init__(self, setup: Setup) -> None:
        self._setup, self._timeout = setup, setup.timeout or (300 if setup.emulate else 30)
        self._deaths: Counter[str] = Counter()
        self._worker: _Worker | None = None
        self._saved = 0
        started = self._start()
        self.target, self.parts = started["target"], [Part(**part) for part in started["parts"]]

    def _start(self) -> dict[str, Any]:
        setup, self._worker = self._setup, _Worker(self._setup.alone)
        request = {"name": setup.backend, "emulate": setup.emulate, "device": setup.device, "model": setup.model}
        reply = self._worker.ask(request, START_SECONDS * (_SLOW["layer"] if setup.model else 1))
        if isinstance(reply, str) or "error" in reply:
            self.close()
            raise BackendError(reply if isinstance(reply, str) else reply["error"])
        return reply

    def run(self, case: Case | Part, save: bool = True) -> Result:
        if self._deaths[case.operator] >= DEATHS_IN_A_ROW:
            return Result(case.id, NOT_RUN, f"{case.operator} keeps killing its process", required=case.required)
        if self.target["emulated"] and not self._setup.full and isinstance(case, Case) and case.long:
            return Result(case.id, NOT_RUN, "an emulator takes long at this size; --full runs it")
        folder = self._setup.save if save and self._saved < MAX_SAVED else None
        request = {
            "case": {field.name: getattr(case, field.name) for field in dataclasses.fields(case)},
            "save": folder and str(folder / file_name(case.id)),
            "died": None,
        }
        result = self._ask(case, request)
        if not self._worker:
            self._deaths[case.operator] += 1
            if folder and not result.file:
                result.file = self._ask(case, {**request, "died": result.message}).file
        elif result.status == PASSED and result.kernel != "core":
            self._deaths[case.operator] = 0
        self._saved += bool(result.file)
        return result

    def _ask(self, case: Case | Part, request: dict[str, Any]) -> Result:
        """It leaves no worker if this one died or is poisoned."""
        if not self._worker:
            try:
                self._start()
            except BackendError as error:
                self._deaths[case.operator] = DEATHS_IN_A_ROW
                return Result(case.id, FAILED, f"the backend would not start again: {error}", required=case.required)
        assert self._worker is not None
        timeout = self._timeout * _SLOW.get(case.category, 1)
        reply = self._worker.ask({**request, "timeout": timeout}, timeout)
        if isinstance(reply, str):
            reply = {"result": {"id": case.id, "status": FAILED, "message": reply, "required": case.required}}
        if reply.get("poisoned", True):
            self.close()
        return Result(**reply["result"])

    def close(self) -> None:
        if self._worker:
            self._worker.close()
            self._worker = None


@contextlib.contextmanager
def running(setup: Setup, jobs: int) -> Iterator[tuple[Runner, Callable[[Sequence[Any]], Iterator[Result]]]]:
    """One of `jobs` runners, and a function that gives the results of cases, in order, from them all."""
    idle: queue.SimpleQueue[Runner] = queue.SimpleQueue()
    ended, setup = threading.Event(), dataclasses.replace(setup, alone=jobs == 1)

    def run_all(cases: Sequence[Case]) -> Iterator[Result]:
        if jobs == 1:  # it needs no thread, and then nothing runs ahead of a caller that stops early
            return map(runner.run, cases)
        size = max(1, min(_NEIGHBOURS, len(cases) // (16 * jobs)))
        return itertools.chain.from_iterable(pool.map(run, (cases[i : i + size] for i in range(0, len(cases), size))))

    def run(cases: Sequence[Case]) -> list[Result]:
        runner = idle.get()
        try:
            return [runner.run(case) for case in cases if not ended.is_set()]
        finally:
            idle.put(runner)

    with contextlib.ExitStack() as stack, ThreadPoolExecutor(jobs) as pool:
        for runner in pool.map(lambda _: stack.enter_context(contextlib.closing(Runner(setup))), range(jobs)):
            idle.put(runner)
        try:
            yield runner, run_all
        finally:
            ended.set()
            pool.shutdown(cancel_futures=True)
