"""A backend's speed for its conformance report: beside `reference`, and the limit that memory sets."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from qsdk._bench import contenders
from qsdk._bench.contender import Contender, Run
from qsdk._bench.layers import MEMORY_READ, Settings, random_weight, time_contenders
from qsdk._dispatch.registry import REFERENCE
from qsdk._dispatch.selection import applied, current, use_backend
from qsdk._errors import BackendError
from qsdk._ops.quantizer import quantize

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
    makers[MEMORY_READ] = lambda: contenders.memory_read(weight)
    timings = list(time_contenders(makers, SIDE, SIDE, ROWS, settings, torch.Generator().manual_seed(0)))
    for timing in (timing for timing in timings if timing.note):
        raise BackendError(f"{timing.library} could not be timed: {timing.note}")
    times = {name: [timing.microseconds for timing in timings if timing.library == name] for name in makers}
    return {"layer": f"{settings.scheme} {SIDE}x{SIDE}, bf16", "rows": list(ROWS), "microseconds": times}
