"""From a packed weight to ggml's blocks, with every value as it was. The reader's description is run backwards."""

import functools
from collections.abc import Callable, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from qsdk._checkpoints.readers.gguf.blocks import BLOCKS, Block
from qsdk._checkpoints.readers.gguf.moving import write_codes
from qsdk._errors import warn
from qsdk._export.plain import NoExactForm, Plain, as_bytes, check_table
from qsdk._spec.format import Format, GroupedFormat
from qsdk._spec.packing import TILE, ceil_div, pack_bits, unpack_bytes, untile
from qsdk._spec.weight import QuantizedWeight

_NUMBERS = {block.name: number for number, block in BLOCKS.items()}
_SLAB_WEIGHTS = 2**22
_REALS = ("scales", "offsets")
_ROUNDED = "a few scales, thousands of times smaller than their weight's largest, were rounded to fit float16"


def block_type(format: Format, zeros: Callable[[], Tensor]) -> int:
    """The smallest that holds it. A zero point of its own for each group is taken from its codes, which widens them."""
    if not isinstance(format, GroupedFormat):
        raise NoExactForm("that has no codebooks")
    for number, block in BLOCKS.items():
        if block.type.has_layout_of(format) and (
            block.type.lattice or not block.type.table or format.scheme == block.name.lower()
        ):
            return number
    if format.float_codes:
        raise NoExactForm("that has no 8-bit floats")
    if format.group_size % 32 and format.group_size < format.shape[1]:
        raise NoExactForm(f"its groups have {format.group_size} columns, and not a multiple of 32")
    if format.table and format.scheme in ("iq4_nl", "mxfp4"):
        return _NUMBERS[format.scheme.upper()]
    if format.table:
        raise NoExactForm("the only tables there are those of iq4_nl and mxfp4")
    least, most = map(int, zeros().aminmax()) if format.zeros else (format.zero_point,) * 2
    for block in (
        BLOCKS[_NUMBERS[name]] for name in (("Q4_1", "Q5_1") if format.offsets else ("Q4_0", "Q5_0", "Q8_0"))
    ):
        zero = block.type.zero_point
        if most <= zero and 2**format.bits - least + zero <= 2**block.type.bits:
            return _NUMBERS[block.name]
    raise NoExactForm("with offsets a code has at most 5 bits there, and less its zero point at most 8")


def to_blocks(weight: QuantizedWeight, number: int) -> Tensor:
    """Bytes [N, those of a row]."""
    block, (n, k), format = BLOCKS[number], weight.format.shape, weight.format
    assert isinstance(format, GroupedFormat)
    if block.type.table:
        check_table(weight, block.type.table)
    count = k // block.type.values
    out, direct = (
        torch.empty(n, count * block.type.size, dtype=torch.uint8, device="cpu"),
        block.type.has_layout_of(format),
    )
    if block.type.values > 32 and format.permuted:
        raise NoExactForm("its columns are in another order than its blocks")
    peaks = {name: _peak(weight, name) for name in format.parts if name in _REALS and not direct}
    for rows, slab in weight.slabs(_SLAB_WEIGHTS):
        height = rows.stop - rows.start
        if direct and not format.permuted:
            parts = {name: untile(slab.part(name), height) for name, part in format.parts.items() if part.rows}
            _check_narrow(parts, block)
        else:
            parts = _in_runs(Plain(slab, 32), block, peaks)
        shape = ceil_div(height, TILE), count * ceil_div(block.type.size, 4), TILE
        words = torch.empty(shape, dtype=torch.int32, device="cpu")
        write_codes(_side_by_side(parts, count), _inverse(block), words)
        out[rows] = as_bytes(untile(words, height)).unflatten(1, (count, -1))[..., : block.type.size].flatten(1)
    return out


def _check_narrow(parts: Mapping[str, Tensor], block: Block) -> None:
    """The spec gives a group's factor a whole byte, and a block has fewer bits for it."""
    if not block.type.narrow or block.type.lattice:
        return
    least, most = block.type.narrow
    for name in parts.keys() & _REALS:
        if parts[name].min() < least or parts[name].max() > most:
            raise NoExactForm(f"the {name} of {block.name} go only from {least} to {most}")


def _peak(weight: QuantizedWeight, name: str) -> float:
    return max(Plain(slab, 32).reals(name).abs().max().item() for _, slab in weight.slabs(_SLAB_WEIGHTS))


def _in_runs(plain: Plain, block: Block, peaks: Mapping[str, float]) -> dict[str, Tensor]:
    """The parts that a block type of 32 has."""
    format, bits, zero = plain.format, block.type.bits, block.type.zero_point
    if format.zeros or (format.bits, format.zero_point) != (bits, zero):
        words = pack_bits(plain.codes() + (zero - plain.zeros()).repeat_interleave(32, 1), bits)
    else:
        words = plain.words()
    if block.name == "MXFP4":
        return {"codes": words, "scales": plain.stored("scales")}
    names = [name for name in format.parts if name in _REALS]
    return {"codes": words} | {name: _in_float16(name, plain.reals(name), peaks.get(name, 0)) for name in names}


def _in_float16(name: str, values: Tensor, peak: float) -> Tensor:
    """Trained models have a few dead rows, whose scales are below what float16 holds whole. Those alone may round."""
    halves = values.half()
    if len(moved := values[halves.float() != values].abs()):
        if moved.max() >= min(2.0**-14, peak / 64):
            raise NoExactForm(f"its {name} are float16, which does not hold {moved.max().item():.9g}")
        warn(_ROUNDED)
    return halves


def _side_by_side(parts: Mapping[str, Tensor], blocks: int) -> Tensor:
    """[N, length] each -> bytes [N, blocks, those of all parts]."""
    return torch.cat([as_bytes(parts[name]).unflatten(1, (blocks, -1)) for name in sorted(parts)], 2)


@functools.cache
def _inverse(block: Block) -> Callable[[Tensor], Tensor]:
    """From parts side by side to a block's words. Setting one bit of a block at a time shows where to find each."""
    count = 8 * block.type.size
    single = F.pad(pack_bits(torch.eye(count, device="cpu"), 1).view(torch.uint8)[:, : block.type.size], (0, 0, 0, 1))
    parts = {"codes": block.words(single[:, None])}
    parts |= {name: values.flatten(1) for name, values in block.factors(single[:, None]).items()}
    bits = unpack_bytes(_side_by_side(parts, 1)[:, 0], 1)
    changed = bits[:-1] ^ bits[-1]
    alone = changed * (changed.sum(0) == 1)
    assert alone.any(1).all(), block.name
    places = alone.argmax(1)
    return lambda data: pack_bits(unpack_bytes(data, 1)[..., places] ^ bits[-1, places], 1).flatten(1)
