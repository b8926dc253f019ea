"""Builds the model that a checkpoint's config describes, on the meta device."""

import copy
import inspect
import os
from pathlib import Path
from typing import Any

from qsdk._checkpoints.files import WEIGHTS_KEY, open_shards
from qsdk._checkpoints.source import Checkpoint
from qsdk._checkpoints.stored import read_json
from qsdk._compat.diffusers import DIFFUSERS_CLASS
from qsdk._compat.transformers import building, decode_infinities, extra_files, keep_in_float32
from qsdk._errors import CheckpointError, InvalidValueError, QsdkError, describe, require
from qsdk._integrations.joining import check_joined
from qsdk._integrations.transformers.logs import plain_logs

# transformers takes some values of these as the name of code to download and run.
_CODE_KEYS = ("attn_implementation", "experts_implementation", "auto_map", "custom_generate")
_LABELS = {"num_labels", "id2label", "label2id", "problem_type"}
_HARMLESS_DEPTH = 256  # some such keys build nothing, like Qwen's max_window_layers, and may pass a small model's depth


@plain_logs()
def build_model(checkpoint: Checkpoint, dtype: Any, config: Any = None, **options: Any) -> tuple[Any, dict[str, Any]]:
    """The model, and the options of `from_pretrained` that building it did not use up."""
    transformers = require("transformers", "building a model")
    where = checkpoint.where if checkpoint.is_gguf else checkpoint.where.with_name("config.json")
    if config is None:
        values = checkpoint.config
    elif isinstance(config, str | os.PathLike):
        where = Path(transformers.utils.cached_file(config, "config.json") if not Path(config).is_file() else config)
        values = read_json(where)
    else:
        values = config.to_dict()
    given = copy.deepcopy(config) if isinstance(config, transformers.PreTrainedConfig) else None
    classifies, renamed = _asks_for_classifier(values or {}, options), "architectures" in options
    if values is None:
        raise CheckpointError(f"{where} is missing; put the base model's there, or pass config=")
    values = _without_code({key: value for key, value in values.items() if key != "quantization_config"})
    _check_depth(values, checkpoint, where)
    if str(values.get("model_type")).lower() not in transformers.CONFIG_MAPPING:
        raise _unknown_model(checkpoint, values, where)
    try:
        values = decode_infinities(values)
        values.update(model_type=values["model_type"].lower(), dtype=dtype, torch_dtype=None)
        config = given or transformers.CONFIG_MAPPING[values["model_type"]].from_dict(values)
        vars(config).pop("quantization_config", None)
        vars(config).pop(WEIGHTS_KEY, None)
        _override(config, options)
        for part in filter(None, (config, *(getattr(config, name) for name in config.sub_configs))):
            part.dtype = dtype
        model_class = _classifier_class(transformers, config) if classifies else _model_class(transformers, config)
        if not (classifies or given or renamed):
            _check_not_custom(checkpoint, model_class, where)
            if _lacks_its_head(checkpoint, model_class):
                model_class = transformers.MODEL_MAPPING[type(config)]
        own = {name: options.pop(name) for name in inspect.signature(model_class).parameters.keys() & options.keys()}
        with building(model_class, config, options):
            model = model_class(config, **own)
        check_joined(model)
        keep_in_float32(model, dtype)
        for file in filter(Path.exists, map(checkpoint.where.with_name, extra_files(config))):
            checkpoint.dense.update(open_shards([file])[0])
        return model, options
    except (QsdkError, ImportError):
        raise
    except Exception as error:
        raise CheckpointError(f"{where} describes no model that transformers can build: {describe(error)}") from None


def wants_new_head(checkpoint: Checkpoint, options: dict[str, Any]) -> bool:
    """Whether the options ask for another class than was saved."""
    saved = (checkpoint.config or {}).get("architectures")
    asked = options.get("architectures") or getattr(options.get("config"), "architectures", None) or saved
    return (asked != saved and saved is not None) or _asks_for_classifier(checkpoint.config or {}, options)


def _asks_for_classifier(values: dict[str, Any], options: dict[str, Any]) -> bool:
    """Labels mean nothing to a language model or a bare one."""
    saved = str((values.get("architectures") or [""])[0])
    unlabelled = not saved or saved.endswith(("LM", "Model", "Generation", "PreTraining"))
    return unlabelled and "architectures" not in options and not _LABELS.isdisjoint(options)


def _classifier_class(transformers: Any, config: Any) -> Any:
    tasks = ("SEQUENCE", "IMAGE", "AUDIO")
    for classes in (getattr(transformers, f"MODEL_FOR_{task}_CLASSIFICATION_MAPPING") for task in tasks):
        if found := classes.get(type(config), None):
            config.architectures = [(found := found[0] if isinstance(found, tuple) else found).__name__]
            return found
    raise InvalidValueError(f"transformers has no classifier for {config.model_type}; name a class with architectures=")


def _override(config: Any, options: dict[str, Any]) -> None:
    """Takes the options that name a setting. A dict for a part of the config changes only the keys that it has."""
    for name in [name for name in options if hasattr(config, name)]:
        value, current = options.pop(name), getattr(config, name)
        is_part = name in config.sub_configs and current is not None and isinstance(value, dict)
        setattr(config, name, type(current)(**{**current.to_dict(), **value}) if is_part else value)


def _unknown_model(checkpoint: Checkpoint, values: dict[str, Any], where: Path) -> CheckpointError:
    if "model_type" not in values and (kind := values.get(DIFFUSERS_CLASS)):
        return CheckpointError(f"{where} is diffusers'; import qsdk, and load it with {kind}.from_pretrained")
    problem = f"{where}: model_type {values.get('model_type')!r} is unknown to this transformers"
    if (checkpoint.config or {}).get("auto_map"):
        problem += ", and qsdk never runs code from a checkpoint; build the model, then use quantize_model"
    return CheckpointError(problem)


def _check_not_custom(checkpoint: Checkpoint, model_class: type, where: Path) -> None:
    """A checkpoint's own class may borrow a known model_type, and do something else with the same tensors."""
    config = checkpoint.config or {}
    named = str((config.get("architectures") or [model_class.__name__])[0])
    if config.get("auto_map") and named.lower() != model_class.__name__.lower():
        raise CheckpointError(
            f"{where}: {named} is the checkpoint's own code, which qsdk never runs; build the model and use "
            f"quantize_model, or if it is the same model set architectures to ['{model_class.__name__}']"
        )


def _lacks_its_head(checkpoint: Checkpoint, model_class: Any) -> bool:
    """Some embedding models, such as all-mpnet-base-v2, were saved bare under the config of their pretraining."""
    names, base = (*checkpoint.dense, *checkpoint.layers), f"{model_class.base_model_prefix}."
    return model_class.__name__.endswith("ForMaskedLM") and not any(name.startswith(base) for name in names)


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


def generation_config(checkpoint: Checkpoint, model: Any) -> Any:
    from transformers import GenerationConfig

    kind, config = getattr(model, "generation_config_class", GenerationConfig), model.config
    file = checkpoint.where.with_name("generation_config.json")
    if checkpoint.is_gguf or not file.is_file():
        settings = copy.deepcopy(getattr(model, "generation_config", None)) or kind.from_model_config(config)
        # Older models keep these in config.json, and the model's own config drops them.
        older = checkpoint.config or {}
        keys = (key for key in older.keys() & vars(settings).keys() if key[0] != "_" and not hasattr(config, key))
        vars(settings).update({key: older[key] for key in keys})
        return settings
    values = _without_code(read_json(file))
    try:
        return kind.from_dict(values)
    except Exception as error:
        raise CheckpointError(f"{file} is not a valid generation config: {describe(error)}") from None
