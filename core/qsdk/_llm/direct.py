"""From a checkpoint straight to a decoder, with no transformers.

It takes only a checkpoint that has just the tensors that its config calls for. Any other goes through
`load_pretrained`, which converts it or says what is wrong.
"""

import dataclasses
import re
from collections.abc import Callable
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
from qsdk._dispatch.residence import keeper
from qsdk._dispatch.selection import default_device
from qsdk._engine.building import make_decoder
from qsdk._engine.configs import completed
from qsdk._engine.families import traits_of
from qsdk._engine.placement import names_on_host
from qsdk._engine.sizing import Options
from qsdk._engine.traits import Config, Unsupported
from qsdk._engine.weights import CHOICE_BIAS, EMBEDDING, HEAD, LAYER_EMBEDDING
from qsdk._errors import warn
from qsdk._llm.loaded import Loaded, check_no_rules
from qsdk._memory import Shelf, free_memory, release_freed_memory
from qsdk._ops.resident_decoder import packed_bytes, with_resident_weights
from qsdk._spec.weight import QuantizedWeight, empty_weight

Sources = dict[str, StoredWeight | Stored]
Activations = Callable[[Any], str]  # for a weight of this format
_HOST = torch.device("cpu")
# Of a model with towers, in the names of transformers 5 and of earlier releases.
_TEXT_PREFIXES = {"model.language_model.": "model.", "language_model.": "", "lm_head.": "lm_head."}


class Direct:
    """A checkpoint that has been found fit, and not yet read."""

    def __init__(self, checkpoint: Checkpoint, dtype: torch.dtype | None) -> None:
        if checkpoint.adapter or not checkpoint.config:
            raise Unsupported("it has an adapter, or no config")
        self._checkpoint, self._config = checkpoint, completed(checkpoint.config, checkpoint.is_gguf)
        self._sources, self._settings = (
            _sources(checkpoint, self._config),
            generation_settings(checkpoint, self._config),
        )
        mixture, dtype = traits_of(self._config).mixture, dtype or checkpoint.dtype
        wide = (f".{mixture.router}.weight", CHOICE_BIAS) if mixture and mixture.float32_router else ()
        self._empty = {
            name: _empty(source, torch.float32 if name.endswith(wide) and isinstance(source, Stored) else dtype)
            for name, source in self._sources.items()
        }
        self.empty_decoder = make_decoder(self._config, self._empty)
        self.context = stretched(self._config["max_position_embeddings"], self._config["rope_parameters"])

    @classmethod
    def of(cls, checkpoint: Checkpoint, dtype: torch.dtype | None) -> "Direct | None":
        try:
            return cls(checkpoint, dtype)
        except (Unsupported, LookupError, TypeError, ValueError, AttributeError, ArithmeticError):  # any odd config
            return None

    @property
    def maps(self) -> bool:
        """Whether the weights that stay on the host stay in their files."""
        return self._checkpoint.method == "qsdk"

    def load(self, activations: Activations, options: Options) -> Loaded:
        """Onto the default device, but for what the options or its memory leave on the host."""
        for message in self._checkpoint.warnings:
            warn(message)
        device, sources, files = default_device(), self._sources, MappedFiles()
        tied = sources[HEAD] is sources[EMBEDDING]
        on_host = set(sources) if device == _HOST else names_on_host(self._config, self._empty, device, options, tied)
        # Names of one tensor on one device share it, under the first of them.
        firsts = dict[tuple[int, bool], str]()
        owners = {name: firsts.setdefault((id(source), name in on_host), name) for name, source in sources.items()}
        largest_first = sorted(firsts.values(), key=lambda name: -self._empty[name].nbytes)
        held = {name: self._empty[name] for name in largest_first if name in on_host and not self.maps}
        _check_room(sum(weight.nbytes for weight in held.values()))
        small = {name: w for name, w in held.items() if isinstance(w, QuantizedWeight) and w.nbytes <= Shelf.LARGEST}
        shelf = Shelf(part.nbytes for weight in small.values() for part in weight.tensors.values())

        def read(name: str) -> Any:
            source, dtype, place = sources[name], self._empty[name].dtype, _HOST if name in on_host else device
            mapped = self.maps and name in on_host
            if isinstance(source, Stored):
                return (files.tensor(source) if mapped else source).checked(dtype).read().to(place, dtype)
            weight = (files.layer(source) if mapped else source).load(dtype)
            if name not in small:
                return weight.to(place)
            return QuantizedWeight(weight.format, {n: shelf.copy_of(part) for n, part in weight.tensors.items()}, dtype)

        tensors = dict(zip(largest_first, _on_all_threads(read, largest_first), strict=True))
        tables = {owners.get(name) for name in (EMBEDDING, LAYER_EMBEDDING)}
        for name, weight in tensors.items():
            if isinstance(weight, QuantizedWeight):
                format = dataclasses.replace(weight.format, activations=activations(weight.format))
                weight = QuantizedWeight(format, weight.tensors, weight.dtype)
                is_uploaded = keeper() and name in on_host  # below, where the decoder shows which weights go together
                tensors[name] = weight if name in tables or is_uploaded else prepare_weight(weight)
        memory = sum(weight.nbytes for weight in tensors.values())
        decoder = make_decoder(self._config, {name: tensors[owner] for name, owner in owners.items()})
        if keeper():
            memory -= packed_bytes(decoder)
            memory += packed_bytes(decoder := with_resident_weights(decoder))
        tensors.clear()
        release_freed_memory()
        return Loaded(decoder, self._settings, decoder.embedding.shape[0], self.context, memory, files=files)


def _check_room(needed: int) -> None:
    """The system may yet find room, in swap. If not it ends the process, which then can say nothing."""
    if needed > (free := free_memory(_HOST)):
        way_out = "qsdk convert writes a folder in qsdk's format, whose weights are read only as they are used"
        warn(f"its weights take {needed / 1e6:,.0f} MB, and {free / 1e6:,.0f} MB are free; {way_out}")


def _sources(checkpoint: Checkpoint, config: Config) -> Sources:
    """By the names of a plain causal model's tensors."""
    given: Sources = {**{f"{name}.weight": layer for name, layer in checkpoint.layers.items()}, **checkpoint.dense}
    count = len(given)
    for name, halves in checkpoint.halves.items():
        del given[name]
        given |= halves
    has_towers, unused = "text_config" in (checkpoint.config or {}), _unused(config)
    named = [(_of_text(name) if has_towers else name, source) for name, source in given.items()]
    named = [(_own_name(name), source) for name, source in named if name and not unused.match(name)]
    sources = dict(named)
    if count < len(checkpoint.layers) + len(checkpoint.dense) or len(sources) < len(named):
        raise Unsupported("it holds a tensor twice")
    if any(isinstance(source, Stored) and len(source.shape) == 3 and ".experts." in name for name, source in named):
        raise Unsupported("its experts are dense, and publishers differ on the order of their sides")
    if config["tie_word_embeddings"]:
        sources.setdefault(HEAD, sources[EMBEDDING])
    return sources


def _of_text(name: str) -> str:
    """Empty for a tensor of a tower."""
    return next((own + name.removeprefix(start) for start, own in _TEXT_PREFIXES.items() if name.startswith(start)), "")


def _own_name(name: str) -> str:
    name = name.replace(".block_sparse_moe.", ".mlp.")
    return name.replace("_proj.bias", "_proj_bias") if ".experts." in name else name


def _unused(config: Config) -> re.Pattern[str]:
    """What publishers leave in and transformers drops: layers that predict further tokens, and idle keys."""
    blocks, patterns = config["num_hidden_layers"], [r"mtp\."]
    if config.get("num_nextn_predict_layers") or config.get("num_mtp_layers"):
        patterns.append(rf"model\.layers\.{blocks}\.")
    for index in range(max(0, blocks - traits_of(config).sharing_blocks), blocks):
        patterns.append(rf"model\.layers\.{index}\.self_attn\.[kv]_(proj|norm)\.")
    return re.compile("|".join(patterns))


def generation_settings(checkpoint: Checkpoint, config: Config) -> dict[str, Any]:
    file = checkpoint.where.with_name("generation_config.json")
    has_own = file.is_file() and not checkpoint.is_gguf
    settings = read_json(file) if has_own else dict(config)
    stops = settings.get("eos_token_id") if has_own else settings["eos_token_id"]
    if not all(type(stop) is int for stop in (stops if isinstance(stops, list) else [stops or 0])):
        raise Unsupported("its stop tokens are no numbers")
    check_no_rules(settings)
    return settings


def _empty(source: StoredWeight | Stored, dtype: torch.dtype) -> QuantizedWeight | Tensor:
    if isinstance(source, Stored):
        return torch.empty(source.shape, dtype=dtype, device="meta")
    return empty_weight(source.format, dtype, "meta")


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
