"""The bytes that the npu backend's torch calls read and write, for each weight of a one-row product.

It counts on the emulated device, and times nothing: QSDK_NPU_EMULATE=1 python benchmarks/npu_traffic.py
"""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import qsdk
from qsdk._ops.operators import LINEAR

SIDE = 2048


class Traffic(TorchDispatchMode):
    bytes = launches = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if not op.is_view and "empty" not in str(op) and "unsafe_view" not in str(op):
            self.bytes += sum(leaf.nbytes for leaf in tree_leaves((args, result)) if isinstance(leaf, torch.Tensor))
            self.launches += 1
        return result


def show(name: str, weight: qsdk.QuantizedWeight, dtype: torch.dtype = torch.bfloat16) -> None:
    x = torch.ones(1, SIDE, dtype=dtype, device="npu")
    with Traffic() as traffic:
        LINEAR.run(LINEAR, x, weight, None)  # below the op, which would hide its kernels
    held = 8 * weight.nbytes / SIDE**2
    print(f"{name:28}{traffic.bytes / SIDE**2:6.1f} bytes in {traffic.launches:2} launches; {held:.1f} bits held")


dense = torch.randn(SIDE, SIDE).bfloat16()
qsdk.set_backend("npu")
nf4, int4 = (qsdk.quantize(dense, scheme).to("npu") for scheme in ("nf4", "int4"))
show("nf4, decoded in float32", nf4, torch.float32)
show("nf4", qsdk.prepare(nf4))
show("nf4, offloaded", nf4)
show("nf4, int8 activations", qsdk.prepare(nf4, activations="int8"))
show("int4", qsdk.prepare(int4))
show("int4, offloaded", int4)
