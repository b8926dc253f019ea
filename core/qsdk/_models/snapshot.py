"""Tells whether a model is still made of the same things. Its loops all run in C, so it is quick to ask."""

import operator
from itertools import chain
from typing import Any

from torch import Tensor, nn

from qsdk._compat.torch import contents_of, hooks_ever_added, writes_to

_layout = operator.attrgetter("dtype", "shape")


class Snapshot:
    """It keeps what it has seen alive."""

    def __init__(self, model: nn.Module) -> None:
        self._parts = list(model.modules())
        self._tensors = [*model.parameters(), *model.buffers()]
        self._floats = [tensor for tensor in self._tensors if tensor.is_floating_point()]
        self._objects, self._facts = self._objects_now(), self._facts_now()

    def is_unchanged(self) -> bool:
        objects = self._objects_now()
        same = len(objects) == len(self._objects) and all(map(operator.is_, objects, self._objects))
        return same and self._facts_now() == self._facts

    def glance(self) -> tuple[int, list[int]]:
        """Quicker still: it differs after a new hook on any module, or new data for one of the tensors."""
        return hooks_ever_added(), list(map(Tensor.data_ptr, self._tensors))

    def _objects_now(self) -> list[Any]:
        attributes = list(map(vars, self._parts))
        tables = chain(attributes, filter(None, chain.from_iterable(map(contents_of, attributes))))
        return [*map(type, self._parts), *chain.from_iterable(map(dict.values, tables))]

    def _facts_now(self) -> list[Any]:
        places = (*map(Tensor.data_ptr, self._tensors), *map(writes_to, self._tensors))
        return [*places, *map(_layout, self._floats), *map(Tensor.stride, self._floats)]
