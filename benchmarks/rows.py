"""A layer's time for 1 to 16 rows with int8 activations, beside a read of its bytes.

Usage: python benchmarks/rows.py [formats...]
"""

import functools
import sys

import torch

from qsdk._bench import contenders, layers
from qsdk._conformance.recipes import make_weight, recipe_format
from qsdk._spec.slicing import take_rows

SIDE, ROWS = 4096, (1, 2, 4, 8, 16)
settings = layers.Settings("", torch.float32, torch.device("cpu"), [], 9, 200_000_000)
print("format, one row's share of the memory read, and microseconds for", *ROWS, "rows")
for name in sys.argv[1:] or ("int3", "q3_k", "q4_0", "q4_k", "q5_0", "q5_k", "int6", "q6_k"):
    tile = make_weight(name, recipe_format(name, 64, SIDE), "random", 0)
    weight = take_rows(tile, torch.arange(SIDE) % 64)
    makers = {
        layers.MEMORY_READ: functools.partial(contenders.memory_read, weight),
        layers.QSDK: functools.partial(contenders.qsdk_layer, weight, "int8"),
    }
    times = [
        each.microseconds or 0 for each in layers.time_contenders(makers, SIDE, SIDE, ROWS, settings, torch.Generator())
    ]
    print(f"{name:5} {times[0] / times[1]:.0%}", *(f"{time:6,.0f}" for time in times[1::2]), flush=True)
