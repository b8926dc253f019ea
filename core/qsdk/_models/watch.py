"""Notices any change to what was read from some modules. It is asked for each token, so its loops all run in C."""

import itertools
import operator
from typing import Any

from torch import Tensor, nn

from qsdk._compat.torch import TABLES, forward_hooks, own_tables, version_of

_layout = operator.attrgetter("dtype", "nbytes")


class Watch:
    def __init__(self) -> None:
        self._modules: list[nn.Module] = []
        self._attributes: list[dict[str, Any]] = []  # of those modules
        self._entries: tuple[list[Any], list[str], list[Any]] = ([], [], [])  # table, key and value
        self._sized: list[Any] = []
        self._tensors: list[Tensor] = []
        self._floats: list[Tensor] = []
        self._frozen: list[Tensor] = []
        self._classes: set[type] = set()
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
        self._modules.append(module)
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
            *map(type, self._modules), *(kind.forward for kind in self._classes), *map(len, self._sized),
            *itertools.chain.from_iterable(filter(None, itertools.chain.from_iterable(map(forward_hooks, self._attributes)))),
            *map(Tensor.data_ptr, self._tensors), *map(version_of, self._frozen),
            *map(_layout, self._floats), *map(Tensor.is_contiguous, self._floats),
        ]  # fmt: skip

    def start(self) -> None:
        self._seen = self._state()

    def is_unchanged(self) -> bool:
        tables, keys, values = self._entries
        return all(map(operator.is_, map(dict.get, tables, keys), values)) and self._state() == self._seen
