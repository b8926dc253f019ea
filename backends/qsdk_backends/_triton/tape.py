"""Records the launches that fused steps make for one token, and makes them again for the next with little Python.

Decoding is some 400 launches a token, and the host would set its pace. A CUDA graph costs the host even less, but
while one is captured, a random number or a synchronization in any other thread of the user's program raises an error.
"""

import functools
import operator
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from qsdk.backend import steps as spec
from qsdk_backends._triton.launch import recording
from qsdk_backends._triton.replay import ALIGNMENT, addresses

# The kernels' arguments that change from token to token, in the order of `_changing`. The first are addresses.
_CHANGING = ("cached_keys", "cached_values", "cos", "sin", "places", "visible", "length", "flags")
_ADDRESSES = _CHANGING.index("length")


def _changing(past: spec.Past, visible: Tensor | None) -> list[int]:
    tensors = (0 if tensor is None else tensor.data_ptr() for tensor in (*past, visible))
    return [*tensors, past.keys.shape[2], 0 if visible is None else visible.shape[1]]


class _Watch(TorchFunctionMode):
    """Keeps what is allocated, and notices any work that torch does itself, which a tape would leave out."""

    def __init__(self) -> None:
        super().__init__()
        self.buffers: list[Tensor] = []
        self.missed = False

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in (torch.empty_like, Tensor.new_empty):
            self.buffers.append(result)
        else:
            in_place = func.__name__.endswith("_") and func.__name__ not in ("__get__", "__getitem__", "__len__")
            made = (each for each in (result if isinstance(result, tuple) else [result]) if isinstance(each, Tensor))
            self.missed |= in_place or any(_memory(each) != _memory(args[0]) for each in made)
        return result


def _memory(value: Any) -> int | None:
    return value.untyped_storage().data_ptr() if isinstance(value, Tensor) else None


class _Tape:
    """It owns x, the result and all that lies between, and keeps only the addresses of the rest."""

    def __init__(self, run: spec.Steps, x: Tensor, pasts: Sequence[spec.Past], visible: Tensor | None, stream: int):
        with torch.inference_mode(False):  # or only inference mode could write to it
            self._x = x.clone()
        launches: list[Any] = []
        token = recording.set(launches)
        try:
            with _Watch() as watch:
                self.out = run(self._x, pasts, visible)
        finally:
            recording.reset(token)
        self.whole, self._buffers = not watch.missed, watch.buffers
        self._launches: list[tuple[Callable[..., None], list[Any]]] = []
        self._blanks: list[list[tuple[list[Any], int, int]]] = []  # for each attention step
        for compiled, grid, given in launches:
            # As Triton calls its own launcher, but with no hooks.
            head = [*(*grid, 1, 1)[:3], stream, compiled.function, compiled.packed_metadata, None, None, None]
            arguments = [*head, *map(addresses, given)]
            self._launches.append((compiled.run, arguments))
            if compiled.name == "rotate_heads":
                self._blanks.append([])
            for place, name in enumerate(compiled.src.fn.arg_names, len(head)):
                if name in _CHANGING and arguments[place] is not None:
                    self._blanks[-1].append((arguments, place, _CHANGING.index(name)))

    def play(self, x: Tensor, changing: list[list[int]]) -> None:
        for blanks, values in zip(self._blanks, changing, strict=True):
            for arguments, place, index in blanks:
                arguments[place] = values[index]
        self._x.copy_(x)
        for start, arguments in self._launches:
            start(*arguments)


class Recorder:
    """Runs steps. It records a call that is like the one before it, and plays that for as long as they are alike."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._last: object = None
        self._tape: _Tape | None = None
        self._recordable = True

    def __call__(
        self,
        run: spec.Steps,
        x: Tensor,
        pasts: Sequence[spec.Past],
        visible: Tensor | None,
        stream: int,
        kind: object,
    ) -> Tensor:
        """`kind` is whatever else the launches depend on."""
        changing = [_changing(past, visible) for past in pasts]
        bits = functools.reduce(operator.or_, (address for values in changing for address in values[:_ADDRESSES]), 0)
        shapes = [(past.keys.stride(), past.cos.shape, past.places is None) for past in pasts]
        call = x.shape, x.dtype, shapes, visible is None, stream, kind
        if bits % ALIGNMENT:
            return run(x, pasts, visible)
        with self._lock:  # the stream then keeps one thread's launches apart from another's
            if call != self._last:
                self._last, self._tape, self._recordable = call, None, True
            elif self._tape:
                self._tape.play(x, changing)
                return self._tape.out.clone()
            elif self._recordable:
                tape = _Tape(run, x, pasts, visible, stream)
                self._tape, self._recordable = tape if tape.whole else None, False
                return tape.out.clone()
        return run(x, pasts, visible)
