"""Keeps the transformers and diffusers models around some layers in step with whether those are packed."""

import importlib
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from qsdk._integrations.fusing import forget_plans
from qsdk._integrations.transformers.ties import retie
from qsdk._models.packed import has_packed

# Where each library's base class lives, and the module of ours that has its `adopt` and `forget`.
_LIBRARIES = {
    ("transformers.modeling_utils", "PreTrainedModel"): "qsdk._integrations.transformers.quantizer",
    ("diffusers.models.modeling_utils", "ModelMixin"): "qsdk._integrations.diffusers.quantizer",
}


def is_ours(model: object) -> bool:
    return getattr(model, "quantization_method", None) == "qsdk"


def settle(model: nn.Module, record: Mapping[str, Any] | None = None) -> None:
    """After layers were packed or unpacked. `record` is for config.json, and says with which options."""
    retie(model)
    forget_plans(model, for_good=not has_packed(model))
    for owner, library, outermost in _owners(model, True):
        if not has_packed(owner):
            library.forget(owner)
        elif outermost and (record or not is_ours(owner) or not library.has_record(owner)):
            library.adopt(owner, record or {})


def _owners(module: nn.Module, outermost: bool) -> Iterator[tuple[Any, Any, bool]]:
    """The innermost first, because they may share the config of the one around them."""
    bases = ((getattr(sys.modules.get(place), name, ()), ours) for (place, name), ours in _LIBRARIES.items())
    ours = next((ours for base, ours in bases if isinstance(module, base)), None)
    for child in module.children():
        yield from _owners(child, outermost and not ours)
    if ours:
        yield module, importlib.import_module(ours), outermost
