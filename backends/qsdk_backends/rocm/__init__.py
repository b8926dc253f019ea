"""AMD GPUs, on the shared Triton kernels. A ROCm build of torch calls them cuda devices."""

import torch

from qsdk.backend import Backend, BackendInfo, hookimpl
from qsdk_backends import _triton


def probe() -> str | None:
    if not torch.version.hip:
        return f"torch {torch.__version__} was built without ROCm; install a ROCm build of torch"
    if not torch.cuda.is_available():
        return "torch finds no AMD GPU; check rocminfo, access to /dev/kfd and HIP_VISIBLE_DEVICES"
    return _triton.why_no_launch("triton-rocm")


def load() -> Backend:
    from qsdk_backends.rocm.backend import RocmBackend

    return RocmBackend()


def emulate() -> tuple[Backend, str]:
    _triton.start_interpreter()
    from qsdk_backends.rocm.backend import RocmBackend, amd_gpu

    return RocmBackend(amd_gpu("Triton's interpreter", _triton.emulated_architecture("gfx942"), units=304)), "cpu"


@hookimpl
def qsdk_backends() -> list[BackendInfo]:
    return [BackendInfo(name="rocm", device_type="cuda", api_version=1, probe=probe, load=load, emulate=emulate)]
