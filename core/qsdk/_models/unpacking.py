"""The way back: turns quantized layers into the dense ones that they stood for, in place."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from qsdk._compat.accelerate import rebind_hook
from qsdk._compat.torch import own_buffers, own_children, own_parameters
from qsdk._compat.transformers import is_conv1d
from qsdk._errors import InvalidValueError
from qsdk._spec.state import HEADER
from qsdk.nn._corrected import CorrectedLinear
from qsdk.nn._experts import QuantizedExperts, QuantizedStack
from qsdk.nn._packed import PackedModule

_OWN_ATTRIBUTES = (
    "_format", "_dtype", "_arrived", "_shortcut", "_header_seen", "_place", "_dense_class", "_tie", "_is_managed",
    "_activate", "_layout", "_low_ranks",
)  # fmt: skip
STACK_ORIGINS = "stack_origins"  # an attribute of experts that were packed
_EMBEDDING_DEFAULTS = ("max_norm", "norm_type", "scale_grad_by_freq", "sparse")


class Packed(NamedTuple):
    """What `unpack` took from a layer, and the names of the parameters that it gave."""

    kind: type[nn.Module]
    attributes: dict[str, Any]
    parameters: dict[str, Tensor]
    buffers: dict[str, Tensor]
    children: dict[str, nn.Module]
    dense_names: tuple[str, ...]


def is_packed(module: object) -> bool:
    """A stack counts only with the experts that hold it."""
    return isinstance(module, PackedModule | QuantizedExperts) and not isinstance(module, QuantizedStack)


@torch.inference_mode(False)
def unpack(layers: Iterable[Any], trainable: bool) -> list[Packed]:
    """Layers that shared a weight still do. Every weight is made before the first is put in place."""
    shared: dict[object, nn.Parameter] = {}

    def once(key: object, values: Callable[[], Tensor]) -> nn.Parameter:
        if key not in shared:
            shared[key] = nn.Parameter(values(), trainable)
        return shared[key]

    def dense_weights(layer: Any) -> dict[str, nn.Parameter]:
        if isinstance(layer, QuantizedExperts):
            headers = {name: id(getattr(stacks[0], HEADER)) for name, stacks in layer.projections().items()}
            return {name: once(key, functools.partial(layer.dense_values, name)) for name, key in headers.items()}
        transposed = is_conv1d(object.__new__(_dense_class(layer)))
        key = id(layer if isinstance(layer, CorrectedLinear) else getattr(layer, HEADER)), transposed
        return {
            "weight": once(key, lambda: layer._dense_weight().T.contiguous() if transposed else layer._dense_weight())
        }

    ready = [(layer, _dense_class(layer), dense_weights(layer)) for layer in dict.fromkeys(layers)]
    return [_become_dense(*each) for each in ready]


def unpack_with_tied(model: nn.Module, layers: Iterable[Any], trainable: bool) -> list[Packed]:
    """Those of these linear layers or embeddings that are packed, and all that share a weight with one."""
    headers = {getattr(layer, HEADER) for layer in layers if is_packed(layer)}
    sharers = (layer for layer in model.modules() if is_packed(layer) and getattr(layer, HEADER, None) in headers)
    return unpack(sharers, trainable)


def repack(layer: nn.Module, packed: Packed) -> None:
    """Undoes `unpack`, on the device and in the dtype that the layer has by now."""
    like, *_ = (own_parameters(layer).pop(name) for name in packed.dense_names)
    _put_first(layer, packed.parameters)
    own_buffers(layer).update(packed.buffers)
    own_children(layer).update(packed.children)
    vars(layer).update(packed.attributes)
    layer.__class__ = packed.kind
    rebind_hook(layer)
    layer.to(like.device, like.dtype)


def _dense_class(layer: Any) -> type[nn.Module]:
    if isinstance(layer, QuantizedExperts) and not layer._dense_class:
        raise InvalidValueError("these experts were pickled without their class; save_pretrained and load them first")
    return layer._dense_class or (nn.Embedding if isinstance(layer, nn.Embedding) else nn.Linear)


def _become_dense(layer: Any, kind: type[nn.Module], weights: dict[str, nn.Parameter]) -> Packed:
    def take(table: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
        return {name: table.pop(name) for name in names if name in table}

    experts = isinstance(layer, QuantizedExperts)
    if isinstance(layer, nn.Embedding):
        vars(layer).update({name: getattr(layer, name) for name in _EMBEDDING_DEFAULTS})
    if experts:
        vars(layer)[STACK_ORIGINS] = {name: getattr(layer, name)._origin for name in layer.stack_names()}
    parameters = take(own_parameters(layer), () if experts else layer._packed_names())
    buffers = take(own_buffers(layer), ("left", "right") if isinstance(layer, CorrectedLinear) else ())
    children = take(own_children(layer), layer.stack_names() if experts else ())
    packed = Packed(type(layer), take(vars(layer), _OWN_ATTRIBUTES), parameters, buffers, children, tuple(weights))
    _put_first(layer, weights)
    layer.__class__ = kind
    rebind_hook(layer)
    return packed


def _put_first(layer: nn.Module, parameters: dict[str, Any]) -> None:
    """An optimizer's saved state goes by the order of the parameters."""
    others = {**(own := own_parameters(layer))}
    own.clear()
    for name, parameter in parameters.items():
        own.update({name: parameter} | {bias: others[bias] for bias in others.keys() & {f"{name}_bias"}})
    own.update(others)
