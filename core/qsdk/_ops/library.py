"""The operators as torch ops. The backend and kernel are chosen inside, so one graph serves every row count."""

import functools
from typing import Any

import torch
from torch import Tensor

from qsdk._dispatch import selection
from qsdk._errors import InvalidTypeError, InvalidValueError
from qsdk._ops.checks import check_experts, check_indices, check_product
from qsdk._ops.run import run_dequantize, run_embedding, run_experts, run_product, without_autocast
from qsdk._spec.format import parse_format
from qsdk._spec.weight import QuantizedWeight

ops = torch.ops.qsdk
_library = torch.library.Library("qsdk", "DEF")
_ANY_DEVICE = "CompositeExplicitAutograd"


def _weight(tensors: list[Tensor], format: str, dtype: torch.dtype) -> QuantizedWeight:
    parsed = parse_format(format)
    if len(tensors) != len(parsed.parts):
        raise InvalidValueError(f"{parsed} has {len(parsed.parts)} tensors, not {len(tensors)}")
    return QuantizedWeight(parsed, dict(zip(parsed.parts, tensors, strict=True)), dtype)


def _dequantize(tensors: list[Tensor], format: str, dtype: torch.dtype) -> Tensor:
    return run_dequantize(_weight(tensors, format, dtype), dtype)


def _fake_dequantize(tensors: list[Tensor], format: str, dtype: torch.dtype) -> Tensor:
    return tensors[0].new_empty(_weight(tensors, format, dtype).shape, dtype=dtype)


def _embedding(indices: Tensor, tensors: list[Tensor], format: str, dtype: torch.dtype) -> Tensor:
    weight = _weight(tensors, format, dtype)
    check_indices("an embedding's input", indices, weight)
    return run_embedding(indices, weight)


def _fake_embedding(indices: Tensor, tensors: list[Tensor], format: str, dtype: torch.dtype) -> Tensor:
    return indices.new_empty(*indices.shape, _weight(tensors, format, dtype).format.shape[1], dtype=dtype)


def _checked(operator: str, x: Tensor, tensors: list[Tensor], format: str, bias: Tensor | None) -> QuantizedWeight:
    weight = _weight(tensors, format, torch.float32)
    check_product(x, weight, bias, backward=operator == "linear_backward")
    _check_bias_dtype(x, bias)
    return weight


def _check_bias_dtype(x: Tensor, bias: Tensor | None) -> None:
    if bias is not None and bias.dtype != x.dtype:
        raise InvalidTypeError(f"bias has dtype {bias.dtype}, but x has {x.dtype}")


def _product(operator: str, x: Tensor, tensors: list[Tensor], format: str, bias: Tensor | None = None) -> Tensor:
    weight = _checked(operator, x, tensors, format, bias)
    with without_autocast(x.device):
        return run_product(operator, x, weight, bias)


def _fake_product(operator: str, x: Tensor, tensors: list[Tensor], format: str, bias: Tensor | None = None) -> Tensor:
    weight = _checked(operator, x, tensors, format, bias)
    return x.new_empty(*x.shape[:-1], weight.format.shape[operator == "linear_backward"])


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    # The packed tensors are all that backward needs: neither x nor a dense weight is kept.
    ctx.save_for_backward(*inputs[1])
    ctx.format = inputs[2]
    ctx.selection = selection.current()  # backward may run later, or on autograd's own thread


def _backward(transposed: Any, ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    tensors, wanted = list(ctx.saved_tensors), ctx.needs_input_grad
    grad_x = grad_bias = None
    if wanted[0]:
        with selection.applied(ctx.selection):
            grad_x = transposed(grad, tensors, ctx.format)
    if len(wanted) > 3 and wanted[3]:
        grad_bias = grad.reshape(-1, grad.shape[-1]).sum(0, dtype=torch.float32).to(grad.dtype)
    return (grad_x, [None] * len(tensors), None, grad_bias)[: len(wanted)]


def _batched(operator: str, info: Any, dims: tuple[Any, ...], x: Tensor, *rest: Any) -> tuple[Tensor, int]:
    if dims[0] is None or any(dim is not None for dim in (*dims[1], *dims[3:])):
        raise InvalidValueError(f"qsdk.{operator} can be vmapped over x alone")
    return getattr(ops, operator)(x.movedim(dims[0], 0), *rest), 0


def _experts(
    backward: bool, fake: bool, x: Tensor, tensors: list[Tensor], format: str, experts: Tensor, bias: Any = None
) -> Tensor:
    weight = _weight(tensors, format, torch.float32)
    check_experts(x, weight, experts, bias, backward)
    _check_bias_dtype(x, bias)
    if x.dim() == experts.dim():
        raise InvalidValueError("the torch op takes a row of x for each index; use qsdk.matmul_experts")
    if fake:
        return x.new_empty(*experts.shape, weight.format.shape[backward])
    with without_autocast(x.device):
        return run_experts(x, weight, experts, bias, backward)


def _remember_experts(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _remember(ctx, (None, [*inputs[1], inputs[3]], inputs[2]), output)


def _experts_backward(transposed: Any, ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    (*tensors, experts), wanted = ctx.saved_tensors, ctx.needs_input_grad
    grad_x = grad_bias = None
    if wanted[0]:
        with selection.applied(ctx.selection):
            grad_x = transposed(grad, tensors, ctx.format, experts)
    if len(wanted) > 4 and wanted[4]:
        sums = grad.new_zeros(parse_format(ctx.format).sizes[:-1], dtype=torch.float32)
        grad_bias = sums.index_add(0, experts.flatten(), grad.flatten(0, -2).float()).to(grad.dtype)
    return (grad_x, [None] * len(tensors), None, None, grad_bias)[: len(wanted)]


def _register() -> None:
    _library.define("dequantize(Tensor[] weight, str format, ScalarType dtype) -> Tensor")
    _library.impl("dequantize", _dequantize, _ANY_DEVICE)
    torch.library.register_fake("qsdk::dequantize", _fake_dequantize, lib=_library)
    _library.define("embedding(Tensor indices, Tensor[] weight, str format, ScalarType dtype) -> Tensor")
    _library.impl("embedding", _embedding, _ANY_DEVICE)
    torch.library.register_fake("qsdk::embedding", _fake_embedding, lib=_library)

    products = ("linear", "gemv", "matmul_4bit")
    _library.define("linear_backward(Tensor grad, Tensor[] weight, str format) -> Tensor")
    for operator in products:
        _library.define(f"{operator}(Tensor x, Tensor[] weight, str format, Tensor? bias=None) -> Tensor")
    for operator in (*products, "linear_backward"):
        name = f"qsdk::{operator}"
        _library.impl(operator, functools.partial(_product, operator), _ANY_DEVICE)
        torch.library.register_fake(name, functools.partial(_fake_product, operator), lib=_library)
        torch.library.register_vmap(name, functools.partial(_batched, operator), lib=_library)
        backward = functools.partial(_backward, ops.linear_backward if operator in products else ops.linear)
        torch.library.register_autograd(name, backward, setup_context=_remember, lib=_library)

    pair = ("matmul_experts", "matmul_experts_backward")
    _library.define(f"{pair[0]}(Tensor x, Tensor[] weight, str format, Tensor experts, Tensor? bias=None) -> Tensor")
    _library.define(f"{pair[1]}(Tensor grad, Tensor[] weight, str format, Tensor experts) -> Tensor")
    for operator, transposed in (pair, pair[::-1]):
        name, is_backward = f"qsdk::{operator}", operator == pair[1]
        _library.impl(operator, functools.partial(_experts, is_backward, False), _ANY_DEVICE)
        torch.library.register_fake(name, functools.partial(_experts, is_backward, True), lib=_library)
        backward = functools.partial(_experts_backward, getattr(ops, transposed))
        torch.library.register_autograd(name, backward, setup_context=_remember_experts, lib=_library)


_register()
