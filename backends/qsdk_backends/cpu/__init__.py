"""Native kernels for the CPU."""

from qsdk.backend import BackendInfo, hookimpl
from qsdk_backends.cpu.backend import CpuBackend, probe


@hookimpl
def qsdk_backends() -> list[BackendInfo]:
    return [BackendInfo(name="cpu", device_type="cpu", api_version=1, probe=probe, load=CpuBackend)]
