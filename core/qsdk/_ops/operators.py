"""The operators of the spec. Dispatch, the torch ops and the conformance suite all work from these records."""

from dataclasses import replace
from functools import partial

import torch

from qsdk._dispatch.operator import Operator
from qsdk._ops import checks, composed, run
from qsdk._spec.format import check_float

DEQUANTIZE = Operator(
    name="dequantize",
    operands="WEIGHT, ScalarType dtype",
    check=lambda weight, dtype: check_float("the requested result", dtype),
    shape=lambda weight, dtype: weight.format.sizes,
    oracle=lambda dense, dtype: dense.to(dtype),
    run=run.dequantize,
    few_rows=("dequantize",),
)
EMBEDDING = Operator(
    name="embedding",
    operands="Tensor indices, WEIGHT, ScalarType dtype",
    check=lambda indices, weight, dtype: checks.check_embedding(indices, weight),
    shape=lambda indices, weight, dtype: (*indices.shape, weight.format.shape[1]),
    oracle=lambda indices, dense, dtype: dense[indices].to(dtype),
    run=run.embedding,
    inner=DEQUANTIZE,
)
LINEAR = Operator(
    name="linear",
    operands="Tensor x, WEIGHT, Tensor? bias=None",
    check=checks.check_product,
    shape=lambda x, weight, bias: (*x.shape[:-1], weight.format.shape[0]),
    oracle=torch.nn.functional.linear,
    run=run.product,
    few_rows=("gemv", "matmul"),
    many_rows=("matmul",),
    compose=partial(composed.from_slabs, composed.matmul),
    transpose="linear_backward",
)
GEMV = replace(LINEAR, name="gemv", many_rows=("gemv", "matmul"))
MATMUL_4BIT = replace(LINEAR, name="matmul_4bit", few_rows=("matmul", "gemv"))
LINEAR_BACKWARD = Operator(
    name="linear_backward",
    operands="Tensor grad, WEIGHT",
    check=partial(checks.check_product, backward=True),
    shape=lambda grad, weight: (*grad.shape[:-1], weight.format.shape[1]),
    oracle=torch.matmul,
    run=run.product,
    few_rows=("matmul_backward",),
    many_rows=("matmul_backward",),
    compose=partial(composed.from_slabs, composed.matmul_backward),
    transpose="linear",
)
MATMUL_EXPERTS = Operator(
    name="matmul_experts",
    operands="Tensor x, WEIGHT, Tensor experts, Tensor? bias=None",
    check=checks.check_experts,
    shape=lambda x, weight, experts, bias: (*experts.shape, weight.format.shape[0]),
    oracle=lambda x, dense, at, bias: (dense[at] @ x[..., None])[..., 0] + (0 if bias is None else bias[at]),
    run=run.experts,
    few_rows=("matmul_experts",),
    many_rows=("matmul_experts",),
    compose=composed.from_each_expert,
    inner=LINEAR,
    transpose="matmul_experts_backward",
)
MATMUL_EXPERTS_BACKWARD = Operator(
    name="matmul_experts_backward",
    operands="Tensor grad, WEIGHT, Tensor experts",
    check=partial(checks.check_experts, backward=True),
    shape=lambda grad, weight, experts: (*experts.shape, weight.format.shape[1]),
    oracle=lambda grad, dense, at: (grad[..., None, :] @ dense[at])[..., 0, :],
    run=run.experts,
    compose=composed.from_each_expert,
    inner=LINEAR_BACKWARD,
    transpose="matmul_experts",
)
OPERATORS = [record for record in globals().values() if isinstance(record, Operator)]
