"""Runs the shipped Metal source, and the real launch code, on CPU tensors. Only `--emulate` loads it."""

import os

from qsdk_backends.mps.backend import MpsBackend
from qsdk_backends.mps.emulator.binding import Library
from qsdk_backends.mps.emulator.compiler import Compiler


class EmulatedBackend(MpsBackend):
    emulated = True

    def __init__(self) -> None:
        self._compiler = compiler = Compiler(sanitize=os.environ.get("QSDK_MPS_SANITIZE", "0") not in ("", "0"))
        super().__init__(lambda source: Library(source, compiler))

    def describe(self) -> str:
        return "Metal source compiled as C++" + ", with AddressSanitizer and UBSan" * self._compiler.sanitize
