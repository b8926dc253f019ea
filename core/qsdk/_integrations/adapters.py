"""Saving and loading a peft adapter with all that it needs of its base. Importing this does not import peft."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from torch import nn

from qsdk._checkpoints.files import ADAPTER_CONFIG, open_shards
from qsdk._checkpoints.stored import Stored, read_json
from qsdk._compat.transformers import adapter_renamings
from qsdk._errors import CheckpointError, NotFoundError, require
from qsdk._integrations.owners import settle
from qsdk._models.base_record import write_record
from qsdk._models.unpacking import unpack_with_tied

LOADING_OPTIONS = "loading_options"  # an attribute of a model: its checkpoint's `options`
_being_saved: ContextVar[nn.Module | None] = ContextVar("qsdk_being_saved", default=None)


@contextlib.contextmanager
def saving_adapters_of(model: nn.Module) -> Iterator[None]:
    token = _being_saved.set(model)
    try:
        yield
    finally:
        _being_saved.reset(token)


def record_base(folder: Path) -> None:
    """For each adapter's config that is saved. peft and transformers both do so before they upload a folder."""
    if (model := _being_saved.get()) is not None:
        write_record(model, vars(model).get(LOADING_OPTIONS, {}), folder)


def load_adapter(model: Any, folder: Path, name: str) -> None:
    require("peft", f"the adapter in {folder}")
    if read_json(folder / ADAPTER_CONFIG).get("megatron_config"):
        raise CheckpointError(f"{folder}: the adapter names code to import, and qsdk never runs a checkpoint's code")
    _make_room(model, _whole_weights(folder), folder)
    renamings = adapter_renamings(model, name)
    info = model.load_adapter(str(folder), name, ignore_mismatched_sizes=True, weight_mapping=renamings)
    # With new tokens, peft saves a trained embedding a second time, under such a name.
    unexpected = {key for key in info.unexpected_keys if ".modules_to_save." not in key}
    if strays := info.missing_keys or unexpected or {key for key, *_ in info.mismatched_keys}:
        raise CheckpointError(f"the adapter in {folder} does not fit this model, as {min(strays)} shows")


def _whole_weights(folder: Path) -> dict[str, Stored]:
    """The adapter's tensors, each by the layer that it would be the weight of."""
    files = (folder / f"adapter_model.{kind}" for kind in ("safetensors", "bin"))
    if not (file := next((file for file in files if file.is_symlink() or file.exists()), None)):
        raise NotFoundError(f"{folder} has an {ADAPTER_CONFIG}, but no adapter_model.safetensors")
    tensors = {key: tensor for key, tensor in open_shards([file])[0].items() if key.endswith(".weight")}
    return {
        key.removeprefix("base_model.model.").removesuffix(".weight").removesuffix(".base_layer"): tensor
        for key, tensor in tensors.items()
    }


def _make_room(model: Any, weights: dict[str, Stored], folder: Path) -> None:
    """Where training added tokens, the adapter has the whole embedding and head."""
    modules = dict(model.named_modules(remove_duplicate=False))
    given = {modules[name]: tensor for name, tensor in weights.items() if name in modules and len(tensor.shape) == 2}
    if unpack_with_tied(model, given, trainable=False):
        settle(model)
    if not any(isinstance(module, nn.Embedding) for module in given) and model.get_output_embeddings() not in given:
        return
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    ends = [end for end in (embedding, head) if end is not None]
    rows = {given[end].shape[0] for end in ends if end in given}
    if len(rows) != 1 or rows == {len(embedding.weight)}:
        return
    if {end.weight for end in ends} != {end.weight for end in ends if end in given}:
        raise CheckpointError(f"the adapter in {folder} has new tokens, but not both their embedding and their head")
    model.resize_token_embeddings(rows.pop(), mean_resizing=False)
