"""A decoder in plain torch, for a backend that has none of its own. Products go to that backend as usual."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qsdk._dispatch.choice import kernel_for
from qsdk._dispatch.interface import implements
from qsdk._dispatch.selection import current
from qsdk._ops import embedding, linear, matmul_experts
from qsdk._ops.operators import LINEAR
from qsdk._ops.routes import dense_experts, route, same_choice
from qsdk._spec.cache import Cache
from qsdk._spec.decoder import Batch, Decoder, LayerInputs, Limits
from qsdk._spec.recurrent import State
from qsdk._spec.runner import Runner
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
    Scale,
    Step,
)
from qsdk._spec.weight import QuantizedWeight

_BOUND_ROWS = 16  # a longer input is a prompt, whose shape will not come again


def _from_backend(method: str, step: Step, *arguments: Any) -> Any:
    """What the first backend for the device makes, of those that have this method and take the step. Or else None."""
    selection = current()
    for entry in selection.candidates(step.device.type)[: 1 if selection.strict else None]:
        has_one = not entry.problem() and implements(entry.backend, method)
        if has_one and not isinstance(made := getattr(entry.backend, method)(step, *arguments), str):
            return made
    return None


def new_cache(step: Attention, dtype: torch.dtype, blocks: int) -> Cache:
    return _from_backend("new_cache", step, dtype, blocks) or Cache(step, dtype, blocks)


def new_state(step: DeltaRule, slots: int) -> State:
    return _from_backend("new_state", step, slots) or State(step, slots)


class _Tokens(NamedTuple):
    """What the steps of a pass know of its tokens, beside x."""

    batch: Batch
    angles: dict[Rope, Tensor]
    layer_inputs: Tensor | None  # [inputs, tokens, size]

    def only_wanted(self) -> "_Tokens":
        wanted, inputs = self.batch.wanted, self.layer_inputs
        angles = {rope: own.index_select(0, wanted) for rope, own in self.angles.items()}
        return _Tokens(self.batch.only_wanted(), angles, None if inputs is None else inputs.index_select(1, wanted))


class ComposedDecoder(Runner):
    """A backend's subclass may replace `add_and_norm`, `rotate` and `gate` with kernels."""

    def __init__(self, decoder: Decoder, cache_dtype: torch.dtype, limits: Limits) -> None:
        caches = [new_cache(step, cache_dtype, limits.blocks[step.window]) for step in decoder.attention]
        super().__init__(decoder, caches, [new_state(step, limits.states) for step in decoder.recurrent])
        self._bound: dict[int, tuple[torch.Size, Callable[[Tensor], Tensor] | None]] = {}

    def compute(self, batch: Batch) -> Tensor:
        return self.forward(batch.to(self.decoder.device))

    def forward(self, batch: Batch) -> Tensor:
        """With the batch on the device. It waits for nothing, unless a product with experts does."""
        decoder, cut = self.decoder, self.decoder.remembering_steps
        x = self._embedded(decoder.embedding, decoder.embedding_scale, batch.tokens)
        inputs = self._layer_inputs(x, decoder.layer_inputs, batch) if decoder.layer_inputs else None
        tokens = _Tokens(batch, {rope: _angles(rope, batch) for rope in decoder.ropes}, inputs)
        if batch.wanted_count == batch.token_count:
            x = self._run_steps(x, decoder.steps, tokens)
        else:
            x = self._run_steps(x, decoder.steps[:cut], tokens).index_select(0, batch.wanted)
            if not batch.wanted_count:
                return x.new_empty(0, decoder.outputs, dtype=torch.float32)
            x = self._run_steps(x, decoder.steps[cut:], tokens.only_wanted())
        logits = (self._project(x, decoder.head) if decoder.head else x).float()
        return decoder.softcap * (logits / decoder.softcap).tanh() if decoder.softcap else logits

    def add_and_norm(
        self, x: Tensor, update: Tensor | None, post_norm: Norm | None, norm: Norm | None
    ) -> tuple[Tensor, Tensor]:
        """`x + post_norm(update)`, and the `norm` of that. All are contiguous."""
        x = x if update is None else x + _norm(update, post_norm)
        return x, _norm(x, norm)

    def rotate(self, step: Attention, queries: Tensor, keys: Tensor | None, angles: Tensor) -> tuple[Tensor, ...]:
        """Norms and turns those that are given. Each is [tokens, heads, head_size], and only its tokens may lie apart.

        `angles` is contiguous float32 [tokens, 2, R / 2]: the scaled cosines, and the sines.
        """
        given = (queries, step.query_norm), (keys, step.key_norm)
        return tuple(_rotated(_norm(heads, norm), angles) for heads, norm in given if heads is not None)

    def gate(self, gate: Gate, g: Tensor, up: Tensor) -> Tensor:
        """`g` and `up` have the same strides."""
        if gate == Gate():
            return F.silu(g) * up
        wide, up = g.float().clamp(max=gate.limit), up.float().clamp(-gate.limit, gate.limit)
        return (wide * (wide * (gate.slope + gate.cubic * wide * wide)).sigmoid() * (up + gate.offset)).to(g.dtype)

    def _run_steps(self, x: Tensor, steps: tuple[Step, ...], tokens: _Tokens) -> Tensor:
        """A step's update is added by the next, with that one's norm."""
        caches, states = iter(self.caches), iter(self.states)
        update, post_norm = None, None
        for step in steps:
            norm = step if isinstance(step, Norm) else None if isinstance(step, Scale) else step.norm
            x, h = self.add_and_norm(x, update, post_norm, norm)
            if isinstance(step, Norm | Scale):
                x, update, post_norm = h if isinstance(step, Norm) else h * step.factor, None, None
                continue
            if isinstance(step, Attention):
                update = self._attention(h, step, caches, tokens)
            elif isinstance(step, DeltaRule):
                update = self._delta_rule(h, next(states), tokens.batch)
            else:
                update = self._feed_forward(x, h, step, tokens.layer_inputs)
            post_norm = step.post_norm
        return x if update is None else self.add_and_norm(x, update, post_norm, None)[0]

    def _embedded(self, table: QuantizedWeight | Tensor, scale: float, tokens: Tensor) -> Tensor:
        x = F.embedding(tokens, table) if isinstance(table, Tensor) else embedding(tokens, table)
        return x if scale == 1 else x * scale

    def _normed(self, x: Tensor, norm: Norm | None) -> Tensor:
        return self.add_and_norm(x.contiguous(), None, None, norm)[1] if norm else x

    def _layer_inputs(self, x: Tensor, inputs: LayerInputs, batch: Batch) -> Tensor:
        sizes = -1, len(inputs.norm.weight)
        projected = self._normed(self._project(x, inputs.projection).unflatten(1, sizes), inputs.norm)
        embedded = self._embedded(inputs.embedding, inputs.embedding_scale, batch.tokens).unflatten(1, sizes)
        return ((projected + embedded) * 0.5**0.5).transpose(0, 1).contiguous()

    def _project(self, x: Tensor, projection: Projection, chosen: Tensor | None = None) -> Tensor:
        out = self._multiply(x, projection, chosen)
        return self._normed(out if projection.scale == 1 else out * projection.scale, projection.norm)

    def _multiply(self, x: Tensor, projection: Projection, chosen: Tensor | None) -> Tensor:
        weight, bias = projection.weight, projection.bias
        if isinstance(weight, Tensor):
            return (
                F.linear(x.to(weight.dtype), weight, bias) if chosen is None else dense_experts(x, weight, chosen, bias)
            )
        if chosen is not None:
            return matmul_experts(x, weight, chosen, bias)
        x, (shape, repeat) = x.contiguous(), self._bound.get(id(projection), (None, None))
        if repeat and shape == x.shape:
            return repeat(x)
        out, rows = linear(x, weight, bias), x.numel() // x.shape[-1]
        if shape != x.shape and 0 < rows <= _BOUND_ROWS and (bias is None or bias.is_contiguous()):
            bind = kernel_for(LINEAR, weight, x.dtype, rows).bind
            self._bound[id(projection)] = x.shape, bind(x, weight, bias) if bind else None
        return out

    def _attention(self, x: Tensor, step: Attention, caches: Iterator[Cache], tokens: _Tokens) -> Tensor:
        parts, size, batch = [self._project(x, projection) for projection in step.inputs], step.head_size, tokens.batch
        if step.latent:
            parts = self._into_latent(step, step.latent, *parts)
        elif len(parts) == 1 and step.shares is None:
            counts = step.heads * (1 + step.gated), step.key_heads, step.key_heads
            parts = list(parts[0].split([count * size for count in counts], -1))
        queries, *others = (part.unflatten(-1, (-1, size)) for part in parts)
        if step.gated:
            queries, gates = queries[:, 0::2].contiguous(), queries[:, 1::2]
        queries, *keys = self.rotate(step, queries, others[0] if others else None, tokens.angles[step.rope])
        cache = next(caches) if step.shares is None else self.caches[step.shares]
        if others:
            cache.write(keys[0], self._normed(others[-1], step.value_norm), batch)
        if step.query_gain:
            gains = 1 + step.query_gain * (batch.positions // step.query_period).float().log1p()
            queries = (queries * gains[:, None, None]).to(x.dtype)
        mixed = cache.attend(queries, batch)
        if step.latent:
            mixed = self._by_head(mixed[..., -len(step.latent.norm.weight) :], step.latent.values)
        return self._project((mixed * gates.sigmoid() if step.gated else mixed).flatten(1), step.output)

    def _into_latent(self, step: Attention, latent: Latent, queries: Tensor, kept: Tensor) -> list[Tensor]:
        """The queries and the key, as plain attention takes them."""
        queries = self._project(queries, latent.queries) if latent.queries else queries
        plain, turning = queries.unflatten(1, (step.heads, -1)).tensor_split([latent.keys.weight.shape[2]], -1)
        vector, turning_key = kept.tensor_split([len(latent.norm.weight)], -1)

        def joined(turned: Tensor, rest: Tensor) -> Tensor:
            halves = (turned[..., 0::2], turned[..., 1::2]) if latent.interleaved else (turned,)
            return torch.cat((*halves, rest), -1).flatten(1)

        return [
            joined(turning, self._by_head(plain, latent.keys)),
            joined(turning_key, self._normed(vector, latent.norm)),
        ]

    def _by_head(self, x: Tensor, stack: Projection) -> Tensor:
        """[tokens, heads, K] -> [tokens, heads, N]"""
        if isinstance(stack.weight, Tensor):
            return (x.transpose(0, 1) @ stack.weight.mT).transpose(0, 1)
        return matmul_experts(x, stack.weight, torch.arange(x.shape[1], device=x.device).expand(len(x), -1))

    def _delta_rule(self, x: Tensor, state: State, batch: Batch) -> Tensor:
        step = state.step
        mixed, strengths, time_steps, gates = (self._project(x, projection) for projection in step.inputs)
        results = self._normed(state.advance(mixed, strengths, time_steps, batch), step.head_norm)
        return self._project(self.gate(Gate(), gates, results.flatten(1)), step.output)

    def _network(self, x: Tensor, network: Network, chosen: Tensor | None = None, up: Tensor | None = None) -> Tensor:
        gate, parts = network.gate, [self._project(x, projection, chosen) for projection in network.inputs]
        if up is not None:
            parts.append(up)
        elif len(parts) == 1:
            parts = [parts[0][..., 0::2], parts[0][..., 1::2]] if gate.interleaved else list(parts[0].chunk(2, -1))
        return self._project(self.gate(gate, *parts), network.output, chosen)

    def _feed_forward(self, x: Tensor, h: Tensor, step: FeedForward, layer_inputs: Tensor | None) -> Tensor:
        """`h` is x after the step's norm."""
        if not (routing := step.routing):
            up = None if layer_inputs is None or step.layer_input is None else layer_inputs[step.layer_input]
            return self._network(h, step.network, up=up)
        scores = self._project(self._normed(x, routing.router_norm) if routing.router_norm else h, routing.router)
        chosen, weights = route(routing, scores.float())
        with same_choice():
            total = (self._network(h, step.network, chosen) * weights[..., None]).sum(-2)
        total = self._normed(total.to(x.dtype), routing.post_norm) if routing.post_norm else total
        if routing.shared:
            own = self._normed(x, routing.shared_norm) if routing.shared_norm else h
            share = self._project(own, routing.shared_gate).float().sigmoid() if routing.shared_gate else 1.0
            total = total + self._network(own, routing.shared) * share
        return total.to(x.dtype)


def _norm(x: Tensor, norm: Norm | None) -> Tensor:
    if norm is None:
        return x
    weight = norm.weight.float() + norm.offset if norm.offset else norm.weight.float()
    return F.rms_norm(x.float(), weight.shape, weight, norm.epsilon).to(x.dtype)


def _angles(rope: Rope, batch: Batch) -> Tensor:
    frequencies = rope.frequencies
    if rope.long_frequencies is not None:
        frequencies = torch.where(batch.long[:, None] != 0, rope.long_frequencies, frequencies)
    angles = batch.positions[:, None].float() * frequencies
    return torch.stack((angles.cos(), angles.sin()), 1) * rope.scale


def _rotated(x: Tensor, angles: Tensor) -> Tensor:
    cos, sin, half = angles[:, :1], angles[:, 1:], angles.shape[-1]
    first, second, rest = x.split([half, half, x.shape[-1] - 2 * half], -1)
    return torch.cat((first * cos - second * sin, second * cos + first * sin, rest.float()), -1).to(x.dtype)
