"""Adapters on quantized layers, by any of peft's methods. Importing this makes peft ready for them."""

from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from peft.config import PeftConfigMixin
from peft.utils import other

from qsdk._integrations.adapters import record_base, saving_adapters_of
from qsdk._integrations.patching import around, having
from qsdk._integrations.peft import injecting, merging, stacks  # noqa: F401
from qsdk._models.packed import has_packed, packed_layers, uncounted_weights


@around(other, "prepare_model_for_kbit_training")
def _prepare(original: Any, model: Any, *arguments: Any, **options: Any) -> Any:
    if not has_packed(model):
        return original(model, *arguments, **options)
    # peft goes by bitsandbytes' flag. It cannot stay set, since elsewhere it makes libraries import bitsandbytes.
    with having(model, is_loaded_in_4bit=hasattr(model, "gradient_checkpointing_enable")):
        original(model, *arguments, **options)
    for _, layer in packed_layers(model):
        layer.to(torch.float32)  # as peft has just cast every dense one
    return model


@around(PeftModel, "get_nb_trainable_parameters")
def _count(original: Any, model: Any) -> tuple[int, int]:
    trainable, total = original(model)
    return trainable, total + uncounted_weights(model)


@around(PeftModel, "save_pretrained")
def _save(original: Any, model: Any, *arguments: Any, **options: Any) -> Any:
    with saving_adapters_of(model.get_base_model()):
        return original(model, *arguments, **options)


@around(PeftConfigMixin, "save_pretrained")
def _save_config(original: Any, config: Any, save_directory: Any, **options: Any) -> None:
    original(config, save_directory, **options)
    record_base(Path(save_directory))
