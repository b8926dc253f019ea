"""A layer's Hessian H [K, K] prices an error e in a row of its weight, as e H e."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from qsdk._calibration.lockstep import Call
from qsdk._calibration.sensitivity import Sensitivity
from qsdk._errors import InvalidValueError
from qsdk._models.plan import Step

Hessian = Tensor | None  # None: the data says nothing of this matrix
_ROWS = 2048  # that are in float32 at once
_LEAST_SHARE = 0.05  # of the mean token's, for a token that this draw of gradients missed
# A few tokens, such as those that attention rests on, have gradients that hold only for the smallest errors. They
# would be most of a layer's Hessian, so none may count for more than this quantile does.
_UNCAPPED = 0.98


def hessians(step: Step, calls: Sequence[Call], sensitivity: Sensitivity) -> Iterator[Hessian]:
    """One for a matrix, or one for each expert of a stack. Each is made when it is asked for."""
    k, experts = step.format.shape[1], step.format.experts
    lookups = None if sensitivity.lookups is None else sensitivity.lookups.diag()
    if not calls:
        return iter([None if lookups is None else _cautious(lookups, k)] * (experts or 1))
    inputs = [call[0].reshape(-1, k) for call in calls]
    if not all(end.isfinite() for x in inputs for end in x.aminmax()):
        raise InvalidValueError("its input holds NaN or infinite values")
    energies = torch.cat([run.float().square().sum(1) for x in inputs for run in x.split(_ROWS)])
    if experts:
        chosen = torch.cat([call[1].flatten() for call in calls])
        shares = _shares(sensitivity, energies[:, None].expand(-1, len(chosen) // len(energies)).flatten())
        return _of_experts(torch.cat(inputs), chosen, shares, experts)
    hessian = _estimate(inputs, _shares(sensitivity, energies))
    return iter([hessian if lookups is None or hessian is None else hessian.add_(lookups)])


def _shares(sensitivity: Sensitivity, energies: Tensor) -> Tensor:
    """How much each row counts. `energies` are the rows' sums of squares."""
    shares = torch.cat([*sensitivity.tokens, energies[:0]])
    if len(shares) != len(energies) or not shares.any():  # where a model routes its rows, they may have changed
        shares = torch.full_like(energies, float(shares.sum()) / len(energies) or 1)
    losses = (shares * energies).cpu()[shares.cpu() > 0]
    cap = losses.kthvalue(math.ceil(_UNCAPPED * len(losses))).values.item() or math.inf
    return torch.minimum(shares + _LEAST_SHARE * shares.mean(), cap / energies.clamp(min=1e-30))


def _of_experts(x: Tensor, chosen: Tensor, shares: Tensor, experts: int) -> Iterator[Hessian]:
    """Where experts share an input, one that few tokens reach leans on the tokens of all."""
    top, k = len(chosen) // len(x), x.shape[1]
    pooled = _estimate([x], shares.view(-1, top).sum(1)) if top > 1 else None
    for expert in range(experts):
        slots = (chosen == expert).nonzero()[:, 0]
        own = _estimate([x[slots // top]], shares[slots]) if len(slots) else None
        if own is None or pooled is None:
            yield own if pooled is None else pooled / len(chosen)
        else:
            yield own.lerp_(pooled * (own.trace() / pooled.trace()), k / (k + len(slots)))


def _estimate(inputs: Sequence[Tensor], shares: Tensor) -> Hessian:
    k, runs = inputs[0].shape[1], [run for x in inputs for run in x.split(_ROWS)]
    total, band = torch.zeros(k, k, device=shares.device, dtype=torch.float32), max(192, k // 8)
    for run, roots in zip(runs, shares.sqrt().split([*map(len, runs)]), strict=True):
        weighted = run * roots[:, None]
        for start in range(0, k, band):  # it is symmetric, so the bands stop at the diagonal
            total[start : start + band, : start + band].addmm_(
                weighted[:, start : start + band].T, weighted[:, : start + band]
            )
    return _cautious(total.tril_().add_(total.tril(-1).T), len(shares))


def _cautious(hessian: Tensor, samples: int) -> Hessian:
    """The fewer the samples, the less their correlations are believed, and the less a column that they left idle.

    So the result is positive definite whatever the data.
    """
    diagonal = hessian.diagonal()
    if not 0 < (mean := diagonal.mean()) < torch.inf:
        return None
    diagonal.mul_(1.05 + len(hessian) / samples).add_(mean * (0.01 + 16 / samples))
    return hessian
