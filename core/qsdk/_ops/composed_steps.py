"""The fused steps in plain torch, for a backend that has none of its own. Products go to that backend as usual."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from qsdk._ops import linear, matmul_experts
from qsdk._spec.steps import Attention, FeedForward, Gate, Network, Norm, Past, Projection, Step


def run(steps: Sequence[Step], x: Tensor, pasts: Sequence[Past], visible: Tensor | None) -> Tensor:
    remaining = iter(pasts)
    for step in steps:
        if isinstance(step, Norm):
            x = _norm(x, step)
            continue
        h = _norm(x, step.norm)
        update = _attend(h, step, next(remaining), visible) if isinstance(step, Attention) else _feed_forward(h, step)
        x = x + _norm(update, step.post_norm)
    return x


def _norm(x: Tensor, norm: Norm | None) -> Tensor:
    if norm is None:
        return x
    weight = norm.weight.float() + norm.offset if norm.offset else norm.weight.float()
    return F.rms_norm(x.float(), weight.shape, weight, norm.epsilon).to(x.dtype)


def _project(x: Tensor, projection: Projection, chosen: Tensor | None = None) -> Tensor:
    weight, bias = projection.weight, projection.bias
    if isinstance(weight, Tensor):
        return F.linear(x, weight, bias)
    return linear(x, weight, bias) if chosen is None else matmul_experts(x, weight, chosen, bias)


def _rotated(x: Tensor, past: Past) -> Tensor:
    count = past.cos.shape[-1]
    first, second = x[..., :count].chunk(2, -1)
    turned = x[..., :count] * past.cos[:, None].float() + torch.cat((-second, first), -1) * past.sin[:, None].float()
    return (turned if count == x.shape[-1] else torch.cat((turned, x[..., count:]), -1)).to(x.dtype)


def _attend(x: Tensor, step: Attention, past: Past, visible: Tensor | None) -> Tensor:
    tokens, parts = x.shape[1], [_project(x, projection) for projection in step.inputs]
    if len(parts) == 1:
        parts = parts[0].split([count * step.head_size for count in (step.heads, step.key_heads, step.key_heads)], -1)
    queries, keys, values = (part.unflatten(-1, (-1, step.head_size)).transpose(1, 2) for part in parts)
    past.keys[:, :, -tokens:], past.values[:, :, -tokens:] = _rotated(_norm(keys, step.key_norm), past), values
    queries = _rotated(_norm(queries, step.query_norm), past)
    reach = slice(-(step.window + tokens - 1) if step.window else 0, None)
    mixed = _mixed(queries, past.keys[:, :, reach], past.values[:, :, reach], step, visible)
    return _project(mixed.transpose(1, 2).flatten(2), step.output)


def _mixed(queries: Tensor, keys: Tensor, values: Tensor, step: Attention, visible: Tensor | None) -> Tensor:
    tokens, length, usual = queries.shape[2], keys.shape[2], not step.softcap and step.sinks is None
    if usual and visible is None and (tokens == 1 or tokens == length <= (step.window or length)):
        return F.scaled_dot_product_attention(
            queries, keys, values, None, 0, tokens > 1, scale=step.scale, enable_gqa=True
        )
    places = torch.arange(length, device=keys.device)
    behind = places[-tokens:, None] - places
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


def _gated(x: Tensor, network: Network, chosen: Tensor | None = None) -> Tensor:
    gate, parts = network.gate, [_project(x, projection, chosen) for projection in network.inputs]
    if len(parts) == 1:
        parts = [parts[0][..., 0::2], parts[0][..., 1::2]] if gate.interleaved else list(parts[0].chunk(2, -1))
    g, up = parts
    if gate == Gate():
        return _project(F.silu(g) * up, network.output, chosen)
    g, up = g.float().clamp(max=gate.limit), up.float().clamp(-gate.limit, gate.limit)
    activated = g * (gate.slope * g + gate.cubic * g * g * g).sigmoid() * (up + gate.offset)
    return _project(activated.to(x.dtype), network.output, chosen)


def _feed_forward(x: Tensor, step: FeedForward) -> Tensor:
    if not (routing := step.routing):
        return _gated(x, step.network)
    scores = _project(x, routing.router).float()
    best, chosen = scores.topk(routing.top)
    weights = best.softmax(-1) if routing.normalized else scores.softmax(-1).gather(-1, chosen)
    total = (_gated(x, step.network, chosen) * weights[..., None]).sum(-2)
    if routing.shared:
        share = _project(x, routing.shared_gate).float().sigmoid() if routing.shared_gate else 1.0
        total = total + _gated(x, routing.shared) * share
    return total.to(x.dtype)
