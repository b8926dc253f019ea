"""Loads the native library, and lends it torch's threads."""

import ctypes
import sys
from pathlib import Path

import torch

from qsdk_backends.cpu.build import FAILURE_NAME, LIBRARY_NAME

ABI_VERSION = 8
INSTALLED = Path(__file__).with_name(LIBRARY_NAME)
_REINSTALL = "reinstall qsdk with pip's --force-reinstall --no-deps --no-cache-dir"


def why_missing(path: Path) -> str | None:
    if path.exists():
        return None
    note = path.with_name(FAILURE_NAME)
    cause = note.read_text(encoding="utf-8") if note.exists() else f"{path} does not exist"
    return (
        f"its native library was not built ({cause}), so CPU products are many times slower; "
        f"once that is mended, {_REINSTALL}"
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
        if not self.isas:
            raise RuntimeError(f"qsdk was compiled on a processor with instructions that this one lacks; {_REINSTALL}")
        native.qsdk_use_threads(*_torchs_loops())


def _torchs_loops() -> list[ctypes.c_void_p | None]:
    """torch 2.10 exports its parallel loop, and older ones may expose GNU's. With neither, it has its own."""
    torch_library = ctypes.CDLL("torch_cpu.dll" if sys.platform == "win32" else torch._C.__file__)
    loops = (getattr(torch_library, name, None) for name in ("torch_parallel_for", "GOMP_parallel"))
    return [ctypes.cast(loop, ctypes.c_void_p) if loop else None for loop in loops]
