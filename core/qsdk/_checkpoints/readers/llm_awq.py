"""llm-awq's state dict: AWQ's gemv_fast layout, with no settings at all."""

from qsdk._checkpoints.layer import StoredLayer
from qsdk._checkpoints.readers.awq import read_fast
from qsdk._checkpoints.source import Source

SUFFIXES = ("scaled_zeros", "qweight")


def read_layer(source: Source, name: str) -> StoredLayer:
    return read_fast(source, name, "scaled_zeros", group_size=None)
