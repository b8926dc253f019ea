"""The Triton kernels that serve cuda, rocm and xpu. Importing this package does not import Triton."""

import importlib.util
import os
import re
import shutil

OLDEST = (3, 4)  # what torch 2.8 brings; the oldest that is checked is 3.6
NARROW_DOTS = (3, 6)  # from here on, the matrix units take fewer than 16 rows


def version() -> tuple[int, ...]:
    import triton

    return tuple(map(int, re.findall(r"\d+", triton.__version__)[:2]))


def why_no_triton(package: str) -> str | None:
    """`package` is the distribution that provides Triton for the vendor."""
    if not importlib.util.find_spec("triton"):
        return f"Triton is not installed; torch's GPU builds for Linux bring it, as the package {package}"
    import triton

    if version() < OLDEST:
        return f"Triton {triton.__version__} is too old; it needs {'.'.join(map(str, OLDEST))} or later"
    return None


def why_no_launch(package: str) -> str | None:
    if reason := why_no_triton(package):
        return reason
    import triton

    if triton.knobs.runtime.interpret:
        return "TRITON_INTERPRET is set, and only `qsdk conformance --emulate` runs in Triton's interpreter"
    if os.name == "posix" and not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "Triton needs a C compiler to build its launcher; install gcc"
    return None


def start_interpreter() -> None:
    """Makes Triton run kernels on the host for the rest of this process. Call it before importing the kernels."""
    if not importlib.util.find_spec("triton"):
        raise RuntimeError("emulation runs in Triton's interpreter; install it with: pip install --no-deps triton")
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton's own functions are defined
    from qsdk_backends._triton import interpreter

    interpreter.install()


def emulated_architecture(default: str) -> str:
    return os.environ.get("QSDK_EMULATED_GPU", "").strip() or default
