"""By the time that the data reaches a layer, earlier layers' errors have moved it from where the source has it.

A layer that adds to the residual stream can take back the part of that drift which its input predicts. So a twin of the
data goes through the source beside it, and the layer's weight is moved by a ridge regression before it is rounded.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from qsdk._calibration.draft import Read, fine_weight
from qsdk._calibration.linear_algebra import product_dtype, solver
from qsdk._calibration.lockstep import Call
from qsdk._models.plan import Step
from qsdk.nn._packed import PackedModule

_RIDGE = 4  # times the Hessian's diagonal: most of the drift is noise, and the rest lies in a few directions
_FARTHEST = 4  # times the median token's drift. Massive activations drift by more than any weight could take back.


class Twin:
    """Runs in the draft too, whose layers have the source's weights in 8 bits while it goes through them."""

    def __init__(
        self, stops: Iterator[tuple[Step, list[Call]]], layers: Mapping[Step, list[PackedModule]], read: Read
    ) -> None:
        self._stops, self._layers, self._read = stops, layers, read
        self._last: Step | None = None

    def calls_of(self, step: Step) -> list[Call]:
        """To be asked for every step in turn. There are none if a router has sent it another way."""
        with self._as_in_the_source(self._last) if self._last else contextlib.nullcontext():
            reached, calls = next(self._stops)
        self._last = reached if calls else None
        return calls if reached is step else []

    @contextlib.contextmanager
    def _as_in_the_source(self, step: Step) -> Iterator[None]:
        layers = self._layers[step]
        own, fine = layers[0].qweight, fine_weight(step, self._read, layers[0])
        try:
            for layer in layers:
                layer.qweight = fine
            yield
        finally:
            for layer in layers:
                layer.qweight = own


def corrected(dense: Tensor, calls: Sequence[Call], twins: Sequence[Call], shares: Tensor, hessian: Tensor) -> Tensor:
    """Each call has the layer's input and the stream. `shares` say how much each of their rows counts."""
    if len(calls) != len(twins) or not all(map(_are_alike, calls, twins)):
        return dense
    place, ridged = solver(hessian), hessian.clone()
    ridged.diagonal().mul_(_RIDGE)
    lower, failure = torch.linalg.cholesky_ex(ridged.to(place))
    halves = _cross_products(dense, calls, twins, shares)
    first, second = (torch.linalg.solve_triangular(lower, half.to(place), upper=False) for half in halves)
    both = first + second
    # What the halves agree on is no noise. With little data, or no drift, nothing is moved.
    trust = 4 * (first * second).sum() / both.square().sum()
    if failure or not trust > 0:
        return dense
    move = torch.linalg.solve_triangular(lower.mT, both.mul_(trust), upper=True)
    moved = move.T.to(dense.device).add_(dense).to(dense.dtype).contiguous()
    return moved if moved.isfinite().all() else dense


def _are_alike(call: Call, twin: Call) -> bool:
    """Whether both have a stream, with a row for each of the same number of inputs."""
    tensors = [each for each in (*call, *twin) if isinstance(each, Tensor)]
    return len(tensors) == 4 and len({tensor.shape[:-1] for tensor in tensors}) == 1


def _cross_products(dense: Tensor, calls: Sequence[Call], twins: Sequence[Call], shares: Tensor) -> Tensor:
    """Of the inputs with the drift, as [2, K, N]: for the first half of each call's rows, and for the second."""
    (n, k), dtype = dense.shape, product_dtype(dense.device)
    weight, total = dense.to(dtype), dense.new_zeros(2, k, n, dtype=torch.float32)
    counts = [x.numel() // k for x, _ in calls]
    for (x, stream), (true_x, true_stream), own in zip(calls, twins, shares.split(counts), strict=True):
        drift = (true_stream - stream).reshape(-1, n) + (true_x - x).reshape(-1, k).to(dtype) @ weight.T
        sizes = torch.linalg.vector_norm(drift, dim=1, dtype=torch.float32)
        weighted = (drift * own[:, None]).where((sizes <= _FARTHEST * sizes.nanmedian())[:, None], 0).to(dtype)
        for half, rows, terms in zip(total, x.reshape(-1, k).tensor_split(2), weighted.tensor_split(2), strict=True):
            half += rows.T.to(dtype) @ terms
    return total
