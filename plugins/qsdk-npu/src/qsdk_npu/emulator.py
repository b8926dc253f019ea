"""The backend on a simulated device, with a stand-in for Ascend's operator. It needs no torch-npu."""

import functools

import torch

from qsdk.testing import simulate_device
from qsdk_npu import stand_in
from qsdk_npu.backend import NpuBackend


class EmulatedBackend(NpuBackend):
    emulated = True

    def __init__(self) -> None:
        super().__init__("Ascend910B1")

    def activate(self) -> None:
        _start()

    def describe(self) -> str:
        return f"an emulated {self.chip}"


@functools.cache  # which also keeps the library, and so its operator, alive
def _start() -> torch.library.Library:
    simulate_device("npu")
    library = torch.library.Library("npu", "FRAGMENT")
    library.impl(library.define(stand_in.SCHEMA), stand_in.weight_quant_batchmatmul, "PrivateUse1")
    return library
