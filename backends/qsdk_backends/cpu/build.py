"""Compiles the native library. It runs at install time, so it uses only the standard library."""

import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

LIBRARY_NAME = "libqsdk_cpu.so"
FAILURE_NAME = "build-failure.txt"
SOURCES = Path(__file__).parent / "native"
PARTS = ("matrix", "bytes", "halves", "floats", "decoder")  # in the order of library.cpp's ISA

# Contraction is off so that dequantize gives the same bits on every processor.
_FLAGS = ["-std=c++17", "-O3", "-fPIC", "-fvisibility=hidden", "-fno-exceptions", "-fno-rtti"]
_FLAGS += ["-ffp-contract=off", "-fno-strict-aliasing", "-fno-math-errno", "-Wall", "-Wextra", "-Wno-psabi"]


class Isa(NamedTuple):
    """An instruction set has its base's flags and parts, and adds its own."""

    base: str
    parts: str
    flags: str


_AVX512 = "-mavx512f -mavx512bw -mavx512vl -mavx512dq -mprefer-vector-width=512"
PORTABLE = {"portable": Isa("", "floats decoder", "")}
X86 = {
    **PORTABLE,
    # Generic tuning splits unaligned loads.
    "avx2": Isa("portable", "bytes halves floats decoder", "-mavx2 -mfma -mf16c -mtune=skylake"),
    "avx_vnni": Isa("avx2", "bytes halves", "-mavxvnni"),
    "avx512": Isa("avx2", "bytes halves floats decoder", _AVX512),
    "avx512_vnni": Isa("avx512", "bytes halves", "-mavx512vnni"),
    "avx512_bf16": Isa("avx512_vnni", "halves", "-mavx512bf16"),
    "amx": Isa("avx512_bf16", "matrix", "-mamx-tile -mamx-bf16"),
}
ARM = {
    **PORTABLE,
    "neon": Isa("portable", "floats decoder", ""),
    "neon_dotprod": Isa("neon", "bytes", "-march=armv8.2-a+dotprod"),
    "neon_i8mm": Isa("neon_dotprod", "matrix bytes", "-march=armv8.2-a+dotprod+i8mm"),
    "neon_bf16": Isa("neon_i8mm", "matrix halves", "-march=armv8.2-a+dotprod+i8mm+bf16"),
}
_MACHINES = {"x86_64": X86, "amd64": X86, "aarch64": ARM, "arm64": ARM}


class BuildError(Exception):
    pass


def find_compiler() -> list[str]:
    chosen = shlex.split(os.environ.get("CXX", ""))
    for command in [chosen] if chosen else [["c++"], ["g++"], ["clang++"]]:
        if shutil.which(command[0]):
            return command
    raise BuildError(f"CXX={chosen[0]} was not found" if chosen else "no C++ compiler was found")


def lineage(name: str, isas: Mapping[str, Isa]) -> list[str]:
    """Its bases, and then itself."""
    return [*lineage(isas[name].base, isas), name] if name else []


def part_options(name: str, part: str, isas: Mapping[str, Isa]) -> list[str]:
    source = ["-c", str(SOURCES / f"{part}.cpp")]
    return [*_isa_flags(name, isas), f"-DQSDK_{name.upper()}", f"-DQSDK_PART={name}_{part}", *source]


def build(
    library: Path, flags: Sequence[str] = (), isas: Mapping[str, Isa] | None = None, only: Collection[str] = ()
) -> Path:
    """Links the instruction sets, all or `only` some, behind one C interface."""
    compiler, known = [*find_compiler(), *_FLAGS, *flags], isas or _MACHINES.get(platform.machine().lower(), PORTABLE)
    # An old compiler loses the instruction sets that it does not know, and nothing else.
    names = [name for name in reversed(list(known)) if name in (only or known)]
    names = [name for name in names if name == "portable" or _accepts([*compiler, *_isa_flags(name, known)])]
    owners = {name: {p: own for own in lineage(name, known) for p in known[own].parts.split()} for name in names}
    listed = " ".join(f"ISA({name}, {', '.join(owners[name].get(p, 'none') for p in PARTS)})" for name in names)

    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(os.cpu_count()) as pool:

        def compile_part(name: str, part: str) -> str:
            _run([*compiler, *part_options(name, part, known), "-o", output := f"{scratch}/{name}_{part}.o"])
            return output

        needed = dict.fromkeys((owners[name][part], part) for part in PARTS for name in names if part in owners[name])
        objects = [pool.submit(compile_part, *each) for each in needed]
        inputs: list[str | Path] = [SOURCES / "library.cpp", *(future.result() for future in objects)]
        _run([*compiler, f"-DQSDK_ISAS={listed}", "-shared", "-pthread", *inputs, "-o", library])
    return library


def _isa_flags(name: str, isas: Mapping[str, Isa]) -> list[str]:
    return [flag for own in lineage(name, isas) for flag in isas[own].flags.split()]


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
