"""Triton's real compiler and launcher, over a CUDA driver that only writes down what it is asked to launch."""

import ctypes
import gc
import types
import weakref

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.driver import CudaDriver

import qsdk
from qsdk_backends.cuda.backend import CudaBackend, nvidia_gpu

driver = CudaDriver()
driver.get_current_device = lambda: 0
driver.get_current_stream = lambda device=0: 77
driver.get_current_target = lambda: GPUTarget("cuda", 90, 32)
triton.runtime.driver.set_active(driver)
library = ctypes.CDLL("libcuda.so.1")


class Recorded(ctypes.Structure):
    _fields_ = (("grid", ctypes.c_uint * 3), ("stream", ctypes.c_uint), ("arguments", ctypes.c_uint * 10))


def launched(run, **names):
    """Each launch's grid, stream and first arguments, with addresses as names."""
    count = ctypes.c_int.in_dll(library, "count")
    count.value = 0
    out = run()
    known = {tensor.data_ptr() % 2**32: name for name, tensor in {**names, "out": out}.items()}
    launches = (Recorded * 4).in_dll(library, "launches")[: count.value]
    return [
        (
            list(each.grid),
            each.stream,
            [known.get(value, value if value < 2**16 else "sums") for value in each.arguments],
        )
        for each in launches
    ]


def backend_on_the_host():
    backend = CudaBackend()
    backend.inspect = lambda index: nvidia_gpu("a GPU", 90, 132)
    backend.runtime = types.SimpleNamespace(current_device=lambda: None)
    return backend


@pytest.mark.parametrize(("rows", "k"), [(3, 256), (20, 1024)])
def test_a_bound_product_makes_the_same_launches_and_keeps_no_tensor(rows, k):
    backend = backend_on_the_host()
    weight, bias = qsdk.quantize(torch.randn(100, k)), torch.randn(100).bfloat16()
    first, x = (torch.randn(1, rows, k).bfloat16() for _ in range(2))
    names = {**weight.tensors, "bias": bias, "x": x}

    plain = launched(lambda: backend.matmul(x[0], weight, bias), **names)
    if k == 256:
        assert plain == [([4, 1, 1], 77, ["x", "codes", "scales", "table", 128, k, "bias", "out", 3, 100])]
    else:
        assert [(grid, arguments[0]) for grid, _, arguments in plain] == [([2, 4, 1], "x"), ([6, 1, 1], "sums")]
    bound = backend.bind(first, weight, bias)
    assert launched(lambda: bound(x), **names) == plain
    assert bound(x).shape == (1, rows, 100)
    unaligned = torch.empty(x.numel() + 1, dtype=x.dtype)[1:].view(x.shape)
    assert launched(lambda: bound(unaligned), x=unaligned)[0][2][0] != "x"

    held = [weakref.ref(tensor) for tensor in (first, bias, *weight.tensors.values())]
    weight = bias = first = names = None
    gc.collect()
    assert not any(reference() is not None for reference in held)
