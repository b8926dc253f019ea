"""A draft is the model, roughly quantized. Calibration runs it, so the dense model is never needed whole."""

import dataclasses

from torch import nn

from qsdk._models.choosing import output_head
from qsdk._models.plan import Plan, Step
from qsdk._spec.schemes import scheme_format, scheme_like
from qsdk._spec.weight import QuantizedWeight

_ACTIVATIONS = "int8"  # for speed; its error is far below the weights'


def draft_plan(model: nn.Module, plan: Plan) -> Plan:
    """It has the same steps in the same order, and then the head, which a dense product would make slow."""
    head, steps = output_head(model), list(plan.steps)
    if head:
        weight = model.get_parameter(f"{head}.weight")
        if not any(model.get_parameter(step.keys[0]) is weight for step in steps):
            steps.append(Step((head,), scheme_format((weight.shape[0], weight.shape[1]), "int8"), weight.dtype))
    ends = {head, *(name for name, module in model.named_modules() if isinstance(module, nn.Embedding))}

    def rough(step: Step) -> Step:
        format = scheme_like(step.format, "nf4" if ends.isdisjoint(step.layers) else "int8")
        return dataclasses.replace(step, format=dataclasses.replace(format, activations=_ACTIVATIONS))

    return dataclasses.replace(plan, steps=tuple(map(rough, steps)))


def for_draft(weight: QuantizedWeight) -> QuantizedWeight:
    return QuantizedWeight(dataclasses.replace(weight.format, activations=_ACTIVATIONS), weight.tensors, weight.dtype)
