"""Compiles the native library, for any system. It runs at install time, so it uses only the standard library."""

import importlib.util
import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

FAILURE_NAME = "build-failure.txt"
SOURCES = Path(__file__).parent / "native"
PARTS = ("matrix", "bytes", "halves", "floats", "decoder")  # in the order of library.cpp's ISA
ZIG = "ziglang==0.17.1"  # clang, with every system's headers

# Contraction is off so that dequantize gives the same bits on every processor.
_FLAGS = ["-std=c++17", "-O3", "-fPIC", "-fvisibility=hidden", "-fno-exceptions", "-fno-rtti"]
_FLAGS += ["-ffp-contract=off", "-fno-strict-aliasing", "-fno-math-errno", "-Wall", "-Wextra", "-Wno-psabi"]
_ZIG_FLAGS = ["-g0", "-fomit-frame-pointer", "-fno-sanitize=undefined"]  # it has other defaults than clang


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


class Target(NamedTuple):
    machine: str
    system: str  # as sys.platform names it

    @property
    def isas(self) -> Mapping[str, Isa]:
        return {"x86_64": X86, "aarch64": ARM}.get(self.machine, PORTABLE)

    @property
    def library_name(self) -> str:
        return {"win32": "qsdk_cpu.dll", "darwin": "libqsdk_cpu.dylib"}.get(self.system, "libqsdk_cpu.so")

    @property
    def triple(self) -> str:
        """For zig, with the oldest release of each system that torch 2.8 runs on."""
        systems = {"linux": "linux-gnu.2.28", "darwin": "macos.11.0", "win32": "windows-gnu"}
        return f"{self.machine}-{systems.get(self.system, self.system)}"


RELEASES = {  # by the wheel's tag
    "manylinux_2_28_x86_64": Target("x86_64", "linux"),
    "manylinux_2_28_aarch64": Target("aarch64", "linux"),
    "macosx_11_0_arm64": Target("aarch64", "darwin"),
    "win_amd64": Target("x86_64", "win32"),
}


def _host() -> Target:
    # On Windows, platform.machine() names the processor even to a Python that is emulated on it.
    machine = sysconfig.get_platform().removeprefix("win-") if sys.platform == "win32" else platform.machine()
    return Target({"amd64": "x86_64", "arm64": "aarch64"}.get(machine, machine), sys.platform)


HOST = _host()
LIBRARY_NAME = HOST.library_name


class BuildError(Exception):
    pass


def own_compiler() -> list[str] | None:
    """The user's. Microsoft's lacks the vector extensions, and MinGW's misaligns vectors on the stack."""
    if chosen := os.environ.get("CXX", "").strip():
        return [chosen] if shutil.which(chosen) else shlex.split(chosen, posix=os.name == "posix")
    names = () if sys.platform == "win32" else ("c++", "g++", "clang++")
    return next(([name] for name in names if _accepts([name])), None)  # a Mac has all three, even with no compiler


def zig(target: Target) -> list[str]:
    if not (spec := importlib.util.find_spec("ziglang")) or not spec.origin:
        raise BuildError(f"no C++ compiler was found; install g++, clang++ or {ZIG}")
    return [str(Path(spec.origin).with_name("zig")), "cc", "-target", target.triple, *_ZIG_FLAGS]


def find_compiler() -> list[str]:
    return own_compiler() or zig(HOST)


def lineage(name: str, isas: Mapping[str, Isa]) -> list[str]:
    """Its bases, and then itself."""
    return [*lineage(isas[name].base, isas), name] if name else []


def part_options(name: str, part: str, isas: Mapping[str, Isa]) -> list[str]:
    source = ["-c", str(SOURCES / f"{part}.cpp")]
    return [*_isa_flags(name, isas), f"-DQSDK_{name.upper()}", f"-DQSDK_PART={name}_{part}", *source]


def for_install(compiler: Sequence[str], only_best: bool) -> list[str]:
    """The instruction sets that the compiler knows and this processor runs, best first. If it cannot be asked, all."""
    known = [name for name in reversed(list(HOST.isas)) if _knows(compiler, name)]
    listed = " ".join(f"ISA({name})" for name in known)
    with tempfile.TemporaryDirectory() as scratch:
        probe = Path(scratch, "probe.exe")
        _run([*compiler, *_FLAGS, f"-DQSDK_ISAS={listed}", SOURCES / "probe.cpp", "-o", probe])
        try:
            names = _run([probe]).split()
        except BuildError:  # the folder may forbid programs, or the compiler be for another machine
            return known
    return names[:1] if only_best else names


def build(
    library: Path,
    flags: Sequence[str] = (),
    isas: Mapping[str, Isa] = HOST.isas,
    only: Collection[str] = (),
    compiler: Sequence[str] = (),
) -> Path:
    """Links the instruction sets, all or `only` some, behind one C interface."""
    compiler, options = compiler or find_compiler(), [*_FLAGS, *flags]
    names = [name for name in reversed(list(isas)) if name in (only or isas)]
    owners = {name: {p: own for own in lineage(name, isas) for p in isas[own].parts.split()} for name in names}
    listed = " ".join(f"ISA({name}, {', '.join(owners[name].get(p, 'none') for p in PARTS)})" for name in names)

    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(os.cpu_count()) as pool:

        def compile_part(name: str, part: str) -> Path:
            output = Path(scratch, f"{name}_{part}.o")
            _run([*_spelled([*compiler, *options, *part_options(name, part, isas)]), "-o", output])
            return output

        needed = dict.fromkeys((owners[name][part], part) for part in PARTS for name in names if part in owners[name])
        objects = [pool.submit(compile_part, *each) for each in needed]
        inputs = [SOURCES / "library.cpp", *(future.result() for future in objects)]
        linked = Path(scratch, library.name)  # Windows' linker leaves other files beside it
        _run([*compiler, *options, f"-DQSDK_ISAS={listed}", "-shared", "-pthread", *inputs, "-o", linked])
        library.unlink(missing_ok=True)
        shutil.copy(linked, library)
    return library


def _isa_flags(name: str, isas: Mapping[str, Isa]) -> list[str]:
    return [flag for own in lineage(name, isas) for flag in isas[own].flags.split()]


def _spelled(command: list[str]) -> list[str]:
    """zig names Arm's extensions in its own way, and takes -mtune as leave to use all of that processor's."""
    if Path(command[0]).stem != "zig":
        return command
    kept = (flag for flag in command if not flag.startswith("-mtune="))
    return [flag.replace("-march=armv8.2-a", "-mcpu=baseline+v8_2a") for flag in kept]


def _knows(compiler: Sequence[str], name: str) -> bool:
    return _accepts(_spelled([*compiler, *_isa_flags(name, HOST.isas)]))


def _accepts(command: list[str]) -> bool:
    with tempfile.TemporaryDirectory() as scratch:
        (source := Path(scratch, "empty.cpp")).write_text("#include <stdint.h>\n", encoding="utf-8")
        try:
            _run([*command, "-c", source, "-o", source.with_suffix(".o")])
        except BuildError:
            return False
    return True


def _run(command: Sequence[str | Path]) -> str:
    try:
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise BuildError(f"{command[0]} could not be run: {error.strerror}") from error
    if result.returncode:
        raise BuildError(f"{command[0]} exited with status {result.returncode}: {result.stderr[:2000].strip()}")
    return result.stdout
