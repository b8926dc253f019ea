"""A file holds only tensors and a config, so any other change to a loaded model would be lost in it."""

from typing import Any

from torch import nn
from torch.nn.utils.parametrize import type_before_parametrizations

from qsdk._compat.torch import own_children, own_parameters
from qsdk._compat.transformers import is_conv1d
from qsdk._errors import InvalidValueError
from qsdk._models.unpacking import is_packed
from qsdk.nn._corrected import CorrectedLinear
from qsdk.nn._experts import QuantizedExperts, QuantizedStack
from qsdk.nn._packed import PackedModule


def has_adapter(module: nn.Module) -> bool:
    """peft keeps what it wraps under one of two names."""
    return isinstance(module, CorrectedLinear) or not {"base_layer", "original_module"}.isdisjoint(own_children(module))


def _changed(what: str) -> InvalidValueError:
    return InvalidValueError(f"this model is not the one that its config describes, which others would build: {what}")


def check_unchanged(model: nn.Module, skeleton: nn.Module, place: str = "") -> None:
    """`skeleton` is what the model's config builds."""
    if has_adapter(model) or isinstance(skeleton, nn.Dropout):
        return
    kind = getattr(model, "_dense_class", None) or type_before_parametrizations(model)
    if not (issubclass(kind, type_before_parametrizations(skeleton)) or (is_packed(model) and kind is type(model))):
        raise _changed(f"{place} is a {kind.__name__}, and not a {type(skeleton).__name__}")
    ours, theirs = _shapes(model), _shapes(skeleton)
    for leaf in sorted(ours.keys() | theirs.keys()):
        is_added_bias = leaf == "bias" and leaf not in theirs  # some quantized checkpoints have one
        if ours.get(leaf) != theirs.get(leaf) and not is_added_bias:
            name = f"{place}.{leaf}".lstrip(".")
            raise _changed(f"{name} is {ours.get(leaf, 'missing')}, and not {theirs.get(leaf, 'absent')}")
    children, expected = _children(model), _children(skeleton)
    for name in sorted(children.keys() | expected.keys()):
        inner = f"{place}.{name}".lstrip(".")
        if name not in children:
            raise _changed(f"{inner} is missing")
        if name in expected:
            check_unchanged(children[name], expected[name], inner)
        elif list(children[name].parameters()) or isinstance(model, nn.ModuleList | nn.Sequential):
            raise _changed(f"{inner} was added")


def _children(module: nn.Module) -> dict[str, nn.Module]:
    own = own_children(module).items()
    return {name: child for name, child in own if child is not None and not isinstance(child, QuantizedStack)}


def _shapes(module: Any) -> dict[str, list[int]]:
    """Of its own parameters, as the dense module has them."""
    packed = module._packed_names() if isinstance(module, PackedModule) else ()
    own = own_parameters(module).items()
    shapes = {name: list(tensor.shape) for name, tensor in own if tensor is not None and name not in packed}
    if isinstance(module, QuantizedExperts):
        shapes |= {name: list(module.dense_shape(name)) for name in module.projections()}
    elif packed:
        transposed = is_conv1d(object.__new__(module._dense_class or nn.Linear))
        shapes["weight"] = list(module._format.shape[:: -1 if transposed else 1])
    return shapes
