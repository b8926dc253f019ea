from pathlib import Path

import torch

from qsdk_backends._triton.backend import TritonBackend
from qsdk_backends._triton.gpu import Gpu

_WITH_MATRIX_UNITS = ("gfx90a", "gfx94", "gfx95", "gfx11", "gfx12")


def amd_gpu(name: str, architecture: str, units: int) -> Gpu:
    architecture = architecture.partition(":")[0]  # as in gfx942:sramecc+:xnack-
    too_old = f"{name} is {architecture}, and the kernels need CDNA 2 (gfx90a), RDNA 3 (gfx1100) or later"
    return Gpu(name, architecture, units, unsupported=None if architecture.startswith(_WITH_MATRIX_UNITS) else too_old)


class RocmBackend(TritonBackend):
    runtime = torch.cuda
    tile_file = Path(__file__).with_name("tiles.json")

    def inspect(self, index: int) -> Gpu:
        facts = self.runtime.get_device_properties(index)
        return amd_gpu(facts.name, facts.gcnArchName, facts.multi_processor_count)
