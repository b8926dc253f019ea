"""bitsandbytes' NF4 and FP4, in blocks of the flattened weight with the high nibble first, and its LLM.int8()."""

import dataclasses
import math
from collections.abc import Callable

import torch
from torch import Tensor

from qsdk._checkpoints.layer import StoredLayer, Window, grouped_layer
from qsdk._checkpoints.readers.integers import Words, from_bytes, integer_layer
from qsdk._checkpoints.settings import Settings
from qsdk._checkpoints.source import ACTIVATIONS, Source
from qsdk._checkpoints.stored import parse_json
from qsdk._spec.format import GroupedFormat
from qsdk._spec.packing import ceil_div, pack_bits, unpack_bytes

_STATES = {f"weight.quant_state.bitsandbytes__{kind}": kind for kind in ("nf4", "fp4")}
_NESTED = ("weight.nested_absmax", "weight.nested_quant_map")
SUFFIXES = ("weight.absmax", "weight.quant_map", *_STATES, *_NESTED, "SCB", "weight_format")


def read_layer(source: Source, name: str) -> StoredLayer:
    if f"{name}.SCB" in source.tensors or f"{name}.weight_format" in source.tensors:
        return _read_int8(source, name)
    suffix = next((suffix for suffix in _STATES if f"{name}.{suffix}" in source.tensors), next(iter(_STATES)))
    record = source.take(f"{name}.{suffix}").expect((None,), torch.uint8)
    where = f"{record.file}: tensor {record.name}"
    state, kind = Settings(parse_json(record.read().numpy().tobytes(), where), where), _STATES[suffix]
    if (stated := source.settings.word("bnb_4bit_quant_type", among=("nf4", "fp4"), default=kind)) != kind:
        raise record.error(f"holds {kind}, but the config's bnb_4bit_quant_type is {stated}")
    shape, block = state.get("shape"), state.integer("blocksize")
    if not (isinstance(shape, list) and len(shape) == 2 and all(type(side) is int and side > 0 for side in shape)):
        raise state.invalid("shape", shape, "two positive integers")
    n, k = shape
    codes = source.take(f"{name}.weight")
    if codes.nbytes != ceil_div(n * k, 2):
        raise codes.error(
            f"has {codes.nbytes} bytes, but the shape {shape} in {record.name} needs {ceil_div(n * k, 2)}"
        )
    table = source.take_reals(f"{name}.weight.quant_map", 16)
    read_scales = _scales(source, name, state, ceil_div(n * k, block))
    # Where blocks cross rows, a group is the longest run that always lies within one block.
    group_size = math.gcd(k, block)
    format = GroupedFormat(
        shape=(n, k),
        scheme={"fp4": "bnb-fp4"}.get(kind, kind),
        bits=4,
        group_size=group_size,
        scale_type="float32",
        table=True,
    )

    def read(window: Window) -> dict[str, Tensor | Words]:
        first, last = window.rows.start * k, window.rows.stop * k  # in the flattened weight
        if k % 8 == 0:
            data = codes.as_bytes(n, k // 2).block(window.rows, window.entries(2))
        else:
            data = codes.as_bytes(codes.nbytes).block(slice(first // 2, ceil_div(last, 2)))
        scales = read_scales(slice(first // block, ceil_div(last, block)))

        def words(rows: slice) -> Tensor:
            run = data[rows] if k % 8 == 0 else data[rows.start * k // 2 : ceil_div(rows.stop * k, 2)]
            low_first = run >> 4 | run << 4
            if k % 8 == 0:
                return low_first.view(torch.int32)
            return pack_bits(unpack_bytes(low_first, 4)[: (rows.stop - rows.start) * k].view(-1, k), 4)

        def group_scales(rows: slice) -> Tensor:
            starts = torch.arange(first + rows.start * k, first + rows.stop * k, group_size, device="cpu")
            return scales[starts.view(-1, k // group_size)[:, window.entries(group_size)] // block - first // block]

        return {"codes": words, "scales": group_scales, "table": table.read()}

    return grouped_layer(format, codes, read)


def _read_int8(source: Source, name: str) -> StoredLayer:
    n, k = (codes := source.take(f"{name}.weight")).expect((None, None), torch.int8).shape
    peaks, layout = source.take_reals(f"{name}.SCB", n), source.take_if_present(f"{name}.weight_format")
    if layout and layout.read().any():
        raise layout.error("says that the codes are in a GPU's tiles; qsdk reads 0, which is row by row")
    source.left_as_floats.add(ACTIVATIONS)

    def read_scales(outputs: slice, _: slice) -> Tensor:
        return peaks.block(outputs).float()[:, None] / 127

    scales = dataclasses.replace(peaks, dtype=torch.float32)
    return integer_layer(codes, (n, k), 8, k, from_bytes(codes, 8), scales, read_scales)


def _scales(source: Source, name: str, state: Settings, blocks: int) -> Callable[[slice], Tensor]:
    because = f"blocksize={state.get('blocksize')}"
    if state.get("nested_blocksize") is None:
        return source.take_reals(f"{name}.weight.absmax", blocks, because=because).block
    nested_block, offset = state.integer("nested_blocksize"), state.real("nested_offset")
    codes = source.take(f"{name}.weight.absmax").expect((blocks,), torch.uint8, because=because)
    table = source.take_reals(f"{name}.weight.nested_quant_map", 256)
    scales = source.take_reals(f"{name}.weight.nested_absmax", ceil_div(blocks, nested_block))

    def read(span: slice) -> Tensor:
        owners = torch.arange(span.start, span.stop, device="cpu") // nested_block
        return table.read().float()[codes.block(span).long()] * scales.read().float()[owners] + offset

    return read
