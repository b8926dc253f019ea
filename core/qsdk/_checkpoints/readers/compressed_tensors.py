"""compressed-tensors' pack-quantized: codes packed along K, zeros along N, both unsigned."""

import re

import torch
from torch import Tensor

from qsdk._checkpoints.layer import StoredLayer
from qsdk._checkpoints.readers.integers import along_k, group_width, integer_layer
from qsdk._checkpoints.settings import Settings
from qsdk._checkpoints.source import Source
from qsdk._errors import CheckpointError
from qsdk._spec.format import FLOAT_DTYPES, ceil_div
from qsdk._spec.packing import unpack_bits

SUFFIXES = ("weight_packed", "weight_scale", "weight_shape", "weight_zero_point", "weight_g_idx")


def read_layer(source: Source, name: str) -> StoredLayer:
    schemes = _schemes(source.settings)
    codes = source.take(f"{name}.weight_packed").expect((None, None), torch.int32)
    n, k = source.take(f"{name}.weight_shape").expect((2,), torch.int64, torch.int32).read().tolist()
    scales = source.take(f"{name}.weight_scale")
    scales.expect(scales.shape, *FLOAT_DTYPES)
    zeros = source.take_if_present(f"{name}.weight_zero_point")
    group_map = source.take_if_present(f"{name}.weight_g_idx")
    if n != codes.shape[0] or not 0 < k <= 16 * codes.shape[1]:
        raise codes.error(f"has shape {list(codes.shape)}, which does not fit its weight_shape {[n, k]}")

    # A config can have several groups of layers. The tensors' shapes tell which one this layer is in.
    def fits(bits: int, group_size: int, whole: bool, symmetric: bool) -> bool:
        expected = (1,) if whole else (n, ceil_div(k, group_width(group_size, k)))
        return codes.shape[1] == ceil_div(k * bits, 32) and scales.shape == expected and (symmetric or bool(zeros))

    fitting = {(scheme[0], group_width(scheme[1], k)) for scheme in schemes if fits(*scheme)}
    if not fitting and any(32 % bits and codes.shape[1] == ceil_div(k, 32 // bits) for bits, *_ in schemes):
        raise codes.error(
            "has spare bits in each word, as only compressed-tensors 0.17 wrote; save it with a later one"
        )
    if len(fitting) != 1:
        stated = "; ".join(f"num_bits={b}, group_size={g}, symmetric={s}" for b, g, _, s in schemes)
        raise codes.error(
            f"{list(codes.shape)}, with weight_scale {list(scales.shape)} and {'a' if zeros else 'no'} "
            f"weight_zero_point for K={k}, fits {len(fitting)} of the config's schemes ({stated})"
        )
    ((bits, group_size),) = fitting
    groups, whole = ceil_div(k, group_size), len(scales.shape) == 1
    if zeros and zeros.dtype != torch.int8:
        zeros.expect((ceil_div(n * bits, 32), groups), torch.int32)
    elif zeros:
        zeros.expect(scales.shape)

    def read_zeros() -> Tensor:
        assert zeros is not None
        if zeros.dtype == torch.int8:  # left unpacked, and signed
            return (zeros.read().int() + 2 ** (bits - 1)).expand(n, groups)
        return unpack_bits(zeros.read().T, bits, n).T

    read_scales = (lambda *place: scales.read().expand(n, 1)[place]) if whole else scales.block
    words, own_zeros = along_k(codes, bits), read_zeros if zeros else None
    return integer_layer(codes, (n, k), bits, group_size, words, scales, read_scales, own_zeros, group_map)


def _schemes(settings: Settings) -> list[tuple[int, int, bool, bool]]:
    """Bits, group size, whether one scale serves the whole tensor, and whether it is symmetric."""
    settings.word("format", among=("pack-quantized", "mixed-precision"), default="pack-quantized")
    if settings.get("transform_config"):
        raise settings.invalid("transform_config", "set", "only weights that were not rotated")
    schemes = []
    for key, values in settings.section("config_groups").raw.items():
        if isinstance(values, list):  # the key names a preset, and these are the layers that it is for
            schemes += _preset(settings, key)
            continue
        group = Settings(values, f"{settings.where}.config_groups.{key}")
        group.word("format", among=("pack-quantized",), default="pack-quantized")
        if group.get("input_activations") or group.get("output_activations"):
            raise CheckpointError(
                f"{group.where} sets input_activations or output_activations; qsdk reads weight-only schemes"
            )
        weights = group.section("weights")
        weights.word("type", among=("int",), default="int")
        group_size = weights.integer("group_size", among=range(-1, 2**31), default=-1)
        strategy = weights.word("strategy", among=("group", "channel", "tensor"), default="group")
        bits, symmetric = weights.integer("num_bits", among=range(2, 9)), weights.flag("symmetric", default=True)
        schemes.append((bits, group_size if strategy == "group" else -1, strategy == "tensor", symmetric))
    return schemes


def _preset(settings: Settings, name: str) -> list[tuple[int, int, bool, bool]]:
    if not (match := re.fullmatch(r"W([2-8])A16(_ASYM)?", name.upper())):
        raise settings.invalid("config_groups", name, "the weight-only presets, such as W4A16")
    sizes = (128, -1) if match[1] == "8" else (128,)  # older releases gave W8A16 a scale for each row
    return [(int(match[1]), size, False, not match[2]) for size in sizes]
