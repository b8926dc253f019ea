"""A call of a 64 x 64 layer on one token, beside nn.Linear's."""

import functools
import itertools
import timeit

import torch

import qsdk

torch.set_grad_enabled(False)
for dtype, bias in itertools.product((torch.bfloat16, torch.float32), (True, False)):
    dense, x = torch.nn.Linear(64, 64, bias, dtype=dtype), torch.randn(1, 64, dtype=dtype)
    calls = [functools.partial(layer, x) for layer in (dense, qsdk.nn.QuantizedLinear.from_linear(dense))]
    rounds = [[timeit.timeit(call, number=500) for call in calls] for _ in range(15)]
    theirs, ours = map(min, zip(*rounds, strict=True))
    print(f"{dtype}, bias={bias}: {ours / theirs:.2f} times nn.Linear's {theirs * 2000:.1f} microseconds")
