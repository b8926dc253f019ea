"""LoRA on tensor-parallel layers.

Every rank holds the whole adapter and uses its own part, and the gradients are added up. So the adapter is an
ordinary one: any rank can save it, and it loads at any number of ranks.
"""

from typing import Any

import torch.distributed
from peft import PeftType
from peft.tuners.lora import layer as lora
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from qsdk._errors import InvalidValueError
from qsdk._integrations.patching import around
from qsdk._parallel.layers import Parallel, ParallelExperts
from qsdk.nn._experts import QuantizedExperts

_PLAIN_STARTS = (True, False, "gaussian", "orthogonal")


class ParallelLora(lora.Linear):
    def forward(self, x: Tensor) -> Tensor:
        if self.disable_adapters and self.merged:
            self.unmerge()
        names = [] if self.disable_adapters or self.merged else [n for n in self.active_adapters if n in self.lora_A]
        terms = [(self.lora_B[n].weight * self.scaling[n], self.lora_A[n].weight, self.lora_dropout[n]) for n in names]
        return self.base_layer(x, terms)


@around(lora.Linear, "get_delta_weight")
@around(lora.ParamWrapper, "get_delta_weight")
def _own_part(original: Any, layer: Any, *arguments: Any, **options: Any) -> Tensor:
    base, delta = layer.get_base_layer(), original(layer, *arguments, **options)
    return base.own_part(delta) if isinstance(base, Parallel) else delta


def create(
    create: Any, config: Any, adapter: str, target: Any, name: str, parent: nn.Module, *rest: Any, **options: Any
) -> None:
    base = target.get_base_layer() if isinstance(target, BaseTunerLayer) else target
    if not isinstance(base, Parallel):
        return create(config, adapter, target, name, parent, *rest, **options)
    plain = config.peft_type == PeftType.LORA and config.init_lora_weights in _PLAIN_STARTS
    if not plain or config.use_dora or config.lora_bias:
        raise InvalidValueError("a tensor-parallel layer takes only plain LoRA; train other adapters with fully_shard")
    if isinstance(base, ParallelExperts) and not isinstance(base.piece, QuantizedExperts):
        raise InvalidValueError("experts that are shared among ranks take LoRA only if they are quantized")
    create(config, adapter, target, name, parent, *rest, **options)
    layer = target if isinstance(target, BaseTunerLayer) else getattr(parent, name)
    if layer.lora_variant:
        raise InvalidValueError("a tensor-parallel layer takes only plain LoRA; train other adapters with fully_shard")
    if not isinstance(base, ParallelExperts):
        layer.__class__ = ParallelLora
    return None


def agree(model: nn.Module, adapter: str, mesh: DeviceMesh) -> None:
    """Each rank drew its own start, so all take the first one's."""
    for name, parameter in model.named_parameters():
        if adapter in name.split(".") and not parameter.is_meta:
            torch.distributed.broadcast(parameter.data, group=mesh.get_group(), group_src=0)
