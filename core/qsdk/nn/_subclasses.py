"""Quantized layers that keep the `forward` of a dense subclass, such as an embedding that scales its rows."""

import functools
from typing import Any

from torch import nn

from qsdk._compat.transformers import Uninitialized, is_conv1d, is_linear_by_another_name
from qsdk.nn._packed import PackedModule


def has_own_forward(layer: nn.Module) -> bool:
    usual = type(layer).forward in (nn.Linear.forward, nn.Embedding.forward)
    return not (usual or is_conv1d(layer) or is_linear_by_another_name(type(layer)))


@functools.cache
def combined(dense: type[nn.Module], packed: type[PackedModule]) -> Any:
    """In this class `super().forward` is the quantized layer's, and `self.weight` its view."""

    def reduce(layer: PackedModule, protocol: int) -> tuple[Any, ...]:
        return _blank, (dense, packed), layer.__getstate__()

    members = {"__module__": __name__, "__reduce_ex__": reduce, "reset_parameters": packed.reset_parameters}
    return type(f"Quantized{dense.__name__}", (Uninitialized, dense, packed), members)


def _blank(dense: Any, packed: Any) -> PackedModule:
    return object.__new__(combined(dense, packed))
