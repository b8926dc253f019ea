"""Where a library has no hook, qsdk wraps its function. A wrapper changes nothing for a model with no packed layer."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

from qsdk._errors import Function

_ABSENT = object()
_patched: list[tuple[Any, str, Any]] = []  # each owner, name and earlier value, in order


def patch(owner: Any, name: str, value: Any) -> None:
    _patched.append((owner, name, vars(owner).get(name, _ABSENT)))
    setattr(owner, name, value)


@contextlib.contextmanager
def all_or_none() -> Iterator[None]:
    """On a failure, takes back the patches that were made within."""
    start = len(_patched)
    try:
        yield
    except BaseException:
        while len(_patched) > start:
            owner, name, value = _patched.pop()
            if value is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, value)
        raise


def around(owner: Any, *names: str) -> Callable[[Function], Function]:
    """The decorated function is called in place of each one named, with the original as its first argument."""

    def install(wrapper: Function) -> Function:
        for name in names:
            found = vars(owner)[name]
            if isinstance(found, staticmethod | classmethod):
                patch(owner, name, type(found)(_wrapped(found.__func__, wrapper)))
            elif isinstance(owner, type):
                patch(owner, name, _wrapped(found, wrapper))
            else:
                _replace_everywhere(name, found, _wrapped(found, wrapper))
        return wrapper

    return install


def _wrapped(original: Any, wrapper: Callable[..., Any]) -> Any:
    return functools.wraps(original)(lambda *arguments, **options: wrapper(original, *arguments, **options))


def _replace_everywhere(name: str, original: FunctionType, replacement: FunctionType) -> None:
    """Other modules, the user's among them, may have imported it by name."""
    for module in list(sys.modules.values()):
        if getattr(module, "__dict__", {}).get(name) is original:
            patch(module, name, replacement)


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
