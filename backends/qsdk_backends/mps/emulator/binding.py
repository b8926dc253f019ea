"""A stand-in for what `torch.mps.compile_shader` returns.

It binds arguments as torch does and refuses what torch refuses. It also refuses what torch would let a kernel get
wrong in silence: a strided tensor, a missing buffer, or a partial threadgroup.
"""

import contextlib
import ctypes
import math
import signal
import struct
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from qsdk_backends.mps.emulator.compiler import Compiler
from qsdk_backends.mps.emulator.translation import translate

_MAX_BYTES = 4096  # of an argument that is no tensor


class Library:
    def __init__(self, source: str, compiler: Compiler) -> None:
        name, writable, program = translate(source)
        setattr(self, name, Function(compiler.build(program), writable))


class Function:
    thread_execution_width = 32
    max_threads_per_threadgroup = 256  # Metal's limit falls from 1024 as a kernel's registers grow

    def __init__(self, executable: Path, writable: Sequence[bool]) -> None:
        self._executable, self._writable = executable, writable

    def __call__(self, *arguments: Any, threads: int | Sequence[int], group_size: int | Sequence[int]) -> None:
        if len(arguments) != len(self._writable):
            raise RuntimeError(f"the kernel has {len(self._writable)} buffers, and {len(arguments)} were bound")
        command = [str(self._executable), *map(str, self._grid(threads, group_size))]
        buffers = [_bind(argument, writable) for argument, writable in zip(arguments, self._writable, strict=True)]
        for buffer, writable in zip(buffers, self._writable, strict=True):
            command += [str(len(buffer)), str(ctypes.addressof(buffer) % 16), str(int(writable))]
        _run(command, buffers, [buffer for buffer, writable in zip(buffers, self._writable, strict=True) if writable])

    def _grid(self, threads: int | Sequence[int], group_size: int | Sequence[int]) -> list[int]:
        """The threads in a threadgroup, then the threadgroups along each axis."""
        total, group = ([size] if isinstance(size, int) else list(size) for size in (threads, group_size))
        if not 1 <= len(total) == len(group) <= 3:
            raise RuntimeError(f"threads={threads} and group_size={group_size} must have one rank, from 1 to 3")
        if math.prod(group) > self.max_threads_per_threadgroup:
            raise ValueError(f"group_size={group_size} exceeds the limit of {self.max_threads_per_threadgroup}")
        if math.prod(group) % 32 or any(not 0 < t < 2**32 or t % g for t, g in zip(total, group, strict=True)):
            raise ValueError(f"threads={threads} must be whole threadgroups of whole SIMD groups, and fit 32 bits")
        return [math.prod(group), *(t // g for t, g in zip(total, group, strict=True)), 1, 1][:4]


def _bind(argument: Any, writable: bool) -> "ctypes.Array[ctypes.c_char]":
    if isinstance(argument, Tensor):
        if not (argument.is_cpu and argument.is_contiguous() and argument.data_ptr()):
            raise RuntimeError("a tensor is bound as its memory alone, so it must be contiguous and on the device")
        return (ctypes.c_char * argument.nbytes).from_address(argument.data_ptr())
    values = argument if isinstance(argument, list | tuple) else [argument]
    if not values or not isinstance(values[0], int | float):
        raise RuntimeError(f"unsupported argument {argument!r}")
    packed = struct.pack(f"={len(values)}{'q' if isinstance(values[0], int) else 'f'}", *values)
    if writable or len(packed) > _MAX_BYTES:
        raise RuntimeError(f"only a tensor can be written to, or be longer than {_MAX_BYTES} bytes")
    return ctypes.create_string_buffer(packed, len(packed))


def _run(command: list[str], inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
    """A launch is a process, so a fault in a kernel is an exception here, and sanitizers need no preloading."""
    with tempfile.TemporaryFile() as log:
        with (
            contextlib.suppress(BrokenPipeError),
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log) as process,
        ):
            pipes: Any = process  # typed as unbuffered, and perhaps None
            pipes.stdin.writelines(inputs)
            pipes.stdin.close()
            for buffer in outputs:
                pipes.stdout.readinto(buffer)
        if status := process.wait():
            log.seek(0)
            lines = log.read().decode(errors="replace").splitlines()
            report = "\n".join(line for line in lines if "makecontext" not in line)  # ASan's standing warning
            raise RuntimeError(f"the kernel failed: {signal.strsignal(-status) if status < 0 else report[:2000]}")
