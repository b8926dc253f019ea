"""A merge makes its layer dense. Quantizing the sum would round away most of what an adapter has learned."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from peft.tuners.tuners_utils import BaseTuner, BaseTunerLayer
from torch import nn

from qsdk._compat.peft import UNLOAD
from qsdk._errors import warn
from qsdk._integrations.owners import is_ours, settle
from qsdk._integrations.patching import around, patch
from qsdk._models.packed import has_packed
from qsdk._models.unpacking import Packed, is_packed, repack, unpack
from qsdk.nn._corrected import CorrectedLinear
from qsdk.nn._packed import PackedModule

_BEFORE = "before_merging"  # an attribute of the dense layer, until the adapters are unmerged or unloaded
_NOTICE = (
    "the merged layers are now dense, because quantizing them again would round away much of the update; "
    "qsdk.quantize_model(model, 'int8') packs them with little loss, and unmerged adapters lose nothing"
)


class _Before(NamedTuple):
    packed: Packed
    merged: set[tuple[str, str]]  # several tuner layers may wrap one base


def holder(layer: Any) -> Any:
    """The module that has a tuner layer's weight: its base, or this rank's piece of that."""
    base = layer.get_base_layer()
    return getattr(base, "piece", base)


def _merge(original: Any, layer: Any, *arguments: Any, **options: Any) -> Any:
    if is_packed(base := holder(layer)):
        vars(base)[_BEFORE] = _Before(unpack([base], trainable=False)[0], set())
    return _keeping_track(original, layer, *arguments, **options)


def _keeping_track(original: Any, layer: Any, *arguments: Any, **options: Any) -> Any:
    """Once nothing is merged, the packed weight comes back. Subtracting the update would leave its roundings."""
    base = holder(layer)
    before: _Before | None = vars(base).pop(_BEFORE, None)  # taken, so that a method that this one calls passes by
    if before is None:
        return original(layer, *arguments, **options)
    try:
        return original(layer, *arguments, **options)
    finally:
        key = type(layer).__name__, getattr(layer, "parameter_name", "")
        if layer.merged and key not in before.merged:
            warn(_NOTICE)
        (before.merged.add if layer.merged else before.merged.discard)(key)
        if before.merged:
            vars(base)[_BEFORE] = before
        else:
            repack(base, before.packed)


def forget_merge(base: nn.Module) -> None:
    """For a weight that has changed in a way that no unmerging undoes."""
    vars(base).pop(_BEFORE, None)


@around(BaseTuner, UNLOAD)
def _unload(original: Any, tuner: Any, *arguments: Any, **options: Any) -> Any:
    model = original(tuner, *arguments, **options)
    if corrected := [module for module in model.modules() if isinstance(module, CorrectedLinear)]:
        warn("the adapter's start was taken out of its layers, which are now dense; qsdk.quantize_model packs them")
        unpack(corrected, trainable=False)
    merged = [vars(module).pop(_BEFORE) for module in model.modules() if _BEFORE in vars(module)]
    if merged or corrected or is_ours(model) or has_packed(model):
        settle(model)
    return model


def amend_layer_class(kind: type) -> None:
    for name, wrapper in (("merge", _merge), ("unmerge", _keeping_track)):
        if name in vars(kind):
            around(kind, name)(wrapper)


def _descendants(kind: type) -> Iterator[type]:
    subclass: type
    for subclass in kind.__subclasses__():
        yield subclass
        yield from _descendants(subclass)


for _kind in set(_descendants(BaseTunerLayer)):
    amend_layer_class(_kind)


def _weight(layer: Any, usual: Any = BaseTunerLayer.weight.fget) -> Any:
    """peft takes `qweight` for the packed tensor of another library."""
    return holder(layer).weight if isinstance(holder(layer), PackedModule) else usual(layer)


patch(BaseTunerLayer, "weight", property(_weight))
