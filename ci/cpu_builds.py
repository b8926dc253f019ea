"""Special builds of the cpu backend, each run through the conformance suite.

    python ci/cpu_builds.py emulated    the x86 instructions that the processor lacks, done in software
    python ci/cpu_builds.py sanitized   with AddressSanitizer and UBSan
    python ci/cpu_builds.py arm         cross-compiled, and run under qemu-user; also compiled with clang

Further arguments go to `qsdk conformance`; {isa} in them becomes the instruction set's name. With --quick, a
variant runs only the cases that reach what it adds, and only the best is sanitized, or compiled with clang.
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
ADDS = {
    **dict.fromkeys(("avx_vnni", "neon_dotprod", "neon_i8mm"), "int8/linear"),
    "neon_bf16": "format/*/bf16",
    "amx": "/m[13][79]-*/bf16",
}
Runs = Iterator[tuple[str, str, dict[str, str]]]  # backend, instruction set, environment


def emulated(library: Path, quick: bool) -> Runs:
    missing = [isa for isa in build.X86 if isa not in NATIVE and "avx2" in NATIVE]
    headers = ROOT / "tests" / "backends" / "cpu" / "x86_emulation"
    flags = ["-O1", "-DQSDK_NO_UNROLL", "-DQSDK_EMULATED", "-isystem", str(headers)]
    plain = {name: isa if name == "avx2" else isa._replace(flags="") for name, isa in build.X86.items()}
    build.build(library, flags, plain, only=missing)
    for isa in missing:
        yield "cpu", isa, {"QSDK_CPU_LIBRARY": str(library)}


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
        yield "cpu", isa, {**environment, "QSDK_CPU_LIBRARY": str(library)}


def arm(library: Path, quick: bool) -> Runs:
    names, clang = list(build.ARM)[1:], ["clang++", "--target=aarch64-linux-gnu", "-std=c++17", "-DQSDK_NO_UNROLL"]
    parts = [(part, name) for name in names for part in build.ARM[name].parts.split()]
    for part, name in dict(parts).items() if quick else parts:  # Apple's machines use clang
        subprocess.check_call([*clang, *build.part_options(name, part, build.ARM), "-o", os.devnull])

    os.environ["CXX"] = compiler = "aarch64-linux-gnu-g++"
    build.build(library, ["-O1", "-DQSDK_NO_UNROLL"], build.ARM, only=names)
    del os.environ["CXX"]
    driver, info = library.with_name("driver"), library.with_name("qsdk_arm-1.dist-info")
    subprocess.check_call([compiler, "-I", build.SOURCES, ROOT / "ci" / "arm" / "driver.cpp", library, "-o", driver])
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: qsdk-arm\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[qsdk]\narm = qsdk_arm\n")

    # Each runs on the oldest processor that has it, where a stray newer instruction is a crash.
    for isa, processor in zip(names, ("cortex-a53", "neoverse-n1", "max", "max"), strict=True):
        command = f"qemu-aarch64 -cpu {processor} -L /usr/aarch64-linux-gnu {driver}"
        best = subprocess.check_output(command.split(), stdin=subprocess.DEVNULL, text=True).split()[0]
        if best != ("neon_bf16" if processor == "max" else isa):
            sys.exit(f"on {processor} the library chose {best}")
        yield "arm", isa, {"QSDK_ARM_DRIVER": command, "PYTHONPATH": f"{ROOT / 'ci' / 'arm'}:{library.parent}"}


def main(kind: str, *options: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        runs, quick = {"emulated": emulated, "sanitized": sanitized, "arm": arm}[kind], "--quick" in options
        for backend, isa, environment in runs(Path(folder, build.LIBRARY_NAME), quick):
            print(f"== {isa}, {kind}", flush=True)
            command = [sys.executable, "-m", "qsdk", "conformance", "--backend", backend]
            arguments = [option.format(isa=isa) for option in options if option != "--quick"]
            if quick and isa in ADDS:
                arguments += ["-k", ADDS[isa]]
            if subprocess.call([*command, *arguments], env={**os.environ, **environment, "QSDK_CPU_ISA": isa}):
                sys.exit(1)


if __name__ == "__main__":
    main(*sys.argv[1:])
