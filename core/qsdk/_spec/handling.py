"""How a weight is run, as opposed to what it means. None of this is saved."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from qsdk._errors import unknown

# From a backend's name to its `unprepare`. Dispatch sets this, since nothing here knows of a backend.
find_unprepare: Callable[[str], Callable[[Any], Mapping[str, Any]]]


ACTIVATIONS = ("float", "int8", "exact")


def check_activations(activations: object) -> None:
    if activations not in ACTIVATIONS:
        raise unknown("activations", activations, ACTIVATIONS)


class VendorLayout(NamedTuple):
    """The tensors that a backend's `prepare` put in place of the spec's."""

    backend: str
    parts: tuple[tuple[str, tuple[int, ...], str], ...]  # name, shape, dtype


@dataclass(frozen=True, kw_only=True)
class Handling:
    layout: VendorLayout | None = None
    # "int8": the caller allows a product to quantize its input. "exact": it refuses even a declared rounding.
    activations: str = "float"
