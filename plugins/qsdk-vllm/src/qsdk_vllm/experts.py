"""The experts of a mixture. vLLM routes the tokens, runs any shared expert, and adds up the ranks' results."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers import activation
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod
from vllm.model_executor.utils import set_weight_attrs

from qsdk_vllm.deferred import Target
from qsdk_vllm.linear import placeholder, retire
from qsdk_vllm.packing import Projection
from qsdk_vllm.releases import UnsupportedError

_PROJECTIONS = ("w13", "w2")  # vLLM's names: gate with up, and down


class PackedExpertsMethod(FusedMoEMethodBase):
    def create_weights(
        self,
        layer: nn.Module,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        self._sizes = num_experts, hidden_size, intermediate_size_per_partition, params_dtype
        self._attributes, inner = attributes, intermediate_size_per_partition
        shapes = (inner * (2 if self.moe.is_act_and_mul else 1), hidden_size), (hidden_size, inner)
        for name, (n, k) in zip(_PROJECTIONS, shapes, strict=True):
            layer.register_parameter(f"{name}_weight", placeholder((num_experts, n, k), params_dtype, attributes))
            if self.moe.has_bias:
                bias = nn.Parameter(torch.zeros(num_experts, n, dtype=params_dtype), requires_grad=False)
                set_weight_attrs(bias, attributes)
                layer.register_parameter(f"{name}_bias", bias)

    def get_fused_moe_quant_config(self, layer: nn.Module) -> None:
        """It is for vLLM's own kernels."""

    def fill(self, layer: Any, held: Callable[[Target], Projection | nn.Parameter]) -> None:
        targets = {name: getattr(layer, f"{name}_weight").whole for name in _PROJECTIONS}
        if not all(isinstance(held(target), Projection) for target in targets.values()):
            return self._hand_back(layer, targets, held)
        for name, target in targets.items():
            retire(layer, f"{name}_weight")
            layer.add_module(name, held(target))
        layer.activate = _activation(self.moe)
        return None

    def _hand_back(self, layer: Any, targets: dict[str, Target], held: Callable[[Target], Any]) -> None:
        """To vLLM's own method, for experts that the checkpoint has dense."""
        dense, (_, hidden, inner, _) = UnquantizedFusedMoEMethod(self.moe), self._sizes
        if dense.maybe_roundup_sizes(hidden, inner, self.moe.in_dtype, self.moe.moe_parallel_config) != (hidden, inner):
            raise UnsupportedError(f"{layer.layer_name} is dense, and vLLM's kernel pads it; pass --moe-backend triton")
        values = dict(layer.named_parameters(recurse=False))
        for name, target in targets.items():
            values[f"{name}_weight"] = weight if isinstance(weight := held(target), Tensor) else target.dense()
        with torch.device("meta"):
            dense.create_weights(layer, *self._sizes, **self._attributes)
        for name, empty in list(layer.named_parameters(recurse=False)):
            if empty.is_meta:
                parameter = nn.Parameter(values[name].data, requires_grad=False)
                vars(parameter).update(vars(empty))
                layer.register_parameter(name, parameter)
        layer.quant_method = dense

    def apply(self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **_: Any) -> Tensor:
        """No shape depends on the routing, so that a graph can hold it. Another rank's expert is run as expert 0."""
        chosen, present = topk_ids.long().clamp(min=0), topk_ids >= 0
        if layer.expert_map is not None:
            own = layer.expert_map[chosen].long()
            chosen, present = own.clamp(min=0), present & (own >= 0)
        weights = topk_weights.unsqueeze(-1)
        inputs = (x.unsqueeze(-2) * weights).to(x.dtype) if layer.apply_router_weight_on_input else x
        hidden = layer.w13(inputs, chosen)
        if self.moe.has_bias:
            hidden = hidden + layer.w13_bias[chosen]
        out = layer.w2(layer.activate(hidden), chosen).float()
        if self.moe.has_bias:
            out = out + layer.w2_bias[chosen]
        if not layer.apply_router_weight_on_input:
            out = out * weights
        return out.masked_fill(~present.unsqueeze(-1), 0).sum(-2).to(x.dtype)


def _activation(moe: Any) -> nn.Module:
    """vLLM's own layers, which each platform implements."""
    name, limit = moe.activation.value, moe.swiglu_limit
    clamped = functools.partial(activation.SiluAndMulWithClamp, limit)
    makers: dict[str, Callable[[], nn.Module]] = {
        "silu": activation.SiluAndMul if limit is None else clamped,
        "gelu": activation.GeluAndMul,
        "gelu_tanh": functools.partial(activation.GeluAndMul, "tanh"),
        "swigluoai": activation.SwigluOAIAndMul,
        "relu2_no_mul": activation.ReLUSquaredActivation,
    }
    if name not in makers:
        raise UnsupportedError(f"these experts have the activation {name}, and qsdk-vllm has only {', '.join(makers)}")
    return makers[name]()
