"""Intel GPUs, on oneDNN's int4 product and the shared Triton kernels."""

import torch

from qsdk.backend import Backend, BackendInfo, hookimpl
from qsdk_backends import _triton


def probe() -> str | None:
    if not getattr(torch.version, "xpu", None):
        return f"torch {torch.__version__} was built without XPU; install an XPU build of torch"
    if not torch.xpu.is_available():
        return "torch finds no Intel GPU; check the Level Zero driver and ZE_AFFINITY_MASK"
    return _triton.why_no_launch("triton-xpu")


def load() -> Backend:
    from qsdk_backends.xpu.backend import XpuBackend

    return XpuBackend()


def emulate() -> tuple[Backend, str]:
    _triton.start_interpreter()
    from qsdk_backends._triton.gpu import Gpu
    from qsdk_backends.xpu import stand_in
    from qsdk_backends.xpu.backend import XpuBackend

    stand_in.install()
    return XpuBackend(Gpu("Triton's interpreter", "xe", units=64)), "cpu"


@hookimpl
def qsdk_backends() -> list[BackendInfo]:
    return [BackendInfo(name="xpu", device_type="xpu", api_version=1, probe=probe, load=load, emulate=emulate)]
