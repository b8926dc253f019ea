"""Special builds of the cpu backend, each run through the conformance suite.

    python ci/cpu_builds.py emulated    the x86 instructions that the processor lacks, done in software
    python ci/cpu_builds.py sanitized   with AddressSanitizer and UBSan

Further arguments go to `qsdk conformance`; {isa} in them becomes the instruction set's name. With --quick, a
variant runs only the cases that reach what it adds, and only the best is sanitized.
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from qsdk_backends.cpu import build
from qsdk_backends.cpu.library import INSTALLED, Library

ROOT = Path(__file__).parent.parent
NATIVE = Library(INSTALLED).isas
# The cases that reach what an instruction set adds to the one before it.
ADDS = {"avx_vnni": "int8/linear", "amx": "/m[13][79]-*/bf16"}
Runs = Iterator[tuple[str, dict[str, str]]]  # instruction set, environment


def emulated(library: Path, quick: bool) -> Runs:
    missing = [isa for isa in build.X86 if isa not in NATIVE and "avx2" in NATIVE]
    headers = ROOT / "tests" / "backends" / "cpu" / "x86_emulation"
    flags = ["-O1", "-DQSDK_NO_UNROLL", "-DQSDK_EMULATED", "-isystem", str(headers)]
    plain = {name: isa if name == "avx2" else isa._replace(flags="") for name, isa in build.X86.items()}
    build.build(library, flags, plain, only=missing)
    for isa in missing:
        yield isa, {"QSDK_CPU_LIBRARY": str(library)}


def sanitized(library: Path, quick: bool) -> Runs:
    flags = ["-Og", "-g1", "-DQSDK_NO_UNROLL", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    flags.append("--param=asan-instrumentation-with-call-threshold=0")  # the same checks as calls compile much faster
    isas = [isa for isa in NATIVE if isa in (NATIVE[0], "avx2", "portable")]  # those between reach no other memory
    isas = isas[:1] if quick else isas
    build.build(library, flags, only=isas)
    runtimes = [
        subprocess.check_output([*build.find_compiler(), f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")  # the second, so that the first can intercept exceptions
    ]
    environment = {"LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0"}
    for isa in isas:
        yield isa, {**environment, "QSDK_CPU_LIBRARY": str(library)}


def main(kind: str, *options: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        runs, quick = {"emulated": emulated, "sanitized": sanitized}[kind], "--quick" in options
        for isa, environment in runs(Path(folder, build.LIBRARY_NAME), quick):
            print(f"== {isa}, {kind}", flush=True)
            command = [sys.executable, "-m", "qsdk", "conformance", "--backend", "cpu"]
            arguments = [option.format(isa=isa) for option in options if option != "--quick"]
            if quick and isa in ADDS:
                arguments += ["-k", ADDS[isa]]
            if subprocess.call([*command, *arguments], env={**os.environ, **environment, "QSDK_CPU_ISA": isa}):
                sys.exit(1)


if __name__ == "__main__":
    main(*sys.argv[1:])
