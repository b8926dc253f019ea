"""What a backend implements. `qsdk.backend` publishes it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import pluggy
import torch
from torch import Tensor

from qsdk._spec.cache import Cache
from qsdk._spec.decoder import Decoder, Limits
from qsdk._spec.format import Format, GroupedFormat
from qsdk._spec.recurrent import State
from qsdk._spec.resident import Resident
from qsdk._spec.runner import Runner
from qsdk._spec.steps import Attention, DeltaRule
from qsdk._spec.weight import SLAB_ELEMENTS, QuantizedWeight

API_VERSION = 1
PADDED_KERNELS = ("gemv", "matmul", "matmul_backward")
KERNELS = ("dequantize", "embedding", *PADDED_KERNELS, "matmul_experts")

hookimpl = pluggy.HookimplMarker("qsdk")


@pluggy.HookspecMarker("qsdk")
def qsdk_backends() -> Iterable[BackendInfo]:
    """Describes a plugin's backends. It runs at discovery, so it must import no vendor runtime."""
    raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class BackendInfo:
    """What a plugin's `qsdk_backends` hook returns for each of its backends."""

    name: str
    device_type: str | None  # None: any device
    api_version: int  # a literal: the version that the plugin was written against
    load: Callable[[], Backend]  # called once, on first use
    probe: Callable[[], str | None] = lambda: None  # why it cannot run on this machine, or None
    priority: int = 0  # among backends of one device type, the highest is asked first
    emulate: Callable[[], tuple[Backend, str]] | None = None  # for `--emulate`: a backend and its device


@dataclass(frozen=True)
class Call:
    """A call, without its data."""

    kernel: str  # the Backend method: dequantize, embedding, gemv, matmul, and so on
    format: Format
    dtype: torch.dtype  # of the input and the result
    rows: int  # of the result; 0 for dequantize, prepare and upload
    device: torch.device


@dataclass(frozen=True)
class InputRounding:
    """A product moves each input by at most `fraction` of the largest magnitude in its `run` of stored columns."""

    run: int
    fraction: float

    def __str__(self) -> str:
        return f"to within 1/{1 / self.fraction:,.0f} of the largest in each run of {self.run}"


COARSEST_ROUNDING = 2.0**-11  # what float16 does to the largest input


class Backend:
    """Kernels for one device type. Only `dequantize` is required: the core composes what is missing.

    Before any kernel runs, the core has checked shapes, dtypes and devices and turned autocast off. Inputs
    are 2-D, have at least one row, and are contiguous, though aligned to no more than their element size.
    A bias is [N], contiguous, in the input's dtype. Kernels return a new tensor and write to nothing else.
    """

    # The backend is offered nothing that these leave out, so it stays right when the spec grows.
    kinds: Collection[str] = ("grouped",)
    bits: Collection[int] = (4, 8)
    features: Collection[str] = ()

    gemv_rows: int = 8  # the most rows that `gemv` is ever given
    row_counts: Sequence[int] = ()  # if set, a product has one of these: the core pads and cuts its input
    slab_elements: int = SLAB_ELEMENTS  # how much of a weight a composed product decodes at once
    strided_input: bool = False  # True: inputs arrive with any strides, which saves the core a copy
    emulated: bool = False  # True if no real device runs the kernels; reports then say so
    # These two are for a backend that has `upload`.
    joins_inputs: bool = False  # True: where it can, the core makes one weight of q, k and v, and of gate and up
    largest_allocation: int | None = None  # in bytes. A step's keys, its values and its state each stay within it.

    def supports(self, call: Call) -> Literal[True] | str:
        """True, or the reason for declining. The answer is cached, so it may depend only on `call`."""
        return True

    def input_rounding(self, call: Call) -> InputRounding | None:
        """How a forward product that it supports rounds `x`, where its hardware leaves no choice."""
        return None

    def activate(self) -> None:
        """Called each time that a user asks for this backend by name. Listing backends never calls it."""

    def describe(self) -> str:
        """One line for `qsdk doctor` and reports: the chip, the instruction set, the driver."""
        return ""

    def dequantize(self, weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
        """-> [N, K]"""
        raise NotImplementedError

    def embedding(self, indices: Tensor, weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
        """int64 [M] -> [M, K]: those rows of `dequantize`, for a grouped weight. A bad index raises IndexError."""
        raise NotImplementedError

    def gemv(self, x: Tensor, weight: QuantizedWeight, bias: Tensor | None) -> Tensor:
        """[M, K] -> [M, N], for M up to `gemv_rows`."""
        raise NotImplementedError

    def matmul(self, x: Tensor, weight: QuantizedWeight, bias: Tensor | None) -> Tensor:
        """[M, K] -> [M, N], for any M."""
        raise NotImplementedError

    def matmul_backward(self, grad: Tensor, weight: QuantizedWeight) -> Tensor:
        """[M, N] -> [M, K]: grad @ W."""
        raise NotImplementedError

    def matmul_experts(self, x: Tensor, weight: QuantizedWeight, experts: Tensor, bias: Tensor | None) -> Tensor:
        """-> [M, top, N], where [i, j] is by `weight.expert(experts[i, j])`. No other kernel is given a stack.

        `experts` is int64 [M, top], x is [M, top, K] or else [M, K] for all of a token's experts, and a bias [E, N].
        Nobody has read the indices: raise IndexError for one outside the stack, or give NaN for its row where raising
        would mean waiting for the device.
        """
        raise NotImplementedError

    def bind(self, x: Tensor, weight: QuantizedWeight, bias: Tensor | None) -> Callable[[Tensor], Tensor] | None:
        """A faster way to repeat a product that this backend has just served, [..., K] -> [..., N], or None.

        It is called only with a contiguous input like `x`, while the weight and bias stay at their addresses.
        Keep those addresses, and never the tensors or their values. Each result is a new, contiguous tensor.
        """
        raise NotImplementedError

    def new_cache(self, step: Attention, dtype: torch.dtype, blocks: int, /) -> Cache | str:
        """A subclass of `Cache` that writes and attends with its own kernels, or the reason for declining."""
        raise NotImplementedError

    def new_state(self, step: DeltaRule, slots: int, /) -> State | str:
        """A subclass of `State` that advances with its own kernels, or the reason for declining."""
        raise NotImplementedError

    def bind_decoder(self, decoder: Decoder, cache_dtype: torch.dtype, limits: Limits, /) -> Runner | str:
        """What runs a whole decoder, or the reason for declining. The backend takes all of its packed weights.

        Their tensors stay alive and in place, but may be written to: keep addresses, and never values. A backend that
        has `upload` gets the packed weights resident, and copies the other tensors here.
        """
        raise NotImplementedError

    def prepare(self, weight: QuantizedWeight) -> Mapping[str, Tensor]:
        """The weight's tensors in the vendor's own layout. Kernels see them when `format.layout` is set."""
        raise NotImplementedError

    def unprepare(self, weight: QuantizedWeight) -> Mapping[str, Tensor]:
        """The exact inverse of `prepare`."""
        raise NotImplementedError

    def upload(self, weight: QuantizedWeight) -> Resident:
        """Copies a weight to a device that torch does not know. Every kernel then finds it in `weight.resident`.

        The copy may still be in a queue when this returns, but must by then have read the weight's tensors.
        """
        raise NotImplementedError

    def synchronize(self) -> None:
        """Waits for all that is in the device's queues. Only a timer needs it."""

    def free_memory(self) -> int:
        """Bytes that a device with its own memory has left. The engine sizes its cache by them."""
        raise NotImplementedError

    def bandwidth(self) -> float:
        """Measures how many bytes a second a device with its own memory reads there."""
        raise NotImplementedError

    def tune(self, weights: Sequence[QuantizedWeight], dtype: torch.dtype) -> Iterable[str]:
        """For `qsdk bench --tune`: measures settings on these weights, stores the best, and yields lines to show.

        It raises ValueError for weights or a dtype that it has nothing to tune for.
        """
        raise NotImplementedError


def implements(backend: Backend, method: str) -> bool:
    return getattr(getattr(backend, method), "__func__", None) is not getattr(Backend, method)


def refusal(backend: Backend, call: Call) -> str | None:
    """Why the backend does not take the call: first by what it declared, then by its own answer."""
    format = call.format
    if format.kind not in backend.kinds:
        return f"it does not take {format.kind} weights"
    if isinstance(format, GroupedFormat) and format.bits not in backend.bits:
        return f"it does not take {format.bits}-bit codes"
    if missing := format.features.difference(backend.features):
        return f"it does not take weights with {', '.join(sorted(missing))}"
    if backend.row_counts and call.kernel in PADDED_KERNELS and call.rows not in backend.row_counts:
        return "that is not one of its row counts"
    answer = backend.supports(call)
    if answer is not True:
        return answer if isinstance(answer, str) and answer else f"supports() returned {answer!r} and no reason"
    if not (rounding := declared_rounding(backend, call)):
        return None
    if format.activations == "exact":
        return 'it rounds its inputs, which activations="exact" refuses'
    if call.dtype == torch.float32 or rounding.fraction > COARSEST_ROUNDING:
        return f"it rounds {call.dtype} inputs {rounding}, which the contract does not allow"
    return None


def declared_rounding(backend: Backend, call: Call) -> InputRounding | None:
    return backend.input_rounding(call) if call.kernel in ("gemv", "matmul", "matmul_experts") else None
