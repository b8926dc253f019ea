"""From the arguments of `LLM` to a service. All that can be wrong with them shows before the weights are read."""

import numbers
import os
from pathlib import Path
from typing import Any

import torch
from torch import nn

from qsdk._checkpoints.files import FILE_OPTIONS
from qsdk._checkpoints.reading import open_model
from qsdk._engine.sizing import Options
from qsdk._errors import CheckpointError, InvalidTypeError, InvalidValueError, NoTokenizerError, require, unknown, warn
from qsdk._integrations.transformers.tokenizer import load_tokenizer, tokenizer_source
from qsdk._llm.service import AUTO, INT8_BITS, Service, load_service
from qsdk._loading.pretrained import load_pretrained
from qsdk._models.packed import packed_layers
from qsdk._spec.decoder import CACHE_DTYPES
from qsdk._spec.format import dtype_name
from qsdk._spec.handling import check_activations

MAX_SEQUENCES = 4096


def engine_options(
    length: int | None, sequences: int, tokens: int | None, dtype: Any, memory: int | str | None, shares: bool = True
) -> Options:
    dtypes = {AUTO: None, **{dtype_name(own): own for own in CACHE_DTYPES}}
    if (name := dtype_name(dtype) if isinstance(dtype, torch.dtype) else str(dtype)) not in dtypes:
        raise unknown("kv_cache_dtype", dtype, dtypes)
    memory = size_in_bytes("kv_cache_memory", memory) if isinstance(memory, str) else memory
    return Options(
        None if length is None else _count("max_model_len", length, 2, 2**31),
        _count("max_num_seqs", sequences, 1, MAX_SEQUENCES),
        None if tokens is None else _count("max_num_batched_tokens", tokens, 1, 2**20),
        dtypes[name],
        None if memory is None else _count("kv_cache_memory", memory, 1, 2**44),
        shares,
    )


def _count(name: str, value: object, low: int, high: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not float(value).is_integer():
        raise InvalidTypeError(f"{name} must be a whole number, not {value!r}")
    if not low <= float(value) <= high:
        raise InvalidValueError(f"{name} must be from {low} to {high:,}, not {value}")
    return int(float(value))


def size_in_bytes(name: str, text: str) -> int:
    parse = require("accelerate.utils", name).convert_file_size_to_int
    try:
        return int(text) if text.isdecimal() else parse(text.upper())
    except (ValueError, OverflowError):
        raise InvalidValueError(f"{name} {text} is not a size; write it as 80MB, 1.5GiB or a number of bytes") from None


def loading_activations(activations: str) -> str:
    """What to load the model with. `load_service` then does the rest."""
    if activations != AUTO:
        check_activations(activations)
    return "float" if activations == AUTO else activations


def start(model: Any, tokenizer: Any, options: Options, activations: str, loading: dict[str, Any]) -> Service:
    require("transformers", "LLM")
    loaded_with = loading_activations(activations)
    if isinstance(tokenizer, str | os.PathLike):
        tokenizer = load_tokenizer(os.fspath(tokenizer), "name another")
    if isinstance(model, nn.Module):
        return _around(model, tokenizer, options, activations, loading)
    if not isinstance(model, str | os.PathLike):
        raise InvalidTypeError(f"LLM takes a path, a hub id or a model, not {type(model).__name__}")
    if "tp_plan" in loading:
        raise InvalidValueError("LLM runs in one process; for tp_plan use load_pretrained, and the model's generate")
    if tokenizer is None:
        where = {name: loading[name] for name in FILE_OPTIONS if loading.get(name) is not None}
        tokenizer = _tokenizer_if_any(tokenizer_source(open_model(model, **where)))
    if not (loading.get("calibration") or loading.get("bits")) and (seed := loading.pop("seed", None)) is not None:
        torch.manual_seed(seed)  # as in vLLM. Requests with no seed of their own draw theirs from it.

    def load() -> Any:
        return load_pretrained(model, activations=loaded_with, **loading)

    return load_service(load, tokenizer, options, activations, placed=loading.get("device_map") is not None)


def _around(model: Any, tokenizer: Any, options: Options, activations: str, loading: dict[str, Any]) -> Service:
    """The caller's model stays as it is."""
    if loading:
        raise InvalidValueError(f"{', '.join(loading)} is for loading, and this model is loaded already")
    if not hasattr(model, "can_generate"):
        raise InvalidTypeError(f"LLM takes a model of transformers, not {type(model).__name__}")
    allowed = {layer._format.activations for _, layer in packed_layers(model)}
    if activations not in (AUTO, "int8") and not allowed <= {activations, "exact"}:
        raise InvalidValueError(
            f"the model has other activations; call qsdk.prepare(model, activations={activations!r})"
        )
    if tokenizer is None and model.name_or_path:
        tokenizer = _tokenizer_if_any(model.name_or_path)
    return Service(model, tokenizer, options, {AUTO: INT8_BITS, "int8": 8}.get(activations, 0))


def _tokenizer_if_any(source: str | Path) -> Any:
    try:
        return load_tokenizer(source, "pass tokenizer=")
    except NoTokenizerError:
        return None
    except CheckpointError as error:
        warn(f"prompts must be token ids, and answers will have no text: {error}")
        return None
