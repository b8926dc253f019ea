"""AWQ, from AutoAWQ. Its three versions share tensor names and nothing else."""

import torch
from torch import Tensor

from qsdk._checkpoints.layer import StoredLayer, Window, grouped_layer
from qsdk._checkpoints.readers.integers import Words, along_k, group_width, integer_layer, transposed
from qsdk._checkpoints.source import Source
from qsdk._checkpoints.stored import Stored
from qsdk._spec.format import GroupedFormat, dtype_name
from qsdk._spec.packing import ceil_div, pack_bits, unpack_bits, unpack_bytes

SUFFIXES = ("qweight", "qzeros")
_VERSIONS = ("gemm", "gemv", "gemv_fast")
_GEMM_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # which nibble of a word holds each of its eight outputs


def read_layer(source: Source, name: str) -> StoredLayer:
    settings = source.settings
    settings.integer("bits", "w_bit", among=(4,), default=4)
    version = settings.word("version", "checkpoint_format", "format", among=_VERSIONS, default="gemm")
    group_size = settings.integer("group_size", "q_group_size", among=range(-1, 2**31))
    if version == "gemv_fast":
        return read_fast(source, name, "qzeros", group_size)
    return (_read_gemm if version == "gemm" else _read_gemv)(source, name, group_size)


def _read_gemm(source: Source, name: str, group_size: int) -> StoredLayer:
    codes = source.take(f"{name}.qweight").expect((None, None), torch.int32)
    k, n = codes.shape[0], 8 * codes.shape[1]
    group_size = group_width(group_size, k)
    groups, because = ceil_div(k, group_size), f"version gemm with K={k} and group_size={group_size}"
    scales = source.take_reals(f"{name}.scales", groups, n, because=because)
    zeros = source.take(f"{name}.qzeros").expect((groups, n // 8), torch.int32, because=because)

    def by_output(words: Tensor) -> Tensor:
        return unpack_bytes(words, 4).unflatten(1, (-1, 8))[..., _GEMM_ORDER].flatten(1).T

    def read_words(window: Window) -> Words:
        words = codes.block(window.columns, slice(window.rows.start // 8, window.rows.stop // 8))
        return lambda rows: pack_bits(by_output(words[:, rows.start // 8 : rows.stop // 8]), 4)

    return integer_layer(
        codes, (n, k), 4, group_size, read_words, scales, transposed(scales), lambda: by_output(zeros.read())
    )


def _read_gemv(source: Source, name: str, group_size: int) -> StoredLayer:
    codes = source.take(f"{name}.qweight").expect((None, None), torch.int32)
    n, k = codes.shape[0], 8 * codes.shape[1]
    scales = source.take_reals(f"{name}.scales", n, None, because="version gemv")
    zeros = source.take(f"{name}.qzeros").expect((n, ceil_div(scales.shape[1], 8)), torch.int32, because="version gemv")
    groups = _count_groups(scales, scales.read().T, k, group_size)

    def read_zeros() -> Tensor:
        return unpack_bits(zeros.read(), 4, groups)

    return integer_layer(codes, (n, k), 4, k // groups, along_k(codes, 4), scales, scales.block, read_zeros)


def read_fast(source: Source, name: str, offsets_name: str, group_size: int | None) -> StoredLayer:
    """W = code * scale + offset, with four outputs interleaved in each row of the file."""
    codes = source.take(f"{name}.qweight").expect((None, None), torch.int16)
    n, k = 4 * codes.shape[0], codes.shape[1]
    if k % 64:
        raise codes.error(f"has {k} columns, but version gemv_fast needs a multiple of 64")
    scales = source.take_reals(f"{name}.scales", None, n, because="version gemv_fast")
    offsets = source.take(f"{name}.{offsets_name}").expect(scales.shape, scales.dtype)
    groups = _count_groups(scales, scales.read(), k, group_size)
    format = GroupedFormat(
        shape=(n, k), scheme="awq", bits=4, group_size=k // groups, scale_type=dtype_name(scales.dtype), offsets=True
    )

    def read(window: Window) -> dict[str, Tensor | Words]:
        stored = codes.block(slice(window.rows.start // 4, window.rows.stop // 4), window.columns)
        k, place = stored.shape[1], (window.rows, window.entries(format.group_size))

        def words(rows: slice) -> Tensor:
            # The axes are n // 4, k // 64, n % 4, k // 32 % 2, k // 2 % 4, k % 2 and k // 8 % 4.
            nibbles = unpack_bytes(stored[rows.start // 4 : rows.stop // 4], 4).view(-1, k // 64, 4, 2, 4, 2, 4)
            return pack_bits(nibbles.permute(0, 2, 1, 3, 6, 4, 5).reshape(-1, k), 4)

        return {"codes": words, "scales": transposed(scales)(*place), "offsets": transposed(offsets)(*place)}

    return grouped_layer(format, codes, read)


def _count_groups(scales: Stored, by_group: Tensor, k: int, group_size: int | None) -> int:
    """These versions pad their scales with zeros, so the shape alone does not tell the group size."""
    filled = by_group.any(1).nonzero()
    groups = int(filled.max()) + 1 if len(filled) else 1
    if k % groups or (group_size is not None and group_width(group_size, k) != k // groups):
        stated = "" if group_size is None else f" with the config's group_size={group_size}"
        raise scales.error(f"has {groups} groups, which does not fit K={k}{stated}")
    return groups
