"""What every reader is given, and what it gives back."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from qsdk._checkpoints.layer import StoredWeight
from qsdk._checkpoints.settings import Settings
from qsdk._checkpoints.stored import Stored
from qsdk._errors import CheckpointError
from qsdk._spec.format import FLOAT_DTYPES

ACTIVATIONS, CACHE = "activations", "the key-value cache"


@dataclass
class Source:
    """A checkpoint's tensors. A reader takes those of each quantized layer; what remains is dense."""

    where: Path
    tensors: dict[str, Stored]
    settings: Settings
    metadata: dict[str, Any]
    model_type: str | None = None
    warnings: list[str] = field(default_factory=list)
    left_as_floats: set[str] = field(default_factory=set)  # ACTIVATIONS or CACHE, if the scheme quantizes them too

    def take(self, name: str) -> Stored:
        if name not in self.tensors:
            raise CheckpointError(f"{self.where}: tensor {name} is missing")
        return self.tensors.pop(name)

    def take_reals(self, name: str, *shape: int | None, because: str = "") -> Stored:
        return self.take(name).expect(shape, *FLOAT_DTYPES, because=because)

    def take_if_present(self, name: str) -> Stored | None:
        return self.tensors.pop(name, None)


@dataclass
class Checkpoint:
    where: Path
    method: str  # "dense" if nothing is quantized
    config: dict[str, Any] | None  # transformers' config.json, less its quantization_config
    dtype: torch.dtype
    layers: dict[str, StoredWeight]  # by module name
    dense: dict[str, Stored]  # by parameter name
    files: list[Path]  # that hold the tensors
    warnings: list[str]
    unreadable: list[str] = field(default_factory=list)  # layers that were complained of
    name: str = ""  # the path or hub id that it was asked for by
    options: dict[str, Any] = field(default_factory=dict)  # that tell it from other weights of that name
    adapter: Path | None = None  # the folder of a peft adapter that goes on top
    base_record: Path | None = None  # the file that says how these weights were quantized under that adapter
    header: Settings | None = None  # the keys of a GGUF file
    calibration: dict[str, Any] = field(default_factory=dict)  # how qsdk calibrated it, as its config says
    left_as_floats: list[str] = field(default_factory=list)  # as in Source
    # For a dense tensor that is decoded from two of the file's own, those. The engine takes them as they are.
    halves: dict[str, dict[str, StoredWeight | Stored]] = field(default_factory=dict)

    @property
    def is_gguf(self) -> bool:
        return self.header is not None

    @property
    def file_bytes(self) -> int:
        return sum(file.stat().st_size for file in self.files)


Complain = Callable[[CheckpointError], None]  # `inspect` passes one that takes a note and goes on


def stop(problem: CheckpointError) -> None:
    raise problem
