from pathlib import Path

import torch

from qsdk_backends._triton.backend import TritonBackend
from qsdk_backends._triton.gpu import Gpu


def nvidia_gpu(name: str, capability: int, units: int) -> Gpu:
    too_old = f"{name} is sm_{capability}, and the kernels need sm_75 or later" if capability < 75 else None
    return Gpu(name, f"sm_{capability}", units, bfloat16=capability >= 80, unsupported=too_old, ptx=capability >= 80)


class CudaBackend(TritonBackend):
    runtime = torch.cuda
    tile_file = Path(__file__).with_name("tiles.json")

    def inspect(self, index: int) -> Gpu:
        facts = self.runtime.get_device_properties(index)
        return nvidia_gpu(facts.name, 10 * facts.major + facts.minor, facts.multi_processor_count)
