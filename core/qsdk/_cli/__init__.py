"""The commands, one module each. The package qsdk_command lists them."""

import contextlib
import os
import signal
import sys
import warnings
from collections.abc import Iterator

from qsdk._errors import QsdkError, describe, plain


@contextlib.contextmanager
def as_command() -> Iterator[None]:
    """A warning or a failure is one line."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # unwinds, so that partial files are removed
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
