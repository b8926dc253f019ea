"""Compiles the native library. It runs at install time, so it uses only the standard library."""

import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

LIBRARY_NAME = "libqsdk_cpu.so"
FAILURE_NAME = "build-failure.txt"
SOURCES = Path(__file__).parent / "native"
PARTS = ("kernels", "steps")  # each is compiled once for each instruction set

# Contraction is off so that dequantize gives the same bits on every processor.
_FLAGS = ["-std=c++17", "-O3", "-fPIC", "-fvisibility=hidden", "-fno-exceptions", "-fno-rtti"]
_FLAGS += ["-ffp-contract=off", "-fno-strict-aliasing", "-fno-math-errno", "-Wall", "-Wextra", "-Wno-psabi"]
_AVX2: list[str] = ["-mavx2", "-mfma", "-mf16c", "-mtune=skylake"]  # generic tuning splits unaligned loads
_AVX512 = [*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512vl", "-mavx512dq", "-mprefer-vector-width=512"]
X86_FLAGS = {
    "avx2": _AVX2,
    "avx_vnni": [*_AVX2, "-mavxvnni"],
    "avx512": _AVX512,
    "avx512_vnni": [*_AVX512, "-mavx512vnni"],
    "avx512_bf16": [*_AVX512, "-mavx512bf16", "-mavx512vnni"],
}
ARM_FLAGS = {
    "neon": [],
    "neon_dotprod": ["-march=armv8.2-a+dotprod"],
    "neon_i8mm": ["-march=armv8.2-a+dotprod+i8mm"],
    "neon_bf16": ["-march=armv8.2-a+dotprod+i8mm+bf16"],
}
_MACHINES = {"x86_64": X86_FLAGS, "amd64": X86_FLAGS, "aarch64": ARM_FLAGS, "arm64": ARM_FLAGS}


class BuildError(Exception):
    pass


def find_compiler() -> list[str]:
    chosen = shlex.split(os.environ.get("CXX", ""))
    for command in [chosen] if chosen else [["c++"], ["g++"], ["clang++"]]:
        if shutil.which(command[0]):
            return command
    raise BuildError(f"CXX={chosen[0]} was not found" if chosen else "no C++ compiler was found")


def build(library: Path, flags: Sequence[str] = (), isa_flags: Mapping[str, Sequence[str]] | None = None) -> Path:
    """Links every instruction set's code behind one C interface."""
    compiler = [*find_compiler(), *_FLAGS, *flags]
    if isa_flags is None:
        isa_flags = _MACHINES.get(platform.machine().lower(), {})

    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(os.cpu_count()) as pool:

        def compile_part(isa: str, part: str) -> str:
            output = f"{scratch}/{isa}_{part}.o"
            defines = [f"-DQSDK_{isa.upper()}", f"-DQSDK_{part.upper()}={isa}_{part}"]
            _run([*compiler, *isa_flags.get(isa, ()), *defines, "-c", SOURCES / f"{part}.cpp", "-o", output])
            return output

        # An old compiler loses the instruction sets that it does not know, and nothing else.
        isas = [*(isa for isa in reversed(list(isa_flags)) if _accepts([*compiler, *isa_flags[isa]])), "portable"]
        objects = [pool.submit(compile_part, isa, part) for part in PARTS for isa in isas]
        defines = [f"-DQSDK_HAS_{isa.upper()}" for isa in isas]
        inputs: list[str | Path] = [SOURCES / "library.cpp", *(future.result() for future in objects)]
        _run([*compiler, *defines, "-shared", "-pthread", *inputs, "-o", library])
    return library


def _accepts(command: list[str]) -> bool:
    check = [*command, "-fsyntax-only", "-x", "c++", os.devnull]
    return subprocess.run(check, capture_output=True).returncode == 0


def _run(command: Sequence[str | Path]) -> None:
    try:
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise BuildError(f"{command[0]} could not be run: {error}") from error
    if result.returncode:
        raise BuildError(f"{command[0]} exited with status {result.returncode}: {result.stderr[:2000].strip()}")
