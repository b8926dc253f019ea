"""Times a whole model in each library. Each has a process of its own, so that its peak memory is its own."""

import contextlib
import json
import multiprocessing
import re
import statistics
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from qsdk._bench import engines
from qsdk._bench.contender import wait_until_idle, why_absent
from qsdk._bench.layers import QSDK
from qsdk._checkpoints.files import locate
from qsdk._checkpoints.stored import read_json
from qsdk._errors import BackendError, require
from qsdk._memory import release_freed_memory

SHAPES = {
    "llama-3.2-1b": {
        "model_type": "llama", "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16,
        "num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256, "tie_word_embeddings": True,
    }
}  # fmt: skip


@dataclass
class ModelTiming:
    library: str
    decode_tokens_per_second: float | None = None
    prefill_tokens_per_second: float | None = None
    peak_megabytes: int | None = None
    note: str = ""


def bench_model(shape: str, libraries: Sequence[str], job: engines.Job, rounds: int) -> list[ModelTiming]:
    """`shape` is a key of SHAPES, or a model whose config gives the shape. The weights are random."""
    require("transformers", "a whole-model benchmark")
    config = SHAPES.get(shape.lower()) or read_json(locate(shape).with_name("config.json"))
    timings = {name: ModelTiming(name) for name in libraries}
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        Path(folder, "config.json").write_text(json.dumps({**config, "quantization_config": None}))
        workers = {}
        for name in libraries:
            ours, theirs = multiprocessing.Pipe()
            arguments = (theirs, name, Path(folder), job, torch.get_num_threads())
            process = multiprocessing.get_context("spawn").Process(target=_serve, args=arguments, daemon=True)
            process.start()
            stack.callback(process.kill)
            theirs.close()
            if not (note := _ask(ours, name)):
                workers[name] = ours
            elif name.startswith(QSDK):
                raise BackendError(f"{name} could not run this model: {note}")
            timings[name].note = note
        turns = [[_ask(worker, name) for name, worker in workers.items()] for _ in range(rounds)]
    for name, runs in zip(workers, zip(*turns, strict=True), strict=True):
        decode, prefill, peak = (statistics.median(column) for column in zip(*runs, strict=True))
        timings[name] = ModelTiming(name, round(decode, 2), round(prefill, 1), round(peak / 1e6) or None)
    return list(timings.values())


def _ask(connection: Connection, name: str) -> Any:
    try:
        connection.send("go")
        return connection.recv()
    except (EOFError, ConnectionError):
        raise BackendError(f"the process running {name} died") from None


def _serve(connection: Connection, name: str, folder: Path, job: engines.Job, threads: int) -> None:
    """It first answers with why the library cannot run, if so. Then with both speeds, and the peak memory or 0."""
    torch.set_num_threads(threads)
    connection.recv()
    try:
        measure, status = engines.ENGINES[name](folder, job), Path("/proc/self/status")
    except Exception as error:
        return connection.send(why_absent(error))
    release_freed_memory()
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    connection.send("")
    while connection.recv():
        speeds, peak = measure(), re.search(r"VmHWM:\s*(\d+)", status.read_text() if status.exists() else "")
        wait_until_idle()
        connection.send((*speeds, 1024 * int(peak[1]) if peak else 0))
    return None
