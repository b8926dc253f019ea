"""Every error is a QsdkError and the built-in that fits, so callers may catch either."""

import contextlib
import difflib
import functools
import importlib
import re
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from types import ModuleType
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])


def plain(text: object) -> str:
    """Without the control characters that a terminal would obey."""
    return re.sub("[\0-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "\ufffd", str(text))


class QsdkError(Exception):
    """The base of every error that qsdk raises."""

    def __str__(self) -> str:
        return plain(super().__str__())


class InvalidValueError(QsdkError, ValueError):
    pass


class InvalidTypeError(QsdkError, TypeError):
    pass


class MismatchError(InvalidValueError, RuntimeError):
    """Shapes or devices disagree. torch raises RuntimeError for these, so code written for it still works."""


class ContextLengthError(InvalidValueError):
    """A prompt has more tokens than the model holds."""


class FieldError(InvalidValueError):
    """One field of a request is at fault, such as `messages[2].content`."""

    def __init__(self, words: str, field: str | None = None) -> None:
        super().__init__(words)
        self.field = field


class CheckpointError(InvalidValueError):
    """A file is damaged, contradicts itself, or is in a format that qsdk does not read."""


class NotFoundError(CheckpointError, FileNotFoundError):
    pass


class NoTokenizerError(CheckpointError):
    """There is none, as opposed to one that is damaged."""


class MissingPackageError(QsdkError, ImportError):
    pass


class IncompatibleError(QsdkError, RuntimeError):
    """Another library has changed in a way that qsdk does not fit."""


class OutOfRangeError(QsdkError, IndexError):
    pass


class BackendError(QsdkError, RuntimeError):
    """A backend cannot run here, or declined a call in strict mode."""


class ReadOnlyError(QsdkError, RuntimeError):
    pass


class _Adopted(QsdkError):
    """An error of a kernel, a library or the system. It keeps its own type, words and traceback."""

    original: Exception

    def __str__(self) -> str:
        return plain(self.original)

    def __reduce__(self) -> tuple[Any, ...]:
        return adopted, (self.original,)


_ALLOWS_SUBCLASSES = 1 << 10  # a flag of CPython's, which a few compiled types lack
_as_ours: Any = functools.cache(lambda kind: type(kind.__name__, (_Adopted, kind), {"__module__": kind.__module__}))


def adopted(error: Exception) -> Exception:
    """The same error, now also a QsdkError."""
    if isinstance(error, QsdkError) or not type(error).__flags__ & _ALLOWS_SUBCLASSES:
        return error
    twin = (kind := _as_ours(type(error))).__new__(kind, *error.args)
    for name in (name for name in dir(error) if not name.startswith("__")):
        with contextlib.suppress(AttributeError):  # some are unset, and some read-only
            if not callable(value := getattr(error, name)):
                setattr(twin, name, value)
    vars(twin)["original"] = error
    return twin.with_traceback(error.__traceback__)


def public(function: Function) -> Function:
    """Makes every error of an entry point a QsdkError."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            raise adopted(error) from error.__cause__

    return cast(Function, call)


@contextlib.contextmanager
def concerning(subject: object, kind: type[QsdkError] | None = None) -> Iterator[None]:
    """Puts the subject before the words of qsdk's own errors. With `kind`, they become that."""
    try:
        yield
    except QsdkError as error:
        if isinstance(error, _Adopted) or (kind is CheckpointError and isinstance(error, kind)):  # it names its file
            raise
        raise (kind or type(error))(f"{subject}: {error}") from None


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """From the line that called qsdk."""
    level = 1
    while sys._getframe(level).f_back and sys._getframe(level).f_globals.get("__name__", "").startswith("qsdk."):
        level += 1
    warnings.warn(plain(message), category, stacklevel=level + 1)


def unknown(what: str, value: object, known: Iterable[str]) -> InvalidValueError:
    names = list(known)
    close = difflib.get_close_matches(str(value).lower(), names, n=1)
    hint = f"did you mean {close[0]!r}? " if close else ""
    return InvalidValueError(f"unknown {what} {value!r}: {hint}choose from {', '.join(names)}")


def require(package: str, purpose: str, extra: str = "hf") -> ModuleType:
    try:
        return importlib.import_module(package)
    except ModuleNotFoundError as error:
        raise MissingPackageError(
            f"{purpose} needs {error.name}; install qsdk with its {extra} extra, as in pip install '.[{extra}]'"
        ) from None


def describe(error: BaseException) -> str:
    ours = isinstance(error, QsdkError) and not isinstance(error, _Adopted)
    return str(error) if ours else f"{type(error).__name__}: {error}"
