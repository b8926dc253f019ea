"""What writing the cache and attending mean, in float64, with their error bounds. docs/spec.md has the formulas."""

import math

import torch
from torch import Tensor

from qsdk._conformance.oracle import SUM_ROUNDOFF, UNDERFLOW, UNIT_ROUNDOFF
from qsdk._spec.steps import Attention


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
    owners = torch.arange(step.heads) * step.key_heads // step.heads
    q, k, v = (part.double().transpose(0, 1) for part in (queries, keys[:, owners], values[:, owners]))
    age = torch.arange(len(keys) - len(queries), len(keys))[:, None] - torch.arange(len(keys))
    seen = (age >= 0) & (age < (step.window or math.inf))

    scores = q @ k.mT * step.scale
    scores = (step.softcap * (scores / step.softcap).tanh() if step.softcap else scores).masked_fill(~seen, -math.inf)
    sinks = torch.full((step.heads,), -math.inf) if step.sinks is None else step.sinks
    weights = torch.cat((scores, sinks.double()[:, None, None].expand(-1, len(queries), 1)), -1).softmax(-1)[..., :-1]
    result = weights @ v

    terms = (q.abs() @ k.abs().mT * step.scale * seen).amax(-1, keepdim=True)
    shift = (u * rounds + (step.head_size + 8) * SUM_ROUNDOFF) * terms + 2.0**-20 * (1 + step.softcap)
    relative = (2 * shift).expm1() + 3 * u + (seen.sum(-1, keepdim=True) + 8) * SUM_ROUNDOFF
    bound = relative * (weights @ v.abs()) + t * (seen.double() @ v.abs()) + u * result.abs() + t
    return result.transpose(0, 1), bound.transpose(0, 1)
