"""Keeps the transformers and diffusers models around some layers in step with whether those are packed."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import nn

from qsdk._integrations.transformers.fusing import forget_readings, set_fusing
from qsdk._integrations.transformers.ties import retie
from qsdk._models.packed import has_packed


class Library(NamedTuple):
    """How a library's models keep qsdk's record."""

    has_record: Callable[[Any], bool]
    adopt: Callable[[Any, Mapping[str, Any]], None]
    forget: Callable[[Any], None]


_libraries: dict[type, Library] = {}


def register(base: type[nn.Module], library: Library) -> None:
    """`base` is the class of all of the library's models."""
    _libraries[base] = library


def is_ours(model: object) -> bool:
    return getattr(model, "quantization_method", None) == "qsdk"


def settle(model: nn.Module, record: Mapping[str, Any] | None = None) -> None:
    """After layers were packed or unpacked. `record` is for config.json, and says with which options."""
    retie(model)
    forget_readings(model)
    if not has_packed(model):
        set_fusing(model, False)
    for owner, library, outermost in _owners(model, True):
        if not has_packed(owner):
            library.forget(owner)
        elif outermost and (record or not is_ours(owner) or not library.has_record(owner)):
            library.adopt(owner, record or {})


def _owners(module: nn.Module, outermost: bool) -> Iterator[tuple[Any, Library, bool]]:
    """The innermost first, because they may share the config of the one around them."""
    library = next((library for base, library in _libraries.items() if isinstance(module, base)), None)
    for child in module.children():
        yield from _owners(child, outermost and not library)
    if library:
        yield module, library, outermost
