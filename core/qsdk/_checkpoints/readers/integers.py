"""What the integer formats share: W = (code - zero) * scale, in groups that a map may scatter."""

from collections.abc import Callable

import torch
from torch import Tensor

from qsdk._checkpoints.layer import StoredLayer, Window, grouped_layer
from qsdk._checkpoints.stored import Stored
from qsdk._spec.format import GroupedFormat, dtype_name
from qsdk._spec.packing import pack_bits, unpack_bits

Words = Callable[[slice], Tensor]  # some outputs' codes, as the spec's bit stream along K


def group_width(group_size: int, k: int) -> int:
    """Writers say -1, 0 or any size from K up for one group a row."""
    return min(group_size, k) if group_size > 0 else k


def transposed(tensor: Stored) -> Callable[[slice, slice], Tensor]:
    """Reads a tensor that has N last as if it had N first."""
    return lambda outputs, entries: tensor.block(entries, outputs).T


def along_k(codes: Stored, bits: int) -> Callable[[Window], Words]:
    """For codes [N, words] that are already the spec's bit stream."""
    return lambda window: codes.block(window.rows, window.entries(32, bits)).__getitem__


def unsigned(tensor: Stored, values: Tensor, bits: int) -> Tensor:
    """Codes, from some signed bytes of a tensor."""
    half = 2 ** (bits - 1)
    if int(values.min()) < -half or int(values.max()) >= half:
        raise tensor.error(f"holds values outside the range of int{bits}")
    return values.view(torch.uint8) + half  # wraps round, as two's complement needs


def from_bytes(codes: Stored, bits: int) -> Callable[[Window], Words]:
    """For codes [N, K] that have a signed byte each."""

    def read(window: Window) -> Words:
        values = codes.block(*window)
        return lambda rows: pack_bits(unsigned(codes, values[rows], bits), bits)

    return read


def integer_layer(
    origin: Stored,
    shape: tuple[int, int],
    bits: int,
    group_size: int,
    read_words: Callable[[Window], Words],
    scales: Stored,
    read_scales: Callable[[slice, slice], Tensor],
    read_zeros: Callable[[], Tensor] | None = None,
    group_map: Stored | None = None,
) -> StoredLayer:
    """`read_scales` takes outputs and groups, and gives [outputs, groups]. `read_zeros` gives all, that way round."""
    k, middle = shape[1], 2 ** (bits - 1)
    symmetric = read_zeros is None or bool((read_zeros() == middle).all())
    order = _stored_order(group_map, k, group_size) if group_map else None
    format = GroupedFormat(
        shape=shape,
        scheme=f"int{bits}",
        bits=bits,
        group_size=group_size,
        scale_type=dtype_name(scales.dtype),
        zero_point=middle if symmetric else 0,
        zeros=not symmetric,
        permuted=order is not None,
    )

    def read(window: Window) -> dict[str, Tensor | Words]:
        words, place = read_words(window), (window.rows, window.entries(group_size))
        parts: dict[str, Tensor | Words] = {"codes": words, "scales": read_scales(*place)}
        if read_zeros and not symmetric:
            parts["zeros"] = read_zeros()[place]
        if order is not None:
            parts["permutation"] = order
            parts["codes"] = lambda rows: pack_bits(unpack_bits(words(rows), bits, k)[:, order], bits)
        return parts

    return grouped_layer(format, origin, read)


def _stored_order(group_map: Stored, k: int, group_size: int) -> Tensor | None:
    """The order of columns that makes each group one run; None if they already are."""
    groups = group_map.expect((k,), torch.int32, torch.int64).read().long()
    in_runs = torch.arange(k, device="cpu") // group_size
    if torch.equal(groups, in_runs):
        return None
    ordered, order = groups.sort(stable=True)
    if not torch.equal(ordered, in_runs):
        raise group_map.error(f"does not put the {k} columns in groups of {group_size}")
    return order.int()
