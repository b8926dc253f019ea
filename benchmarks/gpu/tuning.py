"""Tunes the tiles of int4, as `qsdk bench --tune` does. It prints a line of JSON for each row count."""

import json
import sys
import timeit

import torch
from setting import random_weight, selected

import qsdk
from qsdk._dispatch.registry import registry


def main(backend: str, emulate: str = "") -> None:
    with selected(backend, bool(emulate)) as device:
        if emulate:
            from qsdk_backends._triton import tuning

            tuning.ROW_COUNTS, tuning.CHOICES = (1, 16), {"outputs": (32, 64)}  # type: ignore[assignment]
            tuning.seconds = lambda run: timeit.timeit(run, number=1)  # Triton's own timer needs a GPU
        n, k = (64, 256) if emulate else (8192, 8192)
        for line in (
            registry().find(qsdk.get_backend()).backend.tune([random_weight("int4", n, k, device)], torch.float16)
        ):
            print(json.dumps(line), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
