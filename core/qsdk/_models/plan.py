"""A plan says where each of a model's weights comes from, and what it becomes. Making one changes nothing."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from qsdk._checkpoints.layer import StoredWeight
from qsdk._checkpoints.stored import Stored
from qsdk._ops.quantizer import quantize_as
from qsdk._spec.format import Format
from qsdk._spec.state import marker_name
from qsdk._spec.weight import QuantizedWeight
from qsdk.nn._packed import CHECKPOINT, UNREPEATABLE, Origin


class Recipe(NamedTuple):
    """All that it takes to make the same packed weight from the dense one again."""

    scheme: str
    group_size: int | None
    symmetric: bool
    dtype: str  # that the dense weight had


class Choice(NamedTuple):
    """For a budget."""

    format: Format
    nbytes: int  # in the file that it goes into


@dataclass(frozen=True, eq=False)
class Step:
    """One packed weight."""

    layers: tuple[str, ...]  # that share it; a stack of experts takes the name of its dense parameter
    format: Format
    dtype: torch.dtype
    source: StoredWeight | None = None  # None: the dense weight is quantized
    transposed: bool = False  # the dense weight is [K, N]
    adds_bias: bool = False  # the checkpoint has a bias that the model's config does not
    pinned: bool = False  # its format was asked for by name, so a budget may not change it
    choices: tuple[Choice, ...] = ()  # the smallest first, if its file holds only some formats
    bound: str = ""  # steps that have the same take the same one of their choices
    recipe: Recipe | None = None  # of the whole weight, if it is plain rounding
    packer: Callable[[Tensor, Format], QuantizedWeight] = quantize_as  # is given the dense weight, as [N, K]

    @property
    def origin(self) -> Origin:
        return self.recipe._asdict() if self.recipe else CHECKPOINT if self.source else UNREPEATABLE

    @property
    def keys(self) -> list[str]:
        """The names of the dense weight."""
        return [marker_name(layer, self.format) for layer in self.layers]


class Dense(NamedTuple):
    """A checkpoint's tensor that is not packed."""

    tensor: Stored
    key: str  # the model's name for it
    converted: bool  # the model's library must first merge or split it


@dataclass(frozen=True)
class Plan:
    steps: tuple[Step, ...]
    skipped: Mapping[str, str] = field(default_factory=dict)  # why each of these layers is not packed
    dense: Mapping[str, Dense] = field(default_factory=dict)  # by the checkpoint's name
    made_anew: frozenset[str] = frozenset()  # parameters that the checkpoint has only in another shape
    other_bytes: int = 0  # that its file needs beside the steps' weights
    into_safetensors: bool = True  # then the bytes of the dense tensors and of the header are yet to be added

    @property
    def stored(self) -> dict[str, Stored]:
        """The dense tensors that the model takes as they are, by its names for them."""
        return {entry.key: entry.tensor for entry in self.dense.values() if not entry.converted}
