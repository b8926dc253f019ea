"""MLX's affine mode: W = code * scale + bias, with each row's codes as one bit stream."""

import dataclasses

import torch
from torch import Tensor

from qsdk._checkpoints.layer import StoredLayer, StoredStack, StoredWeight, Window, grouped_layer
from qsdk._checkpoints.readers.integers import Words
from qsdk._checkpoints.settings import Settings
from qsdk._checkpoints.source import Source
from qsdk._checkpoints.stored import Stored
from qsdk._errors import CheckpointError
from qsdk._spec.format import GroupedFormat, dtype_name

SUFFIXES = ("scales", "biases")
# mlx-lm changes the other tensors of some models as it converts them. It leaves those of these as they were.
_MODEL_TYPES = (
    "cohere2", "exaone4", "gemma", "gemma2", "gemma3_text", "glm4", "gpt_oss", "granite", "llama", "ministral3",
    "mistral", "mixtral", "olmo2", "olmo3", "olmoe", "phi", "phi3", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe",
    "seed_oss", "smollm3", "starcoder2",
)  # fmt: skip


def own_name(name: str) -> str:
    return name.replace(".switch_mlp.", ".experts.")


def read_layer(source: Source, name: str) -> StoredWeight:
    if source.model_type not in (None, *_MODEL_TYPES):
        raise CheckpointError(
            f"{source.where}: model_type is {source.model_type!r}, but of MLX's qsdk reads {', '.join(_MODEL_TYPES)}"
        )
    settings = source.settings
    if isinstance(own := settings.get(name.lower()), dict):
        settings = Settings(own, f"{settings.where}.{name}")
    settings.word("mode", among=("affine",), default="affine")
    bits, group_size = settings.integer("bits", among=range(2, 9)), settings.integer("group_size")
    codes = source.take(f"{name}.weight")
    *lead, words = codes.expect((None,) * (3 if len(codes.shape) == 3 else 2), torch.uint32).shape
    k, because = words * 32 // bits, f"{codes.name} of {list(codes.shape)} with bits={bits} and group_size={group_size}"
    if words * 32 % (bits * group_size):
        raise codes.error(
            f"has rows of {words} words, which is not whole groups at bits={bits}, group_size={group_size}"
        )
    scales = source.take_reals(f"{name}.scales", *lead, k // group_size, because=because)
    offsets = source.take(f"{name}.biases").expect(scales.shape, scales.dtype, because=because)
    format = GroupedFormat(
        shape=(lead[-1], k),
        scheme=f"mlx{bits}",
        bits=bits,
        group_size=group_size,
        scale_type=dtype_name(scales.dtype),
        offsets=True,
    )
    if len(lead) == 1:
        return _layer(format, codes, scales, offsets)

    def expert(index: int) -> StoredLayer:
        return _layer(format, codes.entry(index), scales.entry(index), offsets.entry(index))

    return StoredStack(dataclasses.replace(format, experts=lead[0]), expert, codes)


def _layer(format: GroupedFormat, codes: Stored, scales: Stored, offsets: Stored) -> StoredLayer:
    def read(window: Window) -> dict[str, Tensor | Words]:
        words = codes.block(window.rows, window.entries(32, format.bits)).view(torch.int32)
        place = (window.rows, window.entries(format.group_size))
        return {"codes": words, "scales": scales.block(*place), "offsets": offsets.block(*place)}

    return grouped_layer(format, codes, read)
