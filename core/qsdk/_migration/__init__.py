"""All that qsdk has only to open what an earlier release saved. tests/promises holds files from each release.

Every release has written format version 1, so only pickles need anything: they name classes by their modules.
"""

import sys
from typing import Any

from torch import nn

from qsdk._compat.transformers import ExpertsLayout
from qsdk.nn._experts import QuantizedExperts

# Commit 3761c33 had these modules. Their classes are now found through this one.
sys.modules.update(dict.fromkeys(("qsdk._models.hf_quantizer", "qsdk._models.lora"), sys.modules[__name__]))
sys.modules["qsdk._integrations.fusing"] = sys.modules[__name__]  # of commit 47467bd


def Fusion(kind: type, enabled: bool) -> None:
    """Commit 47467bd kept this in a decoder. It held nothing of the model."""


def __getattr__(name: str) -> type:
    """Each import is left until a pickle asks, since it needs a library that may be absent."""
    if name in ("QuantizationConfig", "Quantizer"):
        from qsdk._integrations.transformers import quantizer

        return getattr(quantizer, name)
    if name == "LoraLinear":
        from qsdk._migration.peft import LoraLinear

        return LoraLinear
    raise AttributeError(name)


def _restore_experts(experts: QuantizedExperts, state: dict[str, Any]) -> None:
    """Commit 3761c33 kept neither their layout nor their dense class."""
    layout = ExpertsLayout(gated=True, transposed=False, interleaved=False, routed=True, normed=False)
    nn.Module.__setstate__(experts, {"_layout": layout, "_dense_class": None, **state})


QuantizedExperts.__setstate__ = _restore_experts  # type: ignore[method-assign, assignment]
