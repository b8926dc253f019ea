"""Works out a checkpoint's format, and hands each quantized layer to that format's reader."""

import os
import re
from collections import Counter
from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any

import torch

from qsdk._checkpoints.files import (
    ADAPTER_CONFIG,
    BASE_RECORD,
    FILE_OPTIONS,
    SIDE_CONFIGS,
    WHICH_OPTIONS,
    check_one_model,
    fetch,
    open_shards,
    open_tensors,
    weights_at,
    weights_in,
)
from qsdk._checkpoints.readers import READERS
from qsdk._checkpoints.readers.gguf import open_gguf
from qsdk._checkpoints.settings import Settings
from qsdk._checkpoints.source import ACTIVATIONS, CACHE, Checkpoint, Complain, Source, stop
from qsdk._checkpoints.stored import Stored, blaming, check_whole, read_json
from qsdk._errors import CheckpointError, concerning, public, unknown, warn
from qsdk._spec.format import FLOAT_DTYPES, dtype_name
from qsdk._spec.weight import QuantizedWeight

DENSE = "dense"
_ALIASES = {
    "compressed_tensors": "compressed-tensors",
    "auto_round": "auto-round",
    **dict.fromkeys(("bitsandbytes_4bit", "bitsandbytes_8bit"), "bitsandbytes"),
}
_ROTATION = re.compile(r"(\w+_)?(rotat(e|ed|ion|ions)|hadamard|transforms?|spinquant|quarot)(_\w+)?", re.IGNORECASE)
# Tensors that serve only to quantize something other than weights.
_UNUSED = {
    **dict.fromkeys(("input_scale", "input_zero_point", "input_global_scale", "activation_scale"), ACTIVATIONS),
    **dict.fromkeys(("output_scale", "output_zero_point", "q_scale", "q_zero_point"), ACTIVATIONS),
    **dict.fromkeys(("k_scale", "v_scale", "kv_scale", "k_zero_point", "v_zero_point"), CACHE),
}


@public
def read_checkpoint(path: str | os.PathLike[str]) -> dict[str, QuantizedWeight]:
    """A checkpoint's quantized weights, on the CPU, by their module names in transformers.

    `path` is a folder, a file or a hub id. Codes and scales carry over as they are: nothing is quantized again.
    """
    checkpoint = open_model(path)
    if checkpoint.method == DENSE:
        raise CheckpointError(f"{checkpoint.where} is not quantized; use load_pretrained(path, quantize='nf4')")
    if checkpoint.adapter:
        warn(f"these weights are without the adapter in {checkpoint.adapter}; load_pretrained applies it")
    for message in checkpoint.warnings:
        warn(message)
    return {name: layer.load(checkpoint.dtype) for name, layer in checkpoint.layers.items()}


def open_model(
    name: str | os.PathLike[str], complain: Complain = stop, adapter_options: dict[str, Any] | None = None, **where: Any
) -> Checkpoint:
    """What a user names, with the adapter that it has or is. `where` has any of FILE_OPTIONS."""
    place = fetch(name, **where)
    for option in (adapter_options or {}).keys() - FILE_OPTIONS:
        raise unknown("key of adapter_kwargs", option, FILE_OPTIONS)
    adapter = fetch(name, **{**where, **adapter_options}) if adapter_options else place
    has_adapter, record = os.path.lexists(adapter / ADAPTER_CONFIG), None
    if has_adapter and place.is_dir() and not weights_in(place, **where):
        settings = read_json(adapter / ADAPTER_CONFIG)
        if not (name := settings.get("base_model_name_or_path") or "") or not isinstance(name, str):
            raise CheckpointError(f"{adapter} holds only an adapter, and its config has no base_model_name_or_path")
        record = adapter / BASE_RECORD if os.path.lexists(adapter / BASE_RECORD) else None
        recorded = Settings(read_json(record), record).section("options").raw if record else {}
        where |= {"subfolder": "", "revision": settings.get("revision")}
        where |= {option: recorded[option] for option in WHICH_OPTIONS if option in recorded}
        with concerning(f"the base model of the adapter in {adapter}"):
            place = fetch(name, **where)
    checkpoint = open_checkpoint(weights_at(place, **where), complain)
    is_local = Path(name).expanduser().exists()
    checkpoint.name = str(place.absolute()) if is_local else str(name)
    told = ("variant", "use_safetensors") if is_local else WHICH_OPTIONS  # a local name is the whole path
    checkpoint.options = {option: where[option] for option in told if where.get(option) not in (None, "")}
    checkpoint.adapter, checkpoint.base_record = adapter if has_adapter else None, record
    return checkpoint


def open_saved(files: list[Path], record: Mapping[str, Any]) -> Checkpoint:
    """The files that a library has found for a model whose config has qsdk's record."""
    check_one_model(files[0], files[0].with_name(f"{files[0].name}.index.json"))
    tensors, metadata = open_shards(files)
    return _read_layers(Source(files[0], tensors, Settings(record, "quantization_config"), metadata), None, stop)


def open_checkpoint(start: Path, complain: Complain = stop) -> Checkpoint:
    """Reads headers, configs and the smallest tensors. `start` is an index, or the only file."""
    check_whole(start)
    with start.open("rb") as stream:
        if stream.read(4) == b"GGUF" or start.suffix.lower() == ".gguf":
            return open_gguf(start)
    file = start.with_name("config.json")
    config = read_json(file) if os.path.lexists(file) else None
    settings = _take_settings(config or {}, file)
    tensors, metadata = open_tensors(start)
    return _read_layers(Source(start, tensors, settings, metadata, (config or {}).get("model_type")), config, complain)


def _take_settings(config: dict[str, Any], file: Path) -> Settings:
    values, places = {}, []
    for side in (file.with_name(name) for name in SIDE_CONFIGS):
        if side.is_file():
            values.update({key.lower(): value for key, value in read_json(side).items()})
            places.append(str(side))
    if (side := file.with_name("hf_quant_config.json")).is_file():  # older exports of ModelOpt have only this
        values.update(Settings(read_json(side), side).section("quantization").raw, quant_method="modelopt")
        places.append(f"{side}: quantization")
    from_mlx = isinstance(config.get("quantization"), dict) and "bits" in config["quantization"]
    if from_mlx and config.setdefault("quantization_config", config["quantization"]) != config.pop("quantization"):
        raise CheckpointError(f"{file}: quantization and quantization_config differ, but MLX writes them alike")
    for holder in (config.get("text_config"), config):
        for key in ("compression_config", "quantization_config"):
            if isinstance(holder, dict) and (section := holder.pop(key, None)) is not None:
                own = Settings(section, f"{file}: {key}")
                values.update({name.lower(): value for name, value in own.raw.items() if value is not None})
                places = [str(own.where)]
    return Settings(values, places[0] if places else file)


def _read_layers(source: Source, config: dict[str, Any] | None, complain: Complain) -> Checkpoint:
    dtype, method = _dtype(config or {}, source.tensors), _method(source)
    files = list(dict.fromkeys(tensor.file for tensor in source.tensors.values()))
    layers, unreadable = {}, []
    if method != DENSE:
        if method != "qsdk":
            _check_not_rotated(source.settings, source.settings.raw)
        reader = READERS[method]
        separator = getattr(reader, "SEPARATOR", ".")
        names = _layer_names(source.tensors, reader.SUFFIXES, separator)
        if not names and method != "qsdk":
            lacking = f"{source.where} has no tensor named *{separator}{reader.SUFFIXES[0]}"
            raise CheckpointError(f"{source.settings.where} says {method}, but {lacking}")
        for name in names:
            try:
                with blaming(f"{source.where}: layer {name}"):
                    layers[name] = reader.read_layer(source, name)
            except CheckpointError as error:
                complain(error)
                unreadable.append(name)
                for suffix in (*reader.SUFFIXES, "weight"):
                    source.take_if_present(f"{name}{separator}{suffix}")
        if method != "qsdk":  # which saves whatever else a layer has
            _take_the_rest(source, layers, complain)
        if own_name := getattr(reader, "own_name", None):
            layers, source.tensors = ({own_name(k): v for k, v in held.items()} for held in (layers, source.tensors))
    for name, tensor in source.tensors.items():
        is_real = tensor.is_floating_point()
        if (is_real and tensor.dtype.itemsize == 1) or (name.endswith(".weight") and not is_real):
            complain(tensor.error(f"is {tensor.dtype}, with no scales that qsdk reads"))
        elif name.endswith((".act.scales", ".activation_fn.scales", ".gelu_impl.scales")):
            complain(tensor.error("rescales an activation function, which qsdk does not support"))
    notes = list(dict.fromkeys(source.warnings))
    found = Checkpoint(source.where, method, config, dtype, layers, source.tensors, files, notes, unreadable)
    found.left_as_floats = sorted(source.left_as_floats)
    if method == "qsdk" and source.settings.get("calibration"):
        found.calibration = {key: source.settings.get(key) for key in ("calibration", "seed", "bits")}
    return found


def _check_not_rotated(settings: Settings, values: Mapping[str, Any]) -> None:
    """A rotated weight needs its input rotated too. Every tool has a name of its own for that, at any depth."""
    for key, value in values.items():
        if _ROTATION.fullmatch(key) and value and str(value).lower() not in ("none", "false"):
            raise settings.invalid(key, value, "only weights that were not rotated")
        if isinstance(value, Mapping):
            _check_not_rotated(settings, value)


def _take_the_rest(source: Source, layers: Container[str], complain: Complain) -> None:
    for name in list(source.tensors):
        owner, _, leaf = name.rpartition(".")
        if leaf in _UNUSED and (owner in layers or "attn" in owner or "attention" in owner):
            source.take(name)
            source.left_as_floats.add(_UNUSED[leaf])
        elif (owner in layers and leaf != "bias") or owner.rpartition(".")[0] in layers:
            complain(source.take(name).error("may change its layer's result, and qsdk does not know how"))


def _layer_names(tensors: dict[str, Stored], suffixes: tuple[str, ...], separator: str = ".") -> list[str]:
    """Any one of a layer's tensors gives it away, so that a layer that lacks some is noticed."""
    names = (name.removesuffix(separator + s) for name in tensors for s in suffixes if name.endswith(separator + s))
    return list(dict.fromkeys(names))


def _method(source: Source) -> str:
    settings = source.settings
    if (named := settings.get("quant_method")) is not None:
        method = str(named).strip().lower()
        if _ALIASES.get(method, method) not in READERS:
            raise settings.invalid("quant_method", named, ", ".join((*READERS, "and GGUF files")))
        return _ALIASES.get(method, method)
    # Older configs have no quant_method, and llm-awq has no config.
    if _layer_names(source.tensors, ("qzeros",)):
        if not settings.raw:
            raise CheckpointError(
                f"{source.where} holds GPTQ or AWQ tensors, but {settings.where} has no quantization_config"
            )
        return "awq" if settings.get("w_bit", "zero_point", "version") is not None else "gptq"
    if settings.get("quant_algo"):
        return "modelopt"
    if settings.get("bits") and any(tensor.dtype == torch.uint32 for tensor in source.tensors.values()):
        return "mlx"
    if _layer_names(source.tensors, ("SCB",)):
        return "bitsandbytes"
    for method in ("llm-awq", "bitsandbytes", "qsdk"):
        if _layer_names(source.tensors, READERS[method].SUFFIXES[:1]):
            return method
    if settings.raw:
        raise CheckpointError(f"{settings.where} lacks quant_method")
    return DENSE


def _dtype(config: dict[str, Any], tensors: dict[str, Stored]) -> torch.dtype:
    named = str(config.get("dtype") or config.get("torch_dtype")).lower().removeprefix("torch.")
    sizes: Counter[torch.dtype] = Counter({torch.float32: 0})
    for tensor in tensors.values():
        if tensor.dtype in FLOAT_DTYPES:
            sizes[tensor.dtype] += tensor.nbytes
    return next((dtype for dtype in FLOAT_DTYPES if dtype_name(dtype) == named), sizes.most_common(1)[0][0])
