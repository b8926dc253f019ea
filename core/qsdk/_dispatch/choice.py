"""Who serves a call. Running, `explain` and the conformance suite all ask here, so they cannot disagree."""

from __future__ import annotations

import dataclasses
import functools
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from qsdk._dispatch import composed
from qsdk._dispatch.interface import Backend, Call, implements
from qsdk._dispatch.prepare import unprepare
from qsdk._dispatch.registry import REFERENCE, Entry
from qsdk._dispatch.selection import Selection, current
from qsdk._dispatch.support import refusal
from qsdk._errors import BackendError, describe
from qsdk._spec.format import Format, one_expert, parse_format
from qsdk._spec.weight import QuantizedWeight, slab_formats

COMPOSED = "composed"


class FallbackWarning(UserWarning):
    """A call went past the backend that should have served it."""


@dataclass(frozen=True)
class Explanation:
    backend: str
    kernel: str  # the backend's method, or "composed" if the core builds the product from other kernels
    declined: dict[str, str]  # backend -> reason

    def __str__(self) -> str:
        how = "a product composed from its other kernels" if self.kernel == COMPOSED else f"its {self.kernel}"
        reasons = (f"  {name} declined: {reason}" for name, reason in self.declined.items())
        return "\n".join([f"served by {self.backend}, with {how}", *reasons])


@dataclass(frozen=True)
class Choice:
    explanation: Explanation
    run: Callable[..., Tensor]  # takes the arguments of the Backend method
    strided_input: bool
    bind: Callable[..., Callable[[Tensor], Tensor] | None] | None


def choose(
    operator: str, format: Format, dtype: torch.dtype, rows: int, device: torch.device, selection: Selection
) -> Choice:
    """operator: dequantize, matmul_4bit, gemv, linear, linear_backward or matmul_experts."""
    candidates = selection.candidates(device.type)
    if selection.strict:
        candidates = [wanted := selection.requested[0]]
        if wanted.device_type not in (None, device.type):
            raise BackendError(
                f"backend {wanted.name!r} serves {wanted.device_type} tensors, these are on {device}, "
                "and strict=True allows no fallback"
            )
    declined: dict[str, str] = {}
    for entry in candidates:
        offer = entry.problem() or _ask(entry, operator, Call("", format, dtype, rows, device))
        if not isinstance(offer, str):
            (kernel, run), backend = offer, entry.backend
            direct = implements(backend, "bind") and run == getattr(backend, kernel, None)
            explanation = Explanation(entry.name, kernel, declined)
            return Choice(explanation, run, backend.strided_input, backend.bind if direct else None)
        declined[entry.name] = offer
    why = "; ".join(f"{name} declined: {reason}" for name, reason in declined.items())
    fix = " (strict=True allows no fallback)" if selection.strict else ""
    raise DeclinedError(f"no backend serves {operator} of {format} in {dtype} on {device}{fix}: {why}", declined)


class DeclinedError(BackendError):
    def __init__(self, message: str, reasons: dict[str, str] | None = None) -> None:
        super().__init__(message)
        self.reasons = reasons or {}


_Offer = tuple[str, Callable[..., Tensor]]


def _ask(entry: Entry, operator: str, call: Call) -> _Offer | str:
    """One backend's best kernel for the call, or its reason for having none."""
    try:
        layout = call.format.layout
        if layout and layout.backend == entry.name:
            offer = _best_kernel(entry.backend, operator, call)
            # A vendor's layout cannot be cut into slabs, so a composed product works on the spec's.
            if not isinstance(offer, str) and offer[0] != COMPOSED:
                return offer
        plain = dataclasses.replace(call, format=dataclasses.replace(call.format, layout=None))
        offer = _best_kernel(entry.backend, operator, plain)
    except Exception as error:
        return f"its supports() raised {describe(error)}"
    if layout and not isinstance(offer, str):
        return offer[0], functools.partial(_on_spec_layout, offer[1])
    return offer


def _best_kernel(backend: Backend, operator: str, call: Call) -> _Offer | str:
    if operator == "matmul_experts":
        if implements(backend, operator) and not refusal(backend, dataclasses.replace(call, kernel=operator)):
            return operator, backend.matmul_experts
        offer = _best_kernel(backend, "linear", dataclasses.replace(call, format=one_expert(call.format)))
        return offer if isinstance(offer, str) else (COMPOSED, functools.partial(composed.by_expert, _linear))
    few = call.rows <= backend.gemv_rows
    kernels = {
        "dequantize": (),
        "gemv": ("gemv", "matmul"),
        "matmul_4bit": ("matmul", "gemv") if few else ("matmul",),
        "linear": ("gemv", "matmul") if few else ("matmul",),
        "linear_backward": ("matmul_backward",),
    }[operator]
    for kernel in filter(functools.partial(implements, backend), kernels):
        batched = kernel == "gemv" and not few
        batches = {backend.gemv_rows, call.rows % backend.gemv_rows} - {0} if batched else {call.rows}
        if not any(refusal(backend, dataclasses.replace(call, kernel=kernel, rows=m)) for m in batches):
            method = getattr(backend, kernel)
            return kernel, functools.partial(composed.in_batches, method, backend.gemv_rows) if batched else method
    if operator == "dequantize":
        return refusal(backend, dataclasses.replace(call, kernel=operator)) or (operator, backend.dequantize)
    # The backend must accept each slab that it will be handed, not just the whole.
    for format in slab_formats(call.format, backend.slab_elements):
        if reason := refusal(backend, Call("dequantize", format, torch.float32, 0, call.device)):
            return reason
    product = composed.matmul_backward if operator == "linear_backward" else composed.matmul
    return COMPOSED, functools.partial(product, backend)


def _linear(x: Tensor, weight: QuantizedWeight, bias: Tensor | None) -> Tensor:
    return kernel_for("linear", weight, x.dtype, len(x)).run(x, weight, bias)


def _on_spec_layout(kernel: Callable[..., Tensor], *arguments: Any) -> Tensor:
    return kernel(*(unprepare(a) if isinstance(a, QuantizedWeight) else a for a in arguments))


def kernel_for(operator: str, weight: QuantizedWeight, dtype: torch.dtype, rows: int) -> Choice:
    return _cached(operator, weight.format.text, dtype, rows, weight.device, current())


_warned: set[str] = set()


@functools.lru_cache(maxsize=4096)
def _cached(
    operator: str, format: str, dtype: torch.dtype, rows: int, device: torch.device, selection: Selection
) -> Choice:
    choice = choose(operator, parse_format(format), dtype, rows, device, selection)
    served, declined = choice.explanation.backend, choice.explanation.declined
    if served == REFERENCE or any(entry.name in declined for entry in selection.requested):
        for name, reason in declined.items():
            message = f"qsdk is falling back to the {served} backend, because {name} declined: {reason}"
            if message not in _warned:
                _warned.add(message)
                warnings.warn(message, FallbackWarning, stacklevel=2)
    return choice
