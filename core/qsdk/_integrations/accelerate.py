import os
import shutil
import tempfile
import weakref
from pathlib import Path
from typing import Any

from torch import nn

from qsdk._compat.accelerate import hook_of


class OffloadFolder:
    """One model's own, so that two never read each other's weights. It goes when nothing refers to it."""

    def __init__(self, parent: str | os.PathLike[str] | None) -> None:
        if parent is not None:
            Path(parent).mkdir(parents=True, exist_ok=True)
        self.path = str(Path(tempfile.mkdtemp(prefix="qsdk-offload-", dir=parent)).resolve())
        weakref.finalize(self, shutil.rmtree, self.path, ignore_errors=True)

    def __deepcopy__(self, memo: Any) -> "OffloadFolder":
        return self


def is_offloaded(module: nn.Module) -> bool:
    return getattr(hook_of(module), "offload", False)


def open_offloaded_on_cpu(model: nn.Module) -> None:
    """accelerate has safetensors open offloaded files on the device, but that knows only the common ones."""
    for module in model.modules():
        files = getattr(getattr(hook_of(module), "weights_map", None), "dataset", None)
        if files is not None and hasattr(files, "device"):
            files.device = "cpu"
