"""A dense model that reads each block from its checkpoint as it runs, and so is never in memory whole."""

from typing import Any

import torch
from torch import Tensor, nn

from qsdk._checkpoints.source import Checkpoint
from qsdk._dispatch.selection import default_device
from qsdk._errors import require
from qsdk._export.contents import Contents
from qsdk._export.sources import lazily


class _Weights:
    def __init__(self, contents: Contents) -> None:
        self._dense, self._ties = contents.dense, contents.skeleton.all_tied_weights_keys

    def __getitem__(self, key: str) -> Tensor:
        return self._dense[key if key in self._dense else self._ties[key]].read()


def streamed(checkpoint: Checkpoint, dtype: torch.dtype) -> Any:
    """None if it is packed, or must be loaded to be put together."""
    if checkpoint.layers or checkpoint.adapter or not (contents := lazily(checkpoint, dtype)):
        return None
    model, device = contents.skeleton.eval(), default_device()
    for name, buffer in list(model.named_buffers(remove_duplicate=False)):
        owner, _, leaf = name.rpartition(".")
        setattr(model.get_submodule(owner), leaf, torch.empty_like(buffer, device=device))
    model.initialize_weights()  # as in loading, this fills the buffers that no checkpoint has
    for name, buffer in model.named_buffers():
        if name in contents.dense:
            buffer.copy_(contents.dense[name].read())
    # A block may read its parts' weights without calling them.
    blocks = {type(block).__name__ for own in model.modules() if isinstance(own, nn.ModuleList) for block in own}
    accelerate = require("accelerate", "measuring a model")
    return accelerate.cpu_offload(model, device, state_dict=_Weights(contents), preload_module_classes=list(blocks))
