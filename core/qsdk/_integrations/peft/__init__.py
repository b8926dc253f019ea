"""Adapters on quantized layers, by any of peft's methods. Importing this makes peft ready for them."""

from typing import Any

import torch
from peft import PeftModel
from peft.tuners.lora import layer as lora
from peft.utils import other
from torch import Tensor

from qsdk._integrations.patching import around, having
from qsdk._integrations.peft import injecting, merging, stacks  # noqa: F401
from qsdk._models.packed import has_packed, packed_layers, uncounted_weights
from qsdk._spec.weight import QuantizedWeight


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


class LoraLinear(lora.Linear):
    """Only pickles from the first release have this class. They may hold a merge that was quantized again."""

    merged_adapters: list[str]
    _unmerged: tuple[QuantizedWeight, Tensor | None] | None = None

    def unmerge(self) -> None:
        if self._unmerged is None:
            return super().unmerge()
        base, (weight, bias) = self.get_base_layer(), self._unmerged
        base.qweight = weight.to(base.qweight.device)
        if bias is not None:
            base.bias.data.copy_(bias)
        self._unmerged, self.merged_adapters = None, []
        return None
