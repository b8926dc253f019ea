"""The methods that transformers' and diffusers' models have in common, amended for packed layers."""

import inspect
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch.distributed
from torch import nn

from qsdk._errors import InvalidValueError, public
from qsdk._files import staged_folder
from qsdk._integrations.fusing import forget_plans
from qsdk._integrations.owners import is_ours, settle
from qsdk._integrations.patching import around, having
from qsdk._models.packed import has_packed, uncounted_weights

_WEIGHTS = re.compile(r".+\.(safetensors|bin)(\.index(\.\w+)?\.json)?")
_LAYOUT = re.compile(r"-\d{5}-of-\d{5}|\.(safetensors|bin|index|json)\b")


def amend(base: type[nn.Module], finish_saving: Callable[[Path], None] = lambda folder: None) -> None:
    around(base, "half", "float", "to")(_cast)
    counting = next(kind for kind in base.__mro__ if "num_parameters" in vars(kind))

    @around(counting, "num_parameters")
    def count(original: Any, model: Any, only_trainable: bool = False, exclude_embeddings: bool = False) -> int:
        total = original(model, only_trainable, exclude_embeddings)
        return total if only_trainable else total + uncounted_weights(model, exclude_embeddings)

    @around(base, "save_pretrained")
    def save(original: Any, model: Any, *arguments: Any, **options: Any) -> None:
        if is_ours(model) or has_packed(model):
            settle(model)  # only a part of it may have been quantized, or it may be a part itself
        if not is_ours(model):
            return original(model, *arguments, **options)
        return _save(original, inspect.signature(original).bind(model, *arguments, **options), finish_saving)


def _cast(original: Any, model: Any, *arguments: Any, **options: Any) -> Any:
    """The libraries forbid casting a quantized model, since that would round another's scales."""
    forget_plans(model)
    with having(model, **({"is_quantized": False} if is_ours(model) else {})):
        return original(model, *arguments, **options)


@public
def _save(original: Any, call: inspect.BoundArguments, finish: Callable[[Path], None]) -> None:
    """The folder keeps what it had until the new files are whole."""
    model, given, folder = call.args[0], call.arguments, Path(call.arguments["save_directory"])
    if folder.exists() and not folder.is_dir():
        raise InvalidValueError(f"{folder} is a file; a model is saved in a folder")
    ranks = torch.distributed.is_available() and torch.distributed.is_initialized()
    with having(model.hf_quantizer, model=model, given_state=given.get("state_dict")):
        if given.get("push_to_hub") or ranks:  # the library then uploads the folder, or lets other ranks read it
            return original(*call.args, **call.kwargs)
        with staged_folder(folder) as draft:
            given["save_directory"] = str(draft)
            original(*call.args, **call.kwargs)
            finish(draft)
            written = {file.name for file in draft.iterdir()}
    # A single file beside the shards of a later save would be loaded in their place.
    stems = {_LAYOUT.sub("", name) for name in written if _WEIGHTS.fullmatch(name)}
    suffixes = {Path(name).suffix for name in written}
    for file in folder.iterdir():
        same = _WEIGHTS.fullmatch(file.name) and _LAYOUT.sub("", file.name) in stems and file.suffix in suffixes
        if same and file.name not in written:
            file.unlink()
    return None
