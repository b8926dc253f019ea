"""One token through a stack of experts, beside a read of its chosen experts' bytes: experts.py [SCHEME ...]"""

import functools
import itertools
import statistics
import sys
import time
from collections.abc import Callable, Iterator

import torch

import qsdk

STACKS = {  # the gate and up projections: N, K, experts chosen, and two values of E
    "Qwen3-30B-A3B": (1536, 2048, 8, (16, 128)),
    "gpt-oss": (5760, 2880, 4, (8, 128)),
    "Mixtral-8x7B": (28672, 4096, 2, (4, 8)),
}
POOL_BYTES = 300e6  # each contender cycles through at least this much, so that nothing is in cache
Calls = Iterator[Callable[[], object]]


def products(x: torch.Tensor, stacks: list[qsdk.QuantizedWeight], top: int, activations: str) -> Calls:
    stacks = [qsdk.prepare(stack, activations=activations) for stack in stacks]
    routes = torch.randperm(stacks[0].shape[0]).view(-1, 1, top)
    for stack, chosen in itertools.product(stacks, routes):
        yield functools.partial(qsdk.matmul_experts, x, stack, chosen)


def microseconds(calls: Calls) -> float:
    start, count = time.perf_counter(), 0
    while (spent := time.perf_counter() - start) < 0.05:
        next(calls)()
        count += 1
    return spent / count * 1e6


for scheme, (model, (n, k, top, counts)) in itertools.product(sys.argv[1:] or ["nf4"], STACKS.items()):
    one, x = qsdk.quantize(torch.randn(1, n, k), scheme), torch.randn(1, k).bfloat16()
    size = top * one.nbytes
    buffers = [torch.ones(size // 8, dtype=torch.int64) for _ in range(int(POOL_BYTES // size) + 1)]
    entrants: dict[str, list[Callable[[], object]]] = {"read": [buffer.sum for buffer in buffers]}
    for count in counts:
        stacks = [qsdk.join([one] * count) for _ in range(int(POOL_BYTES // (count * one.nbytes)) + 1)]
        entrants[f"E={count}"] = list(products(x, stacks, top, "float"))
    entrants["int8 activations"] = list(products(x, stacks, top, "int8"))
    cycles = [itertools.cycle(calls) for calls in entrants.values()]
    rounds = [[microseconds(calls) for calls in cycles] for _ in range(25)]
    print(f"{model}, {scheme}, {top} experts of {n} x {k}")
    for index, name in enumerate(entrants):
        share = statistics.median(times[0] / times[index] for times in rounds)
        print(f"  {name}: {statistics.median(times[index] for times in rounds):,.0f} us, {share:.0%} of the read")
