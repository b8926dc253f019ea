"""`quantize_model`, for any torch model. The libraries that it comes from are told what changed."""

import sys
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from torch import nn

from qsdk._compat.transformers import is_conv1d
from qsdk._errors import InvalidTypeError, InvalidValueError, public
from qsdk._first_use import announce_use
from qsdk._integrations.accelerate import is_offloaded
from qsdk._integrations.calibrating import calibrated_in_memory
from qsdk._integrations.joining import check_joined
from qsdk._integrations.loftq import adapters_refitted
from qsdk._integrations.owners import settle
from qsdk._integrations.transformers.fusing import set_fusing
from qsdk._integrations.transformers.ties import ties_kept
from qsdk._models.carry_out import carry_out
from qsdk._models.choosing import plan_quantizing
from qsdk._models.config import QuantizationConfig
from qsdk._models.report import QuantizationReport
from qsdk._spec.handling import check_activations

Model = TypeVar("Model", bound=nn.Module)


@public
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
    fuse: bool = True,
    layers: Mapping[str, Any] | None = None,
    calibration: Any = None,
    bits: float | None = None,
    seed: int = 0,
    calibration_tokens: int | None = None,
) -> Model:
    """Replaces the model's linear layers and fused experts with quantized ones, in place, and returns it.

    skip: module names or patterns to leave dense. None leaves the output head and expert routers; [] nothing.
    embeddings: also quantize the token embedding, and with it a head that is tied to it.
    activations: "int8" lets kernels quantize their inputs too; see `prepare`.
    quiet: print neither progress nor the report, which is also kept as `model.quantization_report`.
    calibration: "self" for text that a language model writes itself, or texts, rows of token ids, or batches of inputs.
    bits: in place of a scheme, the most bits a weight to use. Each layer gets its share by how sensitive it is.
    seed: for what calibration draws at random.
    calibration_tokens: how many to write, or to draw from texts or rows. By default 12,288.

    If anything fails, the model is left as it was.
    """
    if not isinstance(model, nn.Module):
        raise InvalidTypeError(f"model must be an nn.Module, not {type(model).__name__}")
    if isinstance(model, nn.Linear | nn.Embedding) or is_conv1d(model):
        raise InvalidTypeError("a lone layer cannot be replaced in place; use QuantizedLinear.from_linear")
    options: dict[str, Any] = {"group_size": group_size, "symmetric": symmetric, "skip": skip, "embeddings": embeddings}
    options |= {"calibration": calibration, "calibration_tokens": calibration_tokens, "bits": bits, "seed": seed}
    config = QuantizationConfig(scheme, layers=layers, **options)
    check_activations(activations)
    announce_use()
    check_joined(model)
    plan = plan_quantizing(model, config, activations)
    for name in (step.keys[0].rpartition(".")[0] for step in plan.steps):
        if is_offloaded(model.get_submodule(name)):
            raise InvalidValueError(f"{name} is offloaded; quantize first, or use load_pretrained(quantize=...)")
    if config.calibrates_on and plan.steps:
        plan = calibrated_in_memory(model, plan, config, quiet)
    with adapters_refitted(model), ties_kept(model):
        carry_out(model, plan, None if quiet or config.calibrates_on else f"Quantizing to {scheme}")
    vars(model)["quantization_report"] = report = QuantizationReport.of(plan)
    if plan.steps:
        settle(model, config.to_dict())
    set_fusing(model, fuse)
    if not quiet:
        print(report, file=sys.stderr)
    return model
