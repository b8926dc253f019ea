"""`quantize_model` and `prepare`."""

import dataclasses
import sys
from collections import Counter
from collections.abc import Iterable
from typing import TypeVar

from torch import Tensor, nn

from qsdk._dispatch.prepare import prepare_weight
from qsdk._errors import InvalidTypeError, InvalidValueError, QsdkError
from qsdk._models.config import QuantizationConfig
from qsdk._models.plan import Job, check_skip, make_plan
from qsdk._models.report import QuantizationReport
from qsdk._models.swap import install, job_stand_ins, packed_layers
from qsdk._progress import track
from qsdk._spec.format import check_activations
from qsdk._spec.quantizer import quantize
from qsdk._spec.weight import QuantizedWeight
from qsdk.nn import QuantizedLinear
from qsdk.nn._linear import is_conv1d

Model = TypeVar("Model", bound=nn.Module)
Target = TypeVar("Target", bound=nn.Module | QuantizedWeight)


def quantize_model(
    model: Model,
    scheme: str = "nf4",
    skip: Iterable[str] | None = None,
    embeddings: bool = False,
    *,
    group_size: int | None = None,
    symmetric: bool = True,
    activations: str = "float",
    quiet: bool = False,
) -> Model:
    """Replaces the model's linear layers and fused experts with quantized ones, in place, and returns it.

    skip: module names or patterns to leave dense. None leaves the output head and expert routers; [] nothing.
    embeddings: also quantize the token embedding, and with it a head that is tied to it.
    activations: "int8" lets kernels quantize their inputs too; see `prepare`.
    quiet: print neither progress nor the report, which is also kept as `model.quantization_report`.

    If anything fails, the model is left as it was.
    """
    if not isinstance(model, nn.Module):
        raise InvalidTypeError(f"model must be an nn.Module, not {type(model).__name__}")
    if isinstance(model, nn.Linear | nn.Embedding) or is_conv1d(model):
        raise InvalidTypeError("a lone layer cannot be replaced in place; use QuantizedLinear.from_linear")
    config = QuantizationConfig(
        scheme, group_size=group_size, symmetric=symmetric, skip=check_skip(skip), embeddings=embeddings
    )
    check_activations(activations)
    plan = make_plan(model, check_skip(config.skip), embeddings)

    twins: dict[str, nn.Module] = {}
    sizes = []
    for job in track(plan.jobs, f"Quantizing to {scheme}", quiet):
        name, layer = next(iter(job.layers.items()))
        if getattr(getattr(layer, "_hf_hook", None), "offload", False):
            raise InvalidValueError(f"{name} is offloaded; quantize first, or use load_pretrained(quantize=...)")
        qweight = quantize_job(job, job.dense, config)
        twins.update(job_stand_ins(job, qweight, twins))
        sizes.append((job.dense.numel(), job.dense.nbytes, qweight.nbytes))

    for twin in twins.values():
        for _, packed in packed_layers(twin):
            packed._allow(activations)
    install(model, twins)  # the first change to the model
    model.__dict__["quantization_report"] = report = QuantizationReport.of(plan, sizes)
    if twins and (saves := next((m for m in model.modules() if hasattr(m, "all_tied_weights_keys")), None)):
        from qsdk._models.hf_quantizer import adopt  # it imports transformers, which this model already has

        adopt(saves, config.to_dict())
    if not quiet:
        print(report, file=sys.stderr)
    return model


def quantize_job(job: Job, dense: Tensor, config: QuantizationConfig) -> QuantizedWeight:
    try:
        source = dense.mT if job.transposed else dense
        return quantize(source, config.scheme, group_size=config.group_size, symmetric=config.symmetric)
    except QsdkError as error:
        raise type(error)(f"cannot quantize {job.names[0]}: {error}") from None


def prepare(target: Target, *, activations: str | None = None) -> Target:
    """Puts a weight, or in place a model's layers, in the layout of the backend that will serve them.

    Only some vendors' libraries have a layout of their own; elsewhere nothing changes. Saving, moving and
    any other backend still get the spec's layout.

    activations: "int8" lets kernels round their inputs to 8 bits, for speed at a looser error bound, and "float"
    takes that back. None leaves it as it is. The choice is not saved.
    """
    if activations is not None:
        check_activations(activations)
    if isinstance(target, QuantizedWeight):
        weight: QuantizedWeight = target
        if activations is not None:
            weight = QuantizedWeight(
                dataclasses.replace(weight.format, activations=activations), weight.tensors, weight.dtype
            )
        return prepare_weight(weight)  # type: ignore[return-value]
    if not isinstance(target, nn.Module):
        raise InvalidTypeError(f"prepare takes a QuantizedWeight or a model, not {type(target).__name__}")
    layers = dict.fromkeys(layer for _, layer in packed_layers(target))
    users = Counter(id(layer.format) for layer in layers)  # tied layers share their header too
    for layer in layers:
        if activations is not None:
            layer._allow(activations)
        # A tied weight stays one copy. An offloaded one is on meta, where nothing is prepared.
        if isinstance(layer, QuantizedLinear) and users[id(layer.format)] == 1:
            weight = layer.qweight
            if (prepared := prepare_weight(weight)) is not weight:
                layer.qweight = prepared
    return target
