"""The Ascend NPU backend, on torch-npu."""

import os

from qsdk.backend import Backend, BackendInfo, hookimpl

NAME = "npu"


def _wants_emulator() -> bool:
    return os.environ.get("QSDK_NPU_EMULATE") == "1"


def probe() -> str | None:
    if _wants_emulator():
        from qsdk.testing import why_no_simulation

        return why_no_simulation(NAME)
    from qsdk_npu.runtime import why_unavailable

    return why_unavailable()


def load() -> Backend:
    if _wants_emulator():
        from qsdk_npu.emulator import EmulatedBackend

        return EmulatedBackend()
    from qsdk_npu.backend import NpuBackend
    from qsdk_npu.runtime import chip_name

    return NpuBackend(chip_name())


def emulate() -> tuple[Backend, str]:
    from qsdk_npu.emulator import EmulatedBackend

    backend = EmulatedBackend()
    backend.activate()
    return backend, NAME


@hookimpl
def qsdk_backends() -> list[BackendInfo]:
    return [BackendInfo(name=NAME, device_type=NAME, api_version=1, probe=probe, load=load, emulate=emulate)]
