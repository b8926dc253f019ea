import contextlib
import functools
import secrets
import signal
from typing import Annotated

import typer

from qsdk._cli import STOP
from qsdk._cli.running import Loading, note, with_loading
from qsdk._errors import InvalidValueError, require

_KEY = "What clients must send as their API key. It may be repeated. [default: none on loopback; else one is made]"
_NAME = "The model's name in requests. It may be repeated. [default: MODEL]"
_HOSTS = "A further name by which clients reach the server, such as a proxy's. It may be repeated, or be *."
_ORIGINS = "A web page's origin that may call it, such as https://app.example.com. It may be repeated, or be *."
_WAIT = "Seconds that running answers get after SIGTERM, or Ctrl-Break on Windows."


@functools.partial(with_loading, serving=True)
def serve(
    loading: Loading,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any that is free.")] = 8000,
    host: Annotated[str, typer.Option(help="0.0.0.0 opens it to other machines.")] = "127.0.0.1",
    api_key: Annotated[list[str] | None, typer.Option(envvar="QSDK_API_KEY", help=_KEY)] = None,
    no_api_key: Annotated[bool, typer.Option("--no-api-key", help="Serve other machines with no key.")] = False,
    served_model_name: Annotated[list[str] | None, typer.Option(help=_NAME)] = None,
    allowed_host: Annotated[list[str] | None, typer.Option(help=_HOSTS)] = None,
    allowed_origin: Annotated[list[str] | None, typer.Option(help=_ORIGINS)] = None,
    shutdown_timeout: Annotated[float, typer.Option(min=0, max=3600, help=_WAIT)] = 6,
) -> None:
    """Serve a language model or an embedding model through OpenAI's API, quantizing it first if it is dense."""
    for package in ("fastapi", "uvicorn", "prometheus_client"):
        require(package, "serve", "serve")
    from qsdk import _serving

    keys, names = list(api_key or ()), served_model_name or [loading.model]
    if keys and no_api_key:
        raise InvalidValueError("there is a key, from --api-key or QSDK_API_KEY, and also --no-api-key; leave one out")
    with _serving.listening(host, port) as listener:  # now, in case the port is taken
        makes_key = not (keys or no_api_key or _serving.is_loopback(listener))
        keys += [f"sk-{secrets.token_hex(24)}"] * makes_key
        access = _serving.Access(keys, allowed_host or [], allowed_origin or [], _serving.is_loopback(listener))
        model = loading.embedder() if loading.pooling else loading.service()
        server = _serving.Server(model, names, access, listener, note)
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a script's background job starts out deaf to it
        signal.signal(STOP, lambda *_: server.stop(shutdown_timeout))
        note(model.description + f"\nAPI key, made for this run: {keys[0] if keys else ''}" * makes_key)
        with contextlib.suppress(KeyboardInterrupt):
            note(f"Serving {names[0]} at {_serving.url_of(listener)}")
            server.run()
