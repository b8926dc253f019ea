"""A model's weights by their names, which a decoder takes one by one."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from qsdk._engine.traits import Unsupported
from qsdk._spec.format import FLOAT_DTYPES
from qsdk._spec.steps import Projection
from qsdk._spec.weight import QuantizedWeight

Weights = Mapping[str, QuantizedWeight | Tensor]  # by the names in transformers' state dict
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
LAYER_EMBEDDING = "model.embed_tokens_per_layer.weight"
CHOICE_BIAS, BLOCK_SCALE = BUFFERS = "e_score_correction_bias", "layer_scalar"  # the weights that are no parameters


class Supply:
    """Each must have the shape that the config calls for."""

    def __init__(self, weights: Weights) -> None:
        self.left, self.taken = dict(weights), list[str]()
        if EMBEDDING not in weights or weights[EMBEDDING].dtype not in FLOAT_DTYPES:
            raise Unsupported("it has no embedding in a dtype that qsdk runs")
        self.dtype = weights[EMBEDDING].dtype

    def has(self, module: str) -> bool:
        return f"{module}.weight" in self.left or module in self.left

    def take(self, name: str, *shape: int) -> Any:
        if name not in self.left:
            raise Unsupported(f"it has no {name}")
        if tuple(self.left[name].shape) != shape:
            raise Unsupported(f"{name} is not as the config has it")
        self.taken.append(name)
        return self.left.pop(name)

    def dense(self, name: str, *shape: int) -> Tensor:
        if not isinstance(tensor := self.take(name, *shape), Tensor):
            raise Unsupported(f"{name} is packed")
        return tensor

    def projection(self, module: str, *shape: int, bias: bool = False, any_dtype: bool = False) -> Projection:
        """A dense stack is a parameter itself, and a stack's bias is beside it. Any packed weight may have one."""
        weight = self.take(module if module in self.left else f"{module}.weight", *shape)
        name = f"{module}_bias" if len(shape) == 3 else f"{module}.bias"
        has_bias = bias or (name in self.left and isinstance(weight, QuantizedWeight))
        projection = Projection(weight, self.dense(name, *shape[:-1]) if has_bias else None)
        dense = (part for part in (projection.weight, projection.bias) if isinstance(part, Tensor))
        if not any_dtype and any(part.dtype != self.dtype for part in dense):
            raise Unsupported(f"{module} is not of the embedding's dtype")
        return projection
