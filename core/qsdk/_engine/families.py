"""From a config and named weights to a decoder. A test holds each family to transformers' own model."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from qsdk._engine.ropes import RULES, make_rope
from qsdk._spec.decoder import Decoder
from qsdk._spec.format import FLOAT_DTYPES
from qsdk._spec.steps import Attention, FeedForward, Gate, Network, Norm, Projection, Rope, Routing, Step
from qsdk._spec.weight import QuantizedWeight

Weights = Mapping[str, QuantizedWeight | Tensor]  # by the names in transformers' state dict
_GELU = Gate(math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi))
_GATES = {"silu": Gate(), "swish": Gate(), "gelu_pytorch_tanh": _GELU, "gelu_new": _GELU}


class Unsupported(Exception):
    """The reason why a model, or one call of it, takes the model's own code."""


@dataclass(frozen=True)
class Family:
    """What its weights do not show. Biases, norms on heads, joined projections and experts are seen from those."""

    windows: str | None = None  # "all" layers have the config's sliding window, or those that its "layer_types" say
    gemma: bool = False  # its norms add one to their weights, and its embedding is scaled
    activation: str = "hidden_act"  # the key
    scalar: str = "head_dim"  # the key whose root divides the scores
    caps: tuple[str, ...] = ()  # the keys of its soft caps
    partial_rope: bool = False
    clamped_experts: bool = False
    # What a checkpoint must have. A live model has these by its class.
    biases: str = ""  # the letters of attention's projections that have one whatever the config says
    head_norms: bool = False
    four_norms: bool = False


_LATER_GEMMA: dict[str, Any] = {"gemma": True, "activation": "hidden_activation", "scalar": "query_pre_attn_scalar"}
_LATER_GEMMA |= {"four_norms": True}
FAMILIES = {
    "llama": Family(),
    "mistral": Family("all"),
    "mixtral": Family("all"),
    "qwen2": Family("layer_types", biases="qkv"),
    "qwen2_moe": Family("layer_types", biases="qkv"),
    "qwen3": Family("layer_types", head_norms=True),
    "qwen3_moe": Family("all", head_norms=True),
    "phi3": Family("all", partial_rope=True),
    "gemma": Family(gemma=True),
    "gemma2": Family("layer_types", caps=("attn_logit_softcapping", "final_logit_softcapping"), **_LATER_GEMMA),
    "gemma3_text": Family("layer_types", caps=("final_logit_softcapping",), head_norms=True, **_LATER_GEMMA),
    "gpt_oss": Family("layer_types", clamped_experts=True, biases="qkvo"),
}


def make_decoder(config: Mapping[str, Any], weights: Weights) -> Decoder:
    """`config` has every key, as transformers writes it. Every weight must find its place."""
    if config["model_type"] not in FAMILIES:
        raise Unsupported(f"{config['model_type']} is not among the families that qsdk's decoder has")
    if not config.get("is_causal", True) or config.get("use_bidirectional_attention"):
        raise Unsupported("its attention is not causal")
    if config.get("per_layer_config"):
        raise Unsupported("its layers have settings of their own")
    return _Builder(config, weights).decoder()


class _Builder:
    def __init__(self, config: Mapping[str, Any], weights: Weights) -> None:
        self._family, self._left = FAMILIES[config["model_type"]], dict(weights)
        size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
        self._config, self._ropes, self._short_length = {**config, "head_dim": size}, dict[Any, Rope](), 0
        self._embedding = self._take("model.embed_tokens.weight")
        self._dtype, self._device = self._embedding.dtype, self._embedding.device
        if self._dtype not in FLOAT_DTYPES or any(weight.device != self._device for weight in weights.values()):
            raise Unsupported("it is not all on one device, in a dtype that qsdk runs")

    def decoder(self) -> Decoder:
        steps = [step for index in range(self._config["num_hidden_layers"]) for step in self._block(index)]
        steps.append(self._norm("model.norm"))
        head = self._projection("lm_head")
        for name in self._left:
            raise Unsupported(f"{name} has no place in a {self._config['model_type']} decoder")
        scale = math.sqrt(self._config["hidden_size"]) if self._family.gemma else 1
        rounded = torch.tensor(scale, dtype=self._dtype, device="cpu").item()
        cap = self._cap("final_logit_softcapping")
        return Decoder(self._embedding, tuple(steps), head, rounded, cap, self._short_length)

    def _take(self, name: str) -> Any:
        if name not in self._left:
            raise Unsupported(f"it has no {name}")
        return self._left.pop(name)

    def _has(self, module: str) -> bool:
        return f"{module}.weight" in self._left

    def _cap(self, key: str) -> float:
        return (key in self._family.caps and self._config[key]) or 0.0

    def _norm(self, name: str) -> Norm:
        return Norm(self._take(f"{name}.weight"), self._config["rms_norm_eps"], float(self._family.gemma))

    def _norm_if_any(self, name: str) -> Norm | None:
        return self._norm(name) if self._has(name) else None

    def _projection(self, name: str) -> Projection:
        weight = self._take(f"{name}.weight")
        bias = self._left.pop(f"{name}.bias", self._left.pop(f"{name}_bias", None))  # the second is a stack's
        if any(isinstance(part, Tensor) and part.dtype != self._dtype for part in (weight, bias)):
            raise Unsupported(f"{name} is not of the embedding's dtype")
        return Projection(weight, bias)  # type: ignore[arg-type]

    def _inputs(self, parent: str, joined: str, *apart: str) -> tuple[Projection, ...]:
        names = (joined,) if self._has(f"{parent}.{joined}") else apart
        return tuple(self._projection(f"{parent}.{name}") for name in names)

    def _block(self, index: int) -> tuple[Step, Step]:
        name = f"model.layers.{index}"
        first, second = self._norm(f"{name}.input_layernorm"), self._norm(f"{name}.post_attention_layernorm")
        third, fourth = (self._norm_if_any(f"{name}.{place}_feedforward_layernorm") for place in ("pre", "post"))
        attention = self._attention(f"{name}.self_attn", index, first, second if third else None)
        mlp = f"{name}.mlp"
        network, routing = (self._network(mlp), None) if self._has(f"{mlp}.down_proj") else self._experts(mlp)
        return attention, FeedForward(third or second, network, routing, fourth)

    def _attention(self, name: str, index: int, norm: Norm, post_norm: Norm | None) -> Attention:
        config, windows = self._config, self._family.windows
        kind = config["layer_types"][index] if windows == "layer_types" else None
        step = Attention(
            norm, self._inputs(name, "qkv_proj", "q_proj", "k_proj", "v_proj"), self._projection(f"{name}.o_proj"),
            config["num_attention_heads"], config["num_key_value_heads"], config[self._family.scalar] ** -0.5,
            self._rope(kind),
            window=((windows == "all" or kind == "sliding_attention") and config["sliding_window"]) or 0,
            softcap=self._cap("attn_logit_softcapping"),
            sinks=self._left.pop(f"{name}.sinks", None),  # type: ignore[arg-type]
            query_norm=self._norm_if_any(f"{name}.q_norm"), key_norm=self._norm_if_any(f"{name}.k_norm"),
            post_norm=post_norm,
        )  # fmt: skip
        widths = sum(part.weight.shape[0] for part in step.inputs), step.output.weight.shape[1]
        if widths != ((step.heads + 2 * step.key_heads) * config["head_dim"], step.heads * config["head_dim"]):
            raise Unsupported(f"{name} does not have the config's heads")
        return step

    def _rope(self, kind: str | None) -> Rope:
        settings = self._config["rope_parameters"]
        kind = kind if kind in settings else None
        if kind not in self._ropes:
            settings = settings[kind] if kind else settings
            share = settings.get("partial_rotary_factor", 1)
            if settings["rope_type"] not in RULES or (share != 1 and not self._family.partial_rope):
                raise Unsupported(f"its rope is {settings['rope_type']}, on {share:.0%} of a head")
            if settings["rope_type"] == "longrope":
                self._short_length = settings["original_max_position_embeddings"]
            columns, context = int(self._config["head_dim"] * share), self._config["max_position_embeddings"]
            self._ropes[kind] = make_rope(settings, columns, context, self._device)
        return self._ropes[kind]

    def _network(self, name: str, gate: Gate | None = None) -> Network:
        if not gate and (activation := self._config[self._family.activation]) not in _GATES:
            raise Unsupported(f"its activation is {activation}")
        inputs = self._inputs(name, "gate_up_proj", "gate_proj", "up_proj")
        return Network(inputs, self._projection(f"{name}.down_proj"), gate or _GATES[activation])

    def _experts(self, name: str) -> tuple[Network, Routing]:
        config, gate = self._config, None
        if f"{name}.experts.down_proj" in self._left:
            raise Unsupported("its experts are dense")
        if self._family.clamped_experts:
            joined = self._has(f"{name}.experts.gate_up_proj")
            if not joined and (bias := self._left.pop(f"{name}.experts.gate_up_proj_bias", None)) is not None:
                assert isinstance(bias, Tensor)  # a GGUF file has two stacks, whose biases the model keeps in turn
                self._left[f"{name}.experts.gate_proj_bias"] = bias[:, 0::2]
                self._left[f"{name}.experts.up_proj_bias"] = bias[:, 1::2]
            gate = Gate(config["swiglu_alpha"], limit=config["swiglu_limit"], offset=1.0, interleaved=joined)
        shares = self._has(f"{name}.shared_expert_gate")
        routing = Routing(
            self._projection(f"{name}.router" if self._has(f"{name}.router") else f"{name}.gate"),
            config["num_experts_per_tok"],
            config["norm_topk_prob"] if config["model_type"].startswith("qwen") else True,
            self._network(f"{name}.shared_expert") if shares else None,
            self._projection(f"{name}.shared_expert_gate") if shares else None,
        )
        return self._network(f"{name}.experts", gate), routing
