"""`qsdk.explain`, for one call or for a whole model."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, overload

from torch import Tensor, nn

from qsdk import _ops
from qsdk._dispatch.choice import Explanation, choose
from qsdk._dispatch.selection import current
from qsdk._engine.traits import Unsupported
from qsdk._errors import InvalidTypeError, plain, public
from qsdk._integrations.transformers.fusing import generate_of, generating_models
from qsdk._integrations.transformers.stock import Reading
from qsdk._models.packed import packed_layers
from qsdk._ops.decoder import bind_decoder
from qsdk._ops.operators import EMBEDDING
from qsdk._spec.decoder import Limits
from qsdk._spec.weight import QuantizedWeight
from qsdk.nn._packed import PackedModule

_NO_DECODER = "it has no decoder of a kind that qsdk fuses"
HEAD_ADVICE = "the head is dense, and every token reads all of it; layers={'lm_head': 'int8'} packs it"


@dataclass(frozen=True)
class ModelExplanation:
    """All by the names of modules. `str` gives a summary."""

    packed: dict[str, str]  # its format, and who serves one row
    fused: dict[str, str]  # who serves each half of a block
    not_fused: dict[str, str]  # why not
    notes: tuple[str, ...] = ()

    def __str__(self) -> str:
        parts = {"packed": self.packed, "fused": self.fused, "not fused": self.not_fused}
        return plain("\n".join([*(line for title, rows in parts.items() for line in _lines(title, rows)), *self.notes]))


def _lines(title: str, rows: Mapping[str, str]) -> list[str]:
    alike = Counter((re.sub(r"\.\d+\b", ".*", name) or "the model", text) for name, text in rows.items())
    lines = [f"  {name}{f' ({count})' * (count > 1)}: {text}" for (name, text), count in alike.items()]
    return [f"{title}:", *lines] if rows else []


@overload
def explain(x: nn.Module) -> ModelExplanation: ...
@overload
def explain(x: Tensor, qweight: QuantizedWeight, experts: Tensor | None = None) -> Explanation: ...
@public
def explain(x: Any, qweight: Any = None, experts: Tensor | None = None) -> Explanation | ModelExplanation:
    """Who would serve `linear(x, qweight)`, who declined, and why. For a stack it is `matmul_experts`.

    Given only a model: what is packed, who serves it, what is fused, and why the rest is not.
    """
    if not isinstance(x, nn.Module):
        return _ops.explain(x, qweight, experts)
    if qweight is not None:
        raise InvalidTypeError("explain takes a model alone, or an input and a weight")
    result = ModelExplanation({name: _served(layer) for name, layer in packed_layers(x)}, {}, {})
    models = generating_models(x)
    for name, model in models.items():
        _add_decoder(result, name, model)
    result.not_fused.update({} if models else {"": _NO_DECODER})
    head = getattr(x, "lm_head", None)
    advice = [HEAD_ADVICE] * bool(result.packed and isinstance(head, nn.Linear) and not isinstance(head, PackedModule))
    refusals = (generate.last_refusal for generate in map(generate_of, models.values()) if generate)
    last = [f"the last call took the model's own code, because {why}" for why in refusals if why and result.fused]
    return ModelExplanation(result.packed, result.fused, result.not_fused, (*last, *advice))


def _served(layer: PackedModule) -> str:
    weight, format = layer.qweight, layer.qweight.format
    if weight.device.type == "meta":
        return f"{format}, offloaded"
    operator = EMBEDDING.inner if isinstance(layer, nn.Embedding) else None
    choice = choose(operator or _ops.usual_operator(format), format, weight.dtype, 1, weight.device, current())
    served, rounding = f"{format}, by {choice.explanation.backend}", choice.explanation.rounding
    served += f", with {format.activations} activations" * (format.activations != "float")
    return f"{served}, which rounds one row of inputs {rounding}" if rounding else served


def _add_decoder(result: ModelExplanation, name: str, model: Any) -> None:
    body = next(own for own, module in model.named_modules(prefix=name) if module is model.get_decoder())
    try:
        if not generate_of(model):
            raise Unsupported("fuse=False was given, or qsdk neither loaded nor quantized it")
        decoder = Reading(model).decoder
    except Unsupported as refusal:
        result.not_fused[body] = str(refusal)
        return
    bound = bind_decoder(decoder, decoder.dtype, Limits(1, 1, 1, dict.fromkeys(decoder.windows, 1), states=1))
    for index, block in enumerate(model.get_decoder().layers):
        halves = (half for half in ("self_attn", "linear_attn", "mlp") if hasattr(block, half))
        result.fused.update({f"{body}.layers.{index}.{half}": str(bound) for half in halves})
