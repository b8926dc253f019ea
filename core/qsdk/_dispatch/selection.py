"""Which backends the user has asked for."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from contextvars import ContextVar
from typing import NamedTuple

import torch

from qsdk._dispatch.registry import Entry, registry
from qsdk._errors import concerning, public


class Selection(NamedTuple):
    requested: tuple[Entry, ...] = ()  # the latest first, one for each device type
    strict: bool = False

    @public
    def adding(self, name: str | None, strict: bool) -> Selection:
        if name is None:
            return Selection()
        entry = registry().find(name)
        entry.backend.activate()  # raises, with the reason, if it cannot run here
        kept = [e for e in self.requested if entry.device_type not in (None, e.device_type)]
        return Selection((entry, *kept), strict)

    def candidates(self, device_type: str) -> list[Entry]:
        requested = [entry for entry in self.requested if entry.device_type in (None, device_type)][:1]
        return list(dict.fromkeys([*requested, *registry().ranked(device_type)]))


_process: Selection | None = None
_scoped: ContextVar[Selection | None] = ContextVar("qsdk_selection", default=None)


def current() -> Selection:
    return _scoped.get() or _process or _from_environment()


def _from_environment() -> Selection:
    global _process
    with concerning("QSDK_BACKEND"):
        _process = Selection().adding(os.environ.get("QSDK_BACKEND", "").strip() or None, strict=False)
    return _process


def set_backend(name: str | None) -> None:
    """Picks the backend for its device type, in every thread, and makes that device the loaders' default.

    Tensors on other devices keep their own best backend. None goes back to choosing automatically.
    """
    global _process
    _process = (_process or Selection()).adding(name, strict=False)
    if scoped := _scoped.get():
        _scoped.set(scoped.adding(name, scoped.strict))


def get_backend() -> str:
    """The backend last asked for, or else the one that serves torch's default device."""
    selection = current()
    entries = selection.requested or selection.candidates(torch.get_default_device().type)
    return next(entry.name for entry in entries if not entry.problem())


@contextlib.contextmanager
def use_backend(name: str, *, strict: bool = False) -> Iterator[None]:
    """`set_backend` for one block of this thread. With `strict`, a call that it declines raises."""
    with applied((_scoped.get() or _process or Selection()).adding(name, strict)):
        yield


@contextlib.contextmanager
def applied(selection: Selection) -> Iterator[None]:
    token = _scoped.set(selection)
    try:
        yield
    finally:
        _scoped.reset(token)


def best_accelerator() -> str | None:
    """The backend of one that is present, unless the user has chosen a backend or a default device."""
    if current().requested or torch.get_default_device().type != "cpu":
        return None
    entries = (entry for entry in registry().entries if entry.device_type not in (None, "cpu"))
    return next((entry.name for entry in entries if not entry.problem() and not entry.backend.emulated), None)


def default_device() -> torch.device:
    """Where loaders put a model when the caller does not say."""
    device_type = next((entry.device_type for entry in current().requested if entry.device_type), None)
    return torch.device(device_type) if device_type else torch.get_default_device()
