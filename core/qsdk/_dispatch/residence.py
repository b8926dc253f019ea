"""Backends whose device has its own memory: their inputs are on the host, and their weights are uploaded."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from qsdk._dispatch.interface import Backend, Call, implements, refusal
from qsdk._dispatch.operator import Kernel
from qsdk._dispatch.registry import Entry
from qsdk._dispatch.selection import Selection, current
from qsdk._spec.format import Format
from qsdk._spec.handling import VendorLayout
from qsdk._spec.resident import HANDLE_PARTS, Resident
from qsdk._spec.weight import QuantizedWeight, in_spec_layout, on_host, with_resident


def keeper(device: torch.device | None = None) -> Entry | None:
    """The selected backend, if it keeps weights in its own memory. It takes only those whose `device` is the host."""
    if device is not None and device.type != "cpu":
        return None
    selection = current()
    return _keeper_of(selection) if selection.requested else None  # no such backend is chosen unasked


@functools.lru_cache(maxsize=64)
def _keeper_of(selection: Selection) -> Entry | None:
    first = selection.candidates("cpu")[0]
    return first if not first.problem() and implements(first.backend, "upload") else None


def is_apart(device: torch.device) -> bool:
    """Whether what runs there runs off the host."""
    return device.type != "cpu" or keeper() is not None


def is_kept_by(entry: Entry | None, format: Format) -> bool:
    return bool(entry and format.layout and format.layout.backend == entry.name and format.is_resident)


def would_keep(entry: Entry, weight: QuantizedWeight, as_table: bool = False) -> bool:
    """Only if a kernel of its own would read the weight there."""
    readers = ("embedding",) if as_table else ("gemv", "matmul", *["matmul_experts"] * bool(weight.format.experts))
    call = Call("upload", dataclasses.replace(weight.format, layout=None), weight.dtype, 0, weight.device)
    has_reader = any(implements(entry.backend, kernel) for kernel in (*readers, "bind_decoder"))
    return weight.device.type == "cpu" and has_reader and not refusal(entry.backend, call)


def kept_by(entry: Entry, weight: QuantizedWeight) -> QuantizedWeight:
    return weight if is_kept_by(entry, weight.format) else uploaded(entry.backend, in_spec_layout(weight), entry.name)


def uploaded(backend: Backend, weight: QuantizedWeight, name: str = "") -> QuantizedWeight:
    """`weight` is in the spec's layout. One that lasts only for a call needs no backend's `name`."""
    resident: Resident
    if weight.format.experts and not implements(backend, "matmul_experts"):
        resident = _Experts([backend.upload(weight.expert(index)) for index in range(weight.format.experts)])
    else:
        resident = backend.upload(weight)
    if not isinstance(resident, Resident):
        raise TypeError(f"upload returned {type(resident).__name__}, not a qsdk.backend.Resident")
    format = dataclasses.replace(weight.format, layout=VendorLayout(name, HANDLE_PARTS))
    return with_resident(format, resident, weight.dtype)


def uploading(backend: Backend, kernel: Kernel, *arguments: Any) -> Tensor:
    """Runs a kernel whose weight is not yet on its device."""
    return kernel(*(uploaded(backend, on_host(a)) if isinstance(a, QuantizedWeight) else a for a in arguments))


class _Experts(Resident):
    """A stack, for a backend that knows only single weights."""

    def __init__(self, experts: Sequence[Resident]) -> None:
        self._experts, self.nbytes = experts, sum(expert.nbytes for expert in experts)

    def download(self) -> Mapping[str, Tensor]:
        each = [expert.download() for expert in self._experts]
        return {name: torch.stack([own[name] for own in each]) for name in each[0]}

    def expert(self, index: int) -> Resident:
        return self._experts[index]
