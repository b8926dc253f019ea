"""Where a library has no hook, qsdk wraps its function. A wrapper changes nothing for a model with no packed layer."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

from qsdk._errors import Function

_ABSENT = object()
_patched: list[tuple[Any, str, Any]] = []  # each owner, name and earlier value, in order


def patch(owner: Any, name: str, value: Any) -> None:
    is_slot = isinstance(owner, FunctionType) and hasattr(FunctionType, name)
    _patched.append((owner, name, getattr(owner, name) if is_slot else vars(owner).get(name, _ABSENT)))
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
            if isinstance(found, classmethod) and not (function := inspect.unwrap(found.__func__)).__closure__:
                _wrap_in_place(function, wrapper)  # its own arguments may be the first use, after it was looked up
            elif isinstance(found, staticmethod | classmethod):
                patch(owner, name, type(found)(_wrapped(found.__func__, wrapper)))
            elif isinstance(owner, type):
                patch(owner, name, _wrapped(found, wrapper))
            else:
                _wrap_in_place(inspect.unwrap(found), wrapper)
        return wrapper

    return install


def _wrapped(original: Any, wrapper: Callable[..., Any]) -> Any:
    return functools.wraps(original)(lambda *arguments, **options: wrapper(original, *arguments, **options))


def _wrap_in_place(function: Any, wrapper: Callable[..., Any]) -> None:
    """The function itself changes, since a program may have imported it by name long before."""
    original = FunctionType(function.__code__, function.__globals__, function.__name__, function.__defaults__)
    original.__kwdefaults__, original.__annotations__ = function.__kwdefaults__, function.__annotations__
    patch(function, "__wrapped__", original)  # for its signature
    patch(function, "__kwdefaults__", {"_qsdk_call": functools.partial(wrapper, original)})
    patch(function, "__code__", _call_through.__code__)


def _call_through(*arguments: Any, _qsdk_call: Any, **options: Any) -> Any:
    return _qsdk_call(*arguments, **options)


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
