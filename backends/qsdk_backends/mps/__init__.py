"""Metal kernels for Apple GPUs."""

import torch

from qsdk.backend import Backend, BackendInfo, hookimpl


def _probe() -> str | None:
    from qsdk_backends.mps.probe import probe

    return probe()


def _load() -> Backend:
    from qsdk_backends.mps.backend import MpsBackend

    return MpsBackend(torch.mps.compile_shader)


def _emulate() -> tuple[Backend, str]:
    from qsdk_backends.mps.emulator import EmulatedBackend

    return EmulatedBackend(), "cpu"


@hookimpl
def qsdk_backends() -> list[BackendInfo]:
    return [BackendInfo(name="mps", device_type="mps", api_version=1, probe=_probe, load=_load, emulate=_emulate)]
