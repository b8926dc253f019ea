import dataclasses
from collections import Counter
from typing import TypeVar

from torch import nn

from qsdk._dispatch.prepare import prepare_weight
from qsdk._dispatch.residence import keeper
from qsdk._errors import InvalidTypeError, public
from qsdk._memory import release_freed_memory
from qsdk._models.packed import packed_layers
from qsdk._spec.handling import check_activations
from qsdk._spec.weight import QuantizedWeight, in_spec_layout
from qsdk.nn import QuantizedLinear

Target = TypeVar("Target", bound=nn.Module | QuantizedWeight)


@public
def prepare(target: Target, *, activations: str | None = None) -> Target:
    """Puts a weight, or in place a model's layers, in the layout of the backend that will serve them.

    Only some vendors' libraries have a layout of their own, and only some devices a memory that torch does not know.
    Elsewhere nothing changes. Saving, moving and any other backend still get the spec's layout.

    activations: "int8" lets kernels round their inputs to 8 bits, for speed at a looser error bound, and "float"
    takes that back. "exact" also refuses the fine rounding that some hardware makes; see `explain`. None leaves it
    as it is. The choice is not saved.
    """
    if activations is not None:
        check_activations(activations)
    if isinstance(target, QuantizedWeight):
        weight: QuantizedWeight = target
        if activations is not None and activations != weight.format.activations:
            weight = in_spec_layout(weight)
            format = dataclasses.replace(weight.format, activations=activations)
            weight = QuantizedWeight(format, weight.tensors, weight.dtype)
        return prepare_weight(weight)  # type: ignore[return-value]
    if not isinstance(target, nn.Module):
        raise InvalidTypeError(f"prepare takes a QuantizedWeight or a model, not {type(target).__name__}")
    layers = dict.fromkeys(layer for _, layer in packed_layers(target))
    users = Counter(id(layer.format) for layer in layers)  # tied layers share their header too
    for layer in layers:
        layer._note_tie()  # a loader may have filled it behind its back
    for layer in layers:
        if activations is not None:
            layer._allow(activations)
        layer._settle()
        # A tied weight stays one copy. An offloaded one is on meta, where nothing is prepared.
        if isinstance(layer, QuantizedLinear) and users[id(layer.format)] == 1 and not keeper(layer.qweight.device):
            weight = layer.qweight
            if (prepared := prepare_weight(weight)) is not weight:
                layer._hold(prepared)
    release_freed_memory()  # a load ends here
    return target
