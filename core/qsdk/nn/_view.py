"""A layer's `.weight`: it looks like the dense matrix, costs nothing until read, and cannot be written."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from qsdk._compat.torch import make_wrapper, pytree, schema_of, without_subclasses
from qsdk._compat.transformers import Initialized
from qsdk._errors import ReadOnlyError
from qsdk._ops import dequantize, embedding, linear
from qsdk._spec.weight import QuantizedWeight


def read_only(place: str) -> ReadOnlyError:
    return ReadOnlyError(
        f"the weight of {place} is read-only: it is decoded on demand, so a write would be lost; assign "
        "layer.qweight = qsdk.quantize(new_weight, ...), or make the layer dense with qsdk.dequantize_model(layer)"
    )


class WeightView(Initialized, Tensor):
    _source: QuantizedWeight | Tensor  # a tensor, for a view of the view
    _place: str

    @staticmethod
    def __new__(cls: type[WeightView], source: QuantizedWeight | Tensor, place: str) -> WeightView:
        strides = source.stride() if isinstance(source, Tensor) else None
        view = make_wrapper(cls, source.shape, strides, dtype=source.dtype, device=source.device)
        view._source, view._place = source, place
        return view

    def __init__(self, source: QuantizedWeight | Tensor, place: str) -> None:
        pass

    def shows(self, weight: QuantizedWeight) -> bool:
        own = self._source.tensors if isinstance(self._source, QuantizedWeight) else {}
        return all(own.get(name) is tensor for name, tensor in weight.tensors.items())

    def _values(self) -> Tensor:
        return self._source if isinstance(self._source, Tensor) else dequantize(self._source)

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.nn.functional.linear and len(args) > 1:
            x, weight, *bias = args
            if isinstance(weight, cls) and isinstance(weight._source, QuantizedWeight):
                return linear(x, weight._source, *bias, **kwargs)
        if func is torch.nn.functional.embedding and kwargs.get("max_norm") is None:
            indices, weight, *_ = args
            if isinstance(weight, cls) and isinstance(weight._source, QuantizedWeight):
                return embedding(indices, weight._source)
        if func in _OUTSIDE_DISPATCH:
            return func(args[0]._values(), *args[1:], **kwargs)
        if func == Tensor.data.__set__:  # type: ignore[attr-defined]
            if isinstance(args[0], cls):
                raise read_only(args[0]._place)
            return func(args[0], args[1]._values())
        with without_subclasses():
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        for index, argument in enumerate(schema_of(func).arguments):
            if argument.alias_info and argument.alias_info.is_write:
                value = args[index] if index < len(args) else kwargs.get(argument.name)
                for view in (leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, cls)):
                    raise read_only(view._place)
        if func in (torch.ops.aten.detach.default, torch.ops.aten.alias.default):
            return cls(args[0]._source, args[0]._place)
        plain_args, plain_kwargs = pytree.tree_map_only(cls, cls._values, (args, kwargs))
        result = func(*plain_args, **plain_kwargs)
        # A write through a slice or a transpose would be lost just the same.
        aliases = func.is_view and isinstance(args[0], cls) and func.overloadpacket not in _MAY_COPY
        return pytree.tree_map_only(Tensor, lambda alias: cls(alias, args[0]._place), result) if aliases else result

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return copy.deepcopy(self._values(), memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._values().__reduce_ex__(protocol)


_OUTSIDE_DISPATCH = (Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__repr__, Tensor.__dlpack__)
# Their schemas allow an alias, and under inference mode they arrive whole, even when they copy.
_MAY_COPY = (torch.ops.aten.to, torch.ops.aten.contiguous)
