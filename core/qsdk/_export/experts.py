"""Other formats keep an expert's gate and up projections apart, and always as [out, in]."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from qsdk._checkpoints.layer import StoredStack, StoredWeight
from qsdk._compat.transformers import experts_layout
from qsdk._errors import InvalidValueError
from qsdk._export.contents import Contents, by_expert, lazily_packed, lazy, matrix_of
from qsdk._spec.slicing import take_rows
from qsdk._spec.weight import resized
from qsdk.nn._experts import FUSED, HALVES


class DenseStack(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    expert: Callable[[int], Tensor]


def taken_apart(contents: Contents, owners: list[str]) -> tuple[Contents, dict[str, DenseStack]]:
    """For these modules of experts: each projection is a layer, with a `bias` if it has one. Dense ones come apart."""
    packed, dense, stacks = dict(contents.packed), dict(contents.dense), {}
    for owner in owners:
        layout = experts_layout(contents.skeleton.get_submodule(owner))
        assert layout
        for role in (FUSED, "up_proj", "down_proj"):
            key, roles = f"{owner}.{role}", HALVES if role == FUSED else (role,)
            weight, tensor, bias = packed.pop(key, None), dense.pop(key, None), dense.pop(f"{key}_bias", None)
            matrices = tensor and by_expert(tensor)
            for index, name in enumerate(f"{owner}.{own}" for own in roles):
                pick = functools.partial(_share, index, len(roles), layout.interleaved)
                if weight:
                    packed[name] = _packed_share(name, weight, pick) if len(roles) > 1 else weight
                if tensor and matrices:
                    count, n, k = (tensor.shape[i] for i in ((0, 2, 1) if layout.transposed else (0, 1, 2)))
                    read = functools.partial(_dense_share, matrices, layout.transposed, pick(n))
                    stacks[name] = DenseStack((count, n // len(roles), k), tensor.dtype, read)
                if bias:
                    read = functools.partial(bias.__getitem__, (..., pick(bias.shape[1])))
                    dense[f"{name}.bias"] = lazy(name, (bias.shape[0], bias.shape[1] // len(roles)), bias.dtype, read)
    return dataclasses.replace(contents, packed=packed, dense=dense), stacks


def experts_in(contents: Contents) -> list[str]:
    return [name for name, module in contents.skeleton.named_modules() if experts_layout(module)]


def _share(index: int, count: int, interleaved: bool, rows: int) -> slice:
    return slice(index, rows, count) if interleaved else slice(index * rows // count, (index + 1) * rows // count)


def _dense_share(matrices: Callable[[int], Tensor], transposed: bool, rows: slice, expert: int) -> Tensor:
    return (matrices(expert).T if transposed else matrices(expert))[rows]


def _packed_share(name: str, stack: StoredWeight, pick: Callable[[int], slice]) -> StoredWeight:
    if stack.format.kind != "grouped":
        raise InvalidValueError(f"{name} is half of a codebook weight; pass --quantize")
    rows = range(stack.format.shape[0])[pick(stack.format.shape[0])]
    format = resized(stack.format, len(rows))
    if rows.step == 1 and isinstance(stack, StoredStack):
        return StoredStack(format, lambda expert: stack.expert(expert).only(rows), stack.origin)
    return lazily_packed(
        name, format, lambda expert: take_rows(matrix_of(stack, expert), torch.tensor(rows, device="cpu"))
    )
