"""`load_pretrained`: any checkpoint that qsdk reads, as an ordinary transformers model."""

from __future__ import annotations

import copy
import os
import shutil
import tempfile
import warnings
import weakref
from pathlib import Path
from typing import Any

import torch

from qsdk._checkpoints.files import HUB_OPTIONS, locate
from qsdk._checkpoints.reading import DENSE, open_checkpoint
from qsdk._checkpoints.source import Checkpoint
from qsdk._checkpoints.stored import read_json
from qsdk._dispatch.selection import default_device
from qsdk._errors import CheckpointError, InvalidTypeError, InvalidValueError, QsdkError, describe, require
from qsdk._models.config import QuantizationConfig
from qsdk._models.quantize import prepare
from qsdk._spec.format import check_activations, check_float

# transformers takes some values of these as the name of code to download and run.
_CODE_KEYS = ("attn_implementation", "experts_implementation", "auto_map", "custom_generate")
_HARMLESS_DEPTH = 256  # some such keys build nothing, like Qwen's max_window_layers, and may pass a small model's depth


def load_pretrained(
    path: str | os.PathLike[str],
    dtype: torch.dtype | str | None = None,
    device_map: str | torch.device | dict[str, Any] | None = None,
    quantize: str | QuantizationConfig | None = None,
    *,
    activations: str = "float",
    tp_plan: str | dict[str, str] | None = None,
    **hf_options: Any,
) -> Any:
    """Loads a folder, a `.gguf` or `.pt` file or a hub id. Quantized weights stay packed.

    dtype: of the activations and the dense tensors; by default the checkpoint's.
    device_map: as in transformers; by default the device of the backend that was set.
    quantize: a scheme or a QuantizationConfig, for a dense checkpoint. It is applied layer by layer.
    activations: "int8" lets kernels quantize their inputs too; see `prepare`.
    tp_plan: under torchrun, "auto" shares the model out by its own plan, over `device_mesh=` or else all ranks.
    hf_options: anything else that `from_pretrained` takes, such as `max_memory` or `revision`.
    """
    require("transformers", "load_pretrained")
    check_activations(activations)
    wants_info = hf_options.pop("output_loading_info", False)
    if hf_options.pop("trust_remote_code", False):
        raise InvalidValueError("qsdk never runs code from a checkpoint; build the model, then use quantize_model")
    where = {name: hf_options.pop(name) for name in (*HUB_OPTIONS, "subfolder", "gguf_file") if name in hf_options}
    dtype = _dtype(dtype or hf_options.pop("torch_dtype", None))
    wanted, requested = _options(quantize), hf_options.pop("quantization_config", None)
    checkpoint = open_checkpoint(locate(path, **where))
    if checkpoint.method == DENSE and requested is not None:
        wanted = wanted or _options(requested)
    for option in {"tp_size", "distributed_config"} & hf_options.keys():
        raise InvalidValueError(f"{option} is not supported; pass tp_plan='auto', and perhaps device_mesh=")
    sharding, mesh = None, hf_options.pop("device_mesh", None)
    if tp_plan is not None:
        from qsdk._models.sharding import Sharding  # DTensor is slow to import

        if device_map is not None:
            raise InvalidValueError("with tp_plan each rank loads onto its own device; leave device_map unset")
        sharding = Sharding(tp_plan, mesh)
        device_map = None if sharding.device.type == "cpu" else {"": sharding.device}
    elif mesh is not None:
        raise InvalidValueError("device_mesh needs a tp_plan, such as 'auto'")
    model, info = load_checkpoint(checkpoint, dtype, device_map, wanted, sharding, **hf_options)
    model.name_or_path = model.config.name_or_path = str(path)
    prepare(model, activations=activations)
    return (model, info) if wants_info else model


def _dtype(dtype: torch.dtype | str | None) -> torch.dtype | None:
    if dtype in (None, "auto"):
        return None
    named = getattr(torch, dtype, dtype) if isinstance(dtype, str) else dtype
    check_float("the requested model", named)
    return named  # type: ignore[return-value]


def _options(quantize: object) -> QuantizationConfig | None:
    if quantize is None or isinstance(quantize, QuantizationConfig):
        return quantize
    if isinstance(quantize, str):
        return QuantizationConfig(quantize)
    if type(quantize).__name__ == "BitsAndBytesConfig":  # so that a script written for it needs no other change
        given: Any = quantize
        return QuantizationConfig(
            given.bnb_4bit_quant_type if given.load_in_4bit else "int8", skip=given.llm_int8_skip_modules
        )
    raise InvalidTypeError(f"quantize must be a scheme's name or a qsdk.QuantizationConfig, not {quantize!r}")


def load_checkpoint(
    checkpoint: Checkpoint,
    dtype: torch.dtype | None = None,
    device_map: Any = None,
    quantize: QuantizationConfig | None = None,
    sharding: Any = None,
    **hf_options: Any,
) -> tuple[Any, Any]:
    """The model, and transformers' account of loading it."""
    checkpoint.require_sound()
    if quantize and checkpoint.layers:
        raise InvalidValueError(f"{checkpoint.where} is already quantized ({checkpoint.method}); leave quantize unset")
    for message in checkpoint.warnings:
        warnings.warn(message, stacklevel=3)
    model_class, config, hf_options = describe_model(checkpoint, **hf_options)
    from qsdk._models.hf_quantizer import Loading, loading

    if quantize:
        hf_options["quantization_config"] = quantize
    else:
        config.quantization_config = {"quant_method": "qsdk", "source": checkpoint.method}
    if device_map is None and (device := default_device()).type != "cpu":
        device_map = {"": device}
    # Converted tensors are in no file yet, so offloading them to disk needs a folder.
    scratch = None
    if device_map is not None and hf_options.get("offload_folder") is None:
        scratch = hf_options["offload_folder"] = tempfile.mkdtemp(prefix="qsdk-offload-")
    hf_options.setdefault("generation_config", _generation_config(checkpoint, config))
    hf_options.setdefault("use_kernels", False)  # transformers would download kernels, and knows few devices

    shared, model = Loading(checkpoint, sharding), None
    token = loading.set(shared)
    try:
        model, info = model_class.from_pretrained(
            None,
            config=config,
            state_dict=shared.state,
            dtype=dtype or checkpoint.dtype,
            device_map=device_map,
            output_loading_info=True,
            **hf_options,
        )
    except RuntimeError:
        if shared.on_load and shared.on_load.error:
            raise shared.on_load.error from None
        raise
    finally:
        loading.reset(token)
        if scratch and model is not None and any(Path(scratch).iterdir()):
            weakref.finalize(model, shutil.rmtree, scratch, ignore_errors=True)
        elif scratch:
            shutil.rmtree(scratch, ignore_errors=True)
    if missing := set(info["missing_keys"]).intersection(dict(model.named_parameters())):
        raise CheckpointError(f"{checkpoint.where}: tensor {min(missing)} is missing")
    if sharding:
        sharding.wrap()
    elif not quantize and not checkpoint.layers:
        model.hf_quantizer.remove_quantization_config(model)
    return model, info


def describe_model(checkpoint: Checkpoint, config: Any = None, **options: Any) -> tuple[Any, Any, dict[str, Any]]:
    """The model's class and config, and the options that were not settings of the config."""
    transformers = require("transformers", "building a model")
    where = checkpoint.where if checkpoint.method == "gguf" else checkpoint.where.with_name("config.json")
    if config is None:
        values = checkpoint.config
    elif isinstance(config, str | os.PathLike):
        where = Path(transformers.utils.cached_file(config, "config.json") if not Path(config).is_file() else config)
        values = read_json(where)
    else:
        values = config.to_dict()
    if values is None:
        raise CheckpointError(f"{where} is missing; put the base model's there, or pass config=")
    values = _without_code({key: value for key, value in values.items() if key != "quantization_config"})
    _check_depth(values, checkpoint, where)
    if str(values.get("model_type")).lower() not in transformers.CONFIG_MAPPING:
        raise CheckpointError(f"{where}: model_type {values.get('model_type')!r} is unknown to this transformers")
    try:
        values = transformers.PreTrainedConfig._decode_special_floats(values)  # its spelling of infinity
        values.update(model_type=values["model_type"].lower(), dtype=checkpoint.dtype, torch_dtype=None)
        config = transformers.CONFIG_MAPPING[values["model_type"]].from_dict(values)
        for name in [name for name in options if hasattr(config, name)]:
            setattr(config, name, options.pop(name))
        model_class = _model_class(transformers, config)
        with torch.device("meta"):
            model_class(copy.deepcopy(config))  # so that a fault of the config is told apart from one of loading
    except QsdkError:
        raise
    except Exception as error:
        raise CheckpointError(f"{where} describes no model that transformers can build: {describe(error)}") from None
    return model_class, config, options


def _without_code(values: dict[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in values.items() if not any(word in str(key) for word in _CODE_KEYS)}
    return {key: _without_code(value) if isinstance(value, dict) else value for key, value in kept.items()}


def _check_depth(values: dict[str, Any], checkpoint: Checkpoint, where: Path) -> None:
    """Even on the meta device, each layer or label that a config asks for takes time and memory."""
    for key, value in values.items():
        if isinstance(value, dict):
            _check_depth(value, checkpoint, where)
        elif (
            type(value) is int
            and str(key).endswith(("_layers", "n_layer"))
            and value > max(_HARMLESS_DEPTH, len(checkpoint.dense) + len(checkpoint.layers))
        ):
            raise CheckpointError(f"{where}: {key} is {value}, which is more than the checkpoint has tensors")
        elif type(value) is int and key == "num_labels" and value > checkpoint.file_bytes:
            raise CheckpointError(f"{where}: {key} is {value}, which is more than the checkpoint has bytes")


def _model_class(transformers: Any, config: Any) -> Any:
    named = getattr(transformers, str((config.architectures or [""])[0]), None)
    if getattr(named, "config_class", None) is type(config) and hasattr(named, "base_model_prefix"):
        return named
    return transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None) or transformers.MODEL_MAPPING[type(config)]


def _generation_config(checkpoint: Checkpoint, config: Any) -> Any:
    from transformers import GenerationConfig

    file = checkpoint.where.with_name("generation_config.json")
    if checkpoint.method == "gguf" or not file.is_file():
        return GenerationConfig.from_model_config(config)
    values = _without_code(read_json(file))
    try:
        return GenerationConfig.from_dict(values)
    except Exception as error:
        raise CheckpointError(f"{file} is not a valid generation config: {describe(error)}") from None
