"""The contents of a checkpoint or of a model, with as little of a checkpoint read as may be."""

from typing import Any

import torch

from qsdk._checkpoints.source import Checkpoint
from qsdk._export.adapters import with_lora
from qsdk._export.contents import Contents, from_checkpoint
from qsdk._export.in_memory import from_model
from qsdk._loading.pretrained import load_checkpoint


def lazily(checkpoint: Checkpoint, dtype: torch.dtype | None) -> Contents | None:
    """None if the model must be loaded."""
    return None if checkpoint.base_record else from_checkpoint(checkpoint, dtype)


def as_it_is(source: Any, dtype: torch.dtype | None) -> Contents:
    """With its adapter merged."""
    if isinstance(source, Checkpoint):
        contents = lazily(source, dtype)
        if contents and (contents := with_lora(contents, source.adapter) if source.adapter else contents):
            return contents
        source = load_checkpoint(source, dtype, "cpu")[0]
    return from_model(source, dtype)
