"""Repeats a fused product without Triton's look-up of the kernel, which costs the host more than the launch."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from qsdk_backends._triton.launch import Fused

ALIGNMENT = 16  # Triton compiles a kernel for whether each pointer is a multiple of this


def addresses(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(addresses, value))
    return value.data_ptr() if isinstance(value, Tensor) else value


def replayer(product: Fused, shape: tuple[int, ...]) -> Callable[[Tensor], Tensor]:
    """A function of x that gives a result of `shape`. It keeps the addresses of the weight and bias, and no tensor."""
    fresh = (product.x, product.out, *product.scratch)
    steps = []
    for launch in product.launches:
        # Which arguments change with each call, and to which of its tensors.
        changing = {i: j for i, given in enumerate(launch.arguments) for j, own in enumerate(fresh) if given is own}
        compiled, grid = launch.compile(), (*launch.grid, 1, 1)[:3]
        steps.append((compiled[grid], addresses(launch.arguments), changing.items()))
    scratch = [(tensor.shape, tensor.dtype) for tensor in product.scratch]

    def run(x: Tensor) -> Tensor:
        if x.data_ptr() % ALIGNMENT:
            x = x.clone()
        out = x.new_empty(shape)
        tensors = (x, out, *(x.new_empty(size, dtype=dtype) for size, dtype in scratch))
        for start, kept, changing in steps:
            arguments = list(kept)
            for position, tensor in changing:
                arguments[position] = tensors[tensor].data_ptr()
            start(*arguments)
        return out

    return run
