"""A backend's speed for its conformance report: beside `reference`, and the limit that memory sets."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from qsdk._bench import contenders
from qsdk._bench.contender import Contender, Run
from qsdk._bench.layers import MEMORY_READ, Settings, random_weight, time_contenders
from qsdk._dispatch.choice import COMPOSED
from qsdk._dispatch.prepare import prepare_weight
from qsdk._dispatch.registry import REFERENCE
from qsdk._dispatch.selection import applied, current, use_backend
from qsdk._errors import BackendError
from qsdk._ops import explain
from qsdk._ops.quantizer import quantize
from qsdk._progress import track

SIDE, ROWS = 4096, (1, 16, 512)


def speed_beside_reference(backend: str, device: torch.device) -> dict[str, Any]:
    settings = Settings("nf4", torch.bfloat16, device, (), rounds=5, pool_bytes=300 * 10**6)
    weight = quantize(random_weight(SIDE, SIDE, settings), settings.scheme)

    def served_by(name: str) -> Contender:
        with use_backend(name, strict=True):
            selection, plain = current(), contenders.qsdk_layer(weight, "float")

        def new_copy() -> Run:
            with applied(selection):
                layer = plain.new_copy()

            def run(x: Tensor) -> Tensor:
                with applied(selection):
                    return layer(x)

            return run

        return Contender(plain.weight, plain.nbytes, new_copy)

    makers: dict[str, Callable[[], Contender]] = {
        name: functools.partial(served_by, name) for name in (backend, REFERENCE)
    }
    with use_backend(backend, strict=True):
        makers[MEMORY_READ] = lambda: contenders.memory_read(weight)
        counts = track(ROWS, f"Timing {backend}", logged=True)
        timings = list(time_contenders(makers, SIDE, SIDE, counts, settings, torch.Generator().manual_seed(0)))
        served = prepare_weight(weight)
        kernels = [
            explain(torch.empty(rows, SIDE, dtype=settings.dtype, device=device), served).kernel for rows in ROWS
        ]
    for timing in (timing for timing in timings if timing.note and timing.library != MEMORY_READ):
        raise BackendError(f"{timing.library} could not be timed: {timing.note}")
    times = {name: [timing.microseconds for timing in timings if timing.library == name] for name in makers}
    times = {name: own for name, own in times.items() if all(own)}
    layer, advice = f"{settings.scheme} {SIDE}x{SIDE}, bf16", _advice(kernels, times[backend], times.get(MEMORY_READ))
    return {"layer": layer, "rows": list(ROWS), "microseconds": times, "kernels": kernels, "next": advice}


def _advice(kernels: list[str], times: list[Any], reads: list[Any] | None) -> str:
    if kernels[0] == COMPOSED:
        return "write gemv, since one row is composed from dequantize"
    if reads and (share := reads[0] / times[0]) < 0.5:
        return f"make {kernels[0]} faster: one row has {share:.0%} of the speed of the device's memory"
    if COMPOSED in kernels:
        return f"write matmul, since {ROWS[kernels.index(COMPOSED)]} rows are composed from dequantize"
    return "qsdk bench --model shows where a whole token's time goes"
