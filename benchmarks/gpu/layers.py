"""One layer in each format, beside dense and the peers that run on this GPU. It prints a line of JSON for each time."""

import dataclasses
import json
import os
import sys

import torch
from setting import random_weight, selected, side_by_side

import qsdk
from qsdk._bench.layers import DENSE, QSDK_INT8, Settings, bench_shape
from qsdk._environment import new_graph

PEERS = (DENSE, "torch int4", "bitsandbytes")
ROWS = (1, 4, 16, 64, 512, 4096)
# The most wanted first. gptq has act-order, and q4_k and q6_k make up a Q4_K_M file. torch's int4 needs bfloat16.
RUNS = [
    *((recipe, torch.float16, 8192, 8192, True) for recipe in ("int4", "nf4", "gptq", "q4_k", "q6_k", "int8")),
    *((recipe, torch.bfloat16, 8192, 8192, True) for recipe in ("int4", "nf4")),
    ("int4", torch.float16, 4096, 4096, True),
    ("int4", torch.float16, 28672, 8192, True),
    ("int4", torch.bfloat16, 8192, 8192, False),
]


def compile_kernels(backend: str, emulate: bool, recipe: str, dtype: torch.dtype, n: int, k: int, _: bool) -> None:
    with selected(backend, emulate) as device:
        weight = random_weight(recipe, n, k, device)
        for rows in ROWS[:1] if emulate else ROWS:
            qsdk.linear(torch.ones(rows, k, dtype=dtype, device=device), weight)


def run(recipe: str, dtype: torch.dtype, n: int, k: int, graphs: bool, device: torch.device) -> None:
    graphs = graphs and new_graph(device) is not None
    peers = PEERS if dtype == torch.bfloat16 else (DENSE,)
    rows, pool_bytes = (ROWS[:2], 0) if device.type == "cpu" else (ROWS, 300 * 10**6)
    settings = Settings(recipe, dtype, device, peers, 3, pool_bytes, graphs)
    for timing in bench_shape(n, k, rows, settings, random_weight(recipe, n, k, device)):
        if timing.library != QSDK_INT8:
            line = {"format": recipe, "dtype": str(dtype), "graphs": graphs, **dataclasses.asdict(timing)}
            print(json.dumps(line), flush=True)


def main(backend: str, emulate: str = "") -> None:
    runs = [(recipe, dtype, 64, 256, False) for recipe, dtype, *_ in RUNS] if emulate else RUNS
    side_by_side(compile_kernels, [(backend, bool(emulate), *each) for each in runs], 1 if emulate else os.cpu_count())
    with selected(backend, bool(emulate)) as device:
        for each in runs:
            run(*each, device)


if __name__ == "__main__":
    main(*sys.argv[1:])
