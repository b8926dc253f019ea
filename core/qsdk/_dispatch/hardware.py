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


_TORCH = "its backend is built in, and needs {} build of torch, which brings Triton (see pytorch.org/get-started)"
_PLUGIN = "in a clone of qsdk, run `pip install ./plugins/qsdk-{}`"
KNOWN = (
    Hardware("NVIDIA GPU", "cuda", _TORCH.format("a CUDA"), "nvidia[0-9]*"),
    Hardware("AMD GPU", "rocm", _TORCH.format("a ROCm"), "kfd"),
    Hardware("Intel GPU", "xpu", _TORCH.format("an XPU")),
    Hardware("Apple GPU", "mps", "its backend is built in, and needs an arm64 build of torch on macOS 14 or later"),
    Hardware("Ascend NPU", "npu", _PLUGIN.format("npu") + "; it needs CANN and torch-npu", "davinci[0-9]*"),
    Hardware("Intel CPU", "ipex", _PLUGIN.format("ipex") + "; it needs torch 2.8 and intel-extension-for-pytorch 2.8"),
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
