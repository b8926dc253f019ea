"""Special builds of the cpu backend, each run through the conformance suite.

    python ci/cpu_builds.py emulated    AVX-512 done in software, where the processor lacks it
    python ci/cpu_builds.py sanitized   with AddressSanitizer and UBSan

Further arguments go to `qsdk conformance`; {isa} in them becomes the instruction set's name.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from qsdk_backends.cpu import build
from qsdk_backends.cpu.library import INSTALLED, Library

SHIM = Path(__file__).parent.parent / "tests" / "avx512_emulation"
NATIVE = Library(INSTALLED).isas
MISSING = [isa for isa in build.X86_FLAGS if isa not in NATIVE] if "avx2" in NATIVE else []


def emulated(library: Path) -> tuple[list[str], dict[str, str]]:
    if MISSING:
        flags = ["-O1", "-DQSDK_EMULATED_AVX512", "-isystem", str(SHIM)]
        build.build(library, flags, dict.fromkeys(MISSING, build.X86_FLAGS["avx2"]))
    return MISSING, {}


def sanitized(library: Path) -> tuple[list[str], dict[str, str]]:
    flags = ["-O1", "-g1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-fno-sanitize=vptr"]
    build.build(library, flags, {isa: options for isa, options in build.X86_FLAGS.items() if isa in NATIVE})
    runtimes = [
        subprocess.check_output([*build.find_compiler(), f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")  # the second, so that the first can intercept exceptions
    ]
    return NATIVE, {"LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0"}


def main(kind: str, *options: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, build.LIBRARY_NAME)
        isas, environment = {"emulated": emulated, "sanitized": sanitized}[kind](library)
        for isa in isas:
            print(f"== {isa}, {kind}", flush=True)
            command = [sys.executable, "-m", "qsdk", "conformance", "--backend", "cpu"]
            settings = {**os.environ, **environment, "QSDK_CPU_LIBRARY": str(library), "QSDK_CPU_ISA": isa}
            if subprocess.call([*command, *(option.format(isa=isa) for option in options)], env=settings):
                sys.exit(1)


if __name__ == "__main__":
    main(*sys.argv[1:])
