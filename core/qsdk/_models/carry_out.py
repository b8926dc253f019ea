"""Carries a plan out: puts quantized layers in the place of dense ones."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from qsdk._compat.accelerate import rebind_hook
from qsdk._compat.torch import claim_hooks, own_parameters, take_over
from qsdk._errors import concerning
from qsdk._models.plan import Plan, Step
from qsdk._progress import track
from qsdk._spec.weight import QuantizedWeight, empty_weight
from qsdk.nn import QuantizedEmbedding, QuantizedLinear
from qsdk.nn._experts import QuantizedExperts
from qsdk.nn._subclasses import combined, has_own_forward


def carry_out(model: nn.Module, plan: Plan, progress: str | None = None) -> None:
    """A layer whose weight is still in a file, or on the meta device, is left empty for a loader to fill.

    Every weight is made before the first is put in place, so a failure leaves the model as it was.
    """
    weights = [
        empty_weight(step.format, step.dtype, "meta") if step.source else pack(step, model.get_parameter(step.keys[0]))
        for step in track(plan.steps, progress)
    ]
    for step, weight in zip(plan.steps, weights, strict=True):
        names = _replaced(step)
        for name, twin in zip(names, stand_ins(step, [*map(model.get_submodule, names)], weight), strict=True):
            _put(model, name, twin)


@contextlib.contextmanager
def carried_out(model: nn.Module, plan: Plan) -> Iterator[None]:
    """For a while. Then the very modules that the model had are back in their places."""
    before = {name: model.get_submodule(name) for step in plan.steps for name in _replaced(step)}
    try:
        carry_out(model, plan)
        yield
    finally:
        for name, module in before.items():
            _put(model, name, module)
            claim_hooks(module)


def _replaced(step: Step) -> Sequence[str]:
    return [name.rpartition(".")[0] for name in step.layers] if step.format.experts else step.layers


def _put(model: nn.Module, name: str, twin: nn.Module) -> None:
    """A module may keep a plain list of the layers within it too, and call them from that."""
    *path, leaf = name.split(".")
    owners, dense = [*itertools.accumulate(path, nn.Module.get_submodule, initial=model)], model.get_submodule(name)
    owners[-1].register_module(leaf, twin)
    for attributes, key, held in [(vars(owner), *pair) for owner in owners for pair in vars(owner).items()]:
        if type(held) is list:
            held[:] = (twin if item is dense else item for item in held)
        elif type(held) is tuple and any(item is dense for item in held):
            attributes[key] = tuple(twin if item is dense else item for item in held)
        elif type(held) is dict and not key.startswith("_"):
            held.update({place: twin for place, item in held.items() if item is dense})


def pack(step: Step, dense: Tensor) -> QuantizedWeight:
    with concerning(f"cannot quantize {step.layers[0]}"):
        return step.packer(dense.mT if step.transposed else dense, step.format)


def stand_ins(step: Step, layers: Sequence[Any], weight: QuantizedWeight) -> list[Any]:
    """Quantized twins of layers that share one weight. They share it too, and keep all else that they had."""
    twins: dict[nn.Module, Any] = {}
    first = None
    for dense in dict.fromkeys(layers):
        place = step.layers[layers.index(dense)]
        if step.format.experts:  # an earlier step may have packed another of its stacks
            twins[dense] = dense if isinstance(dense, QuantizedExperts) else QuantizedExperts(dense)
            holder = twins[dense].hold(place.rpartition(".")[2], weight)
        else:
            twins[dense] = holder = _twin(dense, weight, step.adds_bias and not twins)
        first = first or holder
        holder.format, holder._place, holder._origin = first.format, place, step.origin
        weight = holder.qweight  # now made of parameters, which the next twin takes as they are
    return [twins[dense] for dense in layers]


def _twin(dense: Any, weight: QuantizedWeight, adds_bias: bool) -> Any:
    twin: Any
    if isinstance(dense, nn.Embedding):
        twin = QuantizedEmbedding.from_qweight(weight, dense.padding_idx)
    else:
        bias = dense.weight.new_empty(weight.shape[0]).detach() if adds_bias else dense.bias
        twin = QuantizedLinear.from_qweight(weight, bias)
    take_over(twin, dense)
    own_parameters(twin).update({n: p for n, p in own_parameters(dense).items() if n not in ("weight", "bias")})
    twin._dense_class = type(dense)
    if has_own_forward(dense):
        twin.__class__ = combined(twin._dense_class, twin.__class__)
    rebind_hook(twin)
    return twin
