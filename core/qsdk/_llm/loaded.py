"""What a service needs to know of a model, whether or not transformers has built it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from qsdk._checkpoints.mapping import MappedFiles
from qsdk._compat.transformers import context_length
from qsdk._dispatch.prepare import prepare_weight
from qsdk._dispatch.registry import registry
from qsdk._engine.building import make_decoder
from qsdk._engine.placement import names_on_host
from qsdk._engine.sizing import Options
from qsdk._engine.traits import Unsupported
from qsdk._engine.weights import EMBEDDING, HEAD, LAYER_EMBEDDING
from qsdk._errors import InvalidValueError
from qsdk._integrations.transformers.stock import contents_of, decoder_of
from qsdk._models.packed import packed_layers
from qsdk._ops import explain
from qsdk._spec.decoder import Decoder
from qsdk._spec.steps import Attention, DeltaRule, FeedForward
from qsdk._spec.weight import QuantizedWeight
from qsdk.nn import QuantizedLinear

# Of a generation config. Only transformers' own loop obeys these.
_RULES = (
    "no_repeat_ngram_size", "bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "sequence_bias", "min_length",
    "min_new_tokens", "forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty",
    "watermarking_config",
)  # fmt: skip


@dataclass(frozen=True)
class Loaded:
    decoder: Decoder | str  # or why it has none
    settings: Mapping[str, Any]  # its generation config
    vocabulary: int
    context: int
    memory: int  # bytes of weights
    model: Any = None  # transformers'
    files: MappedFiles | None = None

    @classmethod
    def of(cls, model: Any, int8_bits: int = 0) -> "Loaded":
        """Weights of up to `int8_bits` bits are allowed int8 activations. The model is not changed."""
        check_writes_text(model)
        settings = dict(vars(model.generation_config))
        decoder: Decoder | str
        try:
            decoder = decoder_of(model, int8_bits)
            check_no_rules(settings)
        except Unsupported as reason:
            decoder = str(reason)
        vocabulary = model.get_input_embeddings().num_embeddings
        return cls(decoder, settings, vocabulary, context_length(model.config), _memory(model), model)

    def beside(self, device: torch.device, options: Options) -> "Loaded":
        """From the host to that device, but for what the options or its memory leave behind."""
        config, weights = contents_of(self.model)
        tied = _address(weights[HEAD]) == _address(weights[EMBEDDING])
        on_host, moved = names_on_host(config, weights, device, options, tied), dict(weights)
        for name in sorted(weights.keys() - on_host, key=lambda name: name != EMBEDDING):
            if name == HEAD and tied and EMBEDDING not in on_host:
                moved[name] = moved[EMBEDDING]
                continue
            moved[name] = weight = weights[name].to(device)
            if isinstance(weight, QuantizedWeight) and name not in (EMBEDDING, LAYER_EMBEDDING):
                moved[name] = prepare_weight(weight)
        return replace(self, decoder=make_decoder(config, moved), model=None)

    def describe(self) -> str:
        if isinstance(self.decoder, str):
            return describe_weights(self.model)
        weights = (own.weight for own in self.decoder.projections())
        packed = (weight for weight in weights if isinstance(weight, QuantizedWeight) and not weight.format.experts)
        return _described(packed, self.memory, self.decoder.device) + _left_on_host(self.decoder)


def _address(weight: QuantizedWeight | torch.Tensor) -> int:
    return (weight if isinstance(weight, torch.Tensor) else next(iter(weight.tensors.values()))).data_ptr()


def _left_on_host(decoder: Decoder) -> str:
    steps = [step for step in decoder.steps if step.device != decoder.device]
    blocks = sum(isinstance(step, Attention | DeltaRule) for step in steps)
    experts = sum(isinstance(step, FeedForward) for step in steps) - blocks
    counts = {"": blocks, "the experts of ": experts}
    parts = [f"{what}{count} block{'s' * (count > 1)}" for what, count in counts.items() if count]
    return f" | on the CPU: {', and '.join(parts)}" if parts else ""


def check_no_rules(settings: Mapping[str, Any]) -> None:
    for name in filter(settings.get, _RULES):
        raise Unsupported(f"its generation config has {name}")


def check_writes_text(model: Any) -> None:
    kind = f"{model.name_or_path or 'the model'} is a {type(model).__name__}"
    if not model.can_generate():
        raise InvalidValueError(f"{kind}, which does not generate text")
    if model.main_input_name != "input_ids":
        way_out = "load it with qsdk.load_pretrained, and give it its processor's output"
        raise InvalidValueError(f"{kind}, which takes {model.main_input_name} and not a text prompt; {way_out}")


def describe_weights(model: Any) -> str:
    weights = (layer.qweight for _, layer in packed_layers(model) if isinstance(layer, QuantizedLinear))
    return _described(weights, _memory(model), model.device)


def _memory(model: Any) -> int:
    weights = (layer.qweight for _, layer in packed_layers(model) if layer._format.is_resident)
    resident = {id(weight.resident): weight.nbytes for weight in weights}  # tied layers have one
    return sum(parameter.nbytes for parameter in model.parameters()) + sum(resident.values())


def _described(weights: Iterable[QuantizedWeight], memory: int, device: torch.device) -> str:
    kinds = {(weight.format.text, weight.device): weight for weight in weights}.values()
    served = {explain(torch.empty(w.shape[1], dtype=w.dtype, device=w.device), w).backend for w in kinds}
    backends = " and ".join(registry().find(name).title for name in sorted(served)) or f"none, on {device}"
    return f"backend: {backends} | memory: {memory / 1e6:.0f} MB of weights"
