"""Triton's real compiler and launcher, over a CUDA driver that only writes down what it is asked to launch."""

import ctypes
import gc
import types
import weakref

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.driver import CudaDriver, CudaLauncher

import qsdk
from qsdk.backend import steps
from qsdk_backends._triton import tape
from qsdk_backends._triton.replay import addresses
from qsdk_backends.cuda.backend import CudaBackend, nvidia_gpu
from support import register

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


@pytest.fixture
def decoder(monkeypatch):
    """Makes a function that decodes the token at a place, and gives its launches. Buffers' addresses are 0."""
    backend, seen, launch = backend_on_the_host(), [], CudaLauncher.__call__
    register("on-the-host", backend)
    monkeypatch.setattr(CudaLauncher, "__call__", lambda *given: (seen.append(given), launch(*given)))
    norm, packed = steps.Norm(torch.ones(128).half(), 1e-5), steps.Projection(qsdk.quantize(torch.randn(128, 128)))
    caches, angles = torch.zeros(4, 1, 2, 64, 64).half(), torch.zeros(64, 2, 1, 1, 64).half()
    masks = torch.ones(64, 1, 64, dtype=torch.bool)

    def kept(value):
        lasting = (caches, angles, masks, norm.weight, *packed.weight.tensors.values())
        is_lasting = type(value) is not int or any(0 <= value - t.data_ptr() < t.nbytes for t in lasting)
        return value if is_lasting or value <= 2**30 else 0

    def make(output=packed):
        block = [steps.Attention(norm, (packed,) * 3, output, 2, 2, 1.0)]
        run = backend.bind_steps([*block, *block, norm], torch.float16)

        def decode(place):
            held = caches[..., place // 2 : place + 1, :]  # both ends move
            pasts = [steps.Past(*pair, *angles[place]) for pair in (held[:2], held[2:])]
            seen.clear()
            run(torch.zeros(1, 1, 128).half(), pasts, masks[place, :, : place + 1])
            return [(*given[:5], *map(kept, addresses(given[10:]))) for given in seen]

        return decode

    with qsdk.use_backend("on-the-host"), torch.no_grad():
        yield make


def test_a_tape_makes_the_launches_that_the_steps_would(decoder, monkeypatch):
    expected = [decoder()(place) for place in range(4, 9)]
    decode = decoder()
    got = [decode(4), decode(5)]
    monkeypatch.setattr("qsdk.backend.ComposedSteps.__call__", None)
    got += map(decode, range(6, 9))
    assert got == expected and len(got[0]) == 17 and got[3] != got[4]


def test_steps_with_any_work_of_torchs_own_are_not_played(decoder, monkeypatch):
    monkeypatch.setattr(tape._Tape, "play", None)
    decode = decoder(steps.Projection(torch.zeros(128, 128).half()))
    assert [len(decode(place)) for place in range(4, 8)] == [15] * 4
