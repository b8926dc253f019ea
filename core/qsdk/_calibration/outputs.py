"""Some errors in a layer's outputs cancel further on, so a row can make up for the errors of others.

The loss of errors E is taken to be the trace of `E.T @ G @ E @ H`, as in YAQA (Tseng et al., 2025). H is the Hessian of
the inputs, and G that of the outputs. Only G's blocks along its diagonal are kept. They hold whole attention heads,
and need little memory and few tokens.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qsdk._calibration.linear_algebra import product_dtype, solver, upper_factor

BLOCK = 256  # outputs
_STAGES = 32  # the rows of one stage are rounded side by side, and do nothing for each other
_RIDGE = 0.5  # times the diagonal's median: G is noisy, and the product of G and H is only a model
_WORTHWHILE = 0.9  # of the loss. Where more is kept, the gain is mostly that noise.


class Stages(NamedTuple):
    rows: Tensor  # [blocks, BLOCK], in the order of their turns
    carries: list[Tensor]  # for each stage [blocks, its rows, earlier rows]: what their errors add to its values
    kept: Tensor  # [blocks * BLOCK]: by row, the share of its loss that no later row makes up for


def add_products(blocks: Tensor | None, gradients: Tensor) -> Tensor:
    """Adds those of `gradients` [tokens, N] to `blocks` [N / BLOCK, BLOCK, BLOCK], which may not exist yet."""
    padded = F.pad(gradients.to(product_dtype(gradients.device)), (0, -gradients.shape[1] % BLOCK))
    parts = padded.unflatten(1, (-1, BLOCK)).transpose(0, 1)
    products = parts.mT @ parts
    return products.float() if blocks is None else blocks.add_(products)


def stages(blocks: Tensor) -> Stages | None:
    """The dearest rows go first, while the most are left to make up for them. None if they can do little."""
    device, place, size = blocks.device, solver(blocks), BLOCK // _STAGES
    blocks = blocks.to(place, torch.float64)
    order = blocks.diagonal(dim1=1, dim2=2).argsort(dim=1, descending=True, stable=True)
    numbers = torch.arange(len(blocks), device=place)[:, None]
    ordered = blocks[numbers[:, None], order[:, :, None], order[:, None]]
    diagonal = ordered.diagonal(dim1=1, dim2=2)
    if not (alone := diagonal.clone()).any():
        return None
    ridge = _RIDGE * alone[alone > 0].median()
    diagonal.add_(ridge)
    upper = upper_factor(ordered.flip(1, 2))
    carries, prices = [], []
    for start in range(0, BLOCK, size):
        own = upper[:, start : start + size, start : start + size]
        carry = torch.linalg.solve_triangular(own, upper[:, :start, start : start + size], upper=True, left=False)
        carries.append(carry.mT.to(torch.float32).to(device))
        prices.append(own.square().sum(2))
    left = (torch.cat(prices, 1) - ridge).clamp(min=0)
    if left.sum() > _WORTHWHILE * alone.sum():
        return None
    kept = torch.empty_like(alone).scatter_(1, order, torch.where(alone > 0, left / alone, 1))
    return Stages((order + numbers * BLOCK).to(device), carries, kept.flatten().float().to(device))
