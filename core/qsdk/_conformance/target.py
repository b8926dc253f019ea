"""The backend under test, wrapped so that the suite sees each kernel call."""

import contextlib
import copy
import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from importlib import metadata
from typing import Any

import torch
from torch import Tensor

from qsdk._conformance.memory import Arena, GuardedAllocations, poisoned_heap
from qsdk._conformance.outcome import Failure
from qsdk._dispatch.choice import choose
from qsdk._dispatch.interface import KERNELS, InputRounding, implements
from qsdk._dispatch.operator import Operator
from qsdk._dispatch.registry import Entry, registry
from qsdk._dispatch.selection import Selection, applied, current
from qsdk._errors import BackendError, InvalidValueError
from qsdk._spec.format import Format
from qsdk._spec.weight import QuantizedWeight


def _settings(least: float = math.ulp(0.0), small: float = 2.0**-60) -> dict[str, object]:
    """The defaults are arguments so that Python does this arithmetic on each call."""
    return {
        "whether the processor flushes subnormals": least + least == 0,
        "the processor's rounding mode": (1 + small, 1 - small),
        "torch's default dtype": torch.get_default_dtype(),
        "whether gradients are on": torch.is_grad_enabled(),
    }


class Target:
    def __init__(self, name: str, emulate: bool = False, device: str | None = None) -> None:
        installed = registry().find(name)
        if emulate and installed.info and not installed.fault:
            if not installed.info.emulate:
                raise BackendError(f"backend {name!r} has no emulator")
            backend, device = installed.info.emulate()
            self.activate: Callable[[], None] = lambda: None  # an emulator is never asked for by name
        else:
            backend = installed.backend
            self.activate = backend.activate
        self.activate()
        assert installed.info is not None
        try:
            self.device = torch.empty(0, device=device or installed.device_type or "cpu").device
        except (RuntimeError, AssertionError) as error:
            raise InvalidValueError(f"torch cannot use device {device or installed.device_type!r}: {error}") from None
        if not emulate and installed.device_type not in (None, self.device.type):
            raise InvalidValueError(f"backend {name!r} serves {installed.device_type} devices, not {device}")
        self.options = {"name": name, "emulate": emulate, "device": None if emulate else device}
        self.name, self.package = name, installed.package
        self.version = next((own.version for own in metadata.distributions(name=self.package)), "")
        self.emulated = emulate or backend.emulated
        self.description = backend.describe()
        self.uploads, self.binds, self._rounds = (implements(backend, m) for m in ("upload", "bind", "input_rounding"))
        self.prepares = self.uploads or implements(backend, "prepare")
        self.calls: list[str] = []
        self.roundings: set[InputRounding] = set()  # that the case was allowed
        self._arena: Arena | None = None

        watched = copy.copy(backend)
        for kernel in filter(functools.partial(implements, backend), KERNELS):
            setattr(watched, kernel, functools.partial(self._watch, kernel, getattr(backend, kernel)))
        stand_in: Any = {"device_type": self.device.type, "probe": lambda: None, "load": lambda: watched}
        self._installed, self._entry = installed, Entry(name, installed.package, replace(installed.info, **stand_in))

    @contextlib.contextmanager
    def selected(self) -> Iterator[None]:
        """Strict, so that a fallback never counts as a pass."""
        entries = registry().entries
        index = entries.index(self._installed)
        entries[index] = self._entry
        self.calls.clear()
        self.roundings.clear()
        try:
            with applied(Selection((self._entry,), strict=True)):
                yield
        finally:
            entries[index] = self._installed

    def rounding(self, operator: Operator, format: Format, x: Tensor) -> InputRounding | None:
        """What the backend declares for this call, and so all that it is allowed."""
        if not (self._rounds and x.numel()):
            return None
        rows = x.numel() // x.shape[-1]
        rounding = choose(operator, format, x.dtype, rows, self.device, current()).explanation.rounding
        self.roundings.update(filter(None, [rounding]))
        return rounding

    @contextlib.contextmanager
    def guarded(self, arena: Arena, allocations: bool = False) -> Iterator[None]:
        """What kernels allocate gets canaries too. With `allocations`, so does all that is allocated meanwhile."""
        self._arena = arena
        try:
            with poisoned_heap(), GuardedAllocations(arena) if allocations else contextlib.nullcontext():
                yield
        finally:
            self._arena = None
        arena.verify()

    def _watch(self, name: str, kernel: Callable[..., Any], *arguments: Any) -> Tensor:
        self.calls.append(name)
        settings = _settings()
        with GuardedAllocations(self._arena) if self._arena else contextlib.nullcontext():
            result = kernel(*arguments)
        for setting in (setting for setting, value in _settings().items() if value != settings[setting]):
            raise Failure(f"{name} changed {setting}, which the caller's own arithmetic depends on")
        # Checked here, because the core's reshaping could hide it.
        weight: QuantizedWeight = arguments[name != "dequantize"]
        if name == "dequantize":
            shape, dtype = weight.shape, arguments[1]
        elif name == "embedding":
            shape, dtype = torch.Size((len(arguments[0]), weight.shape[1])), arguments[2]
        else:
            lead = arguments[2].shape if name == "matmul_experts" else arguments[0].shape[:1]
            shape, dtype = torch.Size((*lead, weight.format.shape[name == "matmul_backward"])), arguments[0].dtype
        if not isinstance(result, Tensor):
            raise Failure(f"{name} returned {type(result).__name__}, not a tensor")
        if (result.shape, result.dtype, result.device) != (shape, dtype, weight.device):
            transposed = result.shape != shape and tuple(result.shape) == tuple(reversed(shape))
            raise Failure(
                f"{name} returned {list(result.shape)} {result.dtype} on {result.device}; expected "
                f"{list(shape)} {dtype} on {weight.device}" + "\nlikely cause: the result is transposed" * transposed
            )
        return result
