"""Which layers hold the same packed tensors. They go to a device's own memory together, and so stay tied."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

moving = threading.RLock()


class Tie:
    """The layers that were given these very parameters. Each of them keeps it alive."""

    def __init__(self, key: tuple[int, ...]) -> None:
        self.key, self.layers = key, weakref.WeakSet[Any]()


_ties: weakref.WeakValueDictionary[tuple[int, ...], Tie] = weakref.WeakValueDictionary()


def key_of(parameters: Sequence[Tensor | None]) -> tuple[int, ...]:
    """It holds no reference, even a weak one, since torch cannot swap a tensor that has any."""
    return tuple(map(id, parameters))


def tie_of(layer: nn.Module, parameters: Sequence[Tensor | None]) -> Tie:
    with moving:
        tie = _ties.setdefault(key := key_of(parameters), Tie(key))
        tie.layers.add(layer)
        return tie
