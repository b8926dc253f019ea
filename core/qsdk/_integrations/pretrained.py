"""The methods that transformers' and diffusers' models have in common, amended for packed layers."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch.distributed
from torch import nn

from qsdk._checkpoints.folder import outdated
from qsdk._errors import InvalidValueError, public
from qsdk._files import staged_folder
from qsdk._integrations.adapters import saving_adapters_of
from qsdk._integrations.owners import Library, is_ours, register, settle
from qsdk._integrations.patching import around, having
from qsdk._integrations.transformers.fusing import forget_readings
from qsdk._models.packed import has_packed, uncounted_weights


def amend(base: type[nn.Module], library: Library, finish_saving: Callable[[Path], None] = lambda folder: None) -> None:
    register(base, library)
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
        with saving_adapters_of(model):
            if not is_ours(model):
                return original(model, *arguments, **options)
            return _save(original, inspect.signature(original).bind(model, *arguments, **options), finish_saving)


def _cast(original: Any, model: Any, *arguments: Any, **options: Any) -> Any:
    """The libraries forbid casting a quantized model, since that would round another's scales."""
    forget_readings(model)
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
            return _save_in_place(functools.partial(original, *call.args, **call.kwargs), folder)
        with staged_folder(folder, functools.partial(outdated, folder)) as draft:
            given["save_directory"] = str(draft)
            original(*call.args, **call.kwargs)
            finish(draft)
    return None


def _save_in_place(save: Callable[[], None], folder: Path) -> None:
    if torch.distributed.is_available() and torch.distributed.is_initialized() and torch.distributed.get_rank():
        return save()
    before = {file: file.lstat().st_mtime_ns for file in folder.glob("*")}
    save()
    written = {file.name for file in folder.glob("*") if file.lstat().st_mtime_ns != before.get(file)}
    for file in outdated(folder, written) if written else ():
        if file.name not in written:
            file.unlink()
    return None
