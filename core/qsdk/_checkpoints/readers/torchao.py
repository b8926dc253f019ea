"""torchao's int8 and intx tensors: a signed byte for each code, described in the safetensors metadata."""

import torch
from torch import Tensor

from qsdk._checkpoints.layer import StoredLayer, Window
from qsdk._checkpoints.readers.integers import Words, integer_layer
from qsdk._checkpoints.settings import Settings
from qsdk._checkpoints.source import Source
from qsdk._checkpoints.stored import Stored, parse_json
from qsdk._spec.format import FLOAT_DTYPES, ceil_div
from qsdk._spec.packing import pack_bits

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
    block = data.get("block_size")
    if not (isinstance(block, list) and len(block) == 2 and all(type(side) is int and side > 0 for side in block)):
        raise data.invalid("block_size", block, "two positive integers")
    height, group_size = min(block[0], n), min(block[1], k)
    grid = (ceil_div(n, height), ceil_div(k, group_size))

    def per_block(tensor: Stored, *dtypes: torch.dtype) -> Stored:
        squeezed = tuple(side for side in grid if side > 1)  # some versions drop the dimensions of size 1
        return tensor.expect(squeezed if tensor.shape == squeezed else grid, *dtypes, because=f"block_size={block}")

    def per_output(values: Tensor) -> Tensor:
        return values.view(grid).repeat_interleave(height, 0)[:n]

    scales = per_block(source.take(f"{name}._weight_scale"), *FLOAT_DTYPES)
    listed = kind != "int8tensor" or "zero_point" in str(record.get("_tensor_data_names"))
    zeros = (source.take if listed else source.take_if_present)(f"{name}._weight_zero_point")
    half = 2 ** (bits - 1)

    def unsigned(tensor: Stored, values: Tensor) -> Tensor:
        if int(values.min()) < -half or int(values.max()) >= half:
            raise tensor.error(f"holds values outside the range of int{bits}")
        return values.view(torch.uint8) + half  # wraps round, as two's complement needs

    def read_words(window: Window) -> Words:
        values = codes.block(*window)
        return lambda rows: pack_bits(unsigned(codes, values[rows]), bits)

    def read_zeros() -> Tensor:
        assert zeros is not None
        return per_output(unsigned(zeros, per_block(zeros, torch.int8).read()))

    def read_scales(*place: slice) -> Tensor:
        return per_output(scales.read())[place]

    return integer_layer(
        codes, (n, k), bits, group_size, read_words, scales, read_scales, read_zeros if zeros else None
    )
