"""Stand-ins for transformers' fused experts."""

from __future__ import annotations

import copy

import torch
from torch import Tensor, nn

from qsdk._ops import matmul_experts
from qsdk._spec.weight import QuantizedWeight
from qsdk.nn._packed import PackedModule


class QuantizedStack(PackedModule):
    """One projection of every expert: [E, N, K]."""

    def forward(self, input: Tensor, experts: Tensor, bias: Tensor | None = None) -> Tensor:
        return matmul_experts(input, self.qweight, experts, bias)


class QuantizedExperts(nn.Module):
    """It starts with the dense module's parameters, and `hold` puts a stack in the place of each.

    The stacks are `down_proj`, and `gate_up_proj` or else `up_proj` with perhaps `gate_proj`.
    """

    _is_hf_initialized = True

    def __init__(self, dense: nn.Module) -> None:
        super().__init__()
        self.num_experts, self.training = len(dense.get_parameter("down_proj")), dense.training
        self._parameters.update(dense._parameters)
        # The activation differs from model to model, so their own code runs it, on a copy with no weights.
        emptied = copy.copy(dense)
        emptied._parameters = {}
        self._activate = emptied._apply_gate if dense.has_gate else emptied.act_fn.forward  # type: ignore[union-attr]

    def hold(self, name: str, qweight: QuantizedWeight) -> QuantizedStack:
        self._parameters.pop("gate_up_proj" if name == "gate_proj" else name, None)
        self.add_module(name, stack := QuantizedStack._holding(qweight))
        return stack

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        def project(name: str, x: Tensor) -> Tensor:
            return getattr(self, name)(x, top_k_index, getattr(self, f"{name}_bias", None))

        inner = [
            project(name, hidden_states) for name in ("gate_up_proj", "gate_proj", "up_proj") if name in self._modules
        ]
        activated = self._activate(inner[0] if len(inner) == 1 else torch.cat(inner, -1))  # type: ignore[operator]
        weighted = project("down_proj", activated).float() * top_k_weights.unsqueeze(-1)
        return weighted.sum(-2).to(hidden_states.dtype)
