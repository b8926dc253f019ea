"""Where, and how finely, calibration does its sums and factorizes them."""

import torch
from torch import Tensor

from qsdk._dispatch.registry import native


def product_dtype(device: torch.device) -> torch.dtype:
    """For sums over a run of tokens. bfloat16 moves them far less than another sample of tokens would."""
    has_units = native("has_bfloat16_units")
    return torch.bfloat16 if device.type == "cpu" and has_units and has_units() else torch.float32


def solver(matrix: Tensor) -> torch.device:
    """Where to factorize or solve with it. Only some devices are sure to have those routines."""
    return matrix.device if matrix.device.type in ("cuda", "xpu") else torch.device("cpu")


def upper_factor(backwards: Tensor) -> Tensor:
    """U with `U @ U.mT` equal to the matrices, which are given with their rows and columns in reverse, and used up.

    If many columns are alike, rounding may leave one short of positive definite. Its diagonal then grows until it is.
    """
    for _ in range(16):
        lower, failures = torch.linalg.cholesky_ex(backwards)
        if not failures.any():
            return lower.flip(-2, -1)
        backwards.diagonal(dim1=-2, dim2=-1).mul_(1.5)
    return torch.linalg.cholesky(backwards).flip(-2, -1)
