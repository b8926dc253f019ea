"""Runs one library's model in a process of its own, and answers each line of JSON with another.

It is run by its path and imports no torch, so that llama.cpp's memory is its own.
"""

import json
import re
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

SHORT_PROMPT = 8
DECODED_TOKENS = 32
DECODE_SECONDS = 5  # a slow library decodes fewer


class Engine(Protocol):
    vocabulary: int

    def generate(self, prompt: Sequence[int], count: int, kept: int = 0) -> list[float]:
        """When each of `count` greedy tokens came. The first `kept` of the prompt are as in the last call."""


class LlamaCpp:
    def __init__(self, job: dict[str, Any]) -> None:
        import llama_cpp

        self.started, threads, self._library = time.perf_counter(), job["threads"], llama_cpp
        context = max(job["depth"], job["prompt_tokens"]) + 2 * DECODED_TOKENS
        # Mapped, the file would count as memory beside its repacked copy.
        options = {"n_threads": threads, "n_threads_batch": threads, "use_mmap": False, "flash_attn": True}
        self._model = llama_cpp.Llama(job["file"], n_ctx=context, verbose=False, **options)
        self.vocabulary = self._model.n_vocab()

    def generate(self, prompt: Sequence[int], count: int, kept: int = 0) -> list[float]:
        import numpy as np

        self._model.n_tokens, tokens, times = kept, prompt[kept:], list[float]()
        while len(times) < count and (not times or times[-1] - times[0] < DECODE_SECONDS):
            self._model.eval(tokens)
            logits = self._library.llama_get_logits_ith(self._model.ctx, -1)
            tokens = [int(np.ctypeslib.as_array(logits, (self.vocabulary,)).argmax())]
            times.append(time.perf_counter())
        return times


def _load(name: str, job: dict[str, Any]) -> Any:
    if name == "llama.cpp":
        return LlamaCpp(job)
    from qsdk._bench.engines import InTransformers

    return InTransformers(name, job, DECODE_SECONDS)


def _measure(engine: Engine, figure: str, length: int) -> float:
    prompt = [3 + index * 7919 % (engine.vocabulary - 3) for index in range(length)]
    if figure == "peak":
        status = Path("/proc/self/status")
        peak = re.search(r"VmHWM:\s*(\d+)", status.read_text() if status.exists() else "")
        return int(peak[1]) * 1024 / 1e6 if peak else 0
    if figure == "prefill":
        start = time.perf_counter()
        return length / (engine.generate(prompt, 1)[0] - start)
    times = engine.generate(prompt, DECODED_TOKENS + 1, kept=(length - 1) * (figure == "decode again"))
    return (len(times) - 1) / (times[-1] - times[0])


def main(name: str, job: str) -> None:
    answers, sys.stdout = sys.stdout, sys.stderr
    try:
        engine = _load(name, json.loads(job))
        answer: object = engine.generate(range(3, 3 + SHORT_PROMPT), 1)[0] - engine.started
    except ModuleNotFoundError as error:
        answer = f"{error.name} is not installed"
    except Exception as error:
        answer = f"{type(error).__name__}: {error}".splitlines()[0]
    print(json.dumps(answer), file=answers, flush=True)
    for line in sys.stdin:
        answer = _measure(engine, *json.loads(line))
        time.sleep(0.05)  # thread pools spin for a while after their last job, which would slow the next library
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
