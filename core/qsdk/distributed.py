"""Tensor-parallel styles for `torch.distributed.tensor.parallel.parallelize_module`."""

from qsdk._parallel.styles import ColwiseParallel, RowwiseParallel

__all__ = ["ColwiseParallel", "RowwiseParallel"]
