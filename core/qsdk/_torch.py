"""Imports torch, with its out-of-tree device extensions each under a guard.

torch loads them itself, and fails to import if one does. That would leave `qsdk doctor` unable to say why.
"""

import importlib
import os
import sys
import warnings
from importlib import metadata

_SWITCH = "TORCH_DEVICE_BACKEND_AUTOLOAD"


def _import_torch() -> None:
    if "torch" in sys.modules or _SWITCH in os.environ:
        return
    extensions = metadata.entry_points(group="torch.backends")
    if not extensions:
        return
    os.environ[_SWITCH] = "0"
    try:
        importlib.import_module("torch")
        for extension in extensions:
            try:
                extension.load()()
            except Exception as error:
                warnings.warn(f"torch's device extension {extension.name} failed to load: {error}", stacklevel=1)
    finally:
        os.environ.pop(_SWITCH, None)


_import_torch()
