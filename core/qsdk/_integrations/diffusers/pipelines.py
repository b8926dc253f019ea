"""Lets a pipeline take a `qsdk.QuantizationConfig`, for all of its models. Importing this does it."""

from typing import Any

from diffusers.pipelines.pipeline_utils import DiffusionPipeline
from diffusers.quantizers import PipelineQuantizationConfig

from qsdk._integrations.patching import around
from qsdk._models.config import QuantizationConfig


@around(DiffusionPipeline, "from_pretrained")
def _load(original: Any, *arguments: Any, **options: Any) -> Any:
    if isinstance(config := options.get("quantization_config"), QuantizationConfig):
        options["quantization_config"] = PipelineQuantizationConfig("qsdk", config.to_dict())
    return original(*arguments, **options)
