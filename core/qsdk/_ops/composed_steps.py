"""The fused steps in plain torch, for a backend that has none of its own. Products go to that backend as usual."""

import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from qsdk._dispatch.choice import kernel_for
from qsdk._ops import linear, matmul_experts
from qsdk._ops.operators import LINEAR
from qsdk._spec.steps import Attention, FeedForward, Gate, Network, Norm, Past, Projection, Step

_BOUND_ROWS = 16  # a longer input is a prompt, whose shape will not come again


class ComposedSteps:
    """Runs steps, and never waits for the device. A backend's subclass may replace any public method with a kernel."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self._steps = steps
        self._bound: dict[int, tuple[torch.Size, Callable[[Tensor], Tensor] | None]] = {}

    def __call__(self, x: Tensor, pasts: Sequence[Past], visible: Tensor | None) -> Tensor:
        remaining, update, post_norm = iter(pasts), None, None
        for step in self._steps:
            x, h = self.add_and_norm(x, update, post_norm, step if isinstance(step, Norm) else step.norm)
            if isinstance(step, Norm):
                x, update, post_norm = h, None, None
            elif isinstance(step, Attention):
                update, post_norm = self._attention(h, step, next(remaining), visible), step.post_norm
            else:
                update, post_norm = self._feed_forward(h, step), step.post_norm
        return x if update is None else x + _norm(update, post_norm)

    def add_and_norm(
        self, x: Tensor, update: Tensor | None, post_norm: Norm | None, norm: Norm
    ) -> tuple[Tensor, Tensor]:
        """`x + post_norm(update)`, and the `norm` of that. All are contiguous."""
        x = x if update is None else x + _norm(update, post_norm)
        return x, _norm(x, norm)

    def rotate(self, step: Attention, queries: Tensor, keys: Tensor, values: Tensor, past: Past) -> Tensor:
        """Writes the keys and values to `past`, and gives the queries. Each is [batch, heads, tokens, head_size]."""
        for cache, new in ((past.keys, _rotated(_norm(keys, step.key_norm), past)), (past.values, values)):
            if past.places is None:
                cache[:, :, -new.shape[2] :] = new
            else:
                cache.index_copy_(2, past.places, new)
        return _rotated(_norm(queries, step.query_norm), past)

    def attend(self, step: Attention, queries: Tensor, past: Past, visible: Tensor | None) -> Tensor:
        """-> [batch, heads, tokens, head_size]"""
        reach = slice(-(step.window + queries.shape[2] - 1) if step.window and past.places is None else 0, None)
        return _mixed(queries, past.keys[:, :, reach], past.values[:, :, reach], past.places, step, visible)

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
        if shape != x.shape and rows <= _BOUND_ROWS and (bias is None or bias.is_contiguous()):
            bind = kernel_for(LINEAR, weight, x.dtype, rows).bind
            self._bound[id(projection)] = x.shape, bind(x, weight, bias) if bind else None
        return out

    def _attention(self, x: Tensor, step: Attention, past: Past, visible: Tensor | None) -> Tensor:
        parts, size = [self._project(x, projection) for projection in step.inputs], step.head_size
        if len(parts) == 1:
            parts = parts[0].split([count * size for count in (step.heads, step.key_heads, step.key_heads)], -1)
        queries, keys, values = (part.unflatten(-1, (-1, size)).transpose(1, 2) for part in parts)
        mixed = self.attend(step, self.rotate(step, queries, keys, values, past), past, visible)
        return self._project(mixed.transpose(1, 2).flatten(2), step.output)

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


def _rotated(x: Tensor, past: Past) -> Tensor:
    count = past.cos.shape[-1]
    first, second = x[..., :count].chunk(2, -1)
    turned = x[..., :count] * past.cos[:, None].float() + torch.cat((-second, first), -1) * past.sin[:, None].float()
    return (turned if count == x.shape[-1] else torch.cat((turned, x[..., count:]), -1)).to(x.dtype)


def _mixed(
    queries: Tensor, keys: Tensor, values: Tensor, own: Tensor | None, step: Attention, visible: Tensor | None
) -> Tensor:
    """`own` has the place of each query's key, unless those are the last."""
    tokens, length, usual = queries.shape[2], keys.shape[2], not step.softcap and step.sinks is None
    if usual and visible is None and own is None and (tokens == 1 or tokens == length <= (step.window or length)):
        return F.scaled_dot_product_attention(
            queries, keys, values, None, 0, tokens > 1, scale=step.scale, enable_gqa=True
        )
    places = torch.arange(length, device=keys.device)
    behind = (places[-tokens:] if own is None else own)[:, None] - places
    seen = (behind >= 0) & (behind < (step.window or length))
    seen = seen if visible is None else seen & visible[:, None, None, -length:]
    if usual:
        mixed = F.scaled_dot_product_attention(queries, keys, values, seen, scale=step.scale, enable_gqa=True)
    else:
        keys, values = (t.float().repeat_interleave(step.heads // step.key_heads, 1) for t in (keys, values))
        scores = queries.float() @ keys.mT * step.scale
        scores = (step.softcap * (scores / step.softcap).tanh() if step.softcap else scores).masked_fill(
            ~seen, -math.inf
        )
        if step.sinks is not None:
            scores = torch.cat((scores, step.sinks.float()[:, None, None].expand(*scores.shape[:-1], 1)), -1)
        mixed = (scores.softmax(-1)[..., :length] @ values).to(queries.dtype)
    return mixed.masked_fill(~seen.any(-1, keepdim=True), 0)  # for padding that sees no key
