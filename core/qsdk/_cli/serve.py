import contextlib
import signal
from typing import Annotated

import typer

from qsdk._cli.running import Loading, note, with_loading
from qsdk._errors import InvalidValueError, require


@with_loading
def serve(
    loading: Loading,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any that is free.")] = 8000,
    host: Annotated[str, typer.Option(help="There is no password: whoever reaches it may use it.")] = "127.0.0.1",
) -> None:
    """Serve a language model through OpenAI's API, quantizing it first if it is dense."""
    for package in ("fastapi", "uvicorn", "openai"):
        require(package, "serve", "serve")
    from qsdk import _serving

    loading.check_chats()
    if not hasattr(loading.words, "backend_tokenizer"):
        raise InvalidValueError(f"serve needs a tokenizer.json, which {loading.model} lacks; see --tokenizer")
    with _serving.listening(host, port) as listener:  # now, in case the port is taken
        service = loading.service()
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a script's background job starts out deaf to it
        note(f"{service.description}\nServing {loading.model} at {_serving.url_of(listener)}")
        with contextlib.suppress(KeyboardInterrupt):
            _serving.serve(_serving.Worker(service), loading.model, listener)
