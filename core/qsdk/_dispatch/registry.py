"""The installed backends. Whatever a plugin does wrong is kept as that plugin's problem."""

import sys
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from importlib import metadata
from typing import Any

import pluggy

from qsdk._dispatch import interface
from qsdk._dispatch.hardware import install_hint
from qsdk._dispatch.interface import API_VERSION, Backend, BackendInfo, implements
from qsdk._errors import BackendError, describe, public, unknown
from qsdk._spec.weight import register_layout

REFERENCE = "reference"
_PLUGIN_FAILURES = (Exception, SystemExit)  # some vendor runtimes exit when their driver is missing
_lock = threading.RLock()


@dataclass(eq=False)
class Entry:
    name: str
    package: str
    info: BackendInfo | None = None
    fault: str | None = None  # the plugin itself is broken, as opposed to its hardware being absent
    _backend: Backend | None = field(default=None, repr=False)
    _absence: str | None = None

    @property
    def built_in(self) -> bool:
        return self.package == "qsdk"

    @property
    def device_type(self) -> str | None:
        return self.info.device_type if self.info else None

    @property
    def title(self) -> str:
        """Its name, and what it says of its hardware."""
        details = self.backend.describe()
        return f"{self.name} ({details})" if details else self.name

    def problem(self) -> str | None:
        """Why the backend cannot run, or None. The first call probes and loads it."""
        with _lock:
            if self.info and not (self._backend or self.fault or self._absence):
                try:
                    self._absence = self.info.probe()
                    if not self._absence:
                        self._backend = _checked(self.info.load())
                        register_layout(self.name, public(self._backend.unprepare))
                except _PLUGIN_FAILURES as error:
                    self.fault = f"it failed to load: {describe(error)}"
        return self.fault or self._absence

    @property
    def backend(self) -> Backend:
        if self._backend is None and (problem := self.problem()):
            raise BackendError(f"backend {self.name!r} is not available: {problem}")
        assert self._backend is not None
        return self._backend


def _checked(backend: object) -> Backend:
    if not isinstance(backend, Backend):
        raise TypeError(f"load() returned {type(backend).__name__}, not a qsdk.backend.Backend")
    if not implements(backend, "dequantize"):
        raise TypeError("the backend does not implement dequantize")
    if implements(backend, "prepare") != implements(backend, "unprepare"):
        raise TypeError("the backend must implement both prepare and unprepare, or neither")
    if implements(backend, "prepare") and implements(backend, "upload"):
        raise TypeError("the backend implements both prepare and upload; upload alone can choose a layout")
    return backend


class Registry:
    def __init__(self) -> None:
        self.entries: list[Entry] = []

    def add_plugin(self, name: str, package: str, load: Callable[[], object]) -> None:
        # A manager each: in a shared one, a plugin that raises would take the others' results with it.
        manager = pluggy.PluginManager("qsdk")
        manager.add_hookspecs(interface)
        try:
            manager.register(load(), name)
            manager.check_pending()
            infos = [info for result in manager.hook.qsdk_backends() for info in _as_list(result)]
            if not infos:
                raise TypeError("it has no @hookimpl named qsdk_backends that returns a backend")
        except _PLUGIN_FAILURES as error:
            self.entries.append(Entry(name, package, fault=f"its plugin failed to load: {describe(error)}"))
            return
        for info in infos:
            self.add(info, package)

    def add(self, info: BackendInfo, package: str) -> None:
        entry = Entry(info.name, package, info)
        if owner := next((e for e in self.entries if e.name == info.name and not e.fault), None):
            entry.fault = f"the name {info.name!r} is already taken by the package {owner.package}"
        elif info.api_version != API_VERSION:
            entry.fault = f"it needs API version {info.api_version!r}, and this qsdk has {API_VERSION}"
        self.entries.append(entry)

    def find(self, name: str) -> Entry:
        named = [entry for entry in self.entries if entry.name == name]
        if named:
            return min(named, key=lambda entry: (not entry.built_in, entry.fault is not None))
        if isinstance(name, str) and (hint := install_hint(name)):
            raise BackendError(f"backend {name!r} is not installed; {hint}")
        raise unknown("backend", name, dict.fromkeys(entry.name for entry in self.entries))

    def ranked(self, device_type: str) -> list[Entry]:
        """Who is asked, unbidden, to serve this device. Plugins are, only where no built-in backend is."""
        native = [entry for entry in self.entries if entry.device_type == device_type]
        native = [entry for entry in native if entry.built_in] or native
        native.sort(key=lambda entry: -entry.info.priority if entry.info else 0)
        return [*native, self.find(REFERENCE)]


def _as_list(result: BackendInfo | Iterable[BackendInfo]) -> list[BackendInfo]:
    infos = [result] if isinstance(result, BackendInfo) else list(result)
    for info in infos:
        if not (isinstance(info, BackendInfo) and isinstance(info.name, str) and type(info.priority) is int):
            raise TypeError(f"qsdk_backends returned {info!r}, not a valid BackendInfo")
    return infos


_installed: Registry | None = None


def registry() -> Registry:
    global _installed
    with _lock:
        if _installed is None:
            _installed = _discover()
        return _installed


def native(name: str) -> Callable[..., Any] | None:
    """A helper that the cpu backend has for the core's own work, whichever backend is selected."""
    entry = next((e for e in registry().entries if e.name == "cpu" and e.built_in and not e.problem()), None)
    return getattr(entry.backend, name, None) if entry else None


def _discover() -> Registry:
    found = Registry()
    points = [(point.dist.name if point.dist else "", point) for point in metadata.entry_points(group="qsdk")]
    # Built-in backends first, so that no plugin can take their names.
    for package, point in sorted(points, key=lambda item: (item[0] != "qsdk", item[0], item[1].name)):
        found.add_plugin(point.name, package, point.load)
    if not any(entry.name == REFERENCE for entry in found.entries):
        raise BackendError(f"qsdk's entry points are missing; install it with `{sys.executable} -m pip install`")
    return found


@dataclass(frozen=True)
class BackendStatus:
    name: str
    device_type: str | None
    package: str
    available: bool
    reason: str | None  # why it is not available


def list_backends() -> list[BackendStatus]:
    """Every installed backend, with whether it runs on this machine and why not."""
    return [BackendStatus(e.name, e.device_type, e.package, not e.problem(), e.problem()) for e in registry().entries]
