"""Runs the decoder of a transformers model as fused steps, whenever that is provably the same function."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import nn

from qsdk._compat.transformers import DECODERS, is_library_class
from qsdk._integrations.fusing.state import FUSION, State
from qsdk._integrations.patching import around, having

_own_forwards: dict[type, Any] = {}


class Fusion(State):
    """Making one amends the decoder's class. A copy or a pickle of it starts afresh."""

    def __init__(self, kind: type, enabled: bool) -> None:
        if kind not in _own_forwards:
            from qsdk._integrations.fusing.calling import forward  # it imports transformers

            _own_forwards[kind] = vars(kind)["forward"]
            around(kind, "forward")(forward)
        super().__init__(_own_forwards[kind], enabled)
        self._kind = kind

    def __reduce__(self) -> tuple[Any, ...]:
        return Fusion, (self._kind, self.enabled)


def decoders(model: nn.Module) -> dict[str, Any]:
    return {name: m for name, m in model.named_modules() if type(m).__name__ in DECODERS and is_library_class(type(m))}


def set_fusing(model: nn.Module, enabled: bool) -> None:
    for decoder in decoders(model).values():
        vars(decoder)[FUSION] = Fusion(type(decoder), enabled)


@contextlib.contextmanager
def fusing(model: nn.Module, enabled: bool) -> Iterator[None]:
    """`set_fusing`, for a while."""
    with contextlib.ExitStack() as stack:
        for decoder in decoders(model).values():
            stack.enter_context(having(decoder, **{FUSION: Fusion(type(decoder), enabled)}))
        yield


def forget_plans(model: nn.Module, for_good: bool = False) -> None:
    """A plan keeps its weights alive until the next call finds that they were replaced."""
    for decoder in decoders(model).values():
        if fusion := (vars(decoder).pop if for_good else vars(decoder).get)(FUSION, None):
            fusion.plan = None
