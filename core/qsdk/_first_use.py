"""Tells the layers above when the process first makes a quantized model. Until then qsdk patches no library."""

import threading
from collections.abc import Callable

_waiting: list[Callable[[], None]] = []
_lock = threading.RLock()
_is_announced = False


def on_first_use(call: Callable[[], None]) -> None:
    """At once, if that has passed."""
    if _is_announced:
        call()
    else:
        _waiting.append(call)


def announce_use() -> None:
    global _is_announced
    with _lock:  # another thread goes on only when all is in place
        _is_announced = True
        while _waiting:
            _waiting.pop(0)()
