"""NVIDIA ModelOpt's FP8 and NVFP4."""

from qsdk._checkpoints.layer import StoredLayer
from qsdk._checkpoints.readers.floats import FP8, fp4_layer, fp8_layer, positive, single
from qsdk._checkpoints.source import ACTIVATIONS, CACHE, Source

SUFFIXES = ("weight_scale", "weight_scale_2")
_ALGORITHMS = ("fp8", "fp8_per_channel_per_token", "nvfp4", "w4a16_nvfp4")


def read_layer(source: Source, name: str) -> StoredLayer:
    settings = source.settings
    if settings.get("kv_cache_scheme", "kv_cache_quant_algo"):
        source.left_as_floats.add(CACHE)
    if settings.word("quant_algo", among=(*_ALGORITHMS, "mixed_precision")) == "mixed_precision":
        settings = settings.entry("quantized_layers", name)
    algorithm = settings.word("quant_algo", among=_ALGORITHMS)
    if "a16" not in algorithm:
        source.left_as_floats.add(ACTIVATIONS)
    codes, scales = source.take(f"{name}.weight"), source.take(f"{name}.weight_scale")
    if "nvfp4" in algorithm:
        factor = positive(source.take(f"{name}.weight_scale_2"))
        return fp4_layer(codes, scales, settings.integer("group_size", default=16), factor)
    n, k = codes.expect((None, None), FP8).shape
    if algorithm == "fp8":
        return fp8_layer(codes, single(scales), (n, k))
    return fp8_layer(codes, scales.expect((n, 1) if len(scales.shape) == 2 else (n,)), (1, k))
