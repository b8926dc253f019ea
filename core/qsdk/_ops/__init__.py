"""The operators: argument checks, then the kernel directly in plain eager mode or else a torch op."""

import torch
from torch import Tensor

from qsdk._compat.torch import is_forward_mode, is_traced
from qsdk._dispatch.choice import Explanation, choose
from qsdk._dispatch.operator import Operator
from qsdk._dispatch.selection import current
from qsdk._errors import InvalidTypeError, InvalidValueError, public
from qsdk._ops.library import ops
from qsdk._ops.operators import DEQUANTIZE, EMBEDDING, GEMV, LINEAR, MATMUL_4BIT, MATMUL_EXPERTS
from qsdk._ops.run import autocast_dtype
from qsdk._spec.format import Format, GroupedFormat
from qsdk._spec.weight import QuantizedWeight, check_weight

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


@public
def dequantize(qweight: QuantizedWeight, dtype: torch.dtype | None = None) -> Tensor:
    """The dense [N, K] or [E, N, K], computed in float32 and rounded once to `dtype` (by default the weight's)."""
    check_weight(qweight)
    dtype = qweight.dtype if dtype is None else dtype
    DEQUANTIZE.check(qweight, dtype)
    if is_plain(qweight):
        return DEQUANTIZE.run(DEQUANTIZE, qweight, dtype)
    return ops.dequantize(list(qweight.tensors.values()), qweight.format.text, dtype)


@public
def linear(x: Tensor, qweight: QuantizedWeight, bias: Tensor | None = None) -> Tensor:
    """x [..., K] @ W.T + bias -> [..., N], in x's dtype. Takes any format, and picks the kernel."""
    return _product(LINEAR, x, qweight, bias)


@public
def gemv(x: Tensor, qweight: QuantizedWeight, bias: Tensor | None = None) -> Tensor:
    """`linear`, by the kernel made for few rows."""
    return _product(GEMV, x, qweight, bias)


@public
def matmul_4bit(x: Tensor, qweight: QuantizedWeight, bias: Tensor | None = None) -> Tensor:
    """`linear` for a 4-bit weight, by the kernel made for any number of rows."""
    check_weight(qweight)
    if not isinstance(qweight.format, GroupedFormat) or qweight.format.bits != 4:
        raise InvalidValueError(f"matmul_4bit takes 4-bit weights, not {qweight.format}; use qsdk.linear")
    return _product(MATMUL_4BIT, x, qweight, bias)


@public
def matmul_experts(x: Tensor, qweight: QuantizedWeight, experts: Tensor, bias: Tensor | None = None) -> Tensor:
    """Multiplies each token by its chosen experts of a stack [E, N, K], and gives [..., top, N].

    experts: integers [..., top].
    x: [..., K], or [..., top, K] to give each chosen expert an input of its own.
    bias: [E, N].
    """
    MATMUL_EXPERTS.check(x, qweight, experts, bias)
    x, bias, plain = _as_computed(x, qweight, bias)
    if plain and type(experts) is Tensor:
        return MATMUL_EXPERTS.run(MATMUL_EXPERTS, x, qweight, experts, bias)
    if x.dim() == experts.dim():  # so that autograd adds up a token's gradients
        x = x.unsqueeze(-2).expand(*experts.shape, -1)
    return ops.matmul_experts(x, list(qweight.tensors.values()), qweight.format.text, experts, bias)


def embedding(indices: Tensor, qweight: QuantizedWeight) -> Tensor:
    """W[indices] -> [..., K], in the weight's dtype."""
    EMBEDDING.check(indices, qweight, qweight.dtype)
    if is_plain(qweight, indices):
        return EMBEDDING.run(EMBEDDING, indices, qweight, qweight.dtype)
    return ops.embedding(indices, list(qweight.tensors.values()), qweight.format.text, qweight.dtype)


@public
def explain(x: Tensor, qweight: QuantizedWeight, experts: Tensor | None = None) -> Explanation:
    """Who would serve `linear(x, qweight)`, who declined, and why. Runs nothing.

    For a stack it is `matmul_experts(x, qweight, experts)`. Without `experts`, each row of x has one.
    """
    check_weight(qweight)
    if experts is None:
        LINEAR.check(x, qweight.expert(0) if qweight.format.experts else qweight, None)
    else:
        MATMUL_EXPERTS.check(x, qweight, experts, None)
    dtype = autocast_dtype(qweight.device) or x.dtype
    rows = max(1, x.numel() // qweight.format.shape[1] if experts is None else experts.numel())
    return choose(usual_operator(qweight.format), qweight.format, dtype, rows, qweight.device, current()).explanation


def usual_operator(format: Format) -> Operator:
    return MATMUL_EXPERTS if format.experts else LINEAR


def _product(operator: Operator, x: Tensor, weight: QuantizedWeight, bias: Tensor | None) -> Tensor:
    operator.check(x, weight, bias)
    x, bias, plain = _as_computed(x, weight, bias)
    if plain:
        return operator.run(operator, x, weight, bias)
    return getattr(ops, operator.name)(x, list(weight.tensors.values()), weight.format.text, bias)


def _as_computed(x: Tensor, weight: QuantizedWeight, bias: Tensor | None) -> tuple[Tensor, Tensor | None, bool]:
    """The operands in the product's dtype, and whether the call may skip the torch op."""
    if is_forward_mode():  # torch would give a custom op's result no tangent, and say nothing
        raise InvalidValueError("forward-mode derivatives of a quantized product are not supported; use backward")
    if cast := autocast_dtype(weight.device):
        x = x.to(cast)
    if bias is not None and bias.dtype is not x.dtype:
        bias = bias.to(x.dtype)
    plain = not cast and is_plain(weight, x, bias)
    if not plain and (is_sharded(x) or any(map(is_sharded, weight.tensors.values()))):
        raise InvalidTypeError(
            "a quantized product takes no DTensor; for tensor parallelism use the styles in qsdk.distributed, "
            "and under fully_shard call the module that was sharded"
        )
    return x, bias, plain


def is_sharded(tensor: object) -> bool:
    return type(tensor).__name__ == "DTensor"  # importing it would slow down `import qsdk`


def is_plain(weight: QuantizedWeight, *inputs: Tensor | None) -> bool:
    """True if nothing (a tracer, autograd, a tensor subclass) needs to see the call as a torch op."""
    if is_traced():
        return False
    for tensor in inputs:
        if tensor is not None and (
            type(tensor) not in _PLAIN_TYPES or (tensor.requires_grad and torch.is_grad_enabled())
        ):
            return False
    for part in weight.tensors.values():
        if type(part) not in _PLAIN_TYPES:
            return False
    return not part.is_meta
