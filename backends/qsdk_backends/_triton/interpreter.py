"""Makes Triton's interpreter a strict stand-in for a GPU. It patches private names, which tests pin.

As it comes, the interpreter computes on bfloat16's bit patterns and follows pointers into host memory. Here a
pointer's top bits name the argument that it came from, so every access is held to that argument's own bounds.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
import threading
import types
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder, TensorHandle

_SPAN = 2**48  # of addresses for each argument, which starts in the middle of its own
_GRID_LIMITS = (2**31 - 1, 65535, 65535)
_NOBODY, _SEVERAL = -1, -2
_lock = threading.Lock()  # the interpreter has one program counter for the process
_buffers: list[_Buffer] = []


class KernelFault(Exception):
    """On a GPU this would be an illegal access or a race."""


class _Buffer:
    """Takes a tensor's place among a kernel's arguments."""

    def __init__(self, tensor: torch.Tensor) -> None:
        if not tensor.is_contiguous():
            raise KernelFault(f"a kernel was handed a tensor with strides {tensor.stride()}")
        self.dtype, self.title = tensor.dtype, f"a {list(tensor.shape)} {tensor.dtype} tensor"
        self.bytes = tensor.detach().view(-1).view(torch.uint8).numpy()
        self._reads: list[tuple[int, np.ndarray]] = []  # each one's program and elements, until a store needs them
        self._readers: np.ndarray | None = None  # of each element: a program, _NOBODY or _SEVERAL
        self._written: np.ndarray | None = None
        _buffers.append(self)
        self._address = len(_buffers) * _SPAN + _SPAN // 2

    def data_ptr(self) -> int:
        return self._address

    # Programs run one after another here, which would hide a race. These two leave room for none: a program may only
    # replace what no other reads, and nothing is read or written after it was written.

    def note_load(self, indices: np.ndarray) -> None:
        if self._written is not None and self._written[indices].any():
            raise KernelFault(f"an element of {self.title} was both read and written in one launch")
        self._reads.append((_program(), indices))

    def note_store(self, indices: np.ndarray, length: int) -> None:
        if self._written is None or self._readers is None:
            self._written, self._readers = np.zeros(length, bool), np.full(length, _NOBODY)
        while self._reads:
            program, read = self._reads.pop()
            self._readers[read] = np.where(np.isin(self._readers[read], (_NOBODY, program)), program, _SEVERAL)
        if self._written[indices].any():
            raise KernelFault(f"an element of {self.title} was written twice in one launch")
        if ((readers := self._readers[indices]) != _NOBODY).any(where=readers != _program()):
            raise KernelFault(f"an element of {self.title} was both read and written in one launch")
        self._written[indices] = True


def _program() -> int:
    x, y, z = interpreter.interpreter_builder.grid_idx
    return (x << 32) + (y << 16) + z


def _reach(pointers: Any, mask: Any, writing: bool) -> tuple[Any, Any, Any]:
    """The buffer's elements, the index of each active lane, and which lanes those are."""
    active = np.broadcast_to(mask.data, pointers.data.shape).astype(bool)
    buffer = _buffers[int(pointers.data.flat[0]) // _SPAN - 1]
    elements = buffer.bytes.view(interpreter._get_np_dtype(pointers.get_element_ty()))
    indices = (pointers.data[active].astype(np.int64) - buffer.data_ptr()) // elements.itemsize
    if indices.size and not 0 <= indices.min() <= indices.max() < len(elements):
        worst = indices.min() if indices.min() < 0 else indices.max()
        raise KernelFault(f"a {'store' if writing else 'load'} reached element {worst} of {buffer.title}")
    if writing:
        buffer.note_store(indices, len(elements))
    else:
        buffer.note_load(indices)
    return elements, indices, active


def _load(builder: Any, pointers: Any, mask: Any, other: Any, *hints: Any) -> Any:
    elements, indices, active = _reach(pointers, mask, writing=False)
    # Lanes that are masked with no `other` hold anything on a GPU. All ones is NaN in every float type.
    junk = np.full(elements.itemsize, 0xFF, np.uint8).view(elements.dtype)
    loaded = np.broadcast_to(junk if other is None else other.data, active.shape).astype(elements.dtype)
    loaded[active] = elements[indices]
    return TensorHandle(loaded, pointers.get_element_ty())


def _store(builder: Any, pointers: Any, value: Any, mask: Any, *hints: Any) -> None:
    elements, indices, active = _reach(pointers, mask, writing=True)
    elements[indices] = np.broadcast_to(value.data, active.shape)[active]


def _atomic(*arguments: Any) -> None:
    raise KernelFault("atomics would make the order of a sum change from run to run")


def _widened(handle: Any) -> Any:
    if not isinstance(handle, TensorHandle) or handle.dtype.scalar != tl.bfloat16:
        return handle
    return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _to_bfloat16(values: Any) -> Any:
    rounded = torch.from_numpy(np.array(values, np.float32)).to(torch.bfloat16)
    return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)


def _cast(original: Any, builder: Any, source: Any, target: Any) -> Any:
    source = _widened(source)
    return _to_bfloat16(source.data) if target.scalar == tl.bfloat16 else original(builder, source, target)


def _arithmetic(original: Any, builder: Any, first: Any, *rest: Any) -> Any:
    if first.dtype.scalar != tl.bfloat16:
        return original(builder, first, *rest)
    result = original(builder, *map(_widened, (first, *rest)))
    return result if result.data.dtype == bool else _to_bfloat16(result.data)


def _dot(original: Any, builder: Any, left: Any, right: Any, *rest: Any) -> Any:
    if left.dtype.scalar == tl.float32:
        raise KernelFault("matrix units may round float32 operands to 11 bits")
    left, right = (TensorHandle(_widened(side).data.astype(np.float32), tl.float32) for side in (left, right))
    return original(builder, left, right, *rest)


def _pick_bytes(low: Any, high: Any, choices: Any) -> Any:
    if (choices & 0x8888).any():
        raise KernelFault("prmt would spread a byte's sign")
    both = low.astype(np.uint64) | high.astype(np.uint64) << 32
    return sum((both >> (choices >> 4 * byte & 7).astype(np.uint64) * 8 & 0xFF) << 8 * byte for byte in range(4))


def _pair(dtype: torch.dtype, high: Any, low: Any) -> Any:
    return torch.from_numpy(np.stack([low, high], -1).view(np.float32)).to(dtype).view(torch.int32).numpy()[..., 0]


def _pair_fma(dtype: torch.dtype, *operands: Any) -> Any:
    """The decoders' products and sums are exact in float32, or so nearly that a second rounding changes nothing."""
    a, b, c = (torch.from_numpy(operand[..., None].copy()).view(dtype).float() for operand in operands)
    return (a * b + c).to(dtype).view(torch.int32).numpy()[..., 0]


_PTX: dict[str, Callable[..., Any]] = {
    "prmt.b32": _pick_bytes,
    "lop3.b32": lambda value, kept, flipped: value & kept ^ flipped,
    "shf.r.wrap.b32": lambda low, high, bit: (low | high.astype(np.uint64) << 32) >> bit,
    "cvt.rn.bf16x2.f32": functools.partial(_pair, torch.bfloat16),
    "cvt.rn.f16x2.f32": functools.partial(_pair, torch.float16),
    "fma.rn.bf16x2": functools.partial(_pair_fma, torch.bfloat16),
    "fma.rn.f16x2": functools.partial(_pair_fma, torch.float16),
    "{": lambda value: value,  # `ptx.per_thread`
}


def _inline_asm(builder: Any, text: str, constraints: str, operands: Any, *rest: Any) -> Any:
    result = _PTX[text.split()[0]](*np.broadcast_arrays(*(operand.data.view(np.uint32) for operand in operands)))
    handle = TensorHandle(result.astype(np.uint32).view(np.int32), tl.int32)
    return types.SimpleNamespace(get_result=lambda _: handle)


def _as_buffers(value: Any) -> Any:
    if isinstance(value, tuple):
        return type(value)(*map(_as_buffers, value))
    if dataclasses.is_dataclass(value):  # the interpreter's own constexpr lacks some operators
        return types.SimpleNamespace(**{name: getattr(field, "value", field) for name, field in vars(value).items()})
    return _Buffer(value) if isinstance(value, torch.Tensor) else value


def _run(original: Any, executor: Any, *arguments: Any, **options: Any) -> None:
    if not all(0 < size <= limit for size, limit in zip(executor.grid, _GRID_LIMITS, strict=False)):
        raise KernelFault(f"no GPU launches a grid of {executor.grid}")
    with _lock, np.errstate(all="ignore"), torch._C.DisableTorchFunction():
        try:
            original(executor, *map(_as_buffers, arguments), **options)
        except interpreter.InterpreterError as error:
            cause: BaseException = error
            while cause.__cause__:  # each nested function wraps it once more
                cause = cause.__cause__
            raise (cause if isinstance(cause, KernelFault) else error) from None
        finally:
            _buffers.clear()


def _wrap(owner: type, name: str, wrapper: Any) -> None:
    original = getattr(owner, name)
    setattr(owner, name, lambda *arguments, **options: wrapper(original, *arguments, **options))


def _remember(owner: Any, key: Callable[..., Hashable], own: str | None = None) -> None:
    """Makes an object by copying the first one with that key, but for its first argument if that is its `own`."""
    build, made = owner.__init__, {}

    def copy(self: Any, first: Any, second: Any) -> None:
        if (known := key(first, second)) not in made:
            build(self, first, second)
            made[known] = {name: value for name, value in vars(self).items() if name != own}
        vars(self).update(made[known], **({own: first} if own else {}))

    owner.__init__ = copy


def _skip_repeated_work() -> None:
    """Most of the interpreter's time goes to building the same types, and patching the language for every call."""
    interpreter._patch_lang(types.SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    interpreter._patch_lang = lambda function: types.SimpleNamespace(restore=lambda: None)
    numpy_type = functools.cache(lambda name, look_up=interpreter._get_np_dtype: look_up(tl.dtype(name)))
    interpreter._get_np_dtype = lambda type: (
        np.dtype(np.uint64) if type.scalar.is_ptr() else numpy_type(type.scalar.name)
    )
    _remember(tl.block_type, lambda element, shape: (element.name, *map(operator.index, shape)))
    _remember(tl.tensor, lambda handle, type: type.name, own="handle")
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)  # its asserts are off anyway


@functools.cache
def install() -> None:
    if not isinstance(tl.sum, interpreter.InterpretedFunction):
        raise RuntimeError("Triton was imported before its interpreter was asked for; set TRITON_INTERPRET=1")
    _skip_repeated_work()
    for name in ("binary_op", "unary_op", "create_fma"):
        _wrap(InterpreterBuilder, name, _arithmetic)
    _wrap(InterpreterBuilder, "cast_impl", _cast)
    _wrap(InterpreterBuilder, "create_dot", _dot)
    _wrap(GridExecutor, "__call__", _run)
    InterpreterBuilder.get_bf16 = lambda builder, value: _to_bfloat16([value])
    InterpreterBuilder.create_masked_load, InterpreterBuilder.create_masked_store = _load, _store
    InterpreterBuilder.create_inline_asm = _inline_asm
    InterpreterBuilder.create_atomic_rmw = InterpreterBuilder.create_atomic_cas = _atomic
    GridExecutor._init_args_hst = lambda executor, arguments, options: (arguments, options)
    GridExecutor._restore_args_dev = lambda *arguments: None
    tl.tensor.__index__ = lambda scalar: int(scalar.handle.data.item())  # Triton 3.6's fails on numpy 2.4
