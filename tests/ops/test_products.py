"""Through the public functions, with the quantizer's weights. Conformance covers the kernels case by case."""

import pytest
import torch

import qsdk
from support import DTYPES, assert_product, relative_error

OPERATORS = [qsdk.linear, qsdk.gemv, qsdk.matmul_4bit]


def alternating(rows, k, value, dtype):
    return (value * (1 - 2 * (torch.arange(k) % 2))).expand(rows, k).to(dtype)


@pytest.mark.parametrize("rows", [1, 40])
@pytest.mark.parametrize(("scheme", "size"), [("int8", 100), ("int4", 4000), ("nf4", 4000)])
def test_no_overflow_on_the_way_to_a_result_that_fits(backend, scheme, size, rows):
    weight = qsdk.quantize(alternating(8, 256, 0.01, torch.float16), scheme)
    out = qsdk.linear(alternating(rows, 256, size, torch.float16), weight)
    assert relative_error(out, torch.full((rows, 8), 2.56 * size)) < 0.01


@pytest.mark.parametrize("rows", [1, 40])
def test_nothing_overflows_at_the_top_of_bfloat16(backend, rows):
    weight = qsdk.quantize(alternating(8, 256, 1e-4, torch.float32), "int8")
    out = qsdk.linear(alternating(rows, 256, 1e38, torch.bfloat16), weight)
    assert relative_error(out, torch.full((rows, 8), 2.56e36)) < 0.01


@pytest.mark.parametrize("operator", OPERATORS)
@pytest.mark.parametrize("lead", [(), (0,), (2, 0), (1, 5), (7, 1), (2, 3), (9,), (17,), (2, 1, 20)])
def test_x_may_have_any_leading_dimensions(backend, operator, lead):
    weight, x, bias = qsdk.quantize(torch.randn(64, 256)), torch.randn(*lead, 256), torch.randn(64)
    assert_product(operator(x, weight, bias), x, weight, bias)


@pytest.mark.parametrize("rows", [1, 40])
def test_sums_and_float32_keep_their_precision(backend, rows):
    ones = qsdk.quantize(alternating(4, 4096, 1, torch.float16))
    assert (qsdk.linear(alternating(rows, 4096, 1, torch.float16), ones) == 4096).all()
    weight, x = qsdk.quantize(torch.randn(64, 2048)), torch.randn(rows, 2048)
    assert relative_error(qsdk.linear(x, weight), x.double() @ qsdk.dequantize(weight).double().T) < 1e-6


@pytest.mark.parametrize("rows", [3, 40])
def test_results_repeat_whatever_the_thread_count_or_the_other_rows(rows):
    weight, x = qsdk.quantize(torch.randn(700, 1024)), torch.randn(rows, 1024)
    first, threads = qsdk.linear(x, weight), torch.get_num_threads()
    try:
        for count in (1, 2, 3, 5):
            torch.set_num_threads(count)
            assert torch.equal(qsdk.linear(x, weight), first)
    finally:
        torch.set_num_threads(threads)
    x[1] = torch.nan
    out = qsdk.linear(x, weight)
    assert out[1].isnan().all() and torch.equal(out[2:], first[2:]) and torch.equal(out[0], first[0])


def test_strides_of_x_and_the_bias_do_not_change_the_result(backend):
    weight, h = qsdk.quantize(torch.randn(17, 64)), torch.randn(4, 6, 128)
    bias = torch.randn(34)[::2]
    negated = torch.complex(h, h)[..., :64].conj().imag
    for x in (h[..., ::2], h[:, -1:, :64], h[0, :, :64].T.contiguous().T, h[0, 0, :64].expand(4, 64), negated):
        assert torch.equal(qsdk.linear(x, weight, bias), qsdk.linear(x.clone().contiguous(), weight, bias.clone()))


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_input_decides_the_dtype(backend, dtype):
    weight, x, bias = qsdk.quantize(torch.randn(7, 96).half()), torch.randn(2, 96).to(dtype), torch.randn(7)
    assert_product(qsdk.linear(x, weight, bias), x, weight, bias)


@pytest.mark.parametrize("operator", OPERATORS)
@pytest.mark.parametrize(
    ("x", "bias", "error", "words"),
    [
        (torch.ones(1, 512), None, ValueError, r"\[1, 512\].*must be 256"),
        (torch.ones(2, 128), None, RuntimeError, r"\[2, 128\].*must be 256"),
        (torch.ones(12, 64), None, ValueError, r"\[12, 64\].*must be 256"),
        (torch.ones(0, 64), None, ValueError, "must be 256"),
        (torch.tensor(1.0), None, ValueError, "must be 256"),
        (torch.ones(256, dtype=torch.int64), None, TypeError, "x has dtype torch.int64"),
        (torch.ones(256, dtype=torch.float64), None, TypeError, "x has dtype torch.float64"),
        (torch.ones(256, device="meta"), None, ValueError, "x is on device meta but the weight is on cpu"),
        (torch.ones(256), torch.ones(63), ValueError, r"bias has shape \[63\]"),
        (torch.ones(256), torch.ones(64, device="meta"), ValueError, "bias is on device meta"),
        ([1.0] * 256, None, TypeError, "not list"),
    ],
)
def test_bad_input_is_named(operator, x, bias, error, words):
    with pytest.raises(error, match=words) as caught:
        operator(x, qsdk.quantize(torch.ones(64, 256)), bias)
    assert isinstance(caught.value, qsdk.QsdkError)


def test_wrong_kinds_of_weight_are_named():
    with pytest.raises(ValueError, match=r"takes 4-bit weights.*use qsdk\.linear"):
        qsdk.matmul_4bit(torch.ones(8), qsdk.quantize(torch.ones(8, 8), "int8"))
    with pytest.raises(TypeError, match="must be a QuantizedWeight, not Tensor"):
        qsdk.linear(torch.ones(8), torch.ones(8, 8))
    with pytest.raises(TypeError, match=r"torch\.int8"):
        qsdk.dequantize(qsdk.quantize(torch.ones(8, 8)), torch.int8)


@pytest.mark.parametrize("operator", OPERATORS)
def test_there_is_no_out_argument_to_ignore(operator):
    with pytest.raises(TypeError, match="out"):
        operator(torch.ones(8), qsdk.quantize(torch.ones(8, 8)), out=torch.empty(8))


@pytest.mark.parametrize("operator", OPERATORS)
@pytest.mark.parametrize("lead", [(), (1,), (2, 5), (0,)])
def test_gradients_are_those_of_the_dense_product(backend, operator, lead):
    weight = qsdk.quantize(torch.randn(70, 96))
    x, bias = torch.randn(*lead, 96, requires_grad=True), torch.randn(70, requires_grad=True)
    grad = torch.randn(*lead, 70)
    operator(x, weight, bias).mul_(1).backward(grad)
    torch.testing.assert_close(x.grad, grad @ qsdk.dequantize(weight))
    torch.testing.assert_close(bias.grad, grad.reshape(-1, 70).sum(0))


def test_second_derivatives_and_vmap_match_the_dense_product():
    weight, x = qsdk.quantize(torch.randn(8, 32)), torch.randn(32)
    dense = qsdk.dequantize(weight)
    hessian = torch.autograd.functional.hessian(lambda v: qsdk.linear(v, weight).square().sum(), x)
    torch.testing.assert_close(hessian, 2 * dense.T @ dense)
    batch = torch.randn(32, 5)
    torch.testing.assert_close(torch.vmap(lambda v: qsdk.linear(v, weight), 1)(batch), batch.T @ dense.T)


def test_forward_mode_derivatives_are_never_silently_zero():
    weight, x = qsdk.quantize(torch.randn(8, 32)), torch.randn(32)
    with pytest.raises(qsdk.QsdkError, match="forward-mode"):
        torch.func.jvp(lambda v: qsdk.linear(v, weight), (x,), (x,))


def test_functions_compile_with_a_weight_as_argument():
    weight, x = qsdk.quantize(torch.randn(40, 40)), torch.randn(3, 40)

    def function(x, weight):
        return qsdk.matmul_4bit(x, weight) + qsdk.dequantize(weight)[0]

    assert torch.equal(torch.compile(function, fullgraph=True, backend="aot_eager")(x, weight), function(x, weight))


def test_meta_tensors_give_shapes():
    weight = qsdk.quantize(torch.empty(7, 40, device="meta"))
    assert qsdk.linear(torch.empty(2, 3, 40, device="meta"), weight).shape == (2, 3, 7)
    assert qsdk.dequantize(weight).shape == (7, 40)


@pytest.mark.parametrize("rows", [1, 40])
@pytest.mark.parametrize("scheme", ["nf4", "int2", "mxfp4"])
def test_bfloat16_inputs_of_any_size_are_used_exactly(scheme, rows):
    """Each output picks out one input, which must come back to the bit beside neighbours far larger or smaller."""
    weight = qsdk.quantize(torch.eye(512), scheme)
    for spread in (0, 1, 8):  # few inputs, some, and most outside one window of fixed point
        x = (torch.randn(rows, 512) * 2 ** (spread * torch.randn(rows, 512))).bfloat16()
        x[0, :3] = torch.tensor([1e-6, 3e4, 0])
        assert torch.equal(qsdk.linear(x, weight), x)
