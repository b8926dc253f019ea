"""Which experts a token goes to, and how its rows get to them with as little waiting for the device as may be."""

import contextlib
import math
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qsdk._environment import is_capturing
from qsdk._spec.steps import Routing

# Up to here a device copies each row's expert, so the host need not know which that is. With more rows the copies would
# cost more than one wait, unless a graph allows none.
GATHERED_ROWS = 32


def route(routing: Routing, scores: Tensor) -> tuple[Tensor, Tensor]:
    """float32 [tokens, E] -> each token's experts and their weights, both [tokens, top]."""
    shares = scores.sigmoid() if routing.sigmoid else scores.softmax(-1)
    ranks = shares if routing.bias is None else shares + routing.bias
    if routing.top_groups < routing.groups:
        grouped = ranks.unflatten(1, (routing.groups, -1))
        worths = grouped.topk(1 + routing.sigmoid).values.sum(-1)
        barred = torch.full_like(worths, -math.inf).scatter(1, worths.topk(routing.top_groups).indices, 0.0)
        ranks = (grouped + barred[..., None]).flatten(1)
    chosen = ranks.topk(routing.top).indices
    weights = shares.gather(1, chosen)
    if routing.normalized:
        weights = weights / (weights.sum(1, keepdim=True) + 1e-20)  # every sigmoid may be zero
    return chosen, weights if routing.gains is None else weights * routing.gains[chosen]


class _Sorted(NamedTuple):
    experts: list[int]  # that have rows
    counts: list[int]
    order: Tensor  # of the rows, on the host


_known: ContextVar[list[_Sorted] | None] = ContextVar("qsdk_sorted_rows", default=None)


@contextlib.contextmanager
def same_choice() -> Iterator[None]:
    """Every product with a stack within it has the same choice of experts, so only the first waits to read that."""
    token = _known.set([])
    try:
        yield
    finally:
        _known.reset(token)


def _sorted(chosen: Tensor) -> _Sorted:
    if known := _known.get():
        return known[0]
    ordered, order = chosen.cpu().flatten().sort(stable=True)
    experts, counts = ordered.unique_consecutive(return_counts=True)
    found = _Sorted(experts.tolist(), counts.tolist(), order)
    if known is not None:
        known.append(found)
    return found


def by_expert(x: Tensor, chosen: Tensor, product: Callable[[Tensor, int], Tensor]) -> Tensor:
    """Calls `product` with the rows of each expert that has any. The shapes are those of `matmul_experts`."""
    experts, counts, order = _sorted(chosen)
    rows = order if x.dim() == 3 else order // chosen.shape[1]
    batches = x.flatten(0, -2).index_select(0, rows.to(x.device)).split(counts)
    return torch.cat(list(map(product, batches, experts)))[order.argsort().view(chosen.shape).to(x.device)]


def is_gathered(chosen: Tensor) -> bool:
    return not chosen.is_cpu and (chosen.numel() <= GATHERED_ROWS or is_capturing(chosen.device))


def dense_experts(x: Tensor, stack: Tensor, chosen: Tensor, bias: Tensor | None) -> Tensor:
    """`matmul_experts` for a stack that is not packed."""
    if not is_gathered(chosen):
        return by_expert(x, chosen, lambda rows, at: F.linear(rows, stack[at], None if bias is None else bias[at]))
    out = torch.stack([(stack[own] @ token[..., None])[..., 0] for token, own in zip(x, chosen, strict=True)])
    return out if bias is None else out + bias[chosen]
