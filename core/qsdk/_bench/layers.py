"""Times one layer's product in every library."""

import functools
import itertools
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from qsdk._bench import contenders, ggml, onnxruntime
from qsdk._bench.contender import Contender, Run, wait_until_idle, why_absent
from qsdk._environment import new_graph
from qsdk._errors import BackendError
from qsdk._ops.quantizer import quantize
from qsdk._spec.packing import ceil_div
from qsdk._spec.weight import QuantizedWeight

QSDK, QSDK_INT8, MEMORY_READ, DENSE = "qsdk", "qsdk int8 activations", "memory read", "dense"
QSDK_FLOAT, QSDK_GENERATE = "qsdk float activations", "qsdk model.generate"  # of a whole model
PEERS: dict[str, Callable[[Tensor], Contender]] = {
    DENSE: contenders.dense,
    "bitsandbytes": contenders.bitsandbytes,
    "torch int4": contenders.torch_int4,
    "ggml Q4_0": functools.partial(ggml.contender, "Q4_0"),
    "ggml Q4_K": functools.partial(ggml.contender, "Q4_K"),
    "onnxruntime": onnxruntime.contender,
}
MAX_COPIES = 4096
WRONG = 0.02  # a relative error that no rounding explains
BURST_SECONDS = 0.04
REPLAYS = 20


@dataclass(frozen=True)
class Settings:
    scheme: str
    dtype: torch.dtype
    device: torch.device
    peers: Sequence[str]
    rounds: int
    pool_bytes: int  # each library cycles through this many bytes of weights, so that none is in cache
    graphs: bool = False  # replay captured calls, which leaves out the host's time


@dataclass
class Timing:
    library: str
    n: int
    k: int
    rows: int
    microseconds: float | None = None
    error: float | None = None  # relative to the product with the library's own dequantized weight
    note: str = ""  # why there is no time


@dataclass
class _Entrant:
    contender: Contender
    copies: Iterator[Run]
    count: int


def label(library: str, backend: str) -> str:
    """For people to read. In JSON the library keeps its name, and the backend has a key of its own."""
    name, _, variant = library.partition(" ")
    return f"qsdk {backend}{', ' * bool(variant)}{variant}" if name == QSDK else library


def random_weight(n: int, k: int, settings: Settings, generator: torch.Generator | None = None) -> Tensor:
    return (torch.randn(n, k, generator=generator) * 0.02).to(settings.device, settings.dtype)


@torch.no_grad()
def bench_shape(
    n: int, k: int, row_counts: Sequence[int], settings: Settings, qweight: QuantizedWeight | None = None
) -> Iterator[Timing]:
    """qsdk multiplies by `qweight`, or else by the peers' weight in the scheme of the settings."""
    generator = torch.Generator().manual_seed(0)
    weight = random_weight(n, k, settings, generator)
    packed = quantize(weight, settings.scheme) if qweight is None else qweight
    makers: dict[str, Callable[[], Contender]] = {
        MEMORY_READ: lambda: contenders.memory_read(packed),
        QSDK: lambda: contenders.qsdk_layer(packed, "float"),
        QSDK_INT8: lambda: contenders.qsdk_layer(packed, "int8"),
        **{name: functools.partial(PEERS[name], weight) for name in settings.peers},
    }
    yield from time_contenders(makers, n, k, row_counts, settings, generator)


@torch.no_grad()
def time_contenders(
    makers: Mapping[str, Callable[[], Contender]],
    n: int,
    k: int,
    row_counts: Iterable[int],
    settings: Settings,
    generator: torch.Generator,
) -> Iterator[Timing]:
    entrants: dict[str, _Entrant | str] = {name: _enter(name, make, settings) for name, make in makers.items()}
    for rows in row_counts:
        x = torch.randn(rows, k, generator=generator).to(settings.device, settings.dtype)
        timings = {name: Timing(name, n, k, rows) for name in entrants}
        ready: dict[str, Any] = {name: own for name, own in entrants.items() if _check(own, x, timings[name])}
        timers = {}
        for name, entrant in ready.items():
            try:
                timers[name] = _replayer(entrant, x) if settings.graphs else functools.partial(_burst, entrant, x)
            except RuntimeError as error:
                if name.startswith(QSDK):
                    raise
                timings[name].note = f"it cannot be captured: {why_absent(error)}"
        samples: dict[str, list[float]] = {name: [] for name in timers}
        for _ in range(settings.rounds):
            for name, timer in timers.items():
                samples[name].append(timer())
        for name, seconds in samples.items():
            timings[name].microseconds = round((ready[name].contender.seconds or statistics.median(seconds)) * 1e6, 1)
        yield from timings.values()


def _enter(name: str, make: Callable[[], Contender], settings: Settings) -> _Entrant | str:
    try:
        contender = make()
        count = min(MAX_COPIES, max(1, ceil_div(settings.pool_bytes, contender.nbytes)))
        copies = [contender.new_copy() for _ in range(count)]
        x = torch.zeros(1, 1 if contender.weight is None else contender.weight.shape[1])
        for run in copies:  # some libraries repack on their first call
            run(contender.adapt(x.to(settings.device, settings.dtype)))
    except Exception as error:
        if name.startswith(QSDK):
            raise
        return why_absent(error)
    return _Entrant(contender, itertools.cycle(copies), count)


def _check(entrant: _Entrant | str, x: Tensor, timing: Timing) -> bool:
    if isinstance(entrant, str):
        timing.note = entrant
        return False
    contender = entrant.contender
    if contender.sets_up and len(x) <= 32:  # with more rows, that is lost in the product
        for run in itertools.islice(entrant.copies, entrant.count):
            run(contender.adapt(x))
    if contender.weight is not None:
        picked = torch.linspace(0, len(x) - 1, min(len(x), 16)).long()
        got = next(entrant.copies)(contender.adapt(x))[picked].float()
        expected = x[picked].float() @ contender.weight.float().T
        error = ((got - expected).norm() / expected.norm()).item()
        if not error < WRONG:
            timing.note = f"wrong result (relative error {error:.2g})"
            if timing.library.startswith(QSDK):
                raise BackendError(f"qsdk gave a {timing.note}; run qsdk conformance")
            return False
        timing.error = float(f"{error:.2g}")
    return True


def _burst(entrant: _Entrant, x: Tensor) -> float:
    """Seconds a call, over a short run of calls back to back, as in a model."""
    x = entrant.contender.adapt(x)
    finish = (lambda: None) if x.is_cpu else torch.get_device_module(x.device).synchronize

    def seconds(calls: int) -> float:
        start = time.perf_counter()
        for run in itertools.islice(entrant.copies, calls):
            run(x)
        finish()
        return (time.perf_counter() - start) / calls

    wait_until_idle()
    # The first calls only wake this library's threads. A slow call needs no such care.
    start, first = time.perf_counter(), seconds(1)
    if first > 10 * BURST_SECONDS:
        return first
    while time.perf_counter() - start < BURST_SECONDS / 2:
        first = seconds(1)
    return seconds(max(1, int(BURST_SECONDS / first)))


def _replayer(entrant: _Entrant, x: Tensor) -> Callable[[], float]:
    """As `_burst`, with one call on each copy captured in a graph."""
    x, calls = entrant.contender.adapt(x), max(entrant.count, 8)
    runtime, graph = torch.get_device_module(x.device), new_graph(x.device)
    for run in itertools.islice(entrant.copies, entrant.count):  # nothing may compile during a capture
        run(x)
    with runtime.graph(graph):
        for run in itertools.islice(entrant.copies, calls):
            run(x)

    def seconds() -> float:
        graph.replay()
        runtime.synchronize()
        start = time.perf_counter()
        for _ in range(REPLAYS):
            graph.replay()
        runtime.synchronize()
        return (time.perf_counter() - start) / (REPLAYS * calls)

    return seconds
