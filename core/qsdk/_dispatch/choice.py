"""Who serves a call. Running, `explain` and the conformance suite all ask here, so they cannot disagree."""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qsdk._dispatch.interface import (
    PADDED_KERNELS,
    Backend,
    Call,
    InputRounding,
    declared_rounding,
    implements,
    refusal,
)
from qsdk._dispatch.operator import Kernel, Operator
from qsdk._dispatch.registry import REFERENCE, Entry
from qsdk._dispatch.residence import is_kept_by, keeper, uploading
from qsdk._dispatch.selection import Selection, current
from qsdk._errors import BackendError, describe, public, warn
from qsdk._spec.format import Format, one_expert, parse_format
from qsdk._spec.weight import QuantizedWeight, on_host

COMPOSED = "composed"
_CHEAP_ROWS = 128  # a product of this many costs less than decoding the weight, however few of them are real


class FallbackWarning(UserWarning):
    """A call went past the backend that should have served it."""


@dataclass(frozen=True)
class Explanation:
    backend: str
    kernel: str  # the backend's method, or "composed" if the core builds the product from other kernels
    declined: dict[str, str]  # backend -> reason
    rounding: InputRounding | None = None  # what the backend declares that it does to the inputs

    def __str__(self) -> str:
        how = "a product composed from its other kernels" if self.kernel == COMPOSED else f"its {self.kernel}"
        how += f", which rounds the inputs {self.rounding}" if self.rounding else ""
        reasons = (f"  {name} declined: {reason}" for name, reason in self.declined.items())
        return "\n".join([f"served by {self.backend}, with {how}", *reasons])


class Offer(NamedTuple):
    kernel: str
    run: Kernel
    rounding: InputRounding | None


@dataclass(frozen=True)
class Choice:
    explanation: Explanation
    run: Kernel  # takes the arguments of the Backend method
    strided_input: bool
    bind: Callable[..., Callable[[Tensor], Tensor] | None] | None
    embedding: Kernel | None = None  # the backend's own, beside its `dequantize`


def choose(
    operator: Operator, format: Format, dtype: torch.dtype, rows: int, device: torch.device, selection: Selection
) -> Choice:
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
            (kernel, run, rounding), backend = offer, entry.backend
            direct = implements(backend, "bind") and run == getattr(backend, kernel, None)
            explanation = Explanation(entry.name, kernel, declined, rounding)
            readable = is_kept_by(entry, format) if implements(backend, "upload") else not format.layout
            rows_too = kernel == "dequantize" and implements(backend, "embedding") and readable
            extras = public(backend.bind) if direct else None, public(backend.embedding) if rows_too else None
            return Choice(explanation, public(run), backend.strided_input, *extras)
        declined[entry.name] = offer
    why = "; ".join(f"{name} declined: {reason}" for name, reason in declined.items())
    fix = " (strict=True allows no fallback)" if selection.strict else ""
    raise DeclinedError(f"no backend serves {operator.name} of {format} in {dtype} on {device}{fix}: {why}", declined)


class DeclinedError(BackendError):
    def __init__(self, message: str, reasons: dict[str, str] | None = None) -> None:
        super().__init__(message)
        self.reasons = reasons or {}


def _ask(entry: Entry, operator: Operator, call: Call) -> Offer | str:
    """One backend's best kernel for the call, or its reason for having none."""
    try:
        if implements(entry.backend, "upload"):
            return _ask_keeper(entry, operator, call)
        layout = call.format.layout
        if layout and layout.backend == entry.name:
            offer = best_kernel(entry.backend, operator, call)
            # A vendor's layout cannot be cut into slabs, so a composed product works on the spec's.
            if not isinstance(offer, str) and offer.kernel != COMPOSED:
                return offer
        offer = best_kernel(entry.backend, operator, _in_spec_layout(call))
    except Exception as error:
        return f"its supports() raised {describe(error)}"
    if layout and not isinstance(offer, str):
        return offer._replace(run=functools.partial(_on_host, offer.run))
    return offer


def _ask_keeper(entry: Entry, operator: Operator, call: Call) -> Offer | str:
    offer, kept = best_kernel(entry.backend, operator, _in_spec_layout(call)), is_kept_by(entry, call.format)
    if isinstance(offer, str):
        return offer
    if offer.kernel != COMPOSED:
        return offer if kept else offer._replace(run=functools.partial(uploading, entry.backend, offer.run))
    if operator.few_rows == ("matmul_backward",):  # composing it would read the decoded weight back on every step
        return "it has no matmul_backward for this, and its weights are in its own memory"
    return offer if kept and call.format.experts else offer._replace(run=functools.partial(_on_host, offer.run))


def _in_spec_layout(call: Call) -> Call:
    return dataclasses.replace(call, format=dataclasses.replace(call.format, layout=None))


def best_kernel(backend: Backend, operator: Operator, call: Call) -> Offer | str:
    own = _own_kernel(backend, operator, call)
    if offer := (_with_other_rows(backend, operator, call) if isinstance(own, str) else own):
        return offer
    composed = operator.compose(operator, backend, call) if operator.compose else str(own)
    if isinstance(composed, str):
        return composed
    if not (call.format.experts and operator.inner):
        return Offer(COMPOSED, composed, None)
    # However many tokens there are, an expert may be chosen by only one.
    alone = best_kernel(backend, operator.inner, dataclasses.replace(call, format=one_expert(call.format), rows=1))
    return Offer(COMPOSED, composed, None if isinstance(alone, str) else alone.rounding)


def _own_kernel(backend: Backend, operator: Operator, call: Call) -> Offer | str:
    few, reason = call.rows <= backend.gemv_rows, None
    for kernel in filter(functools.partial(implements, backend), operator.few_rows if few else operator.many_rows):
        batched = kernel == "gemv" and not few
        batches = {backend.gemv_rows, call.rows % backend.gemv_rows} - {0} if batched else {call.rows}
        calls = [dataclasses.replace(call, kernel=kernel, rows=rows) for rows in batches]
        if not (reason := next(filter(None, (refusal(backend, each) for each in calls)), None)):
            method, roundings = getattr(backend, kernel), (declared_rounding(backend, each) for each in calls)
            run = functools.partial(_in_batches, method, backend.gemv_rows) if batched else method
            return Offer(kernel, run, max(filter(None, roundings), key=lambda each: each.fraction, default=None))
    return str(reason)


def _with_other_rows(backend: Backend, operator: Operator, call: Call) -> Offer | None:
    """A kernel that takes more rows, with padding. Or, where composing costs too much, one that takes fewer."""
    if not (rows := call.rows) or not set(operator.few_rows).intersection(PADDED_KERNELS):
        return None
    powers = [2**power for power in range(max(rows, _CHEAP_ROWS - 1).bit_length() + 1)]
    counts = set(backend.row_counts) or {*powers, *(rows + -rows % power for power in powers), backend.gemv_rows}
    may_cut = backend.row_counts or implements(backend, "upload")
    more, fewer = sorted(n for n in counts if n > rows), sorted((n for n in counts if n < rows), reverse=True)
    for count in [*more, *(fewer if may_cut else ())]:
        if not isinstance(offer := _own_kernel(backend, operator, dataclasses.replace(call, rows=count)), str):
            return offer._replace(run=functools.partial(_in_whole_batches, offer.run, count))
    return None


def _in_whole_batches(kernel: Kernel, rows: int, x: Tensor, *operands: Any) -> Tensor:
    batches = F.pad(x, (0, 0, 0, -len(x) % rows)).contiguous().split(rows)
    return torch.cat([kernel(batch, *operands)[: len(x) - index * rows] for index, batch in enumerate(batches)])


def _in_batches(gemv: Kernel, rows: int, x: Tensor, weight: QuantizedWeight, bias: Tensor | None) -> Tensor:
    """Keeps a few-rows kernel from ever seeing more rows than it was written for."""
    return torch.cat([gemv(batch, weight, bias) for batch in x.split(rows)])


def _on_host(kernel: Kernel, *arguments: Any) -> Tensor:
    return kernel(*(on_host(a) if isinstance(a, QuantizedWeight) else a for a in arguments))


def kernel_for(operator: Operator, weight: QuantizedWeight, dtype: torch.dtype, rows: int) -> Choice:
    return _cached(operator, weight.format.text, dtype, rows, weight.device, current())


def forget_choices() -> None:
    _cached.cache_clear()


_warned: set[str] = set()


@functools.lru_cache(maxsize=4096)
def _cached(
    operator: Operator, format: str, dtype: torch.dtype, rows: int, device: torch.device, selection: Selection
) -> Choice:
    choice = choose(operator, parse_format(format), dtype, rows, device, selection)
    served, declined, messages = choice.explanation.backend, choice.explanation.declined, list[str]()
    if served == REFERENCE or any(entry.name in declined for entry in selection.requested):
        messages += (
            f"qsdk is falling back to the {served} backend, because {name} declined: {reason}"
            for name, reason in declined.items()
        )
    is_own_product = rows and choice.explanation.kernel != COMPOSED
    if is_own_product and (entry := keeper()) and entry.name == served and not is_kept_by(entry, parse_format(format)):
        messages.append(f"a weight is uploaded to {served} for every call; qsdk.prepare keeps it there")
    for message in (message for message in messages if message not in _warned):
        _warned.add(message)
        warn(message, FallbackWarning)
    return choice
