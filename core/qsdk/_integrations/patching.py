"""Where a library has no hook, qsdk wraps its function. A wrapper changes nothing for a model with no packed layer."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

from qsdk._errors import Function

_ABSENT = object()


def around(owner: Any, *names: str) -> Callable[[Function], Function]:
    """The decorated function is called in place of each one named, with the original as its first argument."""

    def install(wrapper: Function) -> Function:
        for name in names:
            found = vars(owner)[name]
            if isinstance(found, staticmethod | classmethod):
                setattr(owner, name, type(found)(_wrapped(found.__func__, wrapper)))
            elif isinstance(owner, type):
                setattr(owner, name, _wrapped(found, wrapper))
            else:
                _replace_everywhere(name, found, _wrapped(found, wrapper))
        return wrapper

    return install


def _wrapped(original: Any, wrapper: Callable[..., Any]) -> Any:
    return functools.wraps(original)(lambda *arguments, **options: wrapper(original, *arguments, **options))


def _replace_everywhere(name: str, original: FunctionType, replacement: FunctionType) -> None:
    """Other modules, the user's among them, may have imported it by name."""
    for module in list(sys.modules.values()):
        if (names := getattr(module, "__dict__", {})).get(name) is original:
            names[name] = replacement


@contextlib.contextmanager
def having(target: object, **attributes: Any) -> Iterator[None]:
    before = {name: vars(target).get(name, _ABSENT) for name in attributes}
    vars(target).update(attributes)
    try:
        yield
    finally:
        vars(target).update(before)
        for name in (name for name, value in before.items() if value is _ABSENT):
            del vars(target)[name]
