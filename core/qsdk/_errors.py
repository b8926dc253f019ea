"""Every error is a QsdkError and the built-in that fits, so callers may catch either."""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType


class QsdkError(Exception):
    """The base of every error that qsdk raises on purpose."""


class InvalidValueError(QsdkError, ValueError):
    pass


class InvalidTypeError(QsdkError, TypeError):
    pass


class MismatchError(InvalidValueError, RuntimeError):
    """Shapes or devices disagree. torch raises RuntimeError for these, so code written for it still works."""


class CheckpointError(InvalidValueError):
    """A file is damaged, contradicts itself, or is in a format that qsdk does not read."""


class NotFoundError(CheckpointError, FileNotFoundError):
    pass


class MissingPackageError(QsdkError, ImportError):
    pass


class OutOfRangeError(QsdkError, IndexError):
    pass


class BackendError(QsdkError, RuntimeError):
    """A backend cannot run here, or declined a call in strict mode."""


class ReadOnlyError(QsdkError, RuntimeError):
    pass


def unknown(what: str, value: object, known: Iterable[str]) -> InvalidValueError:
    names = list(known)
    close = difflib.get_close_matches(str(value).lower(), names, n=1)
    hint = f"did you mean {close[0]!r}? " if close else ""
    return InvalidValueError(f"unknown {what} {value!r}: {hint}choose from {', '.join(names)}")


def require(package: str, purpose: str) -> ModuleType:
    try:
        return importlib.import_module(package)
    except ModuleNotFoundError as error:
        raise MissingPackageError(
            f"{purpose} needs {error.name}; install qsdk with its hf extra, as in pip install '.[hf]'"
        ) from None


def describe(error: BaseException) -> str:
    return str(error) if isinstance(error, QsdkError) else f"{type(error).__name__}: {error}"
