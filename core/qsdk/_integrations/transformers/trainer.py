"""Lets transformers' Trainer take a quantized model with no adapter. Importing this does it."""

import sys
from typing import Any

from qsdk._errors import warn
from qsdk._integrations.patching import around
from qsdk._models.packed import has_packed


@around(sys.modules["transformers.trainer_utils"], "validate_quantization_for_training")
def _validate(original: Any, model: Any) -> None:
    """transformers refuses a quantized model with no adapter, but a task's head trains well on one."""
    if not has_packed(model):
        return original(model)
    if not any(hasattr(module, "peft_config") for module in model.modules()):
        warn(
            "the model's quantized layers are frozen, so only its dense parameters will train; "
            "add an adapter with peft, or call model.dequantize() to train them all"
        )
    return None
