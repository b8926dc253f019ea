"""The cpu backend, with its library in a process under qemu. ci/cpu_builds.py installs this as the plugin `arm`."""

import os
import shlex
import struct
import subprocess
import threading
from typing import Any

import torch
from torch import Tensor

from qsdk.backend import Backend, BackendInfo, QuantizedWeight, hookimpl
from qsdk_backends.cpu import calls
from qsdk_backends.cpu.backend import CpuBackend


class Remote:
    """Stands in for `Library`."""

    emulated, threaded = True, False

    def __init__(self) -> None:
        command = shlex.split(os.environ["QSDK_ARM_DRIVER"])
        self._process: Any = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self._process.stdout is not None
        self.isas = self._process.stdout.readline().decode().split()
        self.lock = threading.Lock()
        self.buffers: list[Tensor] = []

    def run(self, call: bytes) -> int:
        views = [tensor.detach().view(-1).view(torch.uint8) for tensor in self.buffers]
        pieces = (struct.pack("QQ", view.data_ptr(), len(view)) + view.numpy().tobytes() for view in views)
        self.buffers = []
        self._process.stdin.write(b"".join([call, struct.pack("Q", len(views)), *pieces]))
        self._process.stdin.flush()
        if not (reply := self._process.stdout.read(1 + len(views[-1]))):
            raise RuntimeError(f"the Arm process died with status {self._process.wait()}")
        views[-1].copy_(torch.frombuffer(bytearray(reply[1:]), dtype=torch.uint8))
        return reply[0]


class ArmBackend(CpuBackend):
    # Addresses mean nothing to another process.
    bind, matmul_experts = Backend.bind, Backend.matmul_experts  # type: ignore[assignment]
    new_cache, new_state = Backend.new_cache, Backend.new_state  # type: ignore[assignment]
    bind_decoder = Backend.bind_decoder  # type: ignore[assignment]

    def __init__(self) -> None:
        self._remote: Any = Remote()
        super().__init__(self._remote)  # type: ignore[arg-type]

    def _run(
        self, operation: int, weight: QuantizedWeight, rows: int, x: Tensor, bias: Tensor | None, out: Tensor
    ) -> Tensor:
        lattice = getattr(weight.format, "lattice", "")
        points = torch.frombuffer(calls.points(lattice), dtype=torch.int32) if lattice else None
        with self._remote.lock:
            self._remote.buffers = [t for t in (*weight.tensors.values(), points, x, bias, out) if t is not None]
            return super()._run(operation, weight, rows, x, bias, out)


@hookimpl
def qsdk_backends() -> list[BackendInfo]:
    return [BackendInfo(name="arm", device_type="cpu", api_version=1, load=ArmBackend)]
