"""Hints for hardware that no installed backend serves. This table is all that the core knows of vendors."""

import platform
import sys
from pathlib import Path
from typing import NamedTuple


class Hardware(NamedTuple):
    title: str
    backend: str
    hint: str
    device_files: str = ""  # a pattern under /dev that the driver creates


_NO_KERNELS = "this release has no kernels for it; install {}, and the reference backend serves it"
KNOWN = (
    Hardware("NVIDIA GPU", "cuda", _NO_KERNELS.format("a CUDA build of torch"), "nvidia[0-9]*"),
    Hardware("AMD GPU", "rocm", _NO_KERNELS.format("a ROCm build of torch"), "kfd"),
    Hardware("Intel GPU", "xpu", _NO_KERNELS.format("an XPU build of torch")),
    Hardware("Apple GPU", "mps", _NO_KERNELS.format("torch on macOS 14 or later")),
    Hardware("Ascend NPU", "npu", _NO_KERNELS.format("torch-npu"), "davinci[0-9]*"),
)


def install_hint(backend: str) -> str | None:
    return next((hardware.hint for hardware in KNOWN if hardware.backend == backend), None)


def seen(root: Path = Path("/")) -> list[Hardware]:
    """Hardware that shows on this machine, whether or not torch can use it."""
    found = {h.backend for h in KNOWN if h.device_files and any((root / "dev").glob(h.device_files))}
    drivers = (root / "sys/class/drm").glob("renderD*/device/driver")
    if any(driver.resolve().name in ("i915", "xe") for driver in drivers):
        found.add("xpu")
    if sys.platform == "darwin" and platform.machine() == "arm64":
        found.add("mps")
    return [hardware for hardware in KNOWN if hardware.backend in found]
