"""GPTQ, from AutoGPTQ and GPTQModel: codes packed along K, zeros along N."""

import torch
from torch import Tensor

from qsdk._checkpoints.layer import StoredLayer, Window
from qsdk._checkpoints.readers.integers import Words, group_width, integer_layer, transposed
from qsdk._checkpoints.source import Source
from qsdk._spec.packing import ceil_div, pack_bits, unpack_bits

SUFFIXES = ("qweight", "qzeros", "g_idx")
_WIDTHS = (2, 3, 4, 8)


def read_layer(source: Source, name: str) -> StoredLayer:
    settings = source.settings
    label = settings.word("checkpoint_format", "format", among=("gptq", "gptq_v2"), default="gptq")
    if settings.flag("is_marlin_format"):
        raise settings.invalid("is_marlin_format", True, "only GPTQ's own layout")
    bits, group_size = settings.integer("bits", among=_WIDTHS), settings.integer("group_size", among=range(-1, 2**31))
    codes = source.take(f"{name}.qweight").expect((None, None), torch.int32)
    group_map = source.take_if_present(f"{name}.g_idx")
    if group_map is None and settings.flag("desc_act") and group_size > 0:
        source.take(f"{name}.g_idx")
    words, n = codes.shape
    k = group_map.expect((None,)).shape[0] if group_map else max(1, words * 32 // bits)
    per_layer = bool(settings.get("dynamic"))  # then the config speaks only for the layers that it leaves alone
    if per_layer and group_map:
        bits = next((width for width in (bits, *_WIDTHS) if ceil_div(k * width, 32) == words), bits)
        group_size = int((group_map.read() == 0).sum())
    group_size = group_width(group_size, k)
    groups, because = ceil_div(k, group_size), f"K={k} with the config's bits={bits} and group_size={group_size}"
    codes.expect((ceil_div(k * bits, 32), n), because=because)
    scales = source.take_reals(f"{name}.scales", groups, n, because=because)
    packed_zeros = source.take(f"{name}.qzeros").expect((groups, ceil_div(n * bits, 32)), torch.int32, because=because)

    def read_zeros() -> Tensor:
        stored = packed_zeros.read()
        return (_version_1_zeros(stored, bits, n) if label == "gptq" else unpack_bits(stored, bits, n)).T

    if settings.flag("sym") and not per_layer:
        excess = read_zeros() - 2 ** (bits - 1)
        if (excess == (1 if label == "gptq" else -1)).all():
            other = "gptq_v2" if label == "gptq" else "gptq"
            raise packed_zeros.error(
                f"holds {other} zeros, which contradict the label {label}; "
                f"set checkpoint_format to {other!r} in the config"
            )
        if excess.any():
            source.warnings.append(f"{source.where}: the config says sym, but some qzeros are not the middle code")

    def read_words(window: Window) -> Words:
        return transposed(codes)(window.rows, window.entries(32, bits)).__getitem__

    return integer_layer(codes, (n, k), bits, group_size, read_words, scales, transposed(scales), read_zeros, group_map)


def _version_1_zeros(stored: Tensor, bits: int, n: int) -> Tensor:
    if bits == 3:
        return (unpack_bits(stored, bits, n) + 1) % 8
    # The writer subtracted from whole words, so a zero of 0 borrowed from its neighbour. Adding the same undoes it.
    ones = pack_bits(torch.ones(32, dtype=torch.int32, device="cpu"), bits)[0]
    return unpack_bits(stored + ones, bits, n)
