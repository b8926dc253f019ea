"""`load_pretrained`: any checkpoint that qsdk reads, as an ordinary transformers model."""

import dataclasses
import functools
import gc
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from qsdk._calibration.budget import bits_within
from qsdk._checkpoints.files import FILE_OPTIONS
from qsdk._checkpoints.reading import DENSE, open_model
from qsdk._checkpoints.source import Checkpoint
from qsdk._dispatch.selection import default_device
from qsdk._errors import CheckpointError, InvalidTypeError, InvalidValueError, public, require, warn
from qsdk._first_use import announce_use
from qsdk._integrations.adapters import LOADING_OPTIONS, load_adapter
from qsdk._integrations.calibrating import calibrated_from_files
from qsdk._integrations.owners import settle
from qsdk._integrations.transformers.building import build_model, generation_config, wants_new_head
from qsdk._integrations.transformers.filling import fill
from qsdk._integrations.transformers.fusing import set_fusing
from qsdk._integrations.transformers.logs import plain_logs
from qsdk._integrations.transformers.names import TransformersNames
from qsdk._integrations.transformers.ties import tie_now, ties_kept, untie_unequal
from qsdk._integrations.transformers.tokenizer import tokenizer_source
from qsdk._models.base_record import plan_as_recorded, read_record
from qsdk._models.carry_out import carry_out
from qsdk._models.choosing import output_head, plan_quantizing
from qsdk._models.config import BUDGETED, QuantizationConfig, TransformersPattern
from qsdk._models.matching import Leeway, plan_loading
from qsdk._models.plan import Plan
from qsdk._models.prepare import prepare
from qsdk._models.report import QuantizationReport
from qsdk._models.unpacking import is_packed, unpack
from qsdk._spec.format import check_float
from qsdk._spec.handling import check_activations

FitPlan = Callable[[Any, Plan], Plan]  # is given the model too

_REFUSED = {
    "tp_size": "pass tp_plan='auto', and perhaps device_mesh=",
    "distributed_config": "pass tp_plan='auto', and perhaps device_mesh=",
    "state_dict": "load the model, and then call its load_state_dict",
    "proxies": "set HTTPS_PROXY",
}


@public
def load_pretrained(
    path: str | os.PathLike[str],
    dtype: torch.dtype | str | None = None,
    device_map: str | torch.device | dict[str, Any] | None = None,
    quantize: str | QuantizationConfig | None = None,
    *,
    activations: str = "float",
    fuse: bool = True,
    tp_plan: str | dict[str, str] | None = None,
    calibration: Any = None,
    bits: float | None = None,
    calibration_tokens: int | None = None,
    **hf_options: Any,
) -> Any:
    """Loads a folder, a `.gguf` or `.pt` file or a hub id. Quantized weights stay packed.

    dtype: of the activations and the dense tensors; by default the checkpoint's.
    device_map: as in transformers; by default the device of the backend that was set.
    quantize: a scheme or a QuantizationConfig, for a dense checkpoint. It is applied layer by layer.
    activations: "int8" lets kernels quantize their inputs too; see `prepare`.
    fuse: False keeps the model's own code for every call; see `explain`.
    tp_plan: under torchrun, "auto" shares the model out by its own plan, over `device_mesh=` or else all ranks.
    calibration, bits, calibration_tokens: as for `quantize_model`, with `seed=` and `layers=`. They amend
        `quantize`, or imply it.
    hf_options: anything else that `from_pretrained` takes, such as `max_memory` or `revision`.
    """
    require("transformers", "load_pretrained")
    check_activations(activations)
    for option in (option for option in _REFUSED if hf_options.pop(option, None) is not None):
        raise InvalidValueError(f"{option} is not supported; {_REFUSED[option]}")
    wants_info, trusting = hf_options.pop("output_loading_info", False), hf_options.pop("trust_remote_code", False)
    hf_options.pop("code_revision", None)
    where = {name: value for name in FILE_OPTIONS if (value := hf_options.pop(name, None)) is not None}
    older_dtype = hf_options.pop("torch_dtype", None)
    dtype, wanted = named_dtype(dtype or older_dtype), quantizing_options(quantize)
    checkpoint = open_model(path, adapter_options=hf_options.pop("adapter_kwargs", None), **where)
    if trusting and (checkpoint.config or {}).get("auto_map"):
        warn("qsdk never runs code from a checkpoint, so transformers' own class is used")
    if (requested := hf_options.pop("quantization_config", None)) is not None:
        if wanted and wanted != quantizing_options(requested):
            raise InvalidValueError("quantize and quantization_config disagree; pass only one")
        if checkpoint.method == DENSE:
            wanted = quantizing_options(requested)
        else:  # as in transformers
            warn(f"quantization_config is not used, because {checkpoint.where} is already quantized")
    wanted = _amended(wanted, hf_options, calibration=calibration, bits=bits, calibration_tokens=calibration_tokens)
    sharding, mesh = None, hf_options.pop("device_mesh", None)
    if tp_plan is not None:
        from qsdk._integrations.transformers.sharding import Sharding  # DTensor is slow to import

        if wanted and wanted.calibrates_on:
            raise InvalidValueError("each rank would calibrate again; calibrate once, save, and load that with tp_plan")
        if device_map is not None:
            raise InvalidValueError("with tp_plan each rank loads onto its own device; leave device_map unset")
        sharding = Sharding(tp_plan, mesh)
        device_map = None if sharding.device.type == "cpu" else {"": sharding.device}
    elif mesh is not None:
        raise InvalidValueError("device_mesh needs a tp_plan, such as 'auto'")
    model, info = load_checkpoint(checkpoint, dtype, device_map, wanted, activations, sharding, **hf_options)
    set_fusing(model, fuse)
    return (model, info) if wants_info else model


def named_dtype(dtype: torch.dtype | str | None) -> torch.dtype | None:
    if dtype in (None, "auto"):
        return None
    named = getattr(torch, dtype, dtype) if isinstance(dtype, str) else dtype
    check_float("the requested model", named)
    return named  # type: ignore[return-value]


def quantizing_options(quantize: Any) -> QuantizationConfig | None:
    if quantize is None or isinstance(quantize, QuantizationConfig):
        return quantize
    if isinstance(quantize, str):
        return QuantizationConfig(quantize)
    if type(quantize).__name__ == "BitsAndBytesConfig":  # so that a script written for it needs no other change
        scheme = quantize.bnb_4bit_quant_type if quantize.load_in_4bit else "int8"
        skip = quantize.llm_int8_skip_modules
        return QuantizationConfig(scheme, skip=skip and list(map(TransformersPattern, skip)))
    raise InvalidTypeError(f"quantize must be a scheme's name or a qsdk.QuantizationConfig, not {quantize!r}")


def _amended(config: QuantizationConfig | None, hf_options: dict[str, Any], **given: Any) -> QuantizationConfig | None:
    """A few models have settings of their own named `layers` and `seed`, which stay in `hf_options`."""
    given = {name: value for name, value in given.items() if value is not None}
    if "seed" in hf_options and (given or (config and config.calibrates_on)):
        given["seed"] = hf_options.pop("seed")
    if isinstance(hf_options.get("layers"), Mapping):
        given["layers"] = hf_options.pop("layers")
    return dataclasses.replace(config or QuantizationConfig(), **given) if given else config


@public
@plain_logs()
def load_checkpoint(
    checkpoint: Checkpoint,
    dtype: torch.dtype | None = None,
    device_map: Any = None,
    quantize: QuantizationConfig | None = None,
    activations: str = "float",
    sharding: Any = None,
    adapter_name: str = "default",
    head_scheme: str | QuantizationConfig | None = None,
    file_bytes: int | None = None,
    fit_plan: FitPlan | None = None,
    journal_folder: Path | None = None,
    **options: Any,
) -> tuple[Any, Any]:
    """The model, and transformers' account of loading it.

    For a dense model, `head_scheme` is the output head's, and `file_bytes` the most that its saved weights may take.
    `fit_plan` suits the plan for quantizing it to the file that the result will go into.
    In `journal_folder`, calibration keeps what it has finished, and finds what an earlier run did.
    """
    if quantize and checkpoint.layers:
        raise InvalidValueError(f"{checkpoint.where} is already quantized ({checkpoint.method}); leave quantize unset")
    if checkpoint.layers or checkpoint.base_record:
        announce_use()
    for message in checkpoint.warnings:
        warn(message)
    if device_map is None and (device := default_device()).type != "cpu":
        device_map = {"": device}

    leeway = Leeway(wants_new_head(checkpoint, options), bool(options.get("ignore_mismatched_sizes")))
    build = functools.partial(build_model, checkpoint, dtype or checkpoint.dtype, **options)
    model, options = build()
    names = TransformersNames(model, options.get("key_mapping"))
    plan = plan_loading(model, checkpoint, names, leeway=leeway)
    if plan.skipped:
        name, reason = next(iter(plan.skipped.items()))
        warn(f"{len(plan.skipped)} quantized layers, such as {name}, are decoded to dense weights, because {reason}")

    def load(model: Any, plan: Plan) -> Any:
        if quantize:
            model.quantization_report, options["quantization_config"] = QuantizationReport.of(plan), quantize
        else:
            model.config.quantization_config = {"quant_method": "qsdk", "source": checkpoint.method}
        if sharding:
            plan = sharding.shrink(model, plan)
        with ties_kept(model):  # a dense weight's step waits until its tensor is read
            carry_out(model, Plan(tuple(step for step in plan.steps if step.source)))
        info = fill(model, plan, checkpoint.where.parent, dtype=model.config.dtype, device_map=device_map, **options)
        missing = set(info["missing_keys"]).intersection(dict(model.named_parameters())) - plan.made_anew
        if missing := {key for key in missing if not leeway.new_head or key.startswith(names.base)}:
            raise CheckpointError(f"{checkpoint.where}: tensor {min(missing)} is missing")
        return info

    if options.get("generation_config") is None:
        options["generation_config"] = generation_config(checkpoint, model)
    options.setdefault("use_kernels", False)  # transformers would download kernels, and knows few devices
    record_file = None if quantize else checkpoint.base_record
    recorded = read_record(record_file) if record_file else {}
    if quantize or (recorded and not checkpoint.layers):
        untie_unequal(model, plan.stored)
        tie_now(model)
    if quantize:
        plan, quantize = plan_for_dense(model, plan, quantize, head_scheme, file_bytes, fit_plan)
    elif record_file and recorded and not checkpoint.layers:
        plan = dataclasses.replace(plan_as_recorded(model, recorded, record_file), dense=plan.dense)
        quantize = QuantizationConfig()  # only so that transformers hands the weights over
        if sharding and not all(step.recipe for step in plan.steps):
            raise InvalidValueError(
                f"{record_file} has saved weights; qsdk convert the adapter, and load that with tp_plan"
            )
    if quantize and quantize.calibrates_on and plan.steps:
        untie_unequal(draft := build()[0], plan.stored)
        tie_now(draft)
        plan = calibrated_from_files(
            draft, plan, quantize, tokenizer_source(checkpoint), functools.partial(load, draft), journal_folder
        )
        del draft
        gc.collect()  # its modules refer to one another, and its memory is needed now
    info = load(model, plan)
    model.name_or_path = model.config.name_or_path = checkpoint.name
    vars(model)[LOADING_OPTIONS] = checkpoint.options
    if record_file and recorded and checkpoint.layers:
        _quantize_further(model, recorded, record_file)
    if sharding:
        sharding.wrap()
    else:
        settle(model, {"source": record_file.name} if record_file and recorded else None)
    if checkpoint.adapter:
        load_adapter(model, checkpoint.adapter, adapter_name)
    return prepare(model, activations=activations), info


def plan_for_dense(
    model: Any,
    loading: Plan,
    asked: QuantizationConfig,
    head_scheme: Any,
    file_bytes: int | None,
    fit_plan: FitPlan | None,
) -> tuple[Plan, QuantizationConfig]:
    """For a model that is tied already. With the options to record."""
    config = asked
    if head_scheme and (head := output_head(model)) and head not in (asked.layers or ()):
        config = dataclasses.replace(asked, layers={**(asked.layers or {}), head: head_scheme})
    plan = dataclasses.replace(plan_quantizing(model, config), dense=loading.dense)
    plan = fit_plan(model, plan) if fit_plan else plan
    recorded = asked if head_scheme is BUDGETED else config
    if file_bytes is not None:
        recorded = dataclasses.replace(recorded, bits=bits_within(file_bytes, model, plan))
    return plan, recorded


def _quantize_further(model: Any, recorded: Mapping[str, Any], file: Path) -> None:
    """For the layers of a quantized checkpoint that were quantized, or quantized again, under an adapter."""
    modules = dict(model.named_modules(remove_duplicate=False))
    holders = (modules.get(place) for name in recorded for place in (name, name.rpartition(".")[0]))
    unpack(filter(is_packed, holders), trainable=False)
    settle(model)
    with ties_kept(model):
        carry_out(model, plan_as_recorded(model, recorded, file))
