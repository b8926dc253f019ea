"""Errors as OpenAI writes them."""

import contextlib
from collections.abc import Iterator
from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from qsdk._errors import ContextLengthError, FieldError, InvalidTypeError, InvalidValueError, describe, plain

_OF_ROUTING = {404: ("there is no such route", "unknown_url"), 405: ("that route takes another method", "bad_method")}
_TYPES = {429: "rate_limit_error", 500: "server_error", 503: "server_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class ApiError(Exception):
    def __init__(self, words: str, param: str | None = None, code: str = "invalid_value", status: int = 400) -> None:
        super().__init__(words)
        self.param, self.code, self.status = param and plain(param), code, status

    @property
    def fields(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error")
        return {"message": plain(self), "type": kind, "param": self.param, "code": self.code}

    def response(self) -> JSONResponse:
        return JSONResponse({"error": self.fields}, self.status, _HEADERS.get(self.status))


def unsupported(param: str, reason: str = "") -> ApiError:
    return ApiError(f"this server does not take {param}{reason and ': '}{reason}", param, "unsupported_parameter")


def failure(error: Exception) -> ApiError:
    """Of the server, and not of the request."""
    return ApiError(describe(error), None, "server_error", 500)


def stopping() -> ApiError:
    return ApiError("the server is stopping", None, "server_stopping", 503)


def as_api_error(error: Exception, param: str | None = None) -> ApiError:
    """`param` is blamed if the error names no field."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, HTTPException):
        words, code = _OF_ROUTING.get(error.status_code, (error.detail, "invalid_value"))
        return ApiError(words, None, code, error.status_code)
    if isinstance(error, ContextLengthError):
        return ApiError(str(error), param, "context_length_exceeded")
    if isinstance(error, InvalidValueError | InvalidTypeError):
        return ApiError(str(error), error.field if isinstance(error, FieldError) else param)
    return failure(error)


@contextlib.contextmanager
def blaming(param: str) -> Iterator[None]:
    try:
        yield
    except (InvalidValueError, InvalidTypeError) as error:
        raise as_api_error(error, param) from None
