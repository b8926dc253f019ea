"""The part that needs peft."""

from peft.tuners.lora import layer as lora
from torch import Tensor

import qsdk._integrations.peft as integration
from qsdk._spec.weight import QuantizedWeight


class LoraLinear(lora.Linear):
    """Commit 3761c33's adapter on a packed layer. It may hold a merge that was quantized again."""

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


vars(integration)["LoraLinear"] = LoraLinear  # where commit 47467bd had it, if that pickled one again
