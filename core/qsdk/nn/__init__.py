"""Layers that hold a quantized weight."""

from qsdk.nn._embedding import QuantizedEmbedding
from qsdk.nn._experts import QuantizedStack
from qsdk.nn._linear import QuantizedLinear

__all__ = ["QuantizedEmbedding", "QuantizedLinear", "QuantizedStack"]
