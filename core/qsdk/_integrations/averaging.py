"""torch's `AveragedModel` does arithmetic on every parameter, which would make nonsense of packed ones."""

from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel

from qsdk._errors import InvalidValueError
from qsdk._integrations.patching import around
from qsdk._models.packed import packed_layers


@around(AveragedModel, "update_parameters")
def _update(original: Any, average: Any, model: nn.Module) -> None:
    """Packed weights are frozen, so their average is the weight itself."""
    ours, theirs = _packed(average.module), _packed(model)
    if not ours and not theirs:
        return original(average, model)
    pairs = list(zip(ours, theirs, strict=False))
    if len(ours) != len(theirs) or any(kept.shape != new.shape for kept, new in pairs):
        raise InvalidValueError("the model and its average are not quantized alike; quantize it before averaging")
    for kept, new in pairs:
        if not torch.equal(kept, new.to(kept.device)):
            if average.n_averaged > 0:
                raise InvalidValueError("a quantized weight changed between updates; average dequantize_model(model)")
            kept.detach().copy_(new)
    inner = _without(average.module, ours)
    options = {name: getattr(average, name) for name in ("n_averaged", "use_buffers", "avg_fn", "multi_avg_fn")}
    return original(SimpleNamespace(module=inner, parameters=inner.parameters, **options), _without(model, theirs))


def _packed(model: nn.Module) -> list[Tensor]:
    return [*dict.fromkeys(getattr(layer, name) for _, layer in packed_layers(model) for name in layer._packed_names())]


def _without(model: nn.Module, packed: Iterable[Tensor]) -> Any:
    hidden = set(packed)
    return SimpleNamespace(parameters=lambda: (p for p in model.parameters() if p not in hidden), buffers=model.buffers)
