"""Reads a decoder's modules as fused steps, and notes everything that it read."""

import math
import sys
from typing import Any

from torch import Tensor, nn

from qsdk._compat.torch import hooks_of
from qsdk._compat.transformers import DECODER_FUNCTIONS, attention_implementation, is_recording_hook
from qsdk._models.watch import Watch
from qsdk._spec.state import HEADER
from qsdk._spec.steps import Attention, FeedForward, Gate, Network, Norm, Projection, Routing, Step
from qsdk._spec.weight import QuantizedWeight
from qsdk.nn import QuantizedLinear
from qsdk.nn._experts import QuantizedExperts, QuantizedStack

_GELU = Gate(math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi))
_GATES = {"SiLU": Gate(), "SiLUActivation": Gate(), "GELUTanh": _GELU, "NewGELUActivation": _GELU}
_USUAL = (nn.Linear, nn.ModuleList, nn.Dropout, QuantizedLinear, QuantizedExperts, QuantizedStack)


class Unfusable(Exception):
    """The reason why a model, or one call of it, takes the model's own code."""


class Recognizer:
    def __init__(self, decoder: Any, watch: Watch) -> None:
        self._decoder, self._watch, self._home = decoder, watch, type(decoder).__module__
        self._names = {module: name for name, module in decoder.named_modules()}
        self._is_gemma = type(decoder).__name__.startswith("Gemma")
        self.tensors: list[Tensor] = []

    def steps(self) -> list[Step]:
        """Two for each block, and the last norm."""
        config, source = self._decoder.config, vars(sys.modules[self._home])
        if attention_implementation(config) not in ("sdpa", "eager"):
            raise Unfusable(f"attn_implementation is {attention_implementation(config)}")
        if not getattr(config, "is_causal", True) or getattr(config, "use_bidirectional_attention", False):
            raise Unfusable("its attention is not causal")
        for name in DECODER_FUNCTIONS:
            if (function := self._watch.entry(source, name)) and not function.__module__.startswith("transformers."):
                raise Unfusable(f"{name} was replaced")
        layers, steps = self._child(self._decoder, "layers"), list[Step]()
        for index in range(min(len(layers), config.num_hidden_layers)):
            steps += self._block(self._child(layers, str(index)), index)
        if all(isinstance(projection.weight, Tensor) for step in steps for projection in step.projections()):
            raise Unfusable("none of its layers is packed")
        return [*steps, self._norm(self._decoder, "norm")]

    def _child(self, parent: nn.Module, *names: str) -> Any:
        """The first of these that it has, or None. It is known to do nothing but its own class's `forward`."""
        if (
            module := next((m for name in names if (m := self._watch.attribute(parent, name)) is not None), None)
        ) is None:
            return None
        self._watch.module(module)
        kind, name = type(module), self._names.get(module)
        is_activation = kind.__name__ in _GATES and kind.__module__.startswith(("transformers.", "torch."))
        if kind not in _USUAL and kind.__module__ != self._home and not is_activation:
            raise Unfusable(f"{name} is a {kind.__module__}.{kind.__name__}, such as an adapter or a wrapper")
        if not all(map(is_recording_hook, hooks_of(module))):
            raise Unfusable(f"{name} has a hook")
        if self._watch.entry(vars(module), "forward") or (
            kind.forward.__module__ != kind.__module__ and kind is not nn.ModuleList
        ):
            raise Unfusable(f"the forward of {name} was replaced, as offloading does")
        return module

    def _in_eval(self, module: nn.Module | None) -> None:
        if module is not None and self._watch.attribute(module, "training"):
            raise Unfusable("it is in training mode")

    def _tensor(self, module: nn.Module, name: str) -> Any:
        if (tensor := self._watch.attribute(module, name)) is None:
            return None
        if (
            type(tensor) not in (Tensor, nn.Parameter) and type(tensor).__module__.startswith("torch.")
        ) or tensor.is_meta:
            raise Unfusable(f"{self._names[module]}.{name} is sharded or not loaded")
        self._watch.tensor(tensor, frozen=name == HEADER)
        self.tensors.append(tensor)
        return tensor.detach()  # so the memory stays, even if another thread gives the parameter other data

    def _packed(self, layer: Any) -> QuantizedWeight:
        self._watch.attribute(layer, "_format")
        if self._watch.attribute(layer, "_arrived"):
            raise Unfusable(f"{self._names[layer]} waits for the rest of a state")
        tensors = {name: self._tensor(layer, name) for name in layer._packed_names()}
        weight = layer._weight_to_run()
        return QuantizedWeight(
            weight.format, {n: tensors[layer._parameter_name(n)] for n in weight.tensors}, weight.dtype
        )

    def _projection(self, layer: Any) -> Projection:
        packed = isinstance(layer, QuantizedLinear)
        return Projection(self._packed(layer) if packed else self._tensor(layer, "weight"), self._tensor(layer, "bias"))

    def _projections(self, parent: nn.Module, joined: str, *apart: str) -> tuple[Projection, ...]:
        return tuple(
            self._projection(self._child(parent, name)) for name in ((joined,) if hasattr(parent, joined) else apart)
        )

    def _norm(self, parent: nn.Module, name: str) -> Any:
        if (module := self._child(parent, name)) is None:
            return None
        if not type(module).__name__.endswith("RMSNorm"):
            raise Unfusable(f"{self._names[module]} is no RMSNorm")
        epsilon = self._watch.attribute(module, "eps" if self._is_gemma else "variance_epsilon")
        return Norm(self._tensor(module, "weight"), epsilon, float(self._is_gemma))

    def _block(self, block: Any, index: int) -> tuple[Attention, FeedForward]:
        names = ("input", "post_attention", "pre_feedforward", "post_feedforward")
        first, second, third, fourth = (self._norm(block, f"{name}_layernorm") for name in names)
        for name in ("resid_attn_dropout", "resid_mlp_dropout"):
            self._in_eval(self._child(block, name))
        attention = self._attention(self._child(block, "self_attn"), index, first, second if third else None)
        mlp = self._child(block, "mlp")
        network, routing = self._experts(mlp) if hasattr(mlp, "experts") else (self._network(mlp), None)
        return attention, FeedForward(third or second, network, routing, fourth)

    def _attention(self, module: Any, index: int, norm: Norm, post_norm: Norm | None) -> Attention:
        self._in_eval(module)
        config, kind = self._decoder.config, type(self._decoder).__name__
        names = ("layer_idx", "is_causal", "head_dim", "scaling", "attn_logit_softcapping")
        place, causal, size, scale, softcap = (self._watch.attribute(module, name) for name in names)
        if place != index or not causal:
            raise Unfusable(f"{self._names[module]} was moved, or is not causal")
        by_type = kind.startswith(("Qwen2", "Qwen3Model", "Gemma2", "Gemma3", "GptOss"))
        slides = (
            config.layer_types[index] == "sliding_attention" if by_type else kind not in ("LlamaModel", "GemmaModel")
        )
        inputs = self._projections(module, "qkv_proj", "q_proj", "k_proj", "v_proj")
        output = self._projection(self._child(module, "o_proj"))
        heads = output.weight.shape[-1] // size
        return Attention(
            norm, inputs, output, heads, (sum(p.weight.shape[0] for p in inputs) // size - heads) // 2, scale,
            window=(slides and config.sliding_window) or 0,
            softcap=(kind == "Gemma2Model" and attention_implementation(config) == "eager" and softcap) or 0.0,
            sinks=self._tensor(module, "sinks"),
            query_norm=self._norm(module, "q_norm"), key_norm=self._norm(module, "k_norm"), post_norm=post_norm,
        )  # fmt: skip

    def _gate(self, module: nn.Module) -> Gate:
        if (name := type(self._child(module, "act_fn", "activation_fn")).__name__) not in _GATES:
            raise Unfusable(f"its activation is {name}")
        return _GATES[name]

    def _network(self, mlp: Any) -> Network:
        inputs = self._projections(mlp, "gate_up_proj", "gate_proj", "up_proj")
        return Network(inputs, self._projection(self._child(mlp, "down_proj")), self._gate(mlp))

    def _experts(self, mlp: Any) -> tuple[Network, Routing]:
        self._in_eval(mlp)
        experts, router = self._child(mlp, "experts"), self._child(mlp, "gate", "router")
        if not isinstance(experts, QuantizedExperts):
            raise Unfusable("its experts are dense")
        stacks = {name: self._child(experts, name) for name in experts.stack_names()}
        if "gate_proj" in stacks and hasattr(experts, "gate_up_proj_bias"):
            raise Unfusable("its experts have one bias for two stacks")
        own = {name: Projection(self._packed(s), self._tensor(experts, f"{name}_bias")) for name, s in stacks.items()}
        if hasattr(experts, "alpha"):  # gpt-oss
            slope, limit = (self._watch.attribute(experts, name) for name in ("alpha", "limit"))
            gate = Gate(slope, limit=limit, offset=1.0, interleaved="gate_proj" not in stacks)
        else:
            gate = self._gate(experts)
        inputs = tuple(own[name] for name in ("gate_up_proj", "gate_proj", "up_proj") if name in own)
        shared, shared_gate = self._child(mlp, "shared_expert"), self._child(mlp, "shared_expert_gate")
        routing = Routing(
            self._projection(router), self._watch.attribute(router, "top_k"),
            self._watch.attribute(router, "norm_topk_prob") in (None, True),
            shared and self._network(shared), shared_gate and self._projection(shared_gate),
        )  # fmt: skip
        return Network(inputs, own["down_proj"], gate), routing
