"""How a pass speeds up with threads: python benchmarks/threads.py MODEL"""

import statistics
import sys
import time

import torch

import qsdk
from qsdk._engine.batcher import Batcher
from qsdk._spec.decoder import BLOCK, Batch, Span

CONTEXT = 256
PASSES = {"one token": (1, 1), "16 requests": (16, 1), "a prompt of 128": (1, 128)}  # sequences, and tokens of each
qsdk.set_backend("cpu")
batcher = qsdk.LLM(sys.argv[1])._service.engine.stepper
assert isinstance(batcher, Batcher)
runner, most, words = batcher.runner, torch.get_num_threads(), torch.ones(2**27, dtype=torch.int64)


def seconds(sequences: int, tokens: int) -> float:
    width, start = (CONTEXT + tokens) // BLOCK + 1, time.perf_counter()
    tables = (dict.fromkeys(runner.decoder.windows, range(n * width, (n + 1) * width)) for n in range(sequences))
    runner.run(Batch([Span([5] * tokens, CONTEXT, blocks) for blocks in tables]))
    return time.perf_counter() - start


def reading() -> float:
    start = time.perf_counter()
    words.sum()
    return words.nbytes / (time.perf_counter() - start) / 1e9


print("threads; GB a second of a plain read; tokens a second for", ", ".join(PASSES))
for threads in sorted({most, *(2**power for power in range(most.bit_length()))}):
    torch.set_num_threads(threads)
    speeds = [
        count * each / statistics.median(seconds(count, each) for _ in range(7)) for count, each in PASSES.values()
    ]
    print(
        f"{threads:3} {statistics.median(reading() for _ in range(5)):6.0f}",
        *(f"{speed:8.1f}" for speed in speeds),
        flush=True,
    )
