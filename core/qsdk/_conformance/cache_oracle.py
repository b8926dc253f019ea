"""What writing the cache and attending mean, in float64, with their error bounds. docs/spec.md has the formulas."""

import math

import torch
from torch import Tensor

from qsdk._conformance.oracle import SUM_ROUNDOFF, UNDERFLOW, UNIT_ROUNDOFF
from qsdk._spec.steps import Attention


def times(by_head: Tensor, by_key_head: Tensor) -> Tensor:
    """[..., heads, rows, size] @ [..., key heads, size, columns]. Neighbouring heads share a key head."""
    grouped = by_head.reshape(*by_key_head.shape[:-2], -1, by_head.shape[-1])
    return (grouped @ by_key_head).view(*by_head.shape[:-1], -1)


def stored_bound(values: Tensor, dtype: torch.dtype) -> Tensor:
    """How far what is read back may be from what was written. `values` is [..., head_size]."""
    sizes = values.double().abs()
    if dtype == torch.int8:
        return ((1 + 2.0**-10) / 254 * sizes.amax(-1, keepdim=True) + 2.0**-113).expand_as(sizes)
    return (UNIT_ROUNDOFF[dtype] * sizes + UNDERFLOW[dtype]) * (dtype not in (values.dtype, torch.float32))


def attended(step: Attention, queries: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """For one sequence: the result, and its bound. The keys and values are as the cache reads them back.

    `queries` is [tokens, heads, head_size], and its tokens are the last of the keys'.
    """
    u, t, rounds = UNIT_ROUNDOFF[queries.dtype], UNDERFLOW[queries.dtype], keys.dtype != queries.dtype
    k, v = (part.double().transpose(0, 1) for part in (keys, values))
    q = queries.double().transpose(0, 1)

    age = torch.arange(len(keys) - len(queries), len(keys))[:, None] - torch.arange(len(keys))
    seen = (age >= 0) & (age < (step.window or math.inf))

    scores = times(q, k.mT) * step.scale
    scores = (step.softcap * (scores / step.softcap).tanh() if step.softcap else scores).masked_fill(~seen, -math.inf)
    sinks = torch.full((step.heads,), -math.inf) if step.sinks is None else step.sinks
    weights = torch.cat((scores, sinks.double()[:, None, None].expand(-1, len(queries), 1)), -1).softmax(-1)[..., :-1]
    result = times(weights, v)

    terms = times(q.abs(), k.abs().mT).mul_(seen).amax(-1, keepdim=True) * step.scale
    shift = (u * rounds + (step.head_size + 8) * SUM_ROUNDOFF) * terms + 2.0**-20 * (1 + step.softcap)
    relative = (2 * shift).expm1() + 3 * u + (seen.sum(-1, keepdim=True) + 8) * SUM_ROUNDOFF
    sizes = v.abs()
    seen_sizes = (seen.double() @ sizes).repeat_interleave(step.heads // step.key_heads, 0)
    bound = relative * times(weights, sizes) + t * seen_sizes + u * result.abs() + t
    return result.transpose(0, 1), bound.transpose(0, 1)
