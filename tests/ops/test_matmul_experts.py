import pickle

import pytest
import torch

import qsdk
from qsdk.backend import Backend
from support import register, relative_error


def operands(dtype=torch.float32):
    weight = qsdk.quantize(torch.randn(6, 70, 96))
    return torch.randn(5, 96, dtype=dtype), weight, torch.randint(0, 6, (5, 2)), torch.randn(6, 70, dtype=dtype)


def dense_product(x, weight, experts, bias):
    return torch.einsum("tk,tenk->ten", x, qsdk.dequantize(weight)[experts]) + bias[experts]


def test_a_stack_is_its_experts(backend):
    dense = torch.randn(3, 70, 100)
    weight = qsdk.quantize(dense, "int4")
    assert weight.shape == dense.shape and 4.5 < weight.bits_per_weight < 11
    assert torch.equal(qsdk.dequantize(weight)[2], qsdk.dequantize(qsdk.quantize(dense[2], "int4")))
    assert torch.equal(qsdk.dequantize(pickle.loads(pickle.dumps(weight)).expert(1)), qsdk.dequantize(weight)[1])
    assert qsdk.explain(torch.ones(100), weight).kernel == ("matmul_experts" if backend == "cpu" else "composed")


def test_gradients_reach_x_and_the_bias(backend):
    x, weight, experts, bias = operands()
    x.requires_grad_(), bias.requires_grad_()
    ours, theirs = (
        torch.autograd.grad(product(x, weight, experts, bias).square().sum(), (x, bias))
        for product in (qsdk.matmul_experts, dense_product)
    )
    assert all(relative_error(*pair) < 1e-5 for pair in zip(ours, theirs, strict=True))


def test_the_result_does_not_depend_on_the_threads():
    weight, x = qsdk.quantize(torch.randn(40, 256, 512)), torch.randn(4, 512).bfloat16()
    experts, before = torch.randperm(40)[:32].view(4, 8), torch.get_num_threads()
    try:
        results = [torch.set_num_threads(count) or qsdk.matmul_experts(x, weight, experts) for count in (1, 3)]
    finally:
        torch.set_num_threads(before)
    assert torch.equal(*results) and torch.equal(results[1][2, 5], qsdk.linear(x[2], weight.expert(int(experts[2, 5]))))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, w, e, b: qsdk.matmul_experts(x, w, e + 6), "there is no expert"),
        (lambda x, w, e, b: qsdk.matmul_experts(x, w, e - 6), "there is no expert -"),
        (lambda x, w, e, b: qsdk.matmul_experts(x, w, e[:4]), r"for experts \[..., top\]"),
        (lambda x, w, e, b: qsdk.matmul_experts(x, w, e.float()), "int64 or int32"),
        (lambda x, w, e, b: qsdk.matmul_experts(x, w, e, b[0]), r"need \[6, 70\]"),
        (lambda x, w, e, b: qsdk.matmul_experts(x, w.expert(0), e), "takes a stack"),
        (lambda x, w, e, b: qsdk.linear(x, w), "is a stack of experts"),
        (lambda x, w, e, b: qsdk.nn.QuantizedLinear.from_qweight(w), "is a stack of experts"),
        (lambda x, w, e, b: qsdk.quantize(torch.full((2, 3, 4), torch.nan)), r"weight\[0, 0, 0\] is nan"),
    ],
)
def test_a_bad_call_is_named(call, message, backend):
    with pytest.raises(qsdk.QsdkError, match=message):
        call(*operands())


def test_explain_counts_the_rows_that_running_does():
    class FewRows(Backend):
        def supports(self, call):
            return call.rows <= 4 or "too many rows"

        def dequantize(self, weight, dtype):
            raise NotImplementedError

        def matmul_experts(self, x, weight, experts, bias):
            raise NotImplementedError

    register("few", FewRows())
    stack, x = qsdk.quantize(torch.randn(4, 64, 64), "int4"), torch.randn(3, 64)
    with qsdk.use_backend("few"):
        served = [qsdk.explain(x, stack, torch.zeros(3, count, dtype=torch.long)).kernel for count in (1, 2)]
    assert served == ["matmul_experts", "composed"]
