"""What a calibration has finished, in files, so that a run that was killed goes on where it stopped."""

import dataclasses
import hashlib
from collections.abc import Callable, Mapping
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from qsdk._compat.torch import pytree
from qsdk._files import staged

Record = dict[str, Tensor]


@dataclasses.dataclass(frozen=True)
class Journal:
    """A file's name has a digest of all that its contents depend on, so no other job can take it for its own."""

    folder: Path | None = None  # None keeps nothing
    digest: str = ""

    def given(self, *facts: object) -> "Journal":
        """For results that depend on these too: tensors, anything with a lasting `repr`, or trees of them."""
        if self.folder is None:
            return self
        digest = hashlib.sha256(self.digest.encode())
        for leaf in pytree.tree_leaves(facts):
            if isinstance(leaf, Tensor):
                digest.update(f"{leaf.dtype}{leaf.shape}".encode())
                digest.update(leaf.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
            else:
                digest.update(f"{leaf!r},".encode())
        return Journal(self.folder, digest.hexdigest()[:24])

    def has(self, name: object) -> bool:
        return self.folder is not None and self._file(name).exists()

    def read(self, name: object) -> Record | None:
        if not self.has(name):
            return None
        try:
            return safetensors.torch.load(self._file(name).read_bytes())  # Windows deletes no mapped file
        except safetensors.SafetensorError:  # a loss of power can leave it short
            return None

    def write(self, name: object, record: Mapping[str, Tensor]) -> None:
        if self.folder is not None:
            self.folder.mkdir(parents=True, exist_ok=True)
            with staged(self._file(name)) as draft:
                safetensors.torch.save_file({key: tensor.cpu().contiguous() for key, tensor in record.items()}, draft)

    def tensor(self, name: str, make: Callable[[], Tensor]) -> Tensor:
        if (record := self.read(name)) is None:
            self.write(name, record := {name: make()})
        return record[name]

    def _file(self, name: object) -> Path:
        assert self.folder
        return self.folder / f"{self.digest}-{name}.safetensors"
