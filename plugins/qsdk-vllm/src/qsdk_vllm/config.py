"""The quantization method that vLLM knows as qsdk. Every engine imports this, so it imports little."""

from typing import Any, Self

import torch
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

from qsdk_vllm import NAME
from qsdk_vllm.releases import UnsupportedError, checked_import


@register_quantization_config(NAME)
class QsdkConfig(QuantizationConfig):
    def __new__(cls) -> Self:
        checked_import("loader")  # here, since a worker gets this object by unpickling, and then looks for the loader
        return super().__new__(cls)

    def get_name(self) -> str:
        return NAME

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.float32, torch.float16, torch.bfloat16]

    @classmethod
    def get_min_capability(cls) -> int:
        return 0  # a backend declines what its device cannot run

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        if "settings" not in config:
            raise UnsupportedError("only the main model can be one of qsdk's; a draft must be one that vLLM reads")
        return cls()

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        """The same for every layer of a kind. Which of them are packed shows when they are loaded."""
        return checked_import("loader").method_for(layer)
