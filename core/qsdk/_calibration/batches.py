"""The calls that calibration makes of a model."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from qsdk._compat.torch import pytree
from qsdk._errors import InvalidValueError, describe


class Batch(NamedTuple):
    arguments: tuple[Any, ...]
    options: dict[str, Any]

    def run(self, model: nn.Module) -> Any:
        """On copies of the tensors, since a model may write to its input."""
        device = next(model.parameters()).device
        arguments, options = pytree.tree_map_only(Tensor, lambda t: t.detach().to(device, copy=True), (*self,))
        try:
            return model(*arguments, **options)
        except Exception as error:
            raise InvalidValueError(f"the model failed on a calibration batch: {describe(error)}") from error


class Batches(NamedTuple):
    """The same rows in the same order, cut two ways."""

    whole: list[Batch]
    pieces: list[Batch]  # for a backward pass, which holds the activations of every layer at once
    enough: int | None = None  # if set, so many of the first `whole` are a fair sample, and this `part` of the rows
    part: float = 1


def as_given(items: Iterable[Any]) -> Batches:
    batches = [*map(_as_call, items)]
    return Batches(batches, batches)


def _as_call(item: Any) -> Batch:
    if isinstance(item, Mapping):
        return Batch((), {**item})
    return Batch((*item,) if isinstance(item, tuple | list) else (item,), {})


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    try:
        for module in modes:
            module.training = False
        yield
    finally:
        for module, training in modes.items():
            module.training = training
