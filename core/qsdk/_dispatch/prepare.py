"""Into a vendor's own layout or memory, and back."""

import dataclasses

from qsdk._dispatch.interface import Call, implements, refusal
from qsdk._dispatch.residence import keeper, kept_by, would_keep
from qsdk._dispatch.selection import current
from qsdk._spec.format import dtype_name
from qsdk._spec.handling import VendorLayout
from qsdk._spec.weight import QuantizedWeight, in_spec_layout


def prepare_weight(weight: QuantizedWeight) -> QuantizedWeight:
    """The weight in the layout of the backend that would serve it now."""
    if (entry := keeper()) and would_keep(entry, weight):
        return kept_by(entry, weight)
    if weight.format.is_resident:
        weight = in_spec_layout(weight)
    if weight.device.type == "meta" or weight.format.experts:
        return weight
    entry = next(entry for entry in current().candidates(weight.device.type) if not entry.problem())
    if weight.format.layout and weight.format.layout.backend == entry.name:
        return weight
    weight = in_spec_layout(weight)
    call = Call("prepare", weight.format, weight.dtype, 0, weight.device)
    if not implements(entry.backend, "prepare") or refusal(entry.backend, call):
        return weight
    tensors = entry.backend.prepare(weight)
    parts = tuple((name, tuple(tensor.shape), dtype_name(tensor.dtype)) for name, tensor in tensors.items())
    format = dataclasses.replace(weight.format, layout=VendorLayout(entry.name, parts))
    return QuantizedWeight(format, tensors, weight.dtype)
