"""compressed-tensors: integers that are packed or a byte each, FP8, and the two FP4 formats."""

import functools
import re
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from qsdk._checkpoints.layer import StoredLayer
from qsdk._checkpoints.readers.floats import FP8, Block, block_size, by_output, fp4_layer, fp8_layer, grid_of, positive
from qsdk._checkpoints.readers.integers import along_k, from_bytes, integer_layer, unsigned
from qsdk._checkpoints.settings import Settings
from qsdk._checkpoints.source import ACTIVATIONS, CACHE, Source
from qsdk._checkpoints.stored import Stored
from qsdk._spec.format import FLOAT_DTYPES, MAX_SIDE
from qsdk._spec.packing import ceil_div, unpack_bits

SUFFIXES = ("weight_packed", "weight_scale", "weight_shape", "weight_zero_point", "weight_g_idx", "weight_global_scale")
_PACKED, _BYTES, _FP8, _MXFP4, _NVFP4 = (
    f"{kind}-quantized" for kind in ("pack", "int", "float", "mxfp4-pack", "nvfp4-pack")
)
_FORMATS = (_PACKED, _BYTES, _FP8, _MXFP4, _NVFP4, "naive-quantized", "mixed-precision")
_ROW, _TENSOR = (1, MAX_SIDE), (MAX_SIDE, MAX_SIDE)


class _Scheme(NamedTuple):
    format: str
    bits: int
    block: Block
    symmetric: bool = True
    activations: bool = False  # they are quantized too

    def __str__(self) -> str:
        height, width = (-1 if side == MAX_SIDE else side for side in self.block)
        size = f"group_size={width}" if abs(height) == 1 else f"block_structure={[height, width]}"
        return f"{self.format}, num_bits={self.bits}, {size}, symmetric={self.symmetric}"


_PRESETS = {
    "W8A8": _Scheme(_BYTES, 8, _ROW, activations=True),
    "FP8": _Scheme(_FP8, 8, _TENSOR, activations=True),
    "FP8_DYNAMIC": _Scheme(_FP8, 8, _ROW, activations=True),
    "FP8_BLOCK": _Scheme(_FP8, 8, (128, 128), activations=True),
    "MXFP4A16": _Scheme(_MXFP4, 4, (1, 32)),
    "NVFP4A16": _Scheme(_NVFP4, 4, (1, 16)),
    "MXFP4": _Scheme(_MXFP4, 4, (1, 32), activations=True),
    "NVFP4": _Scheme(_NVFP4, 4, (1, 16), activations=True),
}


def read_layer(source: Source, name: str) -> StoredLayer:
    schemes = _schemes(source.settings)
    if source.settings.get("kv_cache_scheme"):
        source.left_as_floats.add(CACHE)
    # Unless a layer shows otherwise, it is as the config's first scheme says. An error then names the right tensor.
    plain = f"{name}.weight" in source.tensors or (schemes and schemes[0].format in (_BYTES, _FP8))
    codes = source.take_if_present(f"{name}.weight_packed") or source.take(f"{name}.weight{'' if plain else '_packed'}")
    kinds = (torch.int32, torch.uint8) if codes.name.endswith("packed") else (torch.int8, FP8)
    n, width = codes.expect((None, None), *kinds).shape
    scales, zeros = source.take(f"{name}.weight_scale"), source.take_if_present(f"{name}.weight_zero_point")
    fp4 = _MXFP4 if scales.dtype == torch.uint8 else _NVFP4
    format = {torch.int32: _PACKED, torch.uint8: fp4, torch.int8: _BYTES, FP8: _FP8}[codes.dtype]
    k = 2 * width if format == fp4 else width
    if format == _PACKED:
        stated, k = source.take(f"{name}.weight_shape").expect((2,), torch.int64, torch.int32).read().tolist()
        if stated != n or not 0 < k <= 16 * width:
            raise codes.error(f"has shape {list(codes.shape)}, which does not fit its weight_shape {[stated, k]}")
    bits, block = _fitting(source, format, codes, (n, k), scales, zeros)

    if format in (_PACKED, _BYTES):
        group_map = source.take_if_present(f"{name}.weight_g_idx")
        words = (along_k if format == _PACKED else from_bytes)(codes, bits)
        read_scales = by_output(scales.expect(scales.shape, *FLOAT_DTYPES), (n, k), block)
        read_zeros = _zeros(zeros, scales, (n, k), bits, block) if zeros else None
        return integer_layer(codes, (n, k), bits, block[1], words, scales, read_scales, read_zeros, group_map)
    if zeros and zeros.read().float().any():
        raise zeros.error(f"is not zero, but {format} has no zero points")
    if format == _FP8:
        return fp8_layer(codes, scales, block)
    factor = 1 / positive(source.take(f"{name}.weight_global_scale")) if format == _NVFP4 else None
    return fp4_layer(codes, scales, block[1], factor)


def _fitting(
    source: Source, format: str, codes: Stored, shape: tuple[int, int], scales: Stored, zeros: Stored | None
) -> tuple[int, Block]:
    """Bits and block. A config can have several groups of layers, and the tensors tell which one this is in."""
    schemes, (n, k) = _schemes(source.settings), shape

    def fits(scheme: _Scheme) -> bool:
        grids = [(1,), (), (1, 1)] if scheme.block == _TENSOR else [grid_of(shape, scheme.block)]
        wide_enough = format != _PACKED or codes.shape[1] == ceil_div(k * scheme.bits, 32)
        return scheme.format == format and wide_enough and scales.shape in grids and (scheme.symmetric or bool(zeros))

    fitting = list(filter(fits, schemes))
    readings = {(scheme.bits, (min(scheme.block[0], n), min(scheme.block[1], k))) for scheme in fitting}
    spare = (32 % scheme.bits and codes.shape[1] == ceil_div(k, 32 // scheme.bits) for scheme in schemes)
    if not readings and format == _PACKED and any(spare):
        raise codes.error(
            "has spare bits in each word, as only compressed-tensors 0.17 wrote; save it with a later one"
        )
    if len(readings) != 1:
        raise codes.error(
            f"{list(codes.shape)} of {codes.dtype}, with weight_scale {list(scales.shape)} of {scales.dtype} and "
            f"{'a' if zeros else 'no'} weight_zero_point for K={k}, fits {len(readings)} of the config's schemes "
            f"({'; '.join(map(str, schemes))})"
        )
    if any(scheme.activations for scheme in fitting):
        source.left_as_floats.add(ACTIVATIONS)
    return readings.pop()


def _zeros(zeros: Stored, scales: Stored, shape: tuple[int, int], bits: int, block: Block) -> Callable[[], Tensor]:
    n, groups = shape[0], grid_of(shape, block)[1]
    if zeros.dtype == torch.int8:  # left unpacked, and signed
        read = by_output(zeros.expect(scales.shape), shape, block)
        return lambda: unsigned(zeros, read(slice(0, n), slice(0, groups)), bits)
    zeros.expect((ceil_div(n * bits, 32), groups), torch.int32)
    return lambda: unpack_bits(zeros.read().T, bits, n).T


@functools.lru_cache(maxsize=1)
def _schemes(settings: Settings) -> list[_Scheme]:
    shared = settings.word("format", among=_FORMATS, default=_PACKED)
    schemes = []
    for key, values in settings.section("config_groups").raw.items():
        if isinstance(values, list):  # the key names a preset, and these are the layers that it is for
            schemes += _preset(settings, key)
        elif (group := Settings(values, f"{settings.where}.config_groups.{key}")).get("weights") is not None:
            schemes.append(_scheme(group, group.word("format", among=_FORMATS, default=shared)))
    return schemes


def _scheme(group: Settings, format: str) -> _Scheme:
    weights = group.section("weights")
    kind = weights.word("type", among=("int", "float"), default="int")
    if format == "naive-quantized":
        format = _BYTES if kind == "int" else _FP8
    elif format == "mixed-precision":  # of a group that does not give its own
        format = _PACKED
    weights.word("type", among=("int" if format in (_PACKED, _BYTES) else "float",), default="int")
    bits = weights.integer("num_bits", among={_FP8: (8,), _MXFP4: (4,), _NVFP4: (4,)}.get(format, range(2, 9)))
    strategies = {_MXFP4: ("group",), _NVFP4: ("tensor_group",)}.get(format, ("group", "channel", "tensor", "block"))
    strategy = weights.word("strategy", among=strategies, default="group")
    width = weights.integer("group_size", among=range(-1, 2**31), default=-1)
    block = (1, width) if "group" in strategy and width > 0 else _TENSOR if strategy == "tensor" else _ROW
    block = block_size(weights, "block_structure") if strategy == "block" else block
    activations = bool(group.get("input_activations") or group.get("output_activations"))
    return _Scheme(format, bits, block, weights.flag("symmetric", default=True), activations)


def _preset(settings: Settings, name: str) -> list[_Scheme]:
    if name.upper() in _PRESETS:
        return [_PRESETS[name.upper()]]
    if not (match := re.fullmatch(r"W([2-8])A16(_ASYM)?", name.upper())):
        raise settings.invalid("config_groups", name, f"the presets W2A16 to W8A16, {', '.join(_PRESETS)}")
    blocks = [(1, 128), _ROW] if match[1] == "8" else [(1, 128)]  # older releases gave W8A16 a scale for each row
    return [_Scheme(_PACKED, int(match[1]), block, not match[2]) for block in blocks]
