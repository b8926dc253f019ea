"""Faults that only reading all of a checkpoint finds."""

from collections.abc import Container

from qsdk._checkpoints.source import Checkpoint, Complain
from qsdk._checkpoints.stored import check_whole, read_json
from qsdk._checkpoints.unfinished import zeros_begin
from qsdk._errors import CheckpointError
from qsdk._progress import track
from qsdk._spec.format import FLOAT_DTYPES

_SETTINGS = ("tokenizer*.json", "*_config.json", "vocab.json", "special_tokens_map.json", "added_tokens.json")


def find_damage(checkpoint: Checkpoint, masks: Container[str], complain: Complain) -> None:
    """`masks` names the tensors in which an infinity has a meaning."""
    for layer in track(list(checkpoint.layers.values()), "Reading layers"):
        try:
            layer.load(checkpoint.dtype)
        except CheckpointError as error:
            complain(error)
    for name, tensor in checkpoint.dense.items():
        if tensor.dtype in FLOAT_DTYPES and not (values := tensor.read()).isfinite().all():
            if values.isnan().any():
                complain(tensor.error("holds NaN"))
            elif name not in masks:
                complain(tensor.error("holds an infinity"))
    for file in checkpoint.files:  # loading lets these zeros pass, since they could be the model's own
        size = file.stat().st_size
        if (zeros := size - zeros_begin(file)) >= max(4096, size // 100):
            complain(CheckpointError(f"{file} ends in {zeros} zero bytes, as an unfinished download does"))
    folder = checkpoint.where.parent
    for file in sorted({file for pattern in (*_SETTINGS, "tokenizer.model") for file in folder.glob(pattern)}):
        try:
            (read_json if file.suffix == ".json" else check_whole)(file)
        except CheckpointError as error:
            complain(error)
