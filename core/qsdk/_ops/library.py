"""The operators as torch ops. The backend and kernel are chosen inside, so one graph serves every row count."""

import functools
from typing import Any

import torch
from torch import Tensor

from qsdk._dispatch import selection
from qsdk._dispatch.operator import Operator
from qsdk._errors import InvalidTypeError, InvalidValueError
from qsdk._ops.operators import OPERATORS
from qsdk._ops.run import without_autocast
from qsdk._spec.format import parse_format
from qsdk._spec.weight import QuantizedWeight

ops = torch.ops.qsdk
_library = torch.library.Library("qsdk", "DEF")


@functools.cache
def _names(operator: Operator) -> list[str]:
    return [operand.split()[-1].removesuffix("=None") for operand in operator.operands.split(", ")]


def operands_of(operator: Operator, *arguments: Any) -> dict[str, Any]:
    """By name. torch's arguments are the operands, but with a weight's tensors and its format's text in its place."""
    at = _names(operator).index("WEIGHT")
    tensors, format = arguments[at], parse_format(arguments[at + 1])
    if len(tensors) != len(format.parts):
        raise InvalidValueError(f"{format} has {len(format.parts)} tensors, not {len(tensors)}")
    values: Any = (*arguments[: at + 1], *arguments[at + 2 :], None)  # torch leaves out a bias of None
    named = dict(zip(_names(operator), values, strict=False))
    parts = dict(zip(format.parts, tensors, strict=True))
    named["WEIGHT"] = QuantizedWeight(format, parts, named.get("dtype", torch.float32))
    return named


def _call(operator: Operator, fake: bool, *arguments: Any) -> Tensor:
    named = operands_of(operator, *arguments)
    first = arguments[0] if isinstance(arguments[0], Tensor) else arguments[0][0]
    operator.check(*named.values())
    if named.get("bias") is not None and named["bias"].dtype != first.dtype:
        raise InvalidTypeError(f"bias has dtype {named['bias'].dtype}, but x has {first.dtype}")
    if "experts" in named and first.dim() == named["experts"].dim():
        raise InvalidValueError("the torch op takes a row of x for each index; use qsdk.matmul_experts")
    if fake:
        return first.new_empty(operator.shape(*named.values()), dtype=named.get("dtype"))
    with without_autocast(first.device):
        return operator.run(operator, *named.values())


def _remember(routes: int, ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    # The packed tensors and any choice of experts are all that backward needs: neither x nor a dense weight is kept.
    ctx.by_columns = inputs[0].dim() > 1 and inputs[0].stride(-2) == 1 and not inputs[0].is_contiguous()
    ctx.save_for_backward(*inputs[1], *inputs[3 : 3 + routes])
    ctx.format, ctx.parts = inputs[2], len(inputs[1])
    ctx.selection = selection.current()  # backward may run later, or on autograd's own thread


def _backward(transpose: str, ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    saved, wanted = ctx.saved_tensors, ctx.needs_input_grad
    tensors, routes = list(saved[: ctx.parts]), saved[ctx.parts :]
    grad_x = grad_bias = None
    if wanted[0]:
        with selection.applied(ctx.selection):
            grad_x = getattr(ops, transpose)(grad, tensors, ctx.format, *routes)
        if ctx.by_columns:  # as a dense layer's. Given other strides, torch's batch norm has a wrong backward.
            grad_x = grad_x.mT.contiguous().mT
    if any(wanted[3 + len(routes) :]):
        rows = grad.reshape(-1, grad.shape[-1])
        if routes:
            sums = grad.new_zeros(parse_format(ctx.format).sizes[:-1], dtype=torch.float32)
            grad_bias = sums.index_add(0, routes[0].flatten(), rows.float()).to(grad.dtype)
        else:
            grad_bias = rows.sum(0, dtype=torch.float32).to(grad.dtype)
    return (grad_x, [None] * ctx.parts, None, *(None for _ in routes), grad_bias)[: len(wanted)]


def _batched(name: str, info: Any, dims: tuple[Any, ...], x: Tensor, *rest: Any) -> tuple[Tensor, int]:
    if dims[0] is None or any(dim is not None for dim in (*dims[1], *dims[3:])):
        raise InvalidValueError(f"qsdk.{name} can be vmapped over x alone")
    return getattr(ops, name)(x.movedim(dims[0], 0), *rest), 0


def _register(operator: Operator) -> None:
    name, routes = f"qsdk::{operator.name}", _names(operator).count("experts")
    _library.define(f"{operator.name}({operator.operands.replace('WEIGHT', 'Tensor[] weight, str format')}) -> Tensor")
    _library.impl(operator.name, functools.partial(_call, operator, False), "CompositeExplicitAutograd")
    torch.library.register_fake(name, functools.partial(_call, operator, True), lib=_library)
    if operator.transpose:
        backward, remember = functools.partial(_backward, operator.transpose), functools.partial(_remember, routes)
        torch.library.register_autograd(name, backward, setup_context=remember, lib=_library)
    if operator.transpose and not routes:
        torch.library.register_vmap(name, functools.partial(_batched, operator.name), lib=_library)


for _operator in OPERATORS:
    _register(_operator)
