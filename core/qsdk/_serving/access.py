"""Who may call the server."""

import hmac
import ipaddress
import re
from collections.abc import Sequence

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from qsdk._errors import InvalidValueError
from qsdk._serving.errors import ApiError

OPEN_PATHS = ("/health",)  # a probe has no key, and may use any name


class Access:
    def __init__(self, keys: Sequence[str], hosts: Sequence[str], origins: Sequence[str], loopback: bool) -> None:
        if not all(re.fullmatch("[!-~]+", key) for key in keys):
            raise InvalidValueError("an API key must be printable ASCII with no spaces, and not empty")
        self._keys, self._loopback = [key.encode() for key in keys], loopback
        self._hosts, self.origins = set(map(_host_name, hosts)), [each.lower().rstrip("/") for each in origins]
        for host in (host for host in hosts if "/" in host):
            raise InvalidValueError(f"an allowed host is a name such as llm.example.com, and not {host}")
        for origin in (each for each in self.origins if not re.fullmatch(r"\*|[\w+.-]+://[^/*]+", each)):
            raise InvalidValueError(f"an allowed origin is such as https://app.example.com, and not {origin}")

    def check_source(self, headers: Headers) -> None:
        if not self._takes_host(_host_name(headers.get("host", ""))):
            raise ApiError("the server does not answer to this name; see --allowed-host", None, "host_not_allowed")
        if "origin" in headers and not {headers["origin"], "*"}.intersection(self.origins):
            raise ApiError(
                "this web page may not call the server; see --allowed-origin", None, "origin_not_allowed", 403
            )

    def _takes_host(self, name: str) -> bool:
        """A web page can point a name of its own at any address. It cannot do that with an address, or guess a key."""
        if self._hosts & {name, "*"} or name == "localhost":
            return True
        try:
            return ipaddress.ip_address(name).is_loopback or not self._loopback
        except ValueError:
            return bool(self._keys) and not (self._loopback or self._hosts)

    def client(self, headers: Headers) -> int:
        """The number of its key."""
        scheme, _, given = headers.get("authorization", "").partition(" ")
        fits = [hmac.compare_digest(given.strip().encode(), key) for key in self._keys]
        if fits and not (scheme.lower() == "bearer" and any(fits)):
            raise ApiError(
                "the API key is missing or wrong; send Authorization: Bearer KEY", None, "invalid_api_key", 401
            )
        return fits.index(True) if fits else 0


def _host_name(host: str) -> str:
    return re.sub(r"^\[(.*)\](:\d+)?$|^([^:]*):\d+$", r"\1\3", host.lower())


class Gate:
    """Middleware, which refuses before any of a body is read."""

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app, self._access = app, access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            if scope["path"] not in OPEN_PATHS:
                self._access.check_source(headers := Headers(scope=scope))
                scope["state"]["client"] = self._access.client(headers)
        except ApiError as error:
            return await error.response()(scope, receive, send)
        return await self._app(scope, receive, send)
