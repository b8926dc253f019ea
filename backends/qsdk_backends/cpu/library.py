"""Loads the native library, and lends it torch's threads."""

import ctypes
import os
from pathlib import Path

import torch

from qsdk_backends.cpu.build import FAILURE_NAME, LIBRARY_NAME

ABI_VERSION = 8
INSTALLED = Path(__file__).with_name(LIBRARY_NAME)


def why_missing(path: Path) -> str | None:
    if path.exists():
        return None
    note = path.with_name(FAILURE_NAME)
    cause = note.read_text(encoding="utf-8") if note.exists() else f"{path} does not exist"
    return (
        f"its native library was not built ({cause}), so CPU products are many times slower; "
        "install g++ or clang++, then reinstall qsdk with pip's --force-reinstall --no-deps --no-cache-dir"
    )


class Library:
    def __init__(self, path: Path) -> None:
        native = ctypes.CDLL(str(path))
        if native.qsdk_abi_version() != ABI_VERSION:
            raise RuntimeError(f"{path} was built for another version of qsdk; reinstall qsdk")
        native.qsdk_isa_name.restype = ctypes.c_char_p
        native.qsdk_use_threads.argtypes = [ctypes.c_void_p, ctypes.c_void_p]
        # Without argtypes, ctypes passes bytes by pointer at half the cost.
        self.run = native.qsdk_run
        self.emulated = hasattr(native, "qsdk_emulated")  # the tests' build, with instructions done in software

        # The instruction sets that both the library and this processor have, best first.
        self.isas: list[str] = []
        while name := native.qsdk_isa_name(len(self.isas)):
            self.isas.append(name.decode())

        # torch 2.10 exports its parallel loop. Older ones at least expose their OpenMP runtime.
        torch_library = ctypes.CDLL(torch._C.__file__ if os.name == "posix" else "torch_cpu.dll")
        loops = [getattr(torch_library, name, None) for name in ("torch_parallel_for", "GOMP_parallel")]
        native.qsdk_use_threads(*(ctypes.cast(loop, ctypes.c_void_p) if loop else None for loop in loops))
        self.threaded = any(loops)
