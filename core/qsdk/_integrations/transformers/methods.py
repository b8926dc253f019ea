"""Amends transformers' models for packed layers. Importing this does it."""

import dataclasses
from typing import Any

from transformers.modeling_utils import PreTrainedModel as Model

from qsdk._checkpoints.files import add_import_notice
from qsdk._compat import transformers as compat
from qsdk._errors import warn
from qsdk._integrations import pretrained
from qsdk._integrations.accelerate import OffloadFolder
from qsdk._integrations.owners import is_ours, settle
from qsdk._integrations.patching import around, patch
from qsdk._integrations.transformers.quantizer import LIBRARY
from qsdk._integrations.transformers.ties import retie
from qsdk._models.packed import has_packed, packed_layers
from qsdk._models.unpacking import is_packed, unpack_with_tied


def _dtype(model: Any, usual: Any = Model.dtype.fget) -> Any:
    """transformers looks for a dense parameter, and a model whose norms have no weights may have none left."""
    try:
        return usual(model)
    except StopIteration:
        return next(layer.qweight.dtype for _, layer in packed_layers(model))


patch(Model, "dtype", property(_dtype))
pretrained.amend(Model, LIBRARY, add_import_notice)


@around(Model, "resize_token_embeddings")
def _resize(
    original: Any, model: Any, new_num_tokens: Any = None, pad_to_multiple_of: Any = None, *rest: Any, **options: Any
) -> Any:
    """New rows are there to be trained, so they and their matrices are dense."""
    if has_packed(model):
        ends = model.get_input_embeddings(), model.get_output_embeddings()
        changes = pad_to_multiple_of or new_num_tokens not in (None, len(ends[0].weight))
        if changes and unpack_with_tied(model, ends, trainable=True):
            warn("the resized embedding and head are dense; qsdk.quantize_model(model, embeddings=True) packs them")
            settle(model)
    return original(model, new_num_tokens, pad_to_multiple_of, *rest, **options)


@around(Model, "tie_weights")
def _tie(original: Any, model: Any, *arguments: Any, **options: Any) -> Any:
    if is_ours(model):
        retie(model)  # the user may have put a dense layer at one end
    return original(model, *arguments, **options)


@around(Model, compat.FIT_BIAS)
def _fit_bias(original: Any, model: Any, layer: Any, source: Any) -> None:
    """A packed weight keeps its size, and has no view while only some of its tensors are tied."""
    if not is_packed(layer):
        original(model, layer, source)


@around(Model, compat.LOAD_WEIGHTS)
def _load(
    original: Any, model: Any, state_dict: Any, checkpoint_files: Any, load_config: Any, *rest: Any, **options: Any
) -> Any:
    """What goes to disk has a folder of its own, which lasts as long as any layer that reads from it."""
    if not (is_ours(model) and "disk" in (load_config.device_map or {}).values()):
        return original(model, state_dict, checkpoint_files, load_config, *rest, **options)
    folder = OffloadFolder(load_config.disk_offload_folder)
    own = dataclasses.replace(load_config, disk_offload_folder=folder.path)
    info, index = original(model, state_dict, checkpoint_files, own, *rest, **options)
    for entry in index.values():
        entry["folder"] = folder
    for pair in model.all_tied_weights_keys.items():  # transformers ties only those that stay in the model's own files
        if entry := index.get(pair[0]) or index.get(pair[1]):
            index.update({name: entry for name in pair if name not in index})
    return info, index
