"""Lets a layer repeat its last call without checking and dispatching it again.

A shortcut holds addresses and sizes, and tensors only during a call. It compares them every time. So it cannot keep an
offloaded weight alive, and whatever replaces, moves or frees a tensor only makes it miss.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from qsdk._compat.torch import is_any_autocast_on, is_traced, writes_to
from qsdk._dispatch.choice import kernel_for
from qsdk._dispatch.selection import current
from qsdk._errors import adopted
from qsdk._ops import is_plain
from qsdk._ops.operators import LINEAR
from qsdk._ops.run import autocast_dtype
from qsdk._spec.format import Format
from qsdk._spec.state import HEADER
from qsdk._spec.weight import QuantizedWeight

_address, _size, _is_contiguous = Tensor.data_ptr, operator.attrgetter("nbytes"), Tensor.is_contiguous


def _signature(x: Tensor, tensors: Sequence[Tensor], header: Tensor, bias: Tensor | None) -> tuple[Any, ...]:
    return (
        x.shape, x.dtype, x.device, x.is_contiguous(), x.is_neg(), current(), _address(header), writes_to(header),
        bias is None or (type(bias), bias.dtype, bias.shape, bias.is_neg()),
        *map(_address, tensors), *map(_size, tensors), *map(_is_contiguous, tensors),
    )  # fmt: skip


class Shortcut:
    __slots__ = ("_fetch", "_format", "_run", "_seen")

    _format: Format
    _fetch: Callable[[Mapping[str, Any]], tuple[Tensor, ...]]
    _run: Callable[[Tensor], Tensor]
    _seen: tuple[Any, ...]

    @classmethod
    def find(
        cls, x: Tensor, weight: QuantizedWeight, parameters: Mapping[str, Any], names: Sequence[str]
    ) -> Shortcut | None:
        """For a call that has just succeeded. `names` are those of the weight's tensors in `parameters`."""
        bias = parameters["bias"]
        if not (x.numel() and is_plain(weight, x, bias) and x.is_contiguous()) or x.is_neg():
            return None
        if bias is not None and (bias.dtype != x.dtype or not bias.is_contiguous() or bias.is_neg()):
            return None
        if autocast_dtype(x.device) or HEADER not in parameters:
            return None
        choice = kernel_for(LINEAR, weight, x.dtype, x.numel() // x.shape[-1])
        own = all(map(operator.is_, map(parameters.get, names), weight.tensors.values()))
        if not (own and choice.bind and (run := choice.bind(x, weight, bias))):
            return None
        shortcut = cls()
        shortcut._fetch = operator.itemgetter(*names, *["bias"] * (bias is not None))
        shortcut._format, shortcut._run = weight.format, run
        shortcut._seen = _signature(x, shortcut._fetch(parameters), parameters[HEADER], bias)
        return shortcut

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a copy of the layer has other addresses

    def run(self, x: Tensor, format: Format, parameters: Mapping[str, Any]) -> Tensor | None:
        """None if anything differs from the call that it was made for."""
        if type(x) is not Tensor or format is not self._format or is_traced() or is_any_autocast_on():
            return None
        try:
            bias = parameters["bias"]
            if torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)):
                return None
            tensors = self._fetch(parameters)  # held until the kernel ends, whatever another thread puts in the layer
            same = _signature(x, tensors, parameters[HEADER], bias) == self._seen
        except (KeyError, TypeError, RuntimeError):  # a tensor is gone, or has no address
            return None
        try:
            return self._run(x) if same else None
        except Exception as error:
            raise adopted(error) from error.__cause__
