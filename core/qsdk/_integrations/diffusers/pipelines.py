"""Lets a pipeline take a `qsdk.QuantizationConfig`, for all of its models. Importing this does it."""

from typing import Any

from diffusers.pipelines.pipeline_utils import DiffusionPipeline
from diffusers.quantizers import PipelineQuantizationConfig
from torch import nn

from qsdk._errors import InvalidValueError
from qsdk._integrations.patching import around
from qsdk._models.choosing import matches_any
from qsdk._models.config import LoosePattern, QuantizationConfig


@around(DiffusionPipeline, "from_pretrained")
def _load(original: Any, *arguments: Any, **options: Any) -> Any:
    if not isinstance(config := options.get("quantization_config"), QuantizationConfig):
        return original(*arguments, **options)
    skip = config.skip and list(map(LoosePattern, config.skip))  # each may name a layer of only one of the models
    options["quantization_config"] = PipelineQuantizationConfig("qsdk", config.to_dict() | {"skip": skip})
    pipeline = original(*arguments, **options)
    models = [part for part in pipeline.components.values() if isinstance(part, nn.Module)]
    for pattern in config.skip or ():
        if not any(matches_any(model, pattern) for model in models):
            raise InvalidValueError(f"skip names {pattern!r}, but no model of the pipeline has such a module")
    return pipeline
