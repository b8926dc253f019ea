"""From a checkpoint straight to a decoder, with no transformers.

It takes only a checkpoint that has just the tensors that its config calls for. Any other goes through
`load_pretrained`, which converts it or says what is wrong.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from qsdk._checkpoints.layer import StoredWeight
from qsdk._checkpoints.mapping import MappedFiles
from qsdk._checkpoints.source import Checkpoint
from qsdk._checkpoints.stored import Stored, read_json
from qsdk._compat.transformers import stretched
from qsdk._dispatch.prepare import prepare_weight
from qsdk._dispatch.selection import default_device
from qsdk._engine.configs import completed, tensor_shapes
from qsdk._engine.families import FAMILIES, Unsupported, make_decoder
from qsdk._errors import warn
from qsdk._llm.loaded import Loaded, check_no_rules
from qsdk._memory import release_freed_memory
from qsdk._spec.format import GroupedFormat
from qsdk._spec.weight import QuantizedWeight, empty_weight

Sources = dict[str, StoredWeight | Stored]
Activations = Callable[[Any], str]  # for a weight of this format
_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


class Direct:
    """A checkpoint that has been found fit, and not yet read."""

    def __init__(self, checkpoint: Checkpoint, dtype: torch.dtype | None) -> None:
        if checkpoint.adapter or not checkpoint.config:
            raise Unsupported("it has an adapter, or no config")
        self._checkpoint, self._dtype = checkpoint, dtype or checkpoint.dtype
        self._config = completed(checkpoint.config, checkpoint.is_gguf)
        self._sources, self._settings = _sources(checkpoint, self._config), _generation_settings(checkpoint)
        _check_shapes(self._sources, self._config)
        make_decoder(self._config, {name: _empty(source, self._dtype) for name, source in self._sources.items()})

    @classmethod
    def of(cls, checkpoint: Checkpoint, dtype: torch.dtype | None) -> "Direct | None":
        try:
            return cls(checkpoint, dtype)
        except (Unsupported, LookupError, TypeError, ValueError, AttributeError, ArithmeticError):  # any odd config
            return None

    def load(self, activations: Activations) -> Loaded:
        """Onto the default device."""
        for message in self._checkpoint.warnings:
            warn(message)
        device, files = default_device(), MappedFiles()
        maps = self._checkpoint.method == "qsdk" and device.type == "cpu"
        read = functools.partial(_read, dtype=self._dtype, files=files if maps else None, device=device)
        distinct = {id(source): source for source in self._sources.values()}
        largest_first = sorted(distinct, key=lambda key: -torch.Size(_shape(distinct[key])).numel())
        tensors = dict(zip(largest_first, _on_all_threads(read, [distinct[key] for key in largest_first]), strict=True))
        for key, weight in tensors.items():
            if isinstance(weight, QuantizedWeight):
                format = dataclasses.replace(weight.format, activations=activations(weight.format))
                weight = QuantizedWeight(format, weight.tensors, weight.dtype)
                tensors[key] = weight if distinct[key] is self._sources[_EMBEDDING] else prepare_weight(weight)
        release_freed_memory()
        decoder = make_decoder(self._config, {name: tensors[id(source)] for name, source in self._sources.items()})
        context = stretched(self._config["max_position_embeddings"], self._config["rope_parameters"])
        memory = sum(weight.nbytes for weight in tensors.values())
        return Loaded(decoder, self._settings, decoder.embedding.shape[0], context, memory, files=files)


def _sources(checkpoint: Checkpoint, config: Mapping[str, Any]) -> Sources:
    """By the names of a model's tensors. A stack's bias is named as any other."""
    sources: Sources = {f"{name}.weight": layer for name, layer in checkpoint.layers.items()}
    sources |= {name.replace("_proj_bias", "_proj.bias"): tensor for name, tensor in checkpoint.dense.items()}
    if len(sources) < len(checkpoint.layers) + len(checkpoint.dense):
        raise Unsupported("it holds a tensor twice")
    if config.get("tie_word_embeddings", FAMILIES[config["model_type"]].gemma):
        sources.setdefault(_HEAD, sources[_EMBEDDING])
    return {name.replace(".block_sparse_moe.", ".mlp."): source for name, source in sources.items()}


def _generation_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    file = checkpoint.where.with_name("generation_config.json")
    has_own = file.is_file() and not checkpoint.is_gguf
    settings = read_json(file) if has_own else dict(checkpoint.config or {})
    stops = settings.get("eos_token_id") if has_own else settings["eos_token_id"]
    if not all(type(stop) is int for stop in (stops if isinstance(stops, list) else [stops or 0])):
        raise Unsupported("its stop tokens are no numbers")
    check_no_rules(settings)
    return settings


def _shape(source: StoredWeight | Stored) -> tuple[int, ...]:
    if isinstance(source, Stored):
        return source.shape
    return (source.format.experts, *source.format.shape) if source.format.experts else source.format.shape


def _check_shapes(sources: Sources, config: dict[str, Any]) -> None:
    left = dict(sources)
    for name, shape in tensor_shapes(config, sources):
        source = left.pop(name)
        is_packed = not isinstance(source, Stored)
        may_be_packed = name.endswith(".weight") and len(shape) > 1
        if _shape(source) != shape or (is_packed and not may_be_packed) or (len(shape) == 3 and not is_packed):
            raise Unsupported(f"{name} is not as the config has it")
    for name, source in left.items():  # a packed layer may have a bias that the config does not
        weight = sources[name.removesuffix(".bias") + ".weight"]
        if isinstance(weight, Stored) or not isinstance(source, Stored) or source.shape != _shape(weight)[:-1]:
            raise Unsupported(f"{name} has no place")
    if not isinstance(embedding := sources[_EMBEDDING], Stored) and not isinstance(embedding.format, GroupedFormat):
        raise Unsupported("its embedding is a codebook")


def _empty(source: StoredWeight | Stored, dtype: torch.dtype) -> QuantizedWeight | Tensor:
    if isinstance(source, Stored):
        return torch.empty(source.shape, dtype=dtype, device="meta")
    return empty_weight(source.format, dtype, "meta")


def _read(source: StoredWeight | Stored, dtype: torch.dtype, files: MappedFiles | None, device: torch.device) -> Any:
    if isinstance(source, Stored):
        return (files.tensor(source) if files else source).checked(dtype).read().to(device, dtype)
    return (files.layer(source) if files else source).load(dtype).to(device)


def _on_all_threads(work: Callable[[Any], Any], items: list[Any]) -> list[Any]:
    """A tensor to a thread. That also shares out the reading, and the steps that are too small to share."""
    threads = torch.get_num_threads()

    def work_alone() -> None:
        torch.get_num_threads()  # sets this thread up, which would otherwise undo the next line
        torch.set_num_threads(1)

    pool = ThreadPoolExecutor(threads, initializer=work_alone)
    try:
        return list(pool.map(work, items))
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(threads)  # new threads take the last number that any has set
