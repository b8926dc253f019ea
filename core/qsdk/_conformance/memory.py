"""Buffers that show what a kernel did outside them.

Every operand, and every buffer that a kernel allocates through torch, lies between canary bytes. The byte is
0xFF, which is NaN in every float type: a stray read poisons the result, and so does an element left unwritten.
"""

import contextlib
import ctypes
import functools
import mmap
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from qsdk._conformance.outcome import Failure, NotRun
from qsdk._spec.weight import QuantizedWeight

CANARY = 0xFF
_M_PERTURB = -6
MARGIN = 1024  # bytes on each side; a multiple of every allocator's alignment


@dataclass
class _Buffer:
    name: str
    raw: Tensor
    start: int
    stop: int
    snapshot: Tensor | None = None  # for an input, which must not change at all


class Arena:
    def __init__(self, device: torch.device, layout: str = "contiguous") -> None:
        self.device, self.layout = device, layout
        self._placed: list[_Buffer] = []
        if layout.startswith("fenced") and (device.type != "cpu" or os.name != "posix"):
            self.layout = "contiguous"  # only host memory can have a forbidden page beside it

    def place_weight(self, weight: QuantizedWeight) -> QuantizedWeight:
        tensors = {name: self.place(f"the weight's {name}", t) for name, t in weight.tensors.items()}
        return QuantizedWeight(weight.format, tensors, weight.dtype)

    def place(self, name: str, values: Tensor, strided: bool = False) -> Tensor:
        """A copy of host `values` on the device. With `strided`, it takes the layout's strides too."""
        shape = values.shape
        strides = self._strides(shape) if strided else torch.empty(shape, device="meta").stride()
        span = 1 + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True)) if values.numel() else 0
        size = span * values.element_size()
        if self.layout.startswith("fenced"):
            raw, start = _fenced(size, at_front=self.layout == "fenced-front")
        else:
            start = MARGIN + values.element_size() * (self.layout == "unaligned")
            raw = torch.empty(start + size + MARGIN, dtype=torch.uint8, device="cpu")

        def view(bytes_: Tensor) -> Tensor:
            return bytes_[start : start + size].view(values.dtype).as_strided(shape, strides)

        raw.fill_(CANARY)
        once = tuple(slice(0, 1) if stride == 0 else slice(None) for stride in strides)
        view(raw)[once].copy_(values[once])
        buffer = _Buffer(name, raw.to(self.device), start, start + size, raw.clone())
        self._placed.append(buffer)
        return view(buffer.raw)

    def _strides(self, shape: torch.Size) -> tuple[int, ...]:
        rows, width = shape[:-1].numel(), shape[-1]
        row, column = {
            "transposed": (1, rows),
            "stepped": (2 * width, 2),
            "padded": (width + 3, 1),
            "last-token": (5 * width, 1),
            "expanded": (0, 1),
        }.get(self.layout, (width, 1))
        return (*(row * stride for stride in torch.empty(shape[:-1], device="meta").stride()), column)

    def guard(self, fresh: Tensor, zeroed: bool) -> Tensor:
        """A stand-in, between canaries, for a tensor that a kernel has just allocated."""
        size = fresh.numel() * fresh.element_size()
        if not size or not fresh.is_contiguous() or fresh.device.type != self.device.type or fresh.requires_grad:
            return fresh
        raw = torch.full((size + 2 * MARGIN,), CANARY, dtype=torch.uint8, device=fresh.device)
        name = f"a {list(fresh.shape)} buffer that it allocated"
        self._placed.append(_Buffer(name, raw, MARGIN, MARGIN + size))
        inner = raw[MARGIN : MARGIN + size]
        return (inner.zero_() if zeroed else inner).view(fresh.dtype).view(fresh.shape)

    def verify(self) -> None:
        for buffer in self._placed:
            if buffer.snapshot is not None and np.array_equal(buffer.raw.cpu().numpy(), buffer.snapshot.numpy()):
                continue
            before, after = buffer.raw[: buffer.start].cpu().numpy(), buffer.raw[buffer.stop :].cpu().numpy()
            if (after != CANARY).any():
                reach = np.flatnonzero(after != CANARY).max() + 1
                raise Failure(f"the kernel wrote past the end of {buffer.name}, by up to {reach} bytes")
            if (before != CANARY).any():
                raise Failure(f"the kernel wrote before the start of {buffer.name}")
            if buffer.snapshot is not None:
                raise Failure(f"the kernel changed {buffer.name}; inputs are never written to")

    def accept_contents(self) -> None:
        """After the suite itself has written to inputs."""
        for buffer in self._placed:
            buffer.snapshot = None if buffer.snapshot is None else buffer.raw.to("cpu", copy=True)

    def overlaps_input(self, result: Tensor) -> bool:
        return any(b.snapshot is not None and b.raw.untyped_storage() is result.untyped_storage() for b in self._placed)


@functools.cache
def _c_library() -> ctypes.CDLL:
    return ctypes.CDLL(None)


@contextlib.contextmanager
def poisoned_heap() -> Iterator[None]:
    """Meanwhile, what a native kernel gets from glibc's malloc holds canary bytes too. Other C libraries lack this."""
    if not (options := os.name == "posix" and getattr(_c_library(), "mallopt", None)):
        yield
        return
    options(_M_PERTURB, 0x100 | CANARY ^ 0xFF)  # new memory gets the low byte's complement, and 0 means off
    try:
        yield
    finally:
        options(_M_PERTURB, 0)


def _fenced(size: int, at_front: bool) -> tuple[Tensor, int]:
    """Bytes that touch a forbidden page, so that even a stray read whose value is unused faults."""
    page = mmap.PAGESIZE
    inner = (size // page + 1) * page
    region = mmap.mmap(-1, inner + 2 * page)
    raw = torch.frombuffer(region, dtype=torch.uint8)
    for offset in (0, page + inner):
        if _c_library().mprotect(ctypes.c_void_p(raw.data_ptr() + offset), ctypes.c_size_t(page), 0):
            raise NotRun("this system does not allow mprotect")
    return raw[page : page + inner], 0 if at_front else inner - size


class GuardedAllocations(TorchFunctionMode):
    _EMPTY = (torch.empty, torch.empty_like, Tensor.new_empty)
    _ZEROS = (torch.zeros, torch.zeros_like, Tensor.new_zeros)

    def __init__(self, arena: Arena) -> None:
        super().__init__()
        self._arena = arena

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in self._EMPTY or func in self._ZEROS:
            return self._arena.guard(result, zeroed=func in self._ZEROS)
        return result
