"""Notices any change to what was read from some modules. It is asked for each token, so its loops all run in C."""

import operator
from itertools import chain
from typing import Any

from torch import Tensor, nn

from qsdk._compat.torch import TABLES, forward_hooks, hooks_ever_added, own_tables, version_of

_layout = operator.attrgetter("dtype", "nbytes")


class Watch:
    def __init__(self) -> None:
        self._watched: list[nn.Module] = []
        self._attributes: list[dict[str, Any]] = []  # of those modules
        self._entries: tuple[list[Any], list[str], list[Any]] = ([], [], [])  # table, key and value
        self._sized: list[Any] = []
        self._tensors: list[Tensor] = []
        self._floats: list[Tensor] = []
        self._frozen: list[Tensor] = []
        self._classes: set[Any] = set()
        self._seen: list[Any] = []

    def entry(self, table: dict[str, Any], key: str) -> Any:
        for column, value in zip(self._entries, (table, key, table.get(key)), strict=True):
            column.append(value)
        return table.get(key)

    def attribute(self, module: nn.Module, name: str) -> Any:
        """A child, a parameter or any other. None if there is none."""
        return self.entry(next((table for table in own_tables(module) if name in table), vars(module)), name)

    def module(self, module: nn.Module) -> None:
        """Its class and its hooks."""
        self._watched.append(module)
        self._attributes.append(vars(module))
        self._classes.add(type(module))
        for name, table in zip(TABLES, own_tables(module), strict=True):
            if table:
                self.entry(vars(module), name)
        if isinstance(module, nn.ModuleList):
            self._sized.append(module)

    def tensor(self, tensor: Tensor, frozen: bool = False) -> None:
        """Where it lies and, if it is `frozen`, whether it is written to."""
        self._tensors.append(tensor)
        self._floats += [tensor] * tensor.is_floating_point()
        self._frozen += [tensor] * (frozen and not tensor.is_inference())

    def _state(self) -> list[Any]:
        return [
            *map(type, self._watched), *(kind.forward for kind in self._classes), *map(len, self._sized),
            *map(Tensor.data_ptr, self._tensors), *map(version_of, self._frozen),
            *map(_layout, self._floats), *map(Tensor.is_contiguous, self._floats),
        ]  # fmt: skip

    def _hooks(self) -> list[int]:
        return [
            key for table in filter(None, chain.from_iterable(map(forward_hooks, self._attributes))) for key in table
        ]

    def start(self, idle_hooks: bool) -> None:
        """With `idle_hooks`, those that the modules have now do nothing, so it is no change if one goes."""
        self._hook_count, self._idle_hooks = hooks_ever_added(), idle_hooks
        self._seen, self._hooks_seen = self._state(), self._hooks()

    def has_no_new_hooks(self) -> bool:
        """On any module at all, since the last look."""
        return self._idle_hooks and self._hook_count == hooks_ever_added()

    def is_unchanged(self) -> bool:
        count, (tables, keys, values) = hooks_ever_added(), self._entries
        if not self.has_no_new_hooks() and self._hooks() != self._hooks_seen:
            return False
        self._hook_count = count
        return all(map(operator.is_, map(dict.get, tables, keys), values)) and self._state() == self._seen
