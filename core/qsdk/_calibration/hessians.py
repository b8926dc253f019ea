"""A layer's Hessian H [K, K] prices an error e in a row of its weight, as e H e."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from qsdk._calibration.linear_algebra import product_dtype
from qsdk._calibration.lockstep import Call
from qsdk._calibration.ridge import ridge_for, some_columns
from qsdk._calibration.sensitivity import Sensitivity
from qsdk._errors import InvalidValueError
from qsdk._models.plan import Step

_ROWS = 2048  # that are in float32 at once
_BAND = 512  # columns
_LEAST_SHARE = 0.05  # of the mean token's, for a token that this draw of gradients missed
# A few tokens, such as those that attention rests on, have gradients that hold only for the smallest errors. They
# would be most of a layer's Hessian, so none may count for more than this quantile does.
_UNCAPPED = 0.98
_MOST_EXCESS = 16  # times the rest, which float32 must still be able to tell


class Hessian(NamedTuple):
    matrix: Tensor
    ridge: float = 0  # goes on the diagonal to decide what columns do for each other, and is no part of any price


class _Shares(NamedTuple):
    """How much each row of a layer's input counts."""

    capped: Tensor
    excess: Tensor  # what the cap took


def hessians(
    step: Step, calls: Sequence[Call], sensitivity: Sensitivity, part: float = 1, with_excess: bool = False
) -> Iterator[Hessian | None]:
    """One for a matrix, or one for each expert of a stack, each made when it is asked for. None: the data says nothing.

    The calls may be only the first `part` of the data. They then stand for all of it.
    """
    k, experts = step.format.shape[1], step.format.experts
    lookups = None if sensitivity.lookups is None else sensitivity.lookups.diag()
    if not calls:
        matrix = None if lookups is None else _cautious(lookups, k)
        return iter([None if matrix is None else Hessian(matrix)] * (experts or 1))
    inputs = [call[0].reshape(-1, k) for call in calls]
    if not all(end.isfinite() for x in inputs for end in x.aminmax()):
        raise InvalidValueError("its input holds NaN or infinite values")
    if experts:
        chosen = torch.cat([call[1].flatten() for call in calls])
        top = len(chosen) // sum(map(len, inputs))
        return _of_experts(torch.cat(inputs), chosen, _shares(inputs, sensitivity, part, top).capped, experts, part)
    shares = _shares(inputs, sensitivity, part)
    hessian = _estimate(inputs, shares.capped, part)
    if hessian and with_excess:
        _add_excess(hessian.matrix, inputs, shares.excess)
    if hessian and lookups is not None:
        hessian.matrix.add_(lookups)
    return iter([hessian])


def _shares(inputs: Sequence[Tensor], sensitivity: Sensitivity, part: float, repeats: int = 1) -> _Shares:
    """With `repeats`, each row goes to so many experts, and has a share for each."""
    runs = (run for x in inputs for run in x.reshape(-1, x.shape[-1]).split(_ROWS))
    energies = torch.cat([torch.linalg.vector_norm(run, dim=1, dtype=torch.float32) for run in runs]).square()
    energies = energies.repeat_interleave(repeats)
    shares = torch.cat([*sensitivity.tokens, energies[:0]])
    shares = shares[: round(part * len(shares))] / part
    if len(shares) != len(energies) or not shares.any():  # where a model routes its rows, they may have changed
        shares = torch.full_like(energies, float(shares.sum()) / len(energies) or 1)
    losses = (shares * energies).cpu()[shares.cpu() > 0]
    cap = losses.kthvalue(math.ceil(_UNCAPPED * len(losses))).values.item() or math.inf
    capped = torch.minimum(shares + _LEAST_SHARE * shares.mean(), cap / energies.clamp(min=1e-30))
    return _Shares(capped, (shares - capped).clamp(min=0))


def _add_excess(hessian: Tensor, inputs: Sequence[Tensor], excess: Tensor) -> None:
    """The capped tokens would decide the ridge. Added after it is known, they take only a few directions."""
    pairs = zip(inputs, excess.split([*map(len, inputs)]), strict=True)
    rows = torch.cat([x[own > 0] * own[own > 0, None].sqrt() for x, own in pairs])
    if 0 < (total := rows.square().sum().item()) < math.inf:
        hessian.addmm_(rows.T, rows, alpha=min(1, _MOST_EXCESS * hessian.trace().item() / total))


def _of_experts(x: Tensor, chosen: Tensor, shares: Tensor, experts: int, part: float) -> Iterator[Hessian | None]:
    """Where experts share an input, one that few tokens reach leans on the tokens of all."""
    top, k = len(chosen) // len(x), x.shape[1]
    pooled = _estimate([x], shares.view(-1, top).sum(1), part) if top > 1 else None
    for expert in range(experts):
        slots = (chosen == expert).nonzero()[:, 0]
        inputs = [x[slots // top]]
        if pooled is None:
            yield _estimate(inputs, shares[slots], part) if len(slots) else None
        elif not len(slots) or (own := _matrix(inputs, shares[slots], part)) is None:
            yield _scaled(pooled, 1 / len(chosen))
        else:
            alike = _scaled(pooled, (own.trace() / pooled.matrix.trace()).item())
            yield Hessian(own.lerp_(alike.matrix, k / (k + len(slots))), alike.ridge)


def _scaled(hessian: Hessian, factor: float) -> Hessian:
    return Hessian(hessian.matrix * factor, hessian.ridge * factor)


def _estimate(inputs: Sequence[Tensor], shares: Tensor, part: float) -> Hessian | None:
    if (matrix := _matrix(inputs, shares, part)) is None:
        return None
    rows = torch.cat([some_columns(x) for x in inputs]) * shares.sqrt()[:, None]
    return Hessian(matrix, ridge_for(rows, matrix.diagonal().median().item()))


def _matrix(inputs: Sequence[Tensor], shares: Tensor, part: float) -> Tensor | None:
    k, runs = inputs[0].shape[1], [run for x in inputs for run in x.split(_ROWS)]
    total, dtype = torch.zeros(k, k, device=shares.device, dtype=torch.float32), product_dtype(shares.device)
    bands = [slice(start, start + _BAND) for start in range(0, k, _BAND)]
    for run, roots in zip(runs, shares.sqrt().split([*map(len, runs)]), strict=True):
        weighted = torch.empty(k, len(run), dtype=dtype, device=run.device).copy_(run.T).mul_(roots.to(dtype))
        for band in bands:  # it is symmetric, so the bands stop at the diagonal
            total[band, : band.stop] += weighted[band] @ weighted[: band.stop].T
    for band in bands:
        total[: band.start, band] = total[band, : band.start].T
    return _cautious(total, round(len(shares) / part))


def _cautious(matrix: Tensor, samples: int) -> Tensor | None:
    """Positive definite whatever the data. The fewer the samples, the less it counts that they left a column idle."""
    diagonal = matrix.diagonal()
    if not 0 < (mean := diagonal.mean()) < torch.inf:
        return None
    diagonal.mul_(1.02).add_(mean * (0.01 + 16 / samples))
    return matrix
