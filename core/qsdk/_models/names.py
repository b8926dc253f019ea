from collections.abc import Mapping
from typing import Protocol

from torch import Tensor


class Names(Protocol):
    """What a model's library knows of the names in its files."""

    expected: dict[str, Tensor]  # the model's state
    ties: Mapping[str, str]  # from a tied weight to the one that it follows
    base: str  # what starts every name but those of a task's head
    ignored: set[str]  # patterns of tensors that a file may hold to no purpose

    def __call__(self, key: str) -> tuple[str, bool]:
        """The model's name for a file's tensor, and whether the library must first merge or split it."""

    def transposes(self, key: str) -> bool:
        """Whether a file may have this tensor under the model's own name, with its last two dimensions swapped."""

    def stacked(self, key: str) -> tuple[str, int | None] | None:
        """For one expert's matrix, if the library does no more than stack it: the stack's name in the model.

        Then 0 or 1 if it is the first or second half of that stack's outputs, or None if it is all of them.
        """
