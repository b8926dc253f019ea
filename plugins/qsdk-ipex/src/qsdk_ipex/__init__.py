"""A CPU backend on Intel Extension for PyTorch (IPEX)."""

from importlib import metadata

import torch

from qsdk.backend import Backend, BackendInfo, hookimpl

PACKAGE = "intel-extension-for-pytorch"


def probe() -> str | None:
    """By version numbers alone: importing IPEX changes torch's autocast, and on another torch it crashes."""
    if not torch.__version__.startswith("2.8."):
        return (
            f"IPEX ended at torch 2.8, and this is torch {torch.__version__}; "
            "use the built-in cpu or xpu backend, or an environment with torch 2.8"
        )
    fix = f"run `pip install {PACKAGE}==2.8.0`"
    try:
        installed = metadata.version(PACKAGE)
    except metadata.PackageNotFoundError:
        return f"{PACKAGE} is not installed; {fix}"
    if not installed.startswith("2.8.") or "xpu" in installed:
        return f"{PACKAGE} {installed} is not the CPU release for torch 2.8; {fix}"
    return None


def load() -> Backend:
    from qsdk_ipex.backend import IpexBackend

    return IpexBackend()


@hookimpl
def qsdk_backends() -> list[BackendInfo]:
    return [BackendInfo(name="ipex", device_type="cpu", api_version=1, probe=probe, load=load)]
