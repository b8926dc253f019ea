"""Builds the model that a checkpoint's config describes, on the meta device."""

import inspect
import os
from pathlib import Path
from typing import Any

from qsdk._checkpoints.source import Checkpoint
from qsdk._checkpoints.stored import read_json
from qsdk._compat.transformers import building, decode_infinities
from qsdk._errors import CheckpointError, QsdkError, describe, require

# transformers takes some values of these as the name of code to download and run.
_CODE_KEYS = ("attn_implementation", "experts_implementation", "auto_map", "custom_generate")
_HARMLESS_DEPTH = 256  # some such keys build nothing, like Qwen's max_window_layers, and may pass a small model's depth


def build_model(checkpoint: Checkpoint, dtype: Any, config: Any = None, **options: Any) -> tuple[Any, dict[str, Any]]:
    """The model, and the options of `from_pretrained` that building it did not use up."""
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
        values = decode_infinities(values)
        values.update(model_type=values["model_type"].lower(), dtype=dtype, torch_dtype=None)
        config = transformers.CONFIG_MAPPING[values["model_type"]].from_dict(values)
        for name in [name for name in options if hasattr(config, name)]:
            setattr(config, name, options.pop(name))
        for part in filter(None, (config, *(getattr(config, name) for name in config.sub_configs))):
            part.dtype = dtype
        model_class = _model_class(transformers, config)
        own = {name: options.pop(name) for name in inspect.signature(model_class).parameters.keys() & options.keys()}
        with building(model_class, config, options):
            return model_class(config, **own), options
    except (QsdkError, ImportError):
        raise
    except Exception as error:
        raise CheckpointError(f"{where} describes no model that transformers can build: {describe(error)}") from None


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


def generation_config(checkpoint: Checkpoint, config: Any) -> Any:
    from transformers import GenerationConfig

    file = checkpoint.where.with_name("generation_config.json")
    if checkpoint.method == "gguf" or not file.is_file():
        return GenerationConfig.from_model_config(config)
    values = _without_code(read_json(file))
    try:
        return GenerationConfig.from_dict(values)
    except Exception as error:
        raise CheckpointError(f"{file} is not a valid generation config: {describe(error)}") from None
