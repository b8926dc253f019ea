"""Argument checks, shared by eager calls, the torch ops and their fakes."""

import torch
from torch import Tensor

from qsdk._errors import InvalidTypeError, MismatchError
from qsdk._spec.format import FLOAT_DTYPES, GroupedFormat, check_float
from qsdk._spec.weight import QuantizedWeight, check_weight


def check_product(x: Tensor, weight: QuantizedWeight, bias: Tensor | None = None, backward: bool = False) -> None:
    check_weight(weight)
    if weight.format.experts:
        raise MismatchError(f"{weight.format} is a stack of experts; use qsdk.matmul_experts, or qweight.expert(i)")
    _check_factors(x, weight, bias, backward)


def check_experts(
    x: Tensor, weight: QuantizedWeight, experts: Tensor, bias: Tensor | None = None, backward: bool = False
) -> None:
    check_weight(weight)
    if not weight.format.experts:
        raise MismatchError(f"matmul_experts takes a stack [E, N, K], not {weight.format}; use qsdk.linear")
    _check_factors(x, weight, bias, backward)
    check_indices("experts", experts, weight)
    if not experts.dim() or x.shape[:-1] not in (experts.shape, experts.shape[:-1]):
        raise MismatchError(
            f"x has shape {list(x.shape)} and experts {list(experts.shape)}; "
            "for experts [..., top], x must be [..., K] or [..., top, K]"
        )


def _check_factors(x: Tensor, weight: QuantizedWeight, bias: Tensor | None, backward: bool) -> None:
    n, k = weight.format.shape
    if not isinstance(x, Tensor) or x.dtype not in FLOAT_DTYPES or x.device != weight.device:
        _check_operand("x", x, weight)
    shape, width = x.shape, n if backward else k
    if not shape or shape[-1] != width:
        raise MismatchError(
            f"x has shape {list(shape)}, but its last dimension must be {width} for a weight of shape [N={n}, K={k}]"
        )
    if bias is not None:
        _check_operand("bias", bias, weight)
        if bias.shape != weight.format.sizes[:-1]:
            needed = list(weight.shape[:-1])
            raise MismatchError(f"bias has shape {list(bias.shape)}, but the weight's outputs need {needed}")


def _check_operand(name: str, tensor: object, weight: QuantizedWeight) -> None:
    if not isinstance(tensor, Tensor):
        raise InvalidTypeError(f"{name} must be a torch.Tensor, not {type(tensor).__name__}")
    check_float(name, tensor.dtype)
    _check_device(name, tensor, weight)


def check_embedding(indices: Tensor, weight: QuantizedWeight) -> None:
    if not isinstance(weight.format, GroupedFormat) or weight.format.experts:
        raise MismatchError(f"an embedding takes one grouped weight, not {weight.format}")
    check_indices("an embedding's input", indices, weight)


def check_indices(name: str, indices: Tensor, weight: QuantizedWeight) -> None:
    if not isinstance(indices, Tensor) or indices.dtype not in (torch.int64, torch.int32):
        got = indices.dtype if isinstance(indices, Tensor) else type(indices).__name__
        raise InvalidTypeError(f"{name} must be an int64 or int32 tensor, not {got}")
    _check_device(name, indices, weight)


def _check_device(name: str, tensor: Tensor, weight: QuantizedWeight) -> None:
    if tensor.device != weight.device:
        raise MismatchError(
            f"{name} is on device {tensor.device} but the weight is on {weight.device}; "
            "move one to the other with .to(device)"
        )
