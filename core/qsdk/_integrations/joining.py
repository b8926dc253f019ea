"""A library is joined wholly or not at all. One that was not still imports, but it is given no packed layer."""

import importlib

from torch import nn

from qsdk._errors import IncompatibleError, describe
from qsdk._integrations.patching import all_or_none
from qsdk._models.packed import has_packed

_failures: dict[str, str] = {}  # by the start of the names of the library's modules


def join(library: str, module: str) -> None:
    """Imports this module of qsdk's, which registers with the library or patches it."""
    try:
        with all_or_none():
            importlib.import_module(module)
    except Exception as error:
        if not _failures:
            nn.modules.module.register_module_module_registration_hook(_check_new_child)
        _failures.setdefault(library, describe(error))


def check_joined(model: nn.Module) -> None:
    """Raises if a part of the model is of a library that could not be joined."""
    for module in model.modules() if _failures else ():
        _check_class(type(module))


def _check_new_child(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """This is how a library takes a model that is packed already, as peft does."""
    if child is not None and has_packed(child):
        _check_class(type(parent))


def _check_class(kind: type) -> None:
    for library, cause in _failures.items():
        if any(f"{base.__module__}.".startswith(f"{library}.") for base in kind.__mro__):
            way_out = "install a release of it that qsdk supports, or upgrade qsdk"
            raise IncompatibleError(f"qsdk cannot work with this release of {library} ({cause}); {way_out}")
