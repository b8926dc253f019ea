"""What the workers need to open the same checkpoint. It travels as the model's `quantization_config`."""

import dataclasses
from typing import Any

import torch

import qsdk
from qsdk_vllm.releases import UnsupportedError


@dataclasses.dataclass(frozen=True)
class Settings:
    checkpoint: str
    revision: str | None
    cache_dir: str | None
    quantize: str | dict[str, Any] | None  # a scheme, or the fields of a qsdk.QuantizationConfig
    activations: str

    def open(self, token: str | bool | None, dtype: torch.dtype | None = None) -> qsdk.CheckpointReader:
        """The token stays out of the settings, since they are written to a file."""
        quantize: Any = self.quantize
        if isinstance(quantize, dict):
            fields = [field.name for field in dataclasses.fields(qsdk.QuantizationConfig)]
            for name in quantize.keys() - fields:
                raise UnsupportedError(f"quantize has {name!r}, but takes only {', '.join(fields)}")
            quantize = qsdk.QuantizationConfig(**quantize)
        where = {"revision": self.revision, "cache_dir": self.cache_dir, "token": token}
        return qsdk.CheckpointReader(self.checkpoint, dtype, quantize=quantize, **where)
