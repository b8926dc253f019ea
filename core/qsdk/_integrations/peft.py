"""LoRA on a quantized layer. Importing this makes peft use it.

Training needs nothing from here. Merging does, because peft's own layer would write into `.weight`.
"""

import copy
from typing import Any

import torch
from peft.tuners.lora import layer as peft_layer
from torch import Tensor, nn

from qsdk._compat.peft import amend_lora_layers
from qsdk._dispatch.prepare import prepare_weight
from qsdk._errors import InvalidValueError
from qsdk._ops import dequantize
from qsdk._spec.format import GroupedFormat
from qsdk._spec.quantizer import quantize_as
from qsdk._spec.weight import QuantizedWeight, in_spec_layout
from qsdk.nn import QuantizedLinear


class LoraLinear(peft_layer.Linear):
    base_layer: nn.Module
    merged_adapters: list[str]
    _unmerged: tuple[QuantizedWeight, Tensor | None] | None = None

    @property
    def weight(self) -> Tensor:
        return self.get_base_layer().weight

    def merge(self, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        """Lets peft merge into a dense copy, then quantizes the sum in the layer's own format."""
        base = self.get_base_layer()
        old = in_spec_layout(base.qweight)
        if not isinstance(old.format, GroupedFormat):
            raise InvalidValueError(
                f"LoRA cannot be merged into a codebook weight, {old.format}; keep the adapter apart"
            )
        dense = nn.Linear(base.in_features, base.out_features, bias=False, device="meta")
        dense.weight, dense.bias = nn.Parameter(dequantize(old, torch.float32), False), copy.deepcopy(base.bias)
        wrapped, merged = self.base_layer, list(self.merged_adapters)
        self.base_layer = dense
        try:
            super().merge(safe_merge, adapter_names)
            if self.merged_adapters == merged:
                return
            new = quantize_as(dense.weight, old.format, like=old).to(old.dtype)
        except BaseException:
            self.merged_adapters = merged
            raise
        finally:
            self.base_layer = wrapped
        if not merged:
            self._unmerged = (old, copy.deepcopy(base.bias))
        self._set(new, dense.bias)

    def unmerge(self) -> None:
        """Puts the original back. Subtracting would leave the rounding of two quantizations."""
        if self._unmerged is None:
            return super().unmerge()
        self._set(*self._unmerged)
        self._unmerged, self.merged_adapters = None, []
        return None

    def _set(self, weight: QuantizedWeight, bias: Tensor | None) -> None:
        base = self.get_base_layer()
        current = base.qweight
        base.qweight = (prepare_weight if current.format.layout else in_spec_layout)(weight.to(current.device))
        if bias is not None:
            base.bias.data.copy_(bias)


def _adopt(layer: Any) -> None:
    if type(layer) is peft_layer.Linear and isinstance(layer.get_base_layer(), QuantizedLinear):
        layer.__class__ = LoraLinear


amend_lora_layers(_adopt)
