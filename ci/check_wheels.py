"""Holds each wheel's library to the wheel's tag: its processor, its oldest system, and what it asks of that."""

import sys
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import lief
from packaging.utils import parse_wheel_filename

EXPORTS = {"qsdk_abi_version", "qsdk_isa_name", "qsdk_run", "qsdk_use_threads"}
GLIBC = {"libc.so.6", "libm.so.6", "libpthread.so.0", "ld-linux-x86-64.so.2", "ld-linux-aarch64.so.1"}
# Nothing here can load a Mac's library, so its imports are listed. macOS 11's libSystem has each of these.
LIBSYSTEM = {
    "_tlv_bootstrap", "__stack_chk_fail", "__stack_chk_guard", "dyld_stub_binder", "__sincosf_stret", "bzero",
    "clock_gettime", "cosf", "expf", "free", "getrusage", "log1pf", "madvise", "malloc", "calloc", "memcmp", "memcpy",
    "memmove", "memset", "memset_pattern16", "pthread_atfork", "pthread_attr_destroy", "pthread_attr_init",
    "pthread_attr_setdetachstate", "pthread_attr_setstacksize", "pthread_cond_broadcast", "pthread_cond_wait",
    "pthread_create", "pthread_mutex_lock", "pthread_mutex_unlock", "qsort", "sinf", "sysconf", "sysctlbyname",
}  # fmt: skip


def linux_faults(library: Any, tag: str) -> Iterator[str]:
    _, major, minor, machine = tag.split("_", 3)
    if (own := library.header.machine_type.name.lower()) != machine:
        yield f"is for {own}"
    yield from (f"needs {name}" for name in set(library.libraries) - GLIBC)
    for version in (need.name for each in library.symbols_version_requirement for need in each.get_auxiliary_symbols()):
        if tuple(map(int, version.removeprefix("GLIBC_").split("."))) > (int(major), int(minor)):
            yield f"needs {version}"
    for symbol in library.dynamic_symbols:  # one that glibc has would have been given a version
        if (
            symbol.name
            and not symbol.shndx
            and symbol.binding.name != "WEAK"
            and not symbol.symbol_version.has_auxiliary_version
        ):
            yield f"imports {symbol.name}"


def macos_faults(library: Any, tag: str) -> Iterator[str]:
    _, major, minor, machine = tag.split("_", 3)
    if (own := library.header.cpu_type.name.lower()) != machine:
        yield f"is for {own}"
    if (oldest := library.build_version.minos[:2]) != [int(major), int(minor)]:
        yield f"is for macOS {oldest}"
    if not library.has_code_signature:
        yield "has no signature, and Apple's processors run nothing without one"
    needed = {each.name for each in library.libraries if each.command.name != "ID_DYLIB"}
    yield from (f"needs {name}" for name in needed - {"/usr/lib/libSystem.B.dylib"})
    imported = {symbol.name.removeprefix("_") for symbol in library.imported_symbols}
    yield from (f"imports {name}" for name in imported - LIBSYSTEM)


def windows_faults(library: Any, tag: str) -> Iterator[str]:
    if (own := f"win_{library.header.machine.name.lower()}") != tag:
        yield f"is for {own}"
    for name in map(str.lower, library.libraries):
        if name != "kernel32.dll" and not name.startswith("api-ms-win-crt-"):  # Windows 10 comes with those
            yield f"needs {name}"


def faults(wheel: Path) -> Iterator[str]:
    (tag,) = (each.platform for each in parse_wheel_filename(wheel.name)[3])
    with zipfile.ZipFile(wheel) as archive, tempfile.TemporaryDirectory() as folder:
        names = [name for name in archive.namelist() if "qsdk_cpu." in name]
        if len(names) != 1:
            yield f"is there {len(names)} times"
            return
        library: Any = lief.parse(archive.extract(names[0], folder))
    exported = {function.name.removeprefix("_") for function in library.exported_functions}
    yield from (f"lacks {name}" for name in EXPORTS - exported)
    checks = {"manylinux": linux_faults, "macosx": macos_faults, "win": windows_faults}
    yield from checks[tag.partition("_")[0]](library, tag)


def main(*wheels: Path) -> None:
    if found := [f"{wheel.name}: its library {fault}" for wheel in wheels for fault in faults(wheel)]:
        sys.exit("\n".join(found))
    print(*(f"{wheel.name} is what its tag says" for wheel in wheels), sep="\n")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
