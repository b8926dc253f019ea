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
SHARED_PROMPT, QUESTION = 1000, 16  # tokens
LONGEST_REQUEST = 256  # of those that come together. llama.cpp takes multiples of it.
SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}  # llama.cpp's defaults
Requests = Sequence[tuple[Sequence[int], int]]  # each one's prompt, and the length of its answer


class Engine(Protocol):
    vocabulary: int

    def generate(self, prompt: Sequence[int], count: int, kept: int = 0) -> list[float]:
        """When each of `count` greedy tokens came. The first `kept` of the prompt are as in the last call."""

    def answer(self, requests: Requests, sampling: dict[str, Any]) -> bool:
        """Samples all of their answers together. False if it cannot."""


class LlamaCpp:
    def __init__(self, job: dict[str, Any]) -> None:
        import llama_cpp

        self.started, threads, self._library = time.perf_counter(), job["threads"], llama_cpp
        context = max(job["depth"], job["prompt_tokens"], SHARED_PROMPT) + 2 * DECODED_TOKENS
        # Mapped, the file would count as memory beside its repacked copy.
        options = {"n_threads": threads, "n_threads_batch": threads, "use_mmap": False, "flash_attn": True}
        self._model = llama_cpp.Llama(job["file"], n_ctx=context, verbose=False, **options)
        self.vocabulary, self._batching = self._model.n_vocab(), dict[int, Any]()

    def generate(self, prompt: Sequence[int], count: int, kept: int = 0) -> list[float]:
        import numpy as np

        self._model.n_tokens, tokens, times = kept, prompt[kept:], list[float]()
        while len(times) < count and (not times or times[-1] - times[0] < DECODE_SECONDS):
            self._model.eval(tokens)
            logits = self._library.llama_get_logits_ith(self._model.ctx, -1)
            tokens = [int(np.ctypeslib.as_array(logits, (self.vocabulary,)).argmax())]
            times.append(time.perf_counter())
        return times

    def answer(self, requests: Requests, sampling: dict[str, Any]) -> bool:
        """As llama-server batches: all prompts are read together, and then a token of every answer at a time."""
        api, (context, batch, samplers) = self._library, self._for_batches(len(requests), sampling)
        api.llama_memory_clear(api.llama_get_memory(context), False)
        fed, written = {number: list(prompt) for number, (prompt, _) in enumerate(requests)}, [0] * len(requests)
        while fed:
            batch.n_tokens, rows = 0, {}
            for number, tokens in fed.items():
                start = len(requests[number][0]) + written[number] - len(tokens)
                for position, token in enumerate(tokens, start):
                    row = rows[number] = batch.n_tokens
                    batch.token[row], batch.pos[row], batch.n_seq_id[row] = token, position, 1
                    batch.seq_id[row][0], batch.logits[row] = number, position == start + len(tokens) - 1
                    batch.n_tokens += 1
            if status := api.llama_decode(context, batch):
                raise RuntimeError(f"llama_decode gave {status}")
            for number, row in rows.items():
                fed[number] = [api.llama_sampler_sample(samplers[number], context, row)]
                written[number] += 1
            fed = {number: tokens for number, tokens in fed.items() if written[number] < requests[number][1]}
        return True

    def _for_batches(self, count: int, sampling: dict[str, Any]) -> tuple[Any, Any, list[Any]]:
        if count not in self._batching:
            api, settings = self._library, self._library.llama_context_default_params()
            settings.n_ctx, settings.n_seq_max = count * LONGEST_REQUEST, count
            settings.n_batch = max(settings.n_batch, count * LONGEST_REQUEST // 2)
            settings.n_threads = settings.n_threads_batch = self._model.n_threads
            samplers = [api.llama_sampler_chain_init(api.llama_sampler_chain_default_params()) for _ in range(count)]
            for seed, chain in enumerate(samplers):
                for step in (
                    api.llama_sampler_init_top_k(sampling["top_k"]),
                    api.llama_sampler_init_top_p(sampling["top_p"], 0),
                    api.llama_sampler_init_min_p(sampling["min_p"], 0),
                    api.llama_sampler_init_temp(sampling["temperature"]),
                    api.llama_sampler_init_dist(seed),
                ):
                    api.llama_sampler_chain_add(chain, step)
            context = api.llama_init_from_model(self._model.model, settings)
            self._batching[count] = context, api.llama_batch_init(settings.n_batch, 0, 1), samplers
        return self._batching[count]


def _load(name: str, job: dict[str, Any]) -> Any:
    if name == "llama.cpp":
        return LlamaCpp(job)
    from qsdk._bench.engines import start

    return start(name, job, DECODE_SECONDS)


def _tokens(engine: Engine, count: int, seed: int = 0) -> list[int]:
    return [3 + (31 * seed + index * 7919) % (engine.vocabulary - 3) for index in range(count)]


def _seconds_to_a_token(engine: Engine, prompt: Sequence[int], kept: int = 0) -> float:
    start = time.perf_counter()
    return engine.generate(prompt, 1, kept)[0] - start


def _throughput(engine: Engine, count: int) -> float | None:
    """Of the answers' tokens, over the whole time. Prompts have 16 to 96 tokens, and answers 32 to 96."""
    lengths = ((16 + (40 + 37 * n) % 81, 32 + (32 + 29 * n) % 65) for n in range(count))
    requests = [(_tokens(engine, prompt, seed), answer) for seed, (prompt, answer) in enumerate(lengths)]
    start, able = time.perf_counter(), engine.answer(requests, SAMPLING)
    return sum(length for _, length in requests) / (time.perf_counter() - start) if able else None


def _measure(engine: Any, figure: str, length: int) -> Any:
    if figure == "operators":
        return engine.operators()
    prompt = _tokens(engine, length)
    if figure == "requests":
        return _throughput(engine, length)
    if figure == "question":
        first = _seconds_to_a_token(engine, prompt + _tokens(engine, QUESTION, 1))
        return _seconds_to_a_token(engine, prompt + _tokens(engine, QUESTION, 2), length) / first
    if figure == "peak":
        status = Path("/proc/self/status")
        peak = re.search(r"VmHWM:\s*(\d+)", status.read_text() if status.exists() else "")
        return int(peak[1]) * 1024 / 1e6 if peak else 0
    if figure == "prefill":
        return length / _seconds_to_a_token(engine, prompt)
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
