"""Tensors that stay in their files' pages. They need no time to load, and processes share them.

The system reads a page when it is first used, and may drop it again, so a model may be larger than the memory.
"""

import dataclasses
import mmap
import os
import threading
import warnings
import weakref
from pathlib import Path

import torch

from qsdk._checkpoints.layer import StoredLayer, StoredWeight
from qsdk._checkpoints.stored import Stored
from qsdk._errors import CheckpointError


class _File:
    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self.as_mapped = self.state()
        # A mapping that could be written to would count as the process's own memory, all of it at once.
        memory = mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_READ)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given buffer is not writable")
            self.bytes = torch.frombuffer(memory, dtype=torch.uint8)

    def state(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns


class MappedFiles:
    def __init__(self) -> None:
        self._files: dict[Path, _File] = {}
        self._lock = threading.Lock()

    def tensor(self, stored: Stored) -> Stored:
        """Reading the result maps it, if it can be."""
        if stored.offset is None or stored.offset % stored.dtype.itemsize or not stored.nbytes:
            return stored
        with self._lock:
            if stored.file not in self._files:
                self._files[stored.file] = _File(stored.file)
        data = self._files[stored.file].bytes[stored.offset : stored.offset + stored.nbytes]
        return dataclasses.replace(stored, read=lambda: data.view(stored.dtype).view(stored.shape))

    def layer(self, layer: StoredWeight) -> StoredWeight:
        """The result may only be loaded whole."""
        if not (parts := layer.parts):
            return layer
        return StoredLayer(layer.format, lambda _: {n: self.tensor(t).read() for n, t in parts.items()}, layer.origin)

    def check_unchanged(self) -> None:
        """A file may be deleted or replaced. But what is written into it would show in the weights."""
        for path, file in self._files.items():
            if file.state() != file.as_mapped:
                raise CheckpointError(f"{path} was written to while its model ran; load it again")
