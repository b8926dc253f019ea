"""From a config and named weights to a decoder. Every weight must find its place."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from qsdk._engine.families import traits_of
from qsdk._engine.ropes import RULES, make_rope
from qsdk._engine.traits import Config, Mixture, Unsupported
from qsdk._engine.weights import BLOCK_SCALE, CHOICE_BIAS, EMBEDDING, LAYER_EMBEDDING, Supply, Weights
from qsdk._ops import dequantize
from qsdk._spec.decoder import Decoder, LayerInputs
from qsdk._spec.format import GroupedFormat
from qsdk._spec.steps import (
    Attention,
    DeltaRule,
    FeedForward,
    Gate,
    Latent,
    Network,
    Norm,
    Projection,
    Rope,
    Routing,
    Scale,
    Step,
)
from qsdk._spec.weight import QuantizedWeight

_GELU = Gate(math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi))
_GATES = {"silu": Gate(), "swish": Gate(), "gelu_pytorch_tanh": _GELU, "gelu_new": _GELU}
_LATENT_EPSILON = 1e-6  # whatever the config's is


def make_decoder(config: Config, weights: Weights) -> Decoder:
    """`config` has every key, as transformers writes it."""
    return Builder(config, weights).decoder


def _decoded(weight: QuantizedWeight | Tensor) -> Tensor:
    return dequantize(weight) if isinstance(weight, QuantizedWeight) else weight


class Builder:
    def __init__(self, config: Config, weights: Weights) -> None:
        self._traits, self._supply = traits_of(config), Supply(weights)
        size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
        self._config, self._width = {**config, "head_dim": size}, config["hidden_size"]
        self._ropes: dict[Any, Rope] = {}
        self._short_length = 0
        self._latest_of_type: dict[str | None, int] = {}  # the number of a cache, by its block's layer type
        self._cached: list[Attention] = []
        if self._traits.activation not in _GATES:
            raise Unsupported(f"its activation is {self._traits.activation}")
        self._gate = _GATES[self._traits.activation]
        self.blocks: list[dict[int, list[str]]] = []  # the number of each of a block's steps, with its weights' names
        self._steps: list[Step] = []
        self.decoder = self._decoder()

    def _decoder(self) -> Decoder:
        traits, vocabulary = self._traits, self._config["vocab_size"]
        embedding = self._embedding(EMBEDDING, self._width)
        layer_inputs = self._layer_inputs(traits.layer_input_size) if traits.layer_input_size else None
        for index in range(self._config["num_hidden_layers"]):
            self._add_block(index)
        steps = (*self._steps, self._norm("model.norm"))
        head = replace(self._supply.projection("lm_head", vocabulary, self._width), scale=traits.logit_scale)
        if left := self._supply.left:
            raise Unsupported(f"{next(iter(left))} has no place in a {self._config['model_type']} decoder")
        scale = self._rounded(traits.embedding_scale)
        return Decoder(embedding, steps, head, scale, traits.logit_cap or 0.0, self._short_length, layer_inputs)

    def _rounded(self, scale: float) -> float:
        return torch.tensor(scale, dtype=self._supply.dtype, device="cpu").item()

    def _embedding(self, name: str, width: int) -> QuantizedWeight | Tensor:
        table = self._supply.projection(name.removesuffix(".weight"), self._config["vocab_size"], width).weight
        if isinstance(table, QuantizedWeight) and not isinstance(table.format, GroupedFormat):
            raise Unsupported(f"{name} is a codebook")
        return table

    def _layer_inputs(self, size: int) -> LayerInputs:
        total = size * self._config["num_hidden_layers"]
        projection = self._supply.projection("model.per_layer_model_projection", total, self._width)
        return LayerInputs(
            self._embedding(LAYER_EMBEDDING, total),
            self._rounded(math.sqrt(size)),
            replace(projection, scale=self._width**-0.5),
            self._norm("model.per_layer_projection_norm", size),
        )

    def _norm(self, name: str, size: int = 0) -> Norm:
        weight = self._supply.dense(f"{name}.weight", size or self._width)
        return Norm(weight, self._config["rms_norm_eps"], self._traits.norm_offset)

    def _block_norm(self, block: str, name: str | None) -> Norm | None:
        return self._norm(f"{block}.{name}") if name else None

    def _output(self, name: str, *shape: int, bias: bool = False) -> Projection:
        """The projection that ends a step."""
        return replace(self._supply.projection(name, *shape, bias=bias), scale=self._traits.residual_scale)

    def _add_block(self, index: int) -> None:
        traits, block, names = self._traits, f"model.layers.{index}", dict[int, list[str]]()
        self._supply.taken = []

        def add(step: Step) -> None:
            names[len(self._steps)], self._supply.taken = self._supply.taken, []
            self._steps.append(step)

        config = self._config | dict(traits.block_settings.get(index, {}))
        add(self._delta_rule(block) if index in traits.recurrent_blocks else self._attention(block, index, config))
        add(self._feed_forward(block, index, config.get("intermediate_size", 0)))
        if traits.layer_input_size:
            add(self._layer_input_step(block, index, traits.layer_input_size))
        if traits.block_scales:
            add(Scale(self._supply.dense(f"{block}.{BLOCK_SCALE}", 1)))
        self.blocks.append(names)

    def _attention(self, block: str, index: int, config: Config) -> Attention:
        traits, name = self._traits, f"{block}.self_attn"
        heads, size = config["num_attention_heads"], config["v_head_dim" if traits.latent else "head_dim"]
        kind = config["layer_types"][index] if config.get("layer_types") else None
        output = self._output(f"{name}.o_proj", self._width, heads * size, bias="o" in traits.biases)
        device, turning = output.weight.device, config["qk_rope_head_dim" if traits.latent else "head_dim"]
        step = Attention(
            self._block_norm(block, traits.norms.before_attention), (), output, heads, config["num_key_value_heads"],
            size**-0.5 if traits.score_scale is None else traits.score_scale,
            self._rope(kind, 0 if index in traits.unturned_blocks else turning, device),
            window=(traits.windows and traits.windows[index]) or 0,
            softcap=traits.score_cap or 0.0,
            sinks=self._supply.dense(f"{name}.sinks", heads) if traits.sinks else None,
            post_norm=self._block_norm(block, traits.norms.after_attention),
            gated=traits.gated, query_gain=traits.query_gain, query_period=traits.query_period,
        )  # fmt: skip
        if index >= config["num_hidden_layers"] - traits.sharing_blocks:
            return self._sharing(self._with_heads(step, name, "q"), kind)
        letters = "qk" if index in traits.keys_as_values else "qkv"
        step = self._with_latent(step, name, config) if traits.latent else self._with_heads(step, name, letters)
        self._latest_of_type[kind] = len(self._cached)
        self._cached.append(step)
        return step

    def _with_heads(self, step: Attention, name: str, letters: str) -> Attention:
        """`letters` are those of the projections that it has."""
        traits, supply, size = self._traits, self._supply, step.head_size
        if step.heads % step.key_heads or size % 2:
            raise Unsupported("its heads are odd, or do not share keys evenly")
        heights = dict.fromkeys(letters, step.key_heads * size) | {"q": step.heads * size * (1 + step.gated)}
        if supply.has(f"{name}.qkv_proj") and not traits.head_norms:
            heights = {"qkv": sum(heights.values())}
        inputs, norms = [], dict[str, Norm]()
        for part, height in heights.items():
            projection = supply.projection(f"{name}.{part}_proj", height, self._width, bias=part in traits.biases)
            if part in ("q", "k") and traits.head_norms == "together":
                projection = replace(projection, norm=self._norm(f"{name}.{part}_norm", height))
            elif part in ("q", "k") and traits.head_norms:
                norms[part] = self._norm(f"{name}.{part}_norm", size)
            inputs.append(projection)
        if traits.value_norm and "k" in letters:
            norms["v"] = Norm(torch.ones(size, dtype=supply.dtype, device=step.device), self._config["rms_norm_eps"])
        query_norm, key_norm, value_norm = map(norms.get, "qkv")
        return replace(step, inputs=tuple(inputs), query_norm=query_norm, key_norm=key_norm, value_norm=value_norm)

    def _sharing(self, step: Attention, kind: str | None) -> Attention:
        source = self._cached[self._latest_of_type[kind]] if kind in self._latest_of_type else None
        if not source or (source.head_size, source.key_heads) != (step.head_size, step.key_heads):
            raise Unsupported("a block shares the keys of none like it")
        return replace(step, shares=self._latest_of_type[kind])

    def _with_latent(self, step: Attention, name: str, config: Config) -> Attention:
        supply, bias, heads = self._supply, "q" in self._traits.biases, step.heads
        plain, turning, rank = config["qk_nope_head_dim"], config["qk_rope_head_dim"], config["kv_lora_rank"]

        def norm(part: str, size: int) -> Norm:
            return Norm(supply.dense(f"{name}.{part}_a_layernorm.weight", size), _LATENT_EPSILON)

        if low := config["q_lora_rank"]:
            first = replace(supply.projection(f"{name}.q_a_proj", low, self._width, bias=bias), norm=norm("q", low))
            second = supply.projection(f"{name}.q_b_proj", heads * (plain + turning), low)
        else:
            first, second = supply.projection(f"{name}.q_proj", heads * (plain + turning), self._width), None
        kept = supply.projection(f"{name}.kv_a_proj_with_mqa", rank + turning, self._width, bias=bias)
        keys, values = map(Projection, self._latent_stacks(name, heads, rank, plain, config["v_head_dim"]))
        latent = Latent(norm("kv", rank), keys, values, second, self._traits.latent == "interleaved")
        return replace(step, inputs=(first, kept), key_heads=1, latent=latent)

    def _latent_stacks(self, name: str, heads: int, rank: int, plain: int, size: int) -> list[QuantizedWeight | Tensor]:
        supply = self._supply
        if supply.has(f"{name}.k_b_proj"):  # as in a GGUF file
            stacks = [supply.take(f"{name}.k_b_proj.weight", heads, rank, plain)]
            stacks.append(supply.take(f"{name}.v_b_proj.weight", heads, size, rank))
            # An accelerator takes dense ones in one launch, however many heads and tokens there are.
            return stacks if stacks[0].device.type == "cpu" else list(map(_decoded, stacks))
        # The keys' half is wanted transposed, which no packed weight can be.
        both = _decoded(supply.take(f"{name}.kv_b_proj.weight", heads * (plain + size), rank)).to(supply.dtype)
        keys, values = both.unflatten(0, (heads, -1)).tensor_split([plain], 1)
        return [keys.mT.contiguous(), values.contiguous()]

    def _rope(self, kind: str | None, size: int, device: torch.device) -> Rope:
        """For heads of this size. With 0 it turns nothing."""
        settings = self._config["rope_parameters"]
        kind = kind if kind in settings else None
        if (key := (kind, size, device)) not in self._ropes:
            settings = settings[kind] if kind else settings
            rule = settings["rope_type"]
            share = 1 if rule == "proportional" else settings.get("partial_rotary_factor", 1)
            if rule not in RULES or (share != 1 and not self._traits.partial_rope):
                raise Unsupported(f"its rope is {rule}, on {share:.0%} of a head")
            if rule == "longrope":
                self._short_length = settings["original_max_position_embeddings"]
            context, still = self._config["max_position_embeddings"], torch.zeros(1, dtype=torch.float32, device=device)
            self._ropes[key] = make_rope(settings, int(size * share), context, device) if size else Rope(still)
        return self._ropes[key]

    def _delta_rule(self, block: str) -> DeltaRule:
        config, supply, name = self._config, self._supply, f"{block}.linear_attn"
        heads, key_heads = config["linear_num_value_heads"], config["linear_num_key_heads"]
        size, taps = config["linear_value_head_dim"], config["linear_conv_kernel_dim"]
        if self._gate != Gate() or heads % key_heads:
            raise Unsupported("its linear attention has no SiLU, or does not share keys evenly")
        channels = 2 * key_heads * config["linear_key_head_dim"] + heads * size
        heights = {"qkv": channels, "b": heads, "a": heads, "z": heads * size}
        inputs: Any = tuple(supply.projection(f"{name}.in_proj_{part}", n, self._width) for part, n in heights.items())
        return DeltaRule(
            self._norm(f"{block}.{self._traits.norms.before_attention}"),
            inputs,
            self._output(f"{name}.out_proj", self._width, heads * size),
            key_heads,
            supply.dense(f"{name}.conv1d.weight", channels, 1, taps)[:, 0],
            supply.dense(f"{name}.A_log", heads),
            supply.dense(f"{name}.dt_bias", heads),
            replace(self._norm(f"{name}.norm", size), offset=0.0),
        )

    def _feed_forward(self, block: str, index: int, size: int) -> FeedForward:
        traits, mixture, name = self._traits, self._traits.mixture, f"{block}.mlp"
        norm, post_norm = (self._block_norm(block, own) for own in traits.norms[2:])
        if not mixture or index in mixture.plain_blocks:
            return FeedForward(norm, self._network(name, size, bias=traits.network_bias), None, post_norm)
        if not (0 < mixture.top <= mixture.count // mixture.groups * mixture.top_groups <= mixture.count):
            raise Unsupported("it chooses more experts than it has")
        if not mixture.beside_network:
            return FeedForward(norm, self._experts(f"{name}.experts", mixture), self._routing(name, mixture), post_norm)
        shared, router = (
            self._network(name, size),
            self._supply.projection(f"{block}.router.proj", mixture.count, self._width),
        )
        shared_output = replace(shared.output, norm=self._norm(f"{block}.post_feedforward_layernorm_1"))
        routing = Routing(
            replace(router, scale=self._width**-0.5), mixture.top, mixture.normalized,
            replace(shared, output=shared_output),
            gains=self._supply.dense(f"{block}.router.per_expert_scale", mixture.count),
            router_norm=Norm(self._supply.dense(f"{block}.router.scale", self._width), self._config["rms_norm_eps"]),
            shared_norm=norm, post_norm=self._norm(f"{block}.post_feedforward_layernorm_2"),
        )  # fmt: skip
        experts = self._experts(f"{block}.experts", mixture)
        return FeedForward(self._norm(f"{block}.pre_feedforward_layernorm_2"), experts, routing, post_norm)

    def _layer_input_step(self, block: str, index: int, size: int) -> FeedForward:
        gate = self._supply.projection(f"{block}.per_layer_input_gate", size, self._width)
        network = Network((gate,), self._output(f"{block}.per_layer_projection", self._width, size), self._gate)
        return FeedForward(None, network, None, self._norm(f"{block}.post_per_layer_input_norm"), index)

    def _network(self, name: str, size: int, *experts: int, bias: bool = False) -> Network:
        supply = self._supply
        heights = {"gate_up": 2 * size} if supply.has(f"{name}.gate_up_proj") else {"gate": size, "up": size}
        inputs = (
            supply.projection(f"{name}.{part}_proj", *experts, n, self._width, bias=bias) for part, n in heights.items()
        )
        return Network(
            tuple(inputs), self._output(f"{name}.down_proj", *experts, self._width, size, bias=bias), self._gate
        )

    def _experts(self, name: str, mixture: Mixture) -> Network:
        supply, gate = self._supply, mixture.gate or self._gate
        if gate.interleaved and f"{name}.down_proj" in supply.left:
            raise Unsupported("its experts are dense, and transposed")
        if gate.interleaved and supply.has(f"{name}.gate_proj"):
            gate = replace(gate, interleaved=False)
            if f"{name}.gate_up_proj_bias" in supply.left:  # a live model keeps the two stacks' biases in turn
                bias = supply.dense(f"{name}.gate_up_proj_bias", mixture.count, 2 * mixture.size)
                supply.left |= {f"{name}.gate_proj_bias": bias[:, 0::2], f"{name}.up_proj_bias": bias[:, 1::2]}
        network = self._network(name, mixture.size, mixture.count, bias=mixture.biased)
        return Network(network.inputs, replace(network.output, scale=network.output.scale * mixture.scale), gate)

    def _routing(self, name: str, mixture: Mixture) -> Routing:
        supply, router = self._supply, f"{name}.{mixture.router}"
        if mixture.count % mixture.groups or mixture.count < mixture.groups * (1 + mixture.sigmoid):
            raise Unsupported("its groups of experts are uneven, or too small")
        shared = f"{name}.{mixture.shared}"
        return Routing(
            supply.projection(
                router, mixture.count, self._width, bias=mixture.biased, any_dtype=mixture.float32_router
            ),
            mixture.top,
            mixture.normalized,
            self._network(shared, mixture.shared_size, bias=self._traits.network_bias) if mixture.shared else None,
            supply.projection(f"{shared}_gate", 1, self._width) if mixture.shared_gate else None,
            mixture.sigmoid,
            supply.dense(f"{router}.{CHOICE_BIAS}", mixture.count) if mixture.sigmoid else None,
            mixture.groups,
            mixture.top_groups,
        )
