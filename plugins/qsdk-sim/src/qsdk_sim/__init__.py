"""A simulated accelerator. The device comes to exist only when someone asks for the backend by name."""

from qsdk.backend import Backend, BackendInfo, hookimpl

NAME = "sim"


def probe() -> str | None:
    from qsdk.testing import why_no_simulation

    return why_no_simulation(NAME)


def load() -> Backend:
    from qsdk_sim.backend import SimBackend

    return SimBackend()


def emulate() -> tuple[Backend, str]:
    backend = load()
    backend.activate()
    return backend, NAME


@hookimpl
def qsdk_backends() -> list[BackendInfo]:
    return [BackendInfo(name=NAME, device_type=NAME, api_version=1, probe=probe, load=load, emulate=emulate)]
