"""WebGPU. Tensors stay on the host, so qsdk uses this backend only when it is asked for by name."""

from qsdk.backend import Backend, BackendInfo, hookimpl


def probe() -> str | None:
    from qsdk_webgpu.device import find_adapter

    return None if find_adapter() else "wgpu finds no Vulkan, Metal or Direct3D 12 driver"


def load() -> Backend:
    from qsdk_webgpu.backend import WebGpuBackend

    return WebGpuBackend()


@hookimpl
def qsdk_backends() -> list[BackendInfo]:
    return [BackendInfo(name="webgpu", device_type="cpu", api_version=1, probe=probe, load=load)]
