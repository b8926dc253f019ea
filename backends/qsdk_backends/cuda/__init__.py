"""NVIDIA GPUs, on the shared Triton kernels."""

import torch

from qsdk.backend import Backend, BackendInfo, hookimpl
from qsdk_backends import _triton


def probe() -> str | None:
    if torch.version.hip:
        return "this is a ROCm build of torch, whose cuda devices the rocm backend serves"
    if not torch.version.cuda:
        return f"torch {torch.__version__} was built without CUDA; install a CUDA build of torch"
    if not torch.cuda.is_available():
        return "torch finds no NVIDIA GPU; check nvidia-smi and CUDA_VISIBLE_DEVICES"
    return _triton.why_no_launch("triton")


def load() -> Backend:
    from qsdk_backends.cuda.backend import CudaBackend

    return CudaBackend()


def emulate() -> tuple[Backend, str]:
    _triton.start_interpreter()
    from qsdk_backends.cuda.backend import CudaBackend, nvidia_gpu

    capability = int(_triton.emulated_architecture("sm_90").removeprefix("sm_"))
    return CudaBackend(nvidia_gpu("Triton's interpreter", capability, units=132)), "cpu"


@hookimpl
def qsdk_backends() -> list[BackendInfo]:
    return [BackendInfo(name="cuda", device_type="cuda", api_version=1, probe=probe, load=load, emulate=emulate)]
