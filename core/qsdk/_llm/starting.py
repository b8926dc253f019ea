"""From the arguments of `LLM` to a service. All that can be wrong with them shows before the weights are read."""

import dataclasses
import functools
import numbers
import os
from pathlib import Path
from typing import Any

import torch
from torch import nn

from qsdk._checkpoints.files import FILE_OPTIONS
from qsdk._checkpoints.reading import open_model
from qsdk._checkpoints.source import Checkpoint
from qsdk._engine.sizing import Options
from qsdk._errors import CheckpointError, InvalidTypeError, InvalidValueError, NoTokenizerError, unknown, warn
from qsdk._files import size_in_bytes
from qsdk._integrations.transformers.tokenizer import quick_tokenizer, tokenizer_source
from qsdk._llm.direct import Direct
from qsdk._llm.loaded import Loaded
from qsdk._llm.opening import AUTO, INT8_BITS, DraftModel, load_model, meanwhile, open_service
from qsdk._llm.service import Service
from qsdk._loading.pretrained import load_pretrained, named_dtype
from qsdk._models.packed import packed_layers
from qsdk._spec.decoder import CACHE_DTYPES
from qsdk._spec.format import dtype_name
from qsdk._spec.handling import check_activations

MAX_SEQUENCES = 4096
_MOST_BLOCKS = 10_000


def engine_options(
    length: int | None,
    sequences: int,
    tokens: int | None,
    dtype: Any,
    memory: int | str | None,
    cpu_experts: int | str,
    cpu_blocks: int | str,
    **switches: bool,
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
        cpu_experts=_blocks("cpu_experts", cpu_experts),
        cpu_blocks=_blocks("cpu_blocks", cpu_blocks),
        **switches,
    )


def _blocks(name: str, value: int | str) -> int | None:
    words = {AUTO: None, "all": _MOST_BLOCKS}
    if not isinstance(value, str) or value.isdecimal():
        return _count(name, int(value) if isinstance(value, str) else value, 0, _MOST_BLOCKS)
    if value.lower() not in words:
        raise InvalidValueError(f'{name} is a number of blocks, "all" or "auto", not {value!r:.40}')
    return words[value.lower()]


def _count(name: str, value: object, low: int, high: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not float(value).is_integer():
        raise InvalidTypeError(f"{name} must be a whole number, not {value!r}")
    if not low <= float(value) <= high:
        raise InvalidValueError(f"{name} must be from {low} to {high:,}, not {value}")
    return int(float(value))


def check_asked_activations(activations: str) -> None:
    if activations != AUTO:
        check_activations(activations)


def start(
    model: Any, tokenizer: Any, options: Options, activations: str, speculative: Any, loading: dict[str, Any]
) -> Service:
    check_asked_activations(activations)
    if isinstance(model, nn.Module) or loading.get("device_map") is not None:
        if options.cpu_experts or options.cpu_blocks:
            raise InvalidValueError("cpu_experts and cpu_blocks place a model, so pass its path, and no device_map")
        options = dataclasses.replace(options, cpu_experts=0, cpu_blocks=0)
    draft = None if speculative in (AUTO, None) else DraftModel(speculative)
    if isinstance(tokenizer, str | os.PathLike):
        tokenizer = quick_tokenizer(os.fspath(tokenizer), "name another")
    if isinstance(model, nn.Module):
        load = functools.partial(Loaded.of, model, _check_given(model, activations, loading))
        words = (
            tokenizer if tokenizer is not None or not model.name_or_path else _tokenizer_if_any(str(model.name_or_path))
        )
        return open_service(load, meanwhile(lambda: words, apart=False), options, draft, placed=True)
    if not isinstance(model, str | os.PathLike):
        raise InvalidTypeError(f"LLM takes a path, a hub id or a model, not {type(model).__name__}")
    if "tp_plan" in loading:
        raise InvalidValueError("LLM runs in one process; for tp_plan use load_pretrained, and the model's generate")
    calibrates = any(loading.get(name) is not None for name in ("calibration", "calibration_tokens", "bits"))
    if not calibrates and (seed := loading.pop("seed", None)) is not None:
        torch.manual_seed(seed)  # as in vLLM. Requests with no seed of their own draw theirs from it.
    given = {name: value for name, value in loading.items() if value is not None}
    checkpoint = open_model(model, **{name: given[name] for name in FILE_OPTIONS if name in given})
    is_plain = given.keys() <= {*FILE_OPTIONS, "dtype"}
    direct = Direct.of(checkpoint, named_dtype(given.get("dtype"))) if is_plain else None

    def words_of() -> Any:
        return _tokenizer_if_any(tokenizer_source(checkpoint), checkpoint) if tokenizer is None else tokenizer

    load = functools.partial(
        load_model, direct, functools.partial(load_pretrained, model, **loading), activations, options
    )
    return open_service(load, meanwhile(words_of, apart=bool(direct)), options, draft, placed="device_map" in given)


def _check_given(model: Any, activations: str, loading: dict[str, Any]) -> int:
    """The caller's model stays as it is. Gives the most bits of a weight that is allowed int8 activations."""
    if loading:
        raise InvalidValueError(f"{', '.join(loading)} is for loading, and this model is loaded already")
    if not hasattr(model, "can_generate"):
        raise InvalidTypeError(f"LLM takes a model of transformers, not {type(model).__name__}")
    allowed = {layer._format.activations for _, layer in packed_layers(model)}
    if activations not in (AUTO, "int8") and not allowed <= {activations, "exact"}:
        raise InvalidValueError(
            f"the model has other activations; call qsdk.prepare(model, activations={activations!r})"
        )
    return {AUTO: INT8_BITS, "int8": 8}.get(activations, 0)


def _tokenizer_if_any(source: str | Path, checkpoint: Checkpoint | None = None) -> Any:
    try:
        return quick_tokenizer(source, "pass tokenizer=", checkpoint)
    except NoTokenizerError:
        return None
    except CheckpointError as error:
        warn(f"prompts must be token ids, and answers will have no text: {error}")
        return None
