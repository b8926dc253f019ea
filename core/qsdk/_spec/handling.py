"""How a weight is run, as opposed to what it means. None of this is saved."""

from typing import NamedTuple

from qsdk._errors import unknown

ACTIVATIONS = ("float", "int8", "exact")


def check_activations(activations: object) -> None:
    if activations not in ACTIVATIONS:
        raise unknown("activations", activations, ACTIVATIONS)


class VendorLayout(NamedTuple):
    """The tensors that a backend's `prepare` put in place of the spec's."""

    backend: str
    parts: tuple[tuple[str, tuple[int, ...], str], ...]  # name, shape, dtype
