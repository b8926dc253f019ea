"""torchao's int8 and intx tensors: a signed byte for each code, described in the safetensors metadata."""

from collections.abc import Callable

import torch
from torch import Tensor

from qsdk._checkpoints.layer import StoredLayer
from qsdk._checkpoints.readers.floats import block_size, by_output, grid_of
from qsdk._checkpoints.readers.integers import from_bytes, integer_layer, unsigned
from qsdk._checkpoints.settings import Settings
from qsdk._checkpoints.source import Source
from qsdk._checkpoints.stored import Stored, parse_json
from qsdk._spec.format import FLOAT_DTYPES

SUFFIXES = ("_weight_qdata", "_weight_scale", "_weight_zero_point")


def read_layer(source: Source, name: str) -> StoredLayer:
    codes = source.take(f"{name}._weight_qdata")
    where = f"{codes.file}: the metadata of {name}.weight"
    record = Settings(parse_json(str(source.metadata.get(f"{name}.weight", "{}")), where), where)
    kind, data = record.word("_type", among=("int8tensor", "intxunpackedtoint8tensor")), record.section("_data")
    for key in ("act_quant_kwargs", "activation_quantization"):
        if data.get(key):
            raise data.invalid(key, data.get(key), "only weight-only schemes")
    if pre_scale := source.take_if_present(f"{name}._weight_act_pre_scale"):
        raise pre_scale.error("rescales activations; qsdk reads only weight-only schemes")
    widths = [f"int{bits}" for bits in range(1, 9)]
    bits = 8 if kind == "int8tensor" else max(2, int(data.section("target_dtype").word("_data", among=widths)[3:]))
    n, k = codes.expect((None, None), torch.int8).shape
    block = block_size(data, "block_size")
    grid, because = grid_of((n, k), block), f"block_size={list(block)}"

    def per_block(tensor: Stored, *dtypes: torch.dtype) -> Callable[[slice, slice], Tensor]:
        squeezed = tuple(side for side in grid if side > 1)  # some versions drop the dimensions of size 1
        tensor.expect(squeezed if tensor.shape == squeezed else grid, *dtypes, because=because)
        return by_output(tensor, (n, k), block)

    scales = source.take(f"{name}._weight_scale")
    listed = kind != "int8tensor" or "zero_point" in str(record.get("_tensor_data_names"))
    zeros = (source.take if listed else source.take_if_present)(f"{name}._weight_zero_point")

    def read_zeros() -> Tensor:
        assert zeros is not None
        return unsigned(zeros, per_block(zeros, torch.int8)(slice(0, n), slice(0, grid[1])), bits)

    words, read_scales = from_bytes(codes, bits), per_block(scales, *FLOAT_DTYPES)
    return integer_layer(
        codes, (n, k), bits, min(block[1], k), words, scales, read_scales, read_zeros if zeros else None
    )
