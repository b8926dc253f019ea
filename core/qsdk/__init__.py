"""Low-bit model weights, correct and fast on any hardware."""

from qsdk import _torch  # noqa: F401  first, since it decides how torch is imported

# isort: split
import qsdk.backend as backend
import qsdk.nn as nn
from qsdk import _migration  # noqa: F401
from qsdk._checkpoints.reading import read_checkpoint
from qsdk._dispatch.choice import FallbackWarning
from qsdk._dispatch.registry import list_backends
from qsdk._dispatch.selection import get_backend, set_backend, use_backend
from qsdk._engine.params import SamplingParams, StructuredOutputsParams
from qsdk._errors import QsdkError
from qsdk._export import export
from qsdk._export.reader import CheckpointReader
from qsdk._integrations import import_hooks as _import_hooks
from qsdk._integrations.dequantize_model import dequantize_model
from qsdk._llm import LLM
from qsdk._loading.explain import explain
from qsdk._loading.pretrained import load_pretrained
from qsdk._loading.quantize_model import quantize_model
from qsdk._models.config import QuantizationConfig
from qsdk._models.prepare import prepare
from qsdk._ops import dequantize, gemv, linear, matmul_4bit, matmul_experts
from qsdk._ops.quantizer import quantize
from qsdk._spec.joining import join, stack
from qsdk._spec.slicing import split
from qsdk._spec.weight import QuantizedWeight

__version__ = "0.2.0"

__all__ = [
    "LLM", "CheckpointReader", "FallbackWarning", "QsdkError", "QuantizationConfig", "QuantizedWeight",
    "SamplingParams", "StructuredOutputsParams", "backend", "dequantize", "dequantize_model", "explain", "export",
    "gemv", "get_backend", "join", "linear", "list_backends", "load_pretrained", "matmul_4bit", "matmul_experts", "nn",
    "prepare", "quantize", "quantize_model", "read_checkpoint", "set_backend", "split", "stack", "use_backend",
]  # fmt: skip

_import_hooks.install()
