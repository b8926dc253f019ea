"""A decoder in plain torch, for a backend that has none of its own. Products go to that backend as usual."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from qsdk._dispatch.choice import kernel_for
from qsdk._dispatch.interface import implements
from qsdk._dispatch.selection import current
from qsdk._ops import embedding, linear, matmul_experts
from qsdk._ops.operators import LINEAR
from qsdk._spec.cache import Cache
from qsdk._spec.decoder import Batch, Decoder, Limits
from qsdk._spec.runner import Runner
from qsdk._spec.steps import Attention, FeedForward, Gate, Network, Norm, Projection, Rope

_BOUND_ROWS = 16  # a longer input is a prompt, whose shape will not come again


def new_cache(step: Attention, dtype: torch.dtype, blocks: int) -> Cache:
    """That of the first backend for the device that has one for this step, or else the composed one."""
    selection = current()
    for entry in selection.candidates(step.norm.weight.device.type)[: 1 if selection.strict else None]:
        has_one = not entry.problem() and implements(entry.backend, "new_cache")
        if has_one and not isinstance(cache := entry.backend.new_cache(step, dtype, blocks), str):
            return cache
    return Cache(step, dtype, blocks)


class ComposedDecoder(Runner):
    """A backend's subclass may replace `add_and_norm`, `rotate` and `gate` with kernels."""

    def __init__(self, decoder: Decoder, cache_dtype: torch.dtype, limits: Limits) -> None:
        caches = [new_cache(step, cache_dtype, limits.blocks[step.window]) for step in decoder.attention]
        super().__init__(decoder, caches)
        self._bound: dict[int, tuple[torch.Size, Callable[[Tensor], Tensor] | None]] = {}

    def compute(self, batch: Batch) -> Tensor:
        return self.forward(batch.to(self.decoder.device))

    def forward(self, batch: Batch) -> Tensor:
        """With the batch on the device. It waits for nothing, unless a product with experts does."""
        decoder, caches = self.decoder, iter(self.caches)
        angles = {rope: _angles(rope, batch) for rope in decoder.ropes}
        x, update, post_norm = _embedded(decoder, batch.tokens), None, None
        for step in decoder.steps:
            x, h = self.add_and_norm(x, update, post_norm, step if isinstance(step, Norm) else step.norm)
            if isinstance(step, Norm):
                x, update, post_norm = h, None, None
            elif isinstance(step, Attention):
                update, post_norm = self._attention(h, next(caches), angles[step.rope], batch), step.post_norm
            else:
                update, post_norm = self._feed_forward(h, step), step.post_norm
        x = x if update is None else x + _norm(update, post_norm)
        x = x if batch.wanted_count == len(x) else x.index_select(0, batch.wanted)
        logits = (self._project(x, decoder.head) if decoder.head else x).float()
        return decoder.softcap * (logits / decoder.softcap).tanh() if decoder.softcap else logits

    def add_and_norm(
        self, x: Tensor, update: Tensor | None, post_norm: Norm | None, norm: Norm
    ) -> tuple[Tensor, Tensor]:
        """`x + post_norm(update)`, and the `norm` of that. All are contiguous."""
        x = x if update is None else x + _norm(update, post_norm)
        return x, _norm(x, norm)

    def rotate(self, step: Attention, queries: Tensor, keys: Tensor, angles: Tensor) -> tuple[Tensor, Tensor]:
        """Norms and turns them. Each is [tokens, heads, head_size], and only its tokens may lie apart.

        `angles` is contiguous float32 [tokens, 2, R / 2]: the scaled cosines, and the sines.
        """
        return _rotated(_norm(queries, step.query_norm), angles), _rotated(_norm(keys, step.key_norm), angles)

    def gate(self, gate: Gate, g: Tensor, up: Tensor) -> Tensor:
        """`g` and `up` have the same strides."""
        if gate == Gate():
            return F.silu(g) * up
        wide, up = g.float().clamp(max=gate.limit), up.float().clamp(-gate.limit, gate.limit)
        return (wide * (wide * (gate.slope + gate.cubic * wide * wide)).sigmoid() * (up + gate.offset)).to(g.dtype)

    def _project(self, x: Tensor, projection: Projection, chosen: Tensor | None = None) -> Tensor:
        weight, bias = projection.weight, projection.bias
        if isinstance(weight, Tensor):
            return F.linear(x, weight, bias)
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

    def _attention(self, x: Tensor, cache: Cache, angles: Tensor, batch: Batch) -> Tensor:
        step = cache.step
        parts, size = [self._project(x, projection) for projection in step.inputs], step.head_size
        if len(parts) == 1:
            parts = parts[0].split([count * size for count in (step.heads, step.key_heads, step.key_heads)], -1)
        queries, keys, values = (part.unflatten(-1, (-1, size)) for part in parts)
        queries, keys = self.rotate(step, queries, keys, angles)
        cache.write(keys, values, batch)
        return self._project(cache.attend(queries, batch).flatten(1), step.output)

    def _network(self, x: Tensor, network: Network, chosen: Tensor | None = None) -> Tensor:
        gate, parts = network.gate, [self._project(x, projection, chosen) for projection in network.inputs]
        if len(parts) == 1:
            parts = [parts[0][..., 0::2], parts[0][..., 1::2]] if gate.interleaved else list(parts[0].chunk(2, -1))
        return self._project(self.gate(gate, *parts), network.output, chosen)

    def _feed_forward(self, x: Tensor, step: FeedForward) -> Tensor:
        if not (routing := step.routing):
            return self._network(x, step.network)
        scores = self._project(x, routing.router).float()
        best, chosen = scores.topk(routing.top)
        weights = best.softmax(-1) if routing.normalized else scores.softmax(-1).gather(-1, chosen)
        total = (self._network(x, step.network, chosen) * weights[..., None]).sum(-2)
        if routing.shared:
            share = self._project(x, routing.shared_gate).float().sigmoid() if routing.shared_gate else 1.0
            total = total + self._network(x, routing.shared) * share
        return total.to(x.dtype)


def _norm(x: Tensor, norm: Norm | None) -> Tensor:
    if norm is None:
        return x
    weight = norm.weight.float() + norm.offset if norm.offset else norm.weight.float()
    return F.rms_norm(x.float(), weight.shape, weight, norm.epsilon).to(x.dtype)


def _embedded(decoder: Decoder, tokens: Tensor) -> Tensor:
    table = decoder.embedding
    x = F.embedding(tokens, table) if isinstance(table, Tensor) else embedding(tokens, table)
    return x if decoder.embedding_scale == 1 else x * decoder.embedding_scale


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
