"""A draft is the model, roughly quantized. Calibration runs it, so the dense model is never needed whole."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from qsdk._calibration.batches import Batch, evaluating
from qsdk._models.choosing import output_head
from qsdk._models.plan import Plan, Step
from qsdk._ops.quantizer import quantize_as
from qsdk._spec.schemes import scheme_format, scheme_like
from qsdk._spec.weight import QuantizedWeight
from qsdk.nn._packed import PackedModule

Read = Callable[[Step], Tensor]  # a step's dense weight, as its model would hold it
_ACTIVATIONS = "int8"  # for speed; its error is far below the weights'
_MASSIVE = 4  # times the median token's size
_MOST_SHARPENED, _LEAST_ROOM = 0.1, 2**27  # of the weights, but at least so many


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


def layers_of(draft: nn.Module, plan: Plan) -> dict[Step, list[PackedModule]]:
    """Without the steps that have no weight yet, as a new head has not."""

    def packed(step: Step) -> list[PackedModule]:
        modules = dict.fromkeys(functools.reduce(getattr, name.split("."), draft) for name in step.layers)
        return [module for module in modules if isinstance(module, PackedModule)]

    return {step: modules for step in plan.steps if (modules := packed(step))}


def dense_of(step: Step, read: Read, layer: PackedModule) -> Tensor:
    """As [N, K], where the layer is."""
    dense = read(step).detach().to(layer.qweight.device, step.dtype)
    return dense.mT if step.transposed else dense


@torch.inference_mode(False)
@torch.no_grad()
def sharpen(draft: nn.Module, plan: Plan, read: Read, probe: Batch) -> None:
    """Gives 8 bits to the layers at which some tokens are far larger than the rest.

    Many models give their first token activations in the thousands, and cancel them near the end. At 4 bits they may
    not cancel. The draft then writes nonsense after that token, and takes those layers for ones that do not matter.
    """
    layers = layers_of(draft, plan)
    excess = dict.fromkeys(layers, 0.0)

    def watch(step: Step, _: nn.Module, arguments: tuple[Any, ...], out: Any) -> None:
        for tensor in (*arguments[:1], out):
            if isinstance(tensor, Tensor) and tensor.is_floating_point() and tensor.numel():
                sizes = tensor.reshape(-1, tensor.shape[-1]).float().norm(dim=1)
                excess[step] = max(excess[step], (sizes.max() / sizes.median()).nan_to_num(0, 0).item())

    with contextlib.ExitStack() as stack, evaluating(draft):
        for step, modules in layers.items():
            for module in modules:
                stack.enter_context(module.register_forward_hook(functools.partial(watch, step)))
        probe.run(draft)
    room = max(_LEAST_ROOM, _MOST_SHARPENED * sum(math.prod(step.format.sizes) for step in layers))
    for step in sorted(layers, key=excess.__getitem__, reverse=True):
        if excess[step] >= _MASSIVE and (size := math.prod(step.format.sizes)) <= room:
            room -= size
            weight = for_draft(quantize_as(dense_of(step, read, layers[step][0]), scheme_like(step.format, "int8")))
            for layer in layers[step]:
                layer.qweight = weight
