"""Into a vendor's own layout and back."""

import dataclasses

from qsdk._dispatch.interface import Call, implements
from qsdk._dispatch.registry import registry
from qsdk._dispatch.selection import current
from qsdk._dispatch.support import refusal
from qsdk._spec.format import VendorLayout, dtype_name
from qsdk._spec.weight import QuantizedWeight


def prepare_weight(weight: QuantizedWeight) -> QuantizedWeight:
    """The weight in the layout of the backend that would serve it now."""
    if weight.device.type == "meta" or weight.format.experts:
        return weight
    entry = next(entry for entry in current().candidates(weight.device.type) if not entry.problem())
    if weight.format.layout and weight.format.layout.backend == entry.name:
        return weight
    weight = unprepare(weight)
    call = Call("prepare", weight.format, weight.dtype, 0, weight.device)
    if not implements(entry.backend, "prepare") or refusal(entry.backend, call):
        return weight
    tensors = entry.backend.prepare(weight)
    parts = tuple((name, tuple(tensor.shape), dtype_name(tensor.dtype)) for name, tensor in tensors.items())
    format = dataclasses.replace(weight.format, layout=VendorLayout(entry.name, parts))
    return QuantizedWeight(format, tensors, weight.dtype)


def unprepare(weight: QuantizedWeight) -> QuantizedWeight:
    if weight.format.layout is None:
        return weight
    tensors = registry().find(weight.format.layout.backend).backend.unprepare(weight)
    return QuantizedWeight(dataclasses.replace(weight.format, layout=None), tensors, weight.dtype)
