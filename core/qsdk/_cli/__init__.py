"""The commands, one module each. The package qsdk_command lists them."""

import contextlib
import io
import os
import signal
import sys
import warnings
from collections.abc import Iterator

from qsdk._errors import QsdkError, describe, plain

STOP = getattr(signal, "SIGBREAK", signal.SIGTERM)  # on Windows, no other request to end reaches a program


@contextlib.contextmanager
def as_command() -> Iterator[None]:
    """A warning or a failure is one line."""
    signal.signal(STOP, lambda *_: sys.exit(143))  # unwinds, so that partial files are removed
    for stream in (stream for stream in (sys.stdout, sys.stderr) if isinstance(stream, io.TextIOWrapper)):
        # Windows gives files and pipes a code page, which lacks most of what a model may write.
        stream.reconfigure(encoding=stream.encoding if stream.isatty() else "utf-8", errors="backslashreplace")
    warnings.formatwarning = lambda message, *_: plain(f"warning: {message}\n")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        yield
    except Exception as error:
        if os.environ.get("QSDK_TRACEBACK"):
            raise
        words = str(error) if isinstance(error, OSError) else describe(error)
        hint = "" if isinstance(error, QsdkError | OSError) else " (QSDK_TRACEBACK=1 shows where)"
        sys.exit(plain(f"error: {words.strip()}{hint}"))
