"""Linear layers, embeddings and heads."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.linear import LinearMethodBase
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding
from vllm.model_executor.utils import set_weight_attrs

import qsdk
from qsdk_vllm.deferred import Deferred, Target
from qsdk_vllm.packing import Projection


def placeholder(shape: tuple[int, ...], dtype: torch.dtype, attributes: dict[str, Any]) -> nn.Parameter:
    """It takes no memory, on the device where the model is being built."""
    parameter = nn.Parameter(Deferred.of(Target(shape, dtype, torch.empty(0).device)), requires_grad=False)
    set_weight_attrs(parameter, attributes)
    return parameter


def retire(layer: nn.Module, name: str) -> None:
    """A placeholder stays for code that asks for the weight's dtype or device, but is no longer a parameter."""
    weight = getattr(layer, name).data
    delattr(layer, name)
    setattr(layer, name, weight)


class PackedLinearMethod(LinearMethodBase):
    def __init__(self, dense: Any) -> None:
        """`dense` is vLLM's own method, which gets the layer back if the checkpoint has it dense."""
        self._dense = dense

    def create_weights(
        self,
        layer: nn.Module,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        sizes = input_size_per_partition, output_partition_sizes, input_size, output_size, params_dtype
        self._create_dense = functools.partial(self._dense.create_weights, layer, *sizes, **attributes)
        shape = sum(output_partition_sizes), input_size_per_partition
        layer.weight = placeholder(shape, params_dtype, {"input_dim": 1, "output_dim": 0, **attributes})

    def fill(self, layer: Any, held: Callable[[Target], Projection | nn.Parameter]) -> None:
        if not isinstance(layer.weight, Deferred):  # the model has tied it to a dense one
            layer.quant_method = self._dense
            return
        target: Any = layer.weight.whole
        weight = held(target)
        if isinstance(weight, nn.Parameter):
            with torch.device("meta"):
                self._create_dense()
            vars(weight).update(vars(layer.weight))
            layer.weight, layer.quant_method = weight, self._dense
            return
        retire(layer, "weight")
        if isinstance(layer, ParallelLMHead) or not isinstance(layer, VocabParallelEmbedding):
            layer.projection = weight
            return
        part: Any = weight.parts[0]  # a table has no other
        layer.table, layer.use_fused_embedding = qsdk.nn.QuantizedEmbedding.from_qweight(part.qweight), False
        # Some models use it as their head. As no child, it gets no second copy in a vendor's layout.
        vars(layer)["projection"] = weight

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        out = layer.projection(x)
        return out if bias is None else out + bias

    def embedding(self, layer: Any, indices: Tensor) -> Tensor:
        return layer.table(indices)
