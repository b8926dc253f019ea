"""Calibration and budgets on plain torch models."""

import copy
import itertools
import threading
import weakref

import pytest
import torch
from torch import nn

import qsdk
from qsdk._calibration.batches import as_given
from qsdk._calibration.lockstep import lockstep
from qsdk._calibration.spilling import activations_spilled
from support import relative_error


def inputs(rows=400):
    return torch.randn(rows, 6) @ torch.randn(6, 64, generator=torch.Generator().manual_seed(1))


def network():
    return nn.Sequential(nn.Linear(64, 128), nn.BatchNorm1d(128), nn.ReLU(True), nn.Dropout(), nn.Linear(128, 64))


class Branches(nn.Module):
    """One branch matters far more than the other, and a third layer is never used."""

    def __init__(self):
        super().__init__()
        self.loud, self.soft, self.idle = (nn.Linear(64, 128, bias=False) for _ in range(3))

    def forward(self, x, gain=0.01):
        return self.loud(x) + gain * self.soft(x)


def quantized(model, *scheme, **options):
    return qsdk.quantize_model(copy.deepcopy(model), *scheme, quiet=True, **options)


def same(a, b):
    return all(torch.equal(x, y) for x, y in zip(a.state_dict().values(), b.state_dict().values(), strict=True))


def bits_of(model):
    return 8 * model.quantization_report.packed_bytes / model.quantization_report.weights


def test_batches_bring_the_output_closer_and_change_nothing_but_the_weights(backend):
    model, unseen, batches = network(), inputs(), [inputs(), inputs()]
    state = torch.get_rng_state()
    result = quantized(model, calibration=iter(batches))
    assert torch.equal(state, torch.get_rng_state()) and all(module.training for module in result.modules())
    assert not result[1].num_batches_tracked and all(parameter.grad is None for parameter in result.parameters())
    assert result[0].qweight.format.activations == "float" and not result[0]._forward_pre_hooks
    expected = model.eval()(unseen)
    assert relative_error(result.eval()(unseen), expected) < 0.5 * relative_error(quantized(model)(unseen), expected)


def test_a_batch_is_a_tensor_or_arguments_or_keywords_in_any_grad_mode():
    model, x = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 32)), inputs()
    expected = quantized(model, calibration=[x])
    for given in (x, [(x,)], [[x]], [{"input": x}], {"input": x}):
        assert same(quantized(model, calibration=given), expected)
    with torch.inference_mode():
        assert same(quantized(model, calibration=[x.clone()]), expected)
    assert not same(quantized(model, calibration=[x], seed=1), expected)


def test_each_layer_waits_for_every_batch_that_will_reach_it():
    class Routed(nn.ModuleList):
        def forward(self, x):
            return self[2](self[1](x) if len(x) > 1 else self[0](x))

    model = Routed(nn.Linear(4, 4) for _ in range(4))
    batches = as_given(torch.ones(rows, 4) for rows in (2, 1, 3)).whole
    stops = lockstep(model, batches, {index: [layer] for index, layer in enumerate(model)})
    assert [(key, [len(x) for (x,) in calls]) for key, calls in stops] == [
        (0, [1]),
        (1, [2, 3]),
        (2, [2, 1, 3]),
        (3, []),
    ]


@pytest.mark.parametrize("stop", [RuntimeError, KeyboardInterrupt])
@pytest.mark.parametrize("call", [0, 3], ids=["backward pass", "sweep"])
def test_a_failure_leaves_the_model_as_it_was_and_no_thread_behind(stop, call):
    def fail(*_):
        if next(calls) == call:
            raise stop("no more")

    model, calls, threads = network(), itertools.count(), threading.active_count()
    before, modules = copy.deepcopy(model), list(model.modules())
    model[2].register_forward_hook(fail)
    with pytest.raises(qsdk.QsdkError if stop is RuntimeError else stop, match="no more"):
        qsdk.quantize_model(model, calibration=[inputs(), inputs()], quiet=True)
    assert list(model.modules()) == modules and same(model, before) and threading.active_count() == threads
    assert all(m.training and not m._forward_pre_hooks for m in modules) and not model[0]._forward_hooks


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"calibration": "self"}, "cannot write its own.*batches"),
        ({"bits": 4}, "cannot write its own"),
        ({"calibration": "notes.txt"}, "plain string.*Path"),
        ({"calibration": ["some text"]}, "no tokenizer"),
        ({"calibration": []}, "empty"),
        ({"calibration": True}, "is a bool"),
        ({"calibration": ["text", torch.ones(2, 64)]}, "mixes"),
        ({"calibration": itertools.repeat(torch.ones(2, 64))}, "more than 256 batches"),
        ({"calibration": [torch.ones(2, 5)]}, "failed on a calibration batch"),
        ({"calibration": [torch.ones(0, 64)]}, "reached none"),
        ({"calibration": [torch.full((2, 64), torch.nan)]}, "cannot calibrate 0: its input holds NaN"),
        ({"calibration": [torch.ones(2, 64)], "bits": 2}, r"at least 2\.1\d bits"),
        ({"bits": 4, "scheme": "int4"}, "leave those unset"),
        ({"bits": float("nan")}, "out of range"),
        ({"bits": "4"}, "must be a number"),
        ({"seed": -1}, "out of range"),
        ({"layers": {"0": qsdk.QuantizationConfig(bits=4)}}, "for the whole model"),
    ],
)
def test_bad_options_and_data_are_named_and_change_nothing(options, words):
    model = network()
    with pytest.raises(qsdk.QsdkError, match=words):
        qsdk.quantize_model(model, quiet=True, **options)
    assert type(model[0]) is nn.Linear


def test_a_model_with_no_gradient_is_calibrated_but_gets_no_budget():
    class Detached(nn.Sequential):
        def forward(self, x):
            return super().forward(x).detach()

    model, x = Detached(nn.Linear(64, 64)), inputs()
    assert relative_error(quantized(model, calibration=x)(x), model(x)) < 0.5 * relative_error(
        quantized(model)(x), model(x)
    )
    with pytest.raises(qsdk.QsdkError, match="needs the gradient"):
        quantized(model, calibration=x, bits=4)


def test_a_layer_that_no_batch_reaches_is_quantized_plainly_with_a_warning():
    with pytest.warns(UserWarning, match="never reached 1 layers, such as idle"):
        result = quantized(model := Branches(), calibration=inputs())
    assert same(result.idle, quantized(model).idle)


@pytest.mark.filterwarnings("ignore:the data never reached")
def test_a_budget_goes_where_it_matters_and_an_unmeasured_layer_keeps_its_share():
    model, x = Branches(), inputs()
    result = quantized(model, calibration=x, bits=3.5)
    assert [layer.qweight.format.bits for layer in (result.loud, result.soft, result.idle)] == [4, 2, 3]
    assert relative_error(result(x), model(x)) < 0.7 * relative_error(
        quantized(model, "int3", calibration=x)(x), model(x)
    )


@pytest.mark.parametrize("bits", [2.25, 2.9, 3.5, 4.51, 7, 100])
def test_a_budget_is_never_exceeded_and_little_is_left(bits):
    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(6)))
    assert min(bits, 8.25) - 0.2 < bits_of(quantized(model, calibration=inputs(), bits=bits)) <= bits


def test_layers_that_are_named_keep_their_scheme_and_count_against_the_budget():
    result = quantized(network(), calibration=inputs(), bits=6, layers={"4": "int8"})
    assert result[4].qweight.format.scheme == "int8" and bits_of(result) <= 6


def test_a_few_outlying_tokens_do_not_draw_a_budget_to_their_layer():
    class Spiked(nn.Module):
        def __init__(self):
            super().__init__()
            self.spiked, self.steady = nn.Linear(64, 128), nn.Linear(64, 128)

        def forward(self, x):
            gains = torch.full((len(x), 1), 0.1).index_fill(0, torch.arange(3), 1e3)
            return gains * self.spiked(x) + self.steady(x)

    result = quantized(Spiked(), calibration=inputs(), bits=4.5)
    assert result.steady.qweight.format.bits > result.spiked.qweight.format.bits


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_spilled_activations_leave_memory_and_give_the_same_gradient(dtype):
    def forward():
        hidden = layer(x)
        return (hidden.T[3:].sin() * hidden[:, 1].expand(125, -1)).sum(), weakref.ref(hidden.untyped_storage())

    layer, x = nn.Linear(64, 128, dtype=dtype), inputs().to(dtype).requires_grad_()
    loss, kept = forward()
    assert kept() is not None
    (expected,) = torch.autograd.grad(loss, x)
    with activations_spilled(layer) as rewind:
        for _ in range(2):
            rewind()
            loss, kept = forward()
            assert kept() is None and torch.equal(torch.autograd.grad(loss, x)[0], expected)
