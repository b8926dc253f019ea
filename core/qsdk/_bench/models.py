"""Times a whole model in each library. Each has a process of its own, and they take turns."""

import contextlib
import gc
import json
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from qsdk._bench import random_models, worker
from qsdk._bench.layers import QSDK, QSDK_FLOAT, QSDK_GENERATE
from qsdk._checkpoints.readers.gguf.architectures import ARCHITECTURES
from qsdk._checkpoints.reading import open_model
from qsdk._errors import BackendError, InvalidValueError, require
from qsdk._memory import release_freed_memory

_LLAMA = {"model_type": "llama", "tie_word_embeddings": True}
SHAPES: dict[str, dict[str, Any]] = {
    "llama-3.2-1b": {
        **_LLAMA, "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "num_attention_heads": 32,
        "num_key_value_heads": 8, "vocab_size": 128256,
    },
    "smollm2-135m": {
        **_LLAMA, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "num_attention_heads": 9,
        "num_key_value_heads": 3, "vocab_size": 49152,
    },
    "qwen3.5-0.8b": {
        "model_type": "qwen3_5_text", "tie_word_embeddings": True, "hidden_size": 1024, "intermediate_size": 3584,
        "num_hidden_layers": 24, "num_attention_heads": 8, "num_key_value_heads": 2, "linear_num_value_heads": 16,
    },
    "gemma-4-e2b": {
        "model_type": "gemma4_text", "hidden_size": 1536, "intermediate_size": 6144, "num_hidden_layers": 35,
        "num_key_value_heads": 1, "num_kv_shared_layers": 20, "use_double_wide_mlp": True,
        "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7, "final_logit_softcapping": 30.0,
    },
    "qwen1.5-moe-a2.7b": {"model_type": "qwen2_moe"},  # transformers' defaults are this model's
}  # fmt: skip
MODEL_PEERS = {"float": QSDK_FLOAT, "generate": QSDK_GENERATE} | {n: n for n in ("dense", "bitsandbytes", "llama.cpp")}


@dataclass(frozen=True)
class Job:
    scheme: str | None  # None: the model's own GGUF file, or else Q4_0 if it has a GGUF form, and else nf4
    dtype: str | None  # None: as the file loads, or bfloat16
    backend: str | None
    prompt_tokens: int
    depth: int
    requests: Sequence[int] = ()  # how many come together
    threads: int = 0
    folder: str = ""  # of config.json
    file: str | None = None  # GGUF


@dataclass
class ModelTiming:
    library: str
    decode_tokens_per_second: float | None = None
    deep_decode_tokens_per_second: float | None = None
    busy_decode_tokens_per_second: float | None = None
    prefill_tokens_per_second: float | None = None
    cached_share: float | None = None  # of the time to a token, for a second question after the same prompt
    first_token_seconds: float | None = None
    peak_megabytes: int | None = None
    tokens_per_second_by_requests: dict[int, float] = field(default_factory=dict)
    note: str = ""


@dataclass
class ModelResults:
    job: Job
    timings: list[ModelTiming]
    operators: dict[str, Any] | None  # as `operators.py` gives them


def bench_model(model: str, libraries: Sequence[str], job: Job, rounds: int) -> ModelResults:
    """`model` is a GGUF file, or else gives only the shape: a key of SHAPES, or any model. With no rounds, it gives
    only the operators."""
    require("transformers", "a whole-model benchmark")
    timings = {name: ModelTiming(name) for name in libraries}
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        job, workers = _prepared(model, replace(job, folder=folder, threads=torch.get_num_threads()), libraries), {}
        for name in libraries:
            started = f"import runpy; runpy.run_path({worker.__file__!r}, run_name='__main__')"
            process = stack.enter_context(_running(started, name, json.dumps(asdict(job))))
            if not isinstance(answer := _answer(process, name), str):
                workers[name], timings[name].first_token_seconds = process, round(answer, 2)
            elif name.startswith(QSDK):
                raise BackendError(f"{name} could not run this model: {answer}")
            else:
                timings[name].note = (
                    answer if job.file or name != "llama.cpp" else "qsdk writes no GGUF file of this model"
                )

        operators = _answer(workers[QSDK], QSDK, ("operators", 0)) if job.backend or not rounds else None
        if not rounds:
            return ModelResults(job, [], operators)

        def medians(*question: object, turns: int = rounds) -> dict[str, float]:
            answers = [[_answer(process, name, question) for name, process in workers.items()] for _ in range(turns)]
            each = zip(workers, zip(*answers, strict=True), strict=True)
            return {name: statistics.median(own) for name, own in each if None not in own}

        def record(figure: str, *question: object, digits: int | None = 1, turns: int = rounds) -> None:
            for name, median in medians(*question, turns=turns).items():
                setattr(timings[name], figure, round(median, digits))

        record("decode_tokens_per_second", "decode", worker.SHORT_PROMPT)
        record("prefill_tokens_per_second", "prefill", job.prompt_tokens)
        record("peak_megabytes", "peak", 0, digits=None, turns=1)
        with _running("import os; parent = os.getppid()\nwhile os.getppid() == parent: sum(range(99999))"):
            record("busy_decode_tokens_per_second", "decode", worker.SHORT_PROMPT)
        if job.depth:
            medians("decode", job.depth, turns=1)
            record("deep_decode_tokens_per_second", "decode again", job.depth)
            record("cached_share", "question", min(job.depth, worker.SHARED_PROMPT), digits=3, turns=1)
        for count in job.requests:
            for name, median in medians("requests", count).items():
                timings[name].tokens_per_second_by_requests[count] = round(median, 1)
    return ModelResults(job, list(timings.values()), operators)


def _prepared(model: str, job: Job, libraries: Sequence[str]) -> Job:
    checkpoint = None if model.lower() in SHAPES else open_model(model)
    if not (config := checkpoint.config if checkpoint else SHAPES[model.lower()]):
        raise InvalidValueError(f"{model} has no config.json to give its shape")
    context, room = config.get("max_position_embeddings") or 0, 2 * worker.DECODED_TOKENS
    own_file = checkpoint and checkpoint.is_gguf and not job.scheme
    needed = max(job.depth + room, job.prompt_tokens + room, worker.LONGEST_REQUEST)
    Path(job.folder, "config.json").write_text(
        json.dumps({**config, "max_position_embeddings": max(context, needed + 2048)})
    )
    if checkpoint and own_file:
        most = max(1, (context or needed) - room)
        return replace(
            job, file=str(checkpoint.where), depth=min(job.depth, most), prompt_tokens=min(job.prompt_tokens, most)
        )
    scheme, kind = job.scheme, config.get("model_type")
    has_gguf = any(kind == each.model_type for each in ARCHITECTURES if each.writable)
    if (scheme == "q4_0" and not has_gguf) or (scheme == "q4_k_m" and kind != "llama"):
        raise InvalidValueError(f"a {kind} is not written as {scheme}; name a GGUF file, and leave out --scheme")
    job = replace(job, scheme=scheme or ("q4_0" if has_gguf else "nf4"))
    if job.scheme not in random_models.MIXES and not (has_gguf and "llama.cpp" in libraries):
        return job
    file, mix = Path(job.folder, "model.gguf"), job.scheme if job.scheme in random_models.MIXES else "q4_0"
    random_models.write_gguf(Path(job.folder), file, str(mix), max(job.depth, job.prompt_tokens) + 2048)
    gc.collect()  # the model that it was written from, or this process would hold it beside both engines
    release_freed_memory()
    return replace(job, file=str(file))


@contextlib.contextmanager
def _running(program: str, *arguments: str) -> Iterator[Any]:
    command = [sys.executable, "-c", program, *arguments]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def _answer(process: Any, name: str, question: object = None) -> Any:
    with contextlib.suppress(BrokenPipeError):
        if question:
            print(json.dumps(question), file=process.stdin, flush=True)
        if line := process.stdout.readline():
            return json.loads(line)
    raise BackendError(f"the process running {name} died")
