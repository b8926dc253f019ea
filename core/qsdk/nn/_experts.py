"""Stand-ins for transformers' fused experts."""

import torch
from torch import Tensor, nn

from qsdk._compat.torch import own_parameters
from qsdk._compat.transformers import Initialized, experts_activation
from qsdk._ops import matmul_experts
from qsdk._spec.weight import QuantizedWeight
from qsdk.nn._packed import PackedModule

_INNER = ("gate_up_proj", "gate_proj", "up_proj")


class QuantizedStack(PackedModule):
    """One projection of every expert: [E, N, K]."""

    def forward(self, input: Tensor, experts: Tensor, bias: Tensor | None = None) -> Tensor:
        return matmul_experts(input, self.qweight, experts, bias)


class QuantizedExperts(Initialized, nn.Module):
    """It starts with the dense module's parameters, and `hold` puts a stack in the place of each.

    The stacks are `down_proj`, and `gate_up_proj` or else `up_proj` with perhaps `gate_proj`.
    """

    def __init__(self, dense: nn.Module) -> None:
        super().__init__()
        self.num_experts, self.training = len(dense.get_parameter("down_proj")), dense.training
        own_parameters(self).update(own_parameters(dense))
        self._activate = experts_activation(dense)

    def hold(self, name: str, qweight: QuantizedWeight) -> QuantizedStack:
        own_parameters(self).pop("gate_up_proj" if name == "gate_proj" else name, None)
        self.add_module(name, stack := QuantizedStack._holding(qweight))
        return stack

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        def project(name: str, x: Tensor) -> Tensor:
            return getattr(self, name)(x, top_k_index, getattr(self, f"{name}_bias", None))

        inner = [project(name, hidden_states) for name in _INNER if hasattr(self, name)]
        activated = self._activate(inner[0] if len(inner) == 1 else torch.cat(inner, -1))
        weighted = project("down_proj", activated).float() * top_k_weights.unsqueeze(-1)
        return weighted.sum(-2).to(hidden_states.dtype)
