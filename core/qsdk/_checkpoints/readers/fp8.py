"""FP8 in blocks, as DeepSeek and Qwen publish it, or with one scale for a tensor, as AutoFP8 wrote it."""

from qsdk._checkpoints.layer import StoredLayer
from qsdk._checkpoints.readers.floats import FP8, block_size, fp8_layer, grid_of, single
from qsdk._checkpoints.source import ACTIVATIONS, Source

SUFFIXES = ("weight_scale_inv", "weight_scale")


def read_layer(source: Source, name: str) -> StoredLayer:
    settings = source.settings
    settings.word("fmt", among=("e4m3",), default="e4m3")
    source.left_as_floats.add(ACTIVATIONS)
    codes = source.take(f"{name}.weight").expect((None, None), FP8)
    # Whatever its name suggests, it multiplies.
    scales = source.take_if_present(f"{name}.weight_scale") or source.take(f"{name}.weight_scale_inv")
    if settings.get("weight_block_size") is None:
        if len(scales.shape) > 1:
            raise scales.error(f"has shape {list(scales.shape)}, but {settings.where} lacks weight_block_size")
        return fp8_layer(codes, single(scales), (codes.shape[0], codes.shape[1]))
    block = block_size(settings, "weight_block_size")
    because = f"a weight of {list(codes.shape)} with weight_block_size={list(block)}"
    return fp8_layer(codes, scales.expect(grid_of(codes.shape, block), because=because), block)
