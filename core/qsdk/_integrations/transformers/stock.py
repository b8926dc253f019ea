"""A live model as a `Decoder`, if it is still the model that its config describes."""

import dataclasses
import functools
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from qsdk._compat.torch import has_global_hooks, hooks_of, is_compiled, own_children, own_parameters
from qsdk._compat.transformers import (
    attention_implementation,
    decoder_functions,
    is_library_class,
    is_recording_hook,
)
from qsdk._dispatch.residence import keeper
from qsdk._engine.building import make_decoder
from qsdk._engine.families import FAMILIES, WITH_TOWERS
from qsdk._engine.traits import Config, Unsupported
from qsdk._engine.weights import BUFFERS, Weights
from qsdk._models.snapshot import Snapshot
from qsdk._spec.decoder import Decoder
from qsdk._spec.steps import Attention, DeltaRule
from qsdk._spec.weight import QuantizedWeight
from qsdk.nn import QuantizedEmbedding, QuantizedLinear
from qsdk.nn._experts import QuantizedExperts, QuantizedStack
from qsdk.nn._packed import PackedModule
from qsdk.nn._subclasses import combined

_LIBRARIES = ("transformers", "torch", "kernels", "qsdk")
_CHANGING = ("training", "gradient_checkpointing", "max_seq_len_cached", "name_or_path")  # and harmless
Blueprint = dict[str, tuple[type, dict[str, Any], list[str]]]  # each module's class, plain attributes and children
_blueprints: dict[tuple[type, str], Blueprint] = {}


def is_of_a_family(model: Any) -> bool:
    name = type(model).__name__
    fits = is_library_class(type(model)) and (name.endswith("ForCausalLM") or name in WITH_TOWERS)
    return fits and model.config.get_text_config().model_type in FAMILIES


def decoder_of(model: Any, int8_bits: int = 0) -> Decoder:
    """It shares the model's memory. Weights of up to `int8_bits` bits are allowed int8 activations."""
    config, weights = contents_of(model, int8_bits)
    if len({weight.device for weight in weights.values()}) > 1:
        raise Unsupported("it is not all on one device")
    return make_decoder(config, weights)


def contents_of(model: Any, int8_bits: int = 0) -> tuple[Config, Weights]:
    if not is_of_a_family(model):
        raise Unsupported(f"{type(model).__name__} is not among the families that qsdk's decoder has")
    body, config = model.get_decoder(), model.config.get_text_config().to_dict()
    if attention_implementation(body.config) not in ("sdpa", "eager"):
        raise Unsupported(f"attn_implementation is {attention_implementation(body.config)}")
    blueprint, weights = _blueprint(model, config), dict[str, Any]()
    parts = list(_parts(model, body))
    for name, module, _ in parts:
        _check_module(name, module, blueprint)
    _check_library(body, {type(module) for _, module, _ in parts})
    for _, module, place in parts:
        weights |= {f"{place}.{name}": weight for name, weight in _weights(module, int8_bits)} if place else {}
    if not WITH_TOWERS.get(type(model).__name__, True):
        config["final_logit_softcapping"] = None
    return config, weights


class Reading:
    """A model's decoder as its own `generate` would run it, for as long as the model stays as it is."""

    def __init__(self, model: Any) -> None:
        self.decoder = _with_own_buffers(decoder_of(model), model)
        if any(step.latent for step in self.decoder.attention):
            raise Unsupported("its latent attention would run on a copy of a weight, which could go stale")
        self.snapshot, self._settings = Snapshot(model), _settings(model)
        self._classes = {type(module) for _, module, _ in _parts(model, model.get_decoder())}

    def holds_for(self, model: Any) -> bool:
        if not (self.snapshot.is_unchanged() and _settings(model) == self._settings):
            return False
        _check_library(model.get_decoder(), self._classes)
        return True


def _settings(model: Any) -> tuple[Any, ...]:
    """What the decoder has copies of, and who would keep its weights."""
    frequencies = [own.tolist() for own in model.get_decoder().rotary_emb.buffers()]
    return repr(vars(model.config.get_text_config())), frequencies, keeper()


def _check_library(body: Any, classes: set[Any]) -> None:
    if has_global_hooks():
        raise Unsupported("a global hook is on")
    functions = decoder_functions(body) | {f"{kind.__name__}.forward": kind.forward for kind in classes}
    for name in (name for name, function in functions.items() if not is_librarys(function)):
        raise Unsupported(f"{name} was replaced")


def _with_own_buffers(decoder: Decoder, model: Any) -> Decoder:
    """A cast of the model rounds these too, and its own code then uses the rounded values."""
    body = model.get_decoder()
    kinds = body.config.layer_types if hasattr(body.rotary_emb, "layer_types") else None
    mixers = (step for step in decoder.steps if isinstance(step, Attention | DeltaRule))
    ropes = {step.rope: index for index, step in enumerate(mixers) if isinstance(step, Attention)}
    for rope, index in ((rope, index) for rope, index in ropes.items() if rope.frequencies.any()):
        prefix, rule = f"{kinds[index]}_" if kinds else "", body.rotary_emb.rope_type
        has_state = (rule[kinds[index]] if kinds else rule) in ("dynamic", "longrope")
        rope.frequencies.copy_(getattr(body.rotary_emb, f"{prefix}{'original_' * has_state}inv_freq"))
    scale = getattr(body.embed_tokens, "embed_scale", None)
    return decoder if scale is None else dataclasses.replace(decoder, embedding_scale=float(scale.to(decoder.dtype)))


def is_librarys(function: Any) -> bool:
    """By where its code lies, and that of all that it wraps. `functools.wraps` copies a name, and not that."""
    function = getattr(function, "forward", function)  # one that a kernel may replace is a module
    while function is not None:
        if not hasattr(function, "__code__") or not function.__code__.co_filename.startswith(_library_folders()):
            return False
        function = getattr(function, "__wrapped__", None)
    return True


@functools.cache
def _library_folders() -> tuple[str, ...]:
    files = (sys.modules[name].__file__ for name in _LIBRARIES if name in sys.modules)
    return tuple(str(Path(str(file)).parent / "_")[:-1] for file in files)


def _parts(model: Any, body: Any) -> Iterator[tuple[str, Any, str | None]]:
    """The modules that text passes through: each one's name, and its name in a plain causal model if it has one."""
    yield "", model, None
    yield "lm_head", model.lm_head, "lm_head"
    if body is not model.model:
        yield "model", model.model, None
    prefix = "model" if body is model.model else "model.language_model"
    for name, module in body.named_modules(prefix=prefix, remove_duplicate=False):
        yield name, module, "model" + name.removeprefix(prefix)


def _blueprint(model: Any, config: dict[str, Any]) -> Blueprint:
    if (key := (type(model), repr(config))) not in _blueprints:
        try:
            with torch.device("meta"):
                twin = type(model)(type(model.config).from_dict(model.config.to_dict() | {"quantization_config": None}))
        except Exception as error:
            raise Unsupported(f"its config describes no model: {error}") from None
        if len(_blueprints) > 16:
            _blueprints.clear()
        _blueprints[key] = {n: (type(m), _plain(m), list(own_children(m))) for n, m in twin.named_modules()}
    return _blueprints[key]


def _plain(module: nn.Module) -> dict[str, Any]:
    own = () if hasattr(module, "base_model_prefix") else vars(module).items()
    plain = {name: value for name, value in own if value is None or isinstance(value, int | float | str)}
    return {name: value for name, value in plain.items() if name[0] != "_" and name not in _CHANGING}


def _check_module(name: str, module: Any, blueprint: Blueprint) -> None:
    title, attributes = name or "the model", vars(module)
    if not all(map(is_recording_hook, hooks_of(module))):
        raise Unsupported(f"{title} has a hook")
    if "forward" in attributes or is_compiled(module):
        raise Unsupported(f"the forward of {title} was replaced, as offloading and compiling do")
    if type(module) is QuantizedStack:
        return
    kind, settings, children = blueprint.get(name, (type(None), {}, []))
    if not _stands_for(module, kind):
        raise Unsupported(f"{title} is a {type(module).__module__}.{type(module).__name__}, such as an adapter")
    if module.training and (hasattr(module, "attention_dropout") or kind is nn.Dropout or hasattr(module, "experts")):
        raise Unsupported("it is in training mode")
    if not own_children(module).keys() >= set(children):
        raise Unsupported(f"{title} lacks a part that its config describes")
    for key in (key for key, value in settings.items() if attributes.get(key, value) != value):
        raise Unsupported(f"{title}.{key} is not what its config gives")


def _stands_for(module: nn.Module, kind: Any) -> bool:
    if type(module) is QuantizedExperts:
        return module._dense_class in (kind, None) and not module._low_ranks
    packed = QuantizedEmbedding if issubclass(kind, nn.Embedding) else QuantizedLinear
    is_layer = issubclass(kind, nn.Linear | nn.Embedding)
    if is_layer and isinstance(module, packed):
        return type(module) is (packed if kind in (nn.Linear, nn.Embedding) else combined(kind, packed))
    return type(module) is kind


def _weights(module: nn.Module, int8_bits: int) -> Iterator[tuple[str, Any]]:
    """Each is detached, so that its memory stays even if a parameter is given other data."""
    tensors = {name: tensor for name, tensor in own_parameters(module).items() if tensor is not None}
    if any(type(t) not in (Tensor, nn.Parameter) and type(t).__module__.startswith("torch.") for t in tensors.values()):
        raise Unsupported("it is sharded")
    buffers = {name: buffer for name, buffer in module.named_buffers(recurse=False) if name in BUFFERS}
    if isinstance(module, PackedModule):
        weight = module._weight_to_run()
        format, parts = weight.format, {name: part.detach() for name, part in weight.tensors.items()}
        is_free = format.is_resident or not format.layout  # a vendor's layout may rest on what was allowed
        if getattr(format, "bits", 9) <= int8_bits and format.activations == "float" and is_free:
            format = dataclasses.replace(format, activations="int8")
        yield "weight", QuantizedWeight(format, parts, weight.dtype)
        tensors = module._other_parameters()
    yield from ((name, tensor.detach()) for name, tensor in (tensors | buffers).items() if tensor is not None)
