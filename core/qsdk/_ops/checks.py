"""Argument checks, shared by eager calls, the torch ops and their fakes."""

import torch
from torch import Tensor

from qsdk._errors import InvalidTypeError, MismatchError
from qsdk._spec.format import FLOAT_DTYPES, check_float
from qsdk._spec.weight import QuantizedWeight


def check_weight(weight: object) -> None:
    if not isinstance(weight, QuantizedWeight):
        raise InvalidTypeError(
            f"qweight must be a QuantizedWeight, not {type(weight).__name__}; "
            "make one with qsdk.quantize, or take a layer's .qweight"
        )


def check_product(x: Tensor, weight: QuantizedWeight, bias: Tensor | None, backward: bool = False) -> None:
    check_weight(weight)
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
        if bias.shape != (n,):
            raise MismatchError(f"bias has shape {list(bias.shape)}, but the weight's outputs need [{n}]")


def _check_operand(name: str, tensor: object, weight: QuantizedWeight) -> None:
    if not isinstance(tensor, Tensor):
        raise InvalidTypeError(f"{name} must be a torch.Tensor, not {type(tensor).__name__}")
    check_float(name, tensor.dtype)
    _check_device(name, tensor, weight)


def check_indices(indices: Tensor, weight: QuantizedWeight) -> None:
    if not isinstance(indices, Tensor) or indices.dtype not in (torch.int64, torch.int32):
        got = indices.dtype if isinstance(indices, Tensor) else type(indices).__name__
        raise InvalidTypeError(f"an embedding's input must be an int64 or int32 tensor, not {got}")
    _check_device("the input", indices, weight)


def _check_device(name: str, tensor: Tensor, weight: QuantizedWeight) -> None:
    if tensor.device != weight.device:
        raise MismatchError(
            f"{name} is on device {tensor.device} but the weight is on {weight.device}; "
            "move one to the other with .to(device)"
        )
