import threading
from collections.abc import Callable
from typing import Any

FUSION = "_fusion"  # the attribute in which a decoder keeps its State


class State:
    def __init__(self, own_forward: Callable[..., Any], enabled: bool) -> None:
        self.own_forward, self.enabled, self.lock = own_forward, enabled, threading.RLock()
        self.plan: Any = None
        self.last_refusal: str | None = None  # why the last call took the model's own code
