"""Tensors that reach a layer behind its back, or leave it in the middle of a call."""

import threading

import pytest
import torch
from torch.func import functional_call

import qsdk
from support import assert_layer, make_layer, run_python


def by_functional_call(layer, other, x):
    return functional_call(layer, dict(other.named_parameters()), (x,), strict=False)


def by_assignment(layer, other, x):
    for name, parameter in other.named_parameters():
        setattr(layer, name, parameter)
    return layer(x)


def by_data(layer, other, x):
    for name, parameter in layer.named_parameters():
        parameter.data = getattr(other, name).data
    return layer(x)


def by_loading(layer, other, x):
    layer.load_state_dict(other.state_dict(), strict=False, assign=True)
    return layer(x)


@pytest.mark.parametrize("way", [by_functional_call, by_assignment, by_data, by_loading])
@pytest.mark.parametrize("schemes", [("int4", "nf4"), ("int4", "int4")])
@torch.no_grad()
def test_another_layers_tensors_give_its_result_or_an_error(way, schemes):
    (layer, other), x = (make_layer(scheme=scheme) for scheme in schemes), torch.randn(2, 256)
    layer(x), layer(x)
    if schemes[0] == schemes[1]:
        assert torch.equal(way(layer, other, x), other(x))
    else:
        with pytest.raises(qsdk.QsdkError, match="nf4"):
            way(layer, other, x)


@torch.no_grad()
def test_a_bias_with_the_same_start_and_other_strides_is_seen():
    layer, values, x = make_layer(n=48), torch.randn(96), torch.randn(1, 256)
    for bias in (values[:48], values[::2], values[:1].expand(48)):
        layer.bias.data = bias
        assert_layer(layer, x)
        assert_layer(layer, x)


def test_a_weight_may_be_replaced_while_another_thread_runs_the_layer():
    layer, x, results = make_layer(1024, 1024), torch.randn(1, 1024), []
    weights = [layer.qweight, make_layer(1024, 1024, "int8").qweight]
    right = [qsdk.linear(x, weight, layer.bias.detach()) for weight in weights]
    runner = threading.Thread(target=torch.no_grad()(lambda: results.extend(layer(x) for _ in range(1500))))
    runner.start()
    while runner.is_alive():
        for weight in weights:  # a copy, so that the one before it is freed
            layer.qweight = qsdk.QuantizedWeight(
                weight.format, {n: t.clone() for n, t in weight.tensors.items()}, weight.dtype
            )
    assert len(results) == 1500 and all(any(torch.equal(result, each) for each in right) for result in results)


def test_a_strict_load_that_fails_leaves_nothing_waiting(recwarn):
    layer, state = make_layer(), make_layer().state_dict()
    expected = layer(x := torch.randn(1, 256))
    with pytest.raises(RuntimeError, match="Missing"):
        layer.load_state_dict({"codes": state["codes"]})
    assert torch.equal(layer(x), expected) and not recwarn


@pytest.mark.slow
def test_the_package_can_be_reloaded():
    run_python("-c", "import importlib, qsdk; importlib.reload(qsdk); import torch.optim.swa_utils, csv")
