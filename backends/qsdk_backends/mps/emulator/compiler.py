"""Builds a translated kernel into an executable, once for each machine."""

import hashlib
import os
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

NATIVE = Path(__file__).parent / "native"

_FLAGS = ["-std=c++17", "-pipe", "-fno-exceptions", "-fno-rtti", "-ffp-contract=off", "-fno-strict-aliasing"]
_FLAGS += ["-Wno-attributes", "-Werror=narrowing", "-I", str(NATIVE)]
_SANITIZERS = ["-g1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]


class Compiler:
    def __init__(self, sanitize: bool) -> None:
        self.sanitize = sanitize
        self._command = [*_find_compiler(), *_FLAGS, *_SANITIZERS * sanitize, f"-DQSDK_SANITIZED={int(sanitize)}"]
        version = subprocess.run([*self._command, "--version"], capture_output=True, text=True).stdout
        key = _digest(version, *self._command, *(file.read_text() for file in sorted(NATIVE.iterdir())))
        self._folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "qsdk", "mps-emulator", key)
        self._runtime = self._cached((NATIVE / "runtime.cpp").read_text(), "-O2", "-c")

    def build(self, program: str) -> Path:
        level = "-O0" if self.sanitize else "-O1"  # the first keeps, and so checks, even a read that goes unused
        return self._cached(program, level, "-x", "none", str(self._runtime))

    def _cached(self, code: str, *options: str) -> Path:
        product = self._folder / _digest(code, *options)
        if not product.exists():
            self._folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self._folder) as scratch:  # others may be building the same
                fresh = Path(scratch, "product")
                command = [*self._command, "-x", "c++", "-", *options, "-o", str(fresh)]
                done = subprocess.run(command, input=code, capture_output=True, text=True, errors="replace")
                if done.returncode:
                    raise SyntaxError(f"{command[0]} exited with status {done.returncode}: {done.stderr[:2000]}")
                fresh.replace(product)
        return product


def _find_compiler() -> list[str]:
    chosen = shlex.split(os.environ.get("CXX", ""))
    for command in [chosen] if chosen else [["c++"], ["g++"], ["clang++"]]:
        if shutil.which(command[0]):
            return command
    raise RuntimeError("the mps emulator needs a C++ compiler; install g++ or clang++, or point CXX at one")


def _digest(*texts: str) -> str:
    return hashlib.sha256("\0".join(texts).encode()).hexdigest()[:24]
